use rustix::process::Signal;
use serde_json::{Value, json};
use shoal_e2e::local::{Run, send};

#[test]
fn logs_and_status_follow_a_run_through_a_lost_pod_to_its_end() {
    let mut run = Run::probe(json!({"workers": {"replicas": 2}}), "");
    run.await_steps(2);
    let (log, statuses) = std::thread::scope(|scope| {
        let log = scope.spawn(|| run.shoal("logs probe --local -f -o json --pod 1").unwrap());
        let statuses = scope.spawn(|| run.shoal("status probe --local --watch").unwrap());
        // The probe has no handler for the signal that asks for a stack.
        let stacks = run.shoal("status probe --local --stacks").unwrap();
        assert!(
            stacks.matches("[0] pid ").count() == 2 && stacks.contains("shoal-member: "),
            "{stacks}"
        );
        send(run.agent(1), Signal::KILL);
        run.await_status("a recovery", |status| status["recoveries"] == 1);
        run.await_steps(2);
        std::fs::write(run.path().join("finish"), "").unwrap();
        (log.join().unwrap(), statuses.join().unwrap())
    });
    assert_eq!(run.succeeds()["restarts"], 1);
    assert!(statuses.contains("Running") && statuses.contains("Succeeded"), "{statuses}");
    let mut lines: Vec<Value> =
        log.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let last = format!("[1] {}\n", lines.last().unwrap()["text"].as_str().unwrap());
    assert_eq!(run.shoal("logs probe --local --tail 1 --pod 1").unwrap(), last);
    assert!(run.shoal("logs probe --local --pod 2").unwrap_err().contains("has no pod"));
    lines.dedup_by_key(|line| line["pod"].to_string());
    assert_eq!(lines.len(), 2);
}
