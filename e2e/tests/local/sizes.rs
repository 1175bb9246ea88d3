//! Standbys, and changing a local job while it runs.

use rustix::process::Signal;
use serde_json::json;
use shoal_e2e::local::{Run, send};
use shoal_e2e::until;

use crate::recovery::{most_repeated, running, started_once};

#[test]
fn a_standby_takes_a_dead_workers_place_and_the_replacement_stands_by() {
    let mut run = Run::probe(json!({"workers": {"replicas": 2, "standbys": 1}}), "");
    run.await_status("a standby", |status| {
        status["readyStandbys"] == 1 && status["step"].as_u64() > Some(0)
    });
    let pids = [0, 1, 2].map(|index| run.worker(index));
    let has_worked =
        |pid: rustix::process::Pid| run.steps().iter().any(|step| step.pid == pid.as_raw_pid());
    assert_eq!(pids.map(has_worked), [true, true, false]);
    send(pids[0], Signal::KILL);
    run.await_status("a new standby", |status| {
        status["readyStandbys"] == 1 && status["recoveries"] == 1
    });
    run.await_steps(2);
    assert_eq!([run.worker(0), pids[2]].map(has_worked), [false, true]);
    let report = run.finish();
    assert!(most_repeated(&run) <= 1 && report["goodput"].as_f64() > Some(0.0), "{report}");
}

#[test]
fn a_frozen_workers_timeout_counts_against_goodput() {
    let mut run = running(2, 1, "");
    send(run.worker(1), Signal::STOP);
    run.await_status("a recovery", |status| status["recoveries"] == 1);
    let goodput = run.finish()["goodput"].as_f64().unwrap();
    assert!(0.0 < goodput && goodput < 0.9, "{goodput}");
}

#[test]
fn scaling_repeats_no_step_and_keeps_the_states_of_ranks_that_left() {
    let mut run = running(6, 1, "-- --locals");
    for size in [2, 6] {
        run.shoal(&format!("scale probe --local --workers {size}")).unwrap();
        run.await_steps(size);
    }
    let refusal = run.shoal("scale probe --local --min 7").unwrap_err();
    assert!(refusal.contains("--min: must not be greater than --workers"), "{refusal}");
    run.finish();
    assert!(most_repeated(&run) == 0 && started_once(&run));
    assert!(run.log().contains("rank 5 has its own state") && !run.log().contains("no state"));
    assert!(run.shoal("suspend probe --local").unwrap_err().contains("has ended"));
}

#[test]
fn a_suspended_job_has_no_pods_and_resumes_from_its_last_step_at_any_size() {
    let mut run = running(3, 1, "");
    run.shoal("suspend probe --local").unwrap();
    let status = run.await_status("the suspension", |status| status["phase"] == "Suspended");
    until("the pods to go", || run.processes().len() == 1);
    let (before, saved) = (run.steps(), status["lastCheckpoint"]["step"].as_u64());
    assert_eq!(saved, before.iter().map(|step| step.number).max());
    run.shoal("scale probe --local --workers 2").unwrap();
    run.shoal("resume probe --local").unwrap();
    run.await_steps(2);
    let report = run.finish();
    assert_eq!(Some(run.steps()[before.len()].number - 1), saved);
    assert_eq!((&report["lostSteps"], &report["restarts"]), (&json!(0), &json!(0)));
}
