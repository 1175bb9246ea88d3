use serde_json::json;
use shoal_e2e::local::Run;

fn with_fault(fault: &str, max_restarts: u32) -> Run {
    let policy = json!({"maxRestarts": max_restarts, "hangTimeoutSeconds": 2});
    Run::probe(
        json!({"workers": {"replicas": 2}, "failurePolicy": policy}),
        &format!("-- --fault {fault}"),
    )
}

#[test]
fn a_missing_program_fails_at_once() {
    let report = Run::start("-n 2 -- no-such-program".split(' '))
        .fails_with("could not start \"no-such-program\"");
    assert_eq!(report["restarts"], 0);
}

#[test]
fn a_program_that_always_fails_spends_its_restarts_and_leaves_its_last_lines() {
    let script = r#"[ "$RANK" = 0 ] && exec sleep 600; seq 100; echo "try $TORCHELASTIC_RESTART_COUNT"; exit 3"#;
    let report = Run::start(["-n", "2", "--", "sh", "-c", script])
        .fails_with("exited with code 3, and maxRestarts (3) is spent. Its last line: try 3");
    assert_eq!((&report["restarts"], &report["lastFailure"]["log"][0]), (&json!(3), &json!("82")));
}

#[test]
fn a_step_that_always_crashes_fails_the_job_and_is_named() {
    let report = with_fault("crash", 2).fails_with("after step 4, and maxRestarts (2) is spent");
    assert_eq!(report["lastFailure"]["log"], json!(["Error: a crash on request"]));
}

#[test]
fn a_worker_that_exits_early_leaves_nobody_waiting() {
    with_fault("exit-cleanly", 0).fails_with("exited with code 0 before the job had finished");
}

#[test]
fn a_hung_worker_is_named_and_those_who_wait_for_it_are_not() {
    let report = with_fault("hang", 0).fails_with("made no progress for 2 s");
    assert!(report["lastFailure"]["pod"].as_str().unwrap().starts_with("probe-1-"));
}

#[test]
fn mismatched_calls_fail_the_job_with_both_calls() {
    let report = with_fault("mismatch", 0).fails_with("the ranks made different calls");
    assert!(
        ["barrier()", "allreduce(20001 × uint64, sum)"]
            .iter()
            .all(|call| report.to_string().contains(call))
    );
}

#[test]
fn a_second_process_cannot_join_in_a_workers_place() {
    let script = "shoal workload classify --epochs 1 && shoal workload classify";
    Run::start(["--", "sh", "-c", script]).fails_with("its worker has joined already");
    let stale = "SHOAL_WORKER=1 shoal workload classify";
    Run::start(["--max-restarts", "0", "--", "sh", "-c", stale])
        .fails_with("belongs to an earlier attempt");
}
