use std::process::Command;

use rustix::process::Signal;
use serde_json::Value;
use shoal_e2e::local::{Run, send};
use shoal_e2e::{program, source};

fn classify(words: &str) -> Run {
    let (ours, its) = words.split_once("-- ").unwrap();
    Run::start(
        ours.split_whitespace()
            .chain(["--", "shoal", "workload", "classify"])
            .chain(its.split_whitespace()),
    )
}

fn model(run: &Run) -> String {
    run.log().split_once("; model ").unwrap().1[..8].into()
}

#[test]
fn the_example_learns_the_digits_and_status_shows_it() {
    let mut run = Run::start([source("examples/digits.yaml")]);
    let report = run.succeeds();
    assert!(
        report["metrics"]["accuracy"].as_f64().unwrap() >= 0.95 && report["step"] == 360,
        "{report:#}"
    );
    assert!(run.log().contains("[0] training on 4 workers from step 0"));
    let status = |words: &str| {
        let output =
            Command::new(program("shoal")).args(words.split(' ')).current_dir(run.path()).output();
        String::from_utf8(output.unwrap().stdout).unwrap()
    };
    assert_eq!(
        serde_json::from_str::<Value>(&status("status --local digits -o json")).unwrap(),
        report
    );
    assert!(status("status --local").contains("digits  Succeeded"));
}

#[test]
fn at_a_fixed_size_a_run_with_kills_gives_the_same_bits_as_one_without() {
    for transport in ["shm", "tcp"] {
        let mut calm = classify(&format!("-n 3 --transport {transport} -- --epochs 12"));
        let mut rough =
            classify(&format!("-n 3 --transport {transport} -- --epochs 12 --pause-ms 20"));
        for (pass, victim) in [(1, 0), (3, 2)] {
            rough.await_log(&format!("pass {pass} of"));
            send(rough.worker(victim), Signal::KILL);
        }
        calm.succeeds();
        assert_eq!(rough.succeeds()["restarts"], 2);
        assert_eq!(model(&rough), model(&calm));
    }
}

#[test]
fn across_sizes_the_loss_agrees_within_rounding() {
    let loss = |words| classify(words).succeeds()["metrics"]["loss"].as_f64().unwrap();
    let (one, six) = (
        loss("-n 1 -- --epochs 2"),
        loss("-n 3 --processes-per-pod 2 --transport tcp -- --epochs 2"),
    );
    assert!((one - six).abs() < 1e-3 * one, "{one} and {six}");
}

#[test]
fn a_bad_row_fails_the_job_with_its_line() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("a.csv"), "x,label\n1,a\n2,b\noops,a\n").unwrap();
    let mut run = Run::start_in(folder, "-n 2 -- shoal workload classify --data a.csv".split(' '));
    run.fails_with("cannot read a.csv: line 4, column \"x\": \"oops\" is not a number");
}
