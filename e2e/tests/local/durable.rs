//! Durable checkpoints, in the run's own folder.

use std::fs;
use std::path::PathBuf;

use rustix::process::Signal;
use serde_json::{Value, json};
use shoal_e2e::local::{Run, send};
use shoal_storage::Bundle;

use crate::recovery::running;

fn saving_every_second(keep: u32) -> Run {
    Run::probe(
        json!({"workers": {"replicas": 2}, "storage": {"claimName": "any"}, "checkpoint": {"everySeconds": 1, "keep": keep}}),
        "",
    )
}

fn folder(run: &Run) -> PathBuf {
    run.path().join(".shoal/probe/latest/checkpoints")
}

/// The steps of the checkpoints there, oldest first.
fn saved(run: &Run) -> Vec<(u64, PathBuf)> {
    let mut paths: Vec<_> =
        fs::read_dir(folder(run)).unwrap().map(|entry| entry.unwrap().path()).collect();
    paths.sort();
    paths
        .into_iter()
        .map(|path| (path.to_str().unwrap().rsplit('-').next().unwrap().parse().unwrap(), path))
        .collect()
}

fn await_checkpoint(run: &Run, number: u32) {
    run.await_status("a checkpoint", |status: &Value| {
        let uri = status["lastCheckpoint"]["uri"].as_str().unwrap_or_default();
        uri.rsplit('/').next().and_then(|name| name.split('-').next()?.parse().ok()) >= Some(number)
    });
}

fn first_step(run: &Run) -> u64 {
    run.await_steps(2);
    run.steps()[0].number
}

#[test]
fn ctrl_c_saves_the_last_step_and_only_resume_goes_on_from_it() {
    let mut run = running(2, 2, "");
    send(run.pid(), Signal::INT);
    let (exit, report) = run.wait();
    let last = run.steps().iter().map(|step| step.number).max().unwrap();
    assert_eq!(
        (exit.code(), &report["message"]),
        (Some(130), &json!(format!("Interrupted; --resume goes on from step {last}")))
    );
    let mut run = run.again("job.json --resume");
    assert_eq!(first_step(&run), last + 1);
    let uri = run.finish()["lastCheckpoint"]["uri"].clone();
    fs::remove_file(run.path().join("finish")).unwrap();
    let run = run.again("job.json");
    assert_eq!(first_step(&run), 1);
    assert!(PathBuf::from(uri.as_str().unwrap()).exists());
}

#[test]
fn damaged_checkpoints_are_named_and_passed_over_and_old_ones_removed() {
    let mut run = saving_every_second(3);
    await_checkpoint(&run, 3);
    run.finish();
    fs::remove_file(run.path().join("finish")).unwrap();
    let [(good, _), (_, altered), (_, cut)] = &saved(&run)[..] else { panic!("{:?}", saved(&run)) };
    let mut bytes = fs::read(altered.join("state.bin")).unwrap();
    fs::write(cut.join("state.bin"), &bytes[1..]).unwrap();
    bytes[99] ^= 1;
    fs::write(altered.join("state.bin"), bytes).unwrap();
    let run = run.again("job.json --resume");
    assert_eq!(first_step(&run), good + 1);
    for cause in ["state.bin has 159999 bytes, not 160000", "state.bin does not match its checksum"]
    {
        run.await_log(cause);
    }
}

#[test]
fn failing_storage_shows_in_the_status_stops_no_step_and_holds_success_back() {
    let mut run = running(2, 2, "");
    fs::write(folder(&run), "a file in the way").unwrap();
    run.shoal("suspend probe --local").unwrap();
    let status = run.await_status("the failure", |status| status["storageError"].is_string());
    assert_eq!(
        (&status["phase"], &status["waitingFor"]),
        (&json!("Running"), &json!("Checkpoint"))
    );
    run.shoal("resume probe --local").unwrap();
    run.await_steps(2);
    fs::write(run.path().join("finish"), "").unwrap();
    let status = run.await_status("the last save", |status| status["waitingFor"] == "Storage");
    assert!(status["message"].as_str().unwrap().contains("Cannot write a checkpoint"), "{status}");
    fs::remove_file(folder(&run)).unwrap();
    let report = run.succeeds();
    assert!(report["lastCheckpoint"]["step"] == report["step"] && report["storageError"].is_null());
}

#[test]
fn a_job_that_runs_out_of_restarts_saves_its_state_first() {
    let spec =
        json!({"workers": {"replicas": 3, "minReplicas": 1}, "failurePolicy": {"maxRestarts": 0}});
    let report = Run::probe(spec, "-- --fault crash").fails_with("after step 4");
    assert_eq!(report["lastCheckpoint"]["step"], 4);
}

#[test]
fn another_job_starts_from_a_checkpoint_and_export_writes_its_model() {
    let mut run = Run::start("-n 2 -- shoal workload classify --epochs 1".split(' '));
    let uri = run.succeeds()["lastCheckpoint"]["uri"].as_str().unwrap().to_owned();
    let mut run = run.again(&format!(
        "-n 3 --name more --resume-from {uri} -- shoal workload classify --epochs 2"
    ));
    assert!(run.succeeds()["step"] == 24 && run.log().contains("3 workers from step 12"));
    run.shoal("export more --local --out new").unwrap();
    run.shoal(&format!("export --from {uri} --out old")).unwrap();
    let [new, old] =
        ["new", "old"].map(|out| fs::read(run.path().join(out).join("model.safetensors")).unwrap());
    let [new, old] = [new, old].map(|bytes| Bundle::parse(&bytes.into()).unwrap().tensors);
    assert!(new != old && new.keys().eq(["0", "1"]) && new["1"].shape == [129, 10]);
    assert!(
        run.shoal("export --from nowhere --out none")
            .unwrap_err()
            .contains("there is no checkpoint at nowhere")
    );

    let mut run = run.again("--name lost --resume-from nowhere -- shoal workload classify");
    run.fails_with("there is none at");
}
