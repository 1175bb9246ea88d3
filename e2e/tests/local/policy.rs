use serde_json::json;
use shoal_e2e::local::Run;

#[test]
fn a_rule_restarts_for_free_with_a_back_off_and_another_fails_the_job() {
    let rules = json!([{"action": "RestartForFree", "exitCodes": [1]}, {"action": "Fail", "reasons": ["Hung"]}]);
    let policy =
        json!({"maxRestarts": 0, "rules": rules, "hangTimeoutSeconds": 2, "backoffSeconds": 600});
    let start = |fault| {
        Run::probe(
            json!({"workers": {"replicas": 2}, "failurePolicy": policy}),
            &format!("-- --fault {fault}"),
        )
    };
    let status = start("crash").await_status("a pause", |status| status["waitingFor"] == "Backoff");
    assert!(
        status["restarts"] == 2 && status["message"].as_str().unwrap().contains("for 600 s"),
        "{status:#}"
    );
    let report = start("hang").fails_with(
        "made no progress for 2 s after step 4, and failurePolicy.rules[1] says to fail",
    );
    assert_eq!(report["lastCheckpoint"]["step"], 4);
}

#[test]
fn a_job_that_passes_its_deadline_saves_its_last_step_and_fails() {
    let mut run = Run::probe(json!({"workers": {"replicas": 2}, "activeDeadlineSeconds": 5}), "");
    let report = run.fails_with("passed activeDeadlineSeconds (5)");
    assert_eq!(
        report["lastCheckpoint"]["step"],
        run.steps().iter().map(|step| step.number).max().unwrap()
    );
}

#[test]
fn a_secret_that_a_failing_program_prints_stays_out_of_the_status() {
    let spec = json!({"workers": {}, "failurePolicy": {"maxRestarts": 0}, "env": {"AWS_SECRET_ACCESS_KEY": "a crash on request"}});
    Run::probe(spec, "-- --fault crash").fails_with("Its last line: Error: [hidden]");
}
