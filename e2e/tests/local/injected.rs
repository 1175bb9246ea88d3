//! Deaths at chosen calls, through `SHOAL_FAULTS`.

use std::process::Command;

use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};
use rustix::process::Signal;
use serde_json::{Value, json};
use shoal_e2e::cluster::output;
use shoal_e2e::local::{Run, send};
use shoal_e2e::program;

use crate::recovery::{TRANSPORTS, most_repeated, started_once};

fn probe(faults: &str, workers: Value, words: &str) -> (Run, Value) {
    let policy = json!({"maxRestarts": 100, "heartbeatTimeoutSeconds": 60});
    let mut run = Run::probe(
        json!({"env": {"SHOAL_FAULTS": faults}, "workers": workers, "failurePolicy": policy}),
        words,
    );
    let report = run.succeeds();
    assert!(!run.log().contains("wrong state"), "{faults}");
    (run, report)
}

fn struck(run: &Run, name: &str) -> usize {
    let files = std::fs::read_dir(run.path().join(".shoal").join(name).join("latest")).unwrap();
    files.flatten().filter(|file| file.file_name().to_string_lossy().starts_with("fault-")).count()
}

/// A step with per-rank checkpoints makes six calls.
#[test]
fn a_death_before_any_call_of_a_step_costs_at_most_that_step() {
    for (transport, rank) in TRANSPORTS.into_iter().flat_map(|words| [(words, 0), (words, 2)]) {
        let faults: Vec<_> =
            (1..=6).map(|call| format!("rank={rank},step={},call={call}", 5 * call)).collect();
        let words = format!("{transport} -- --steps 40 --step-ms 0 --locals");
        let (run, report) = probe(&faults.join(";"), json!({"replicas": 3}), &words);
        assert!(
            started_once(&run)
                && struck(&run, "probe") == 6
                && report["lostSteps"].as_u64() <= Some(6)
        );
        let own = run.log().matches("has its own state, 0 steps old").count();
        assert!(own >= 18 && own == run.log().matches("own").count(), "{}", run.log());
    }
}

/// Rank 1 dies, a standby comes in with epoch 2, and another rank dies as that opens: the donor,
/// the newcomer or a bystander.
#[test]
fn a_death_before_any_call_of_a_recovery_loses_nothing_more() {
    for (call, rank) in (1..=6).flat_map(|call| (0..3).map(move |rank| (call, rank))) {
        let faults = format!("rank=1,step=30,call=1;rank={rank},epoch=2,call={call}");
        let words = format!("{} -- --steps 35 --locals", TRANSPORTS[(call + rank) % 2]);
        let (run, _) =
            probe(&faults, json!({"replicas": 3, "minReplicas": 2, "standbys": 1}), &words);
        assert!(
            started_once(&run) && most_repeated(&run) <= 1 && struck(&run, "probe") >= 1,
            "{faults}"
        );
    }
}

#[test]
fn when_everyone_dies_the_job_goes_back_to_its_durable_checkpoint() {
    // The first death leaves too few, so the survivors save step 9.
    let (run, report) = probe("rank=1,step=10", json!({"replicas": 2}), "-- --steps 10");
    assert_eq!(report["lastCheckpoint"]["step"], 10);
    let job = std::fs::read_to_string(run.path().join("job.json")).unwrap();
    let job = job
        .replace("rank=1,step=10", "rank=1,step=10;rank=all,step=15")
        .replace("\"10\"", "\"20\"");
    std::fs::write(run.path().join("job.json"), job).unwrap();
    let mut run = run.again("job.json --resume");
    let report = run.succeeds();
    assert!(run.steps().iter().all(|step| step.number > 10) && report["step"] == 20, "{report}");
}

fn course(flags: &str, faults: &str, pause_ms: u32) -> Run {
    let command = [
        "--".into(),
        "env".into(),
        format!("SHOAL_FAULTS={faults}"),
        program("shoal-course").display().to_string(),
        pause_ms.to_string(),
    ];
    Run::start(format!("--max-restarts 1000 {flags}").split(' ').map(String::from).chain(command))
}

#[track_caller]
fn ends_like_a_calm_run(run: &mut Run) {
    let calm = output(&mut Command::new(program("shoal-course")), "").unwrap();
    run.wait();
    let log = run.log();
    let mut results = log.lines().filter_map(|line| Some(&line[line.find("result")?..])).peekable();
    assert!(results.peek().is_some() && results.all(|line| line == calm.trim()), "{calm}{log}");
    assert!(!log.contains("Error"), "{log}");
}

/// A step's calls run from the last one's barrier, so they include an evaluation or a loop's end.
#[test]
fn a_trainers_result_survives_a_death_before_any_call() {
    let shapes =
        ["-n 3", "-n 3 --min 1 --transport tcp", "-n 3 --standbys 2", "-n 2 --min 1 --standbys 1"];
    for (shape, rank) in shapes.into_iter().flat_map(|shape| [(shape, 0), (shape, 1)]) {
        let in_loops = (1..=5)
            .map(|call| (4 * call - 1, call))
            .chain((1..=9).map(|call| (36 + 4 * call + 1, call)));
        let at_ends = [
            (1, 2 + 3 * rank),
            (21, 3 + 4 * rank),
            (37, 2 + 4 * rank),
            (57, 5 + rank),
            (77, 6 + 3 * rank),
        ];
        let faults: Vec<_> = in_loops
            .chain(at_ends)
            .map(|(step, call)| format!("rank={rank},step={step},call={call}"))
            .collect();
        let mut run = course(shape, &faults.join(";"), 2);
        ends_like_a_calm_run(&mut run);
        run.succeeds();
        assert!(struck(&run, "job") >= 10, "{shape}: {}", struck(&run, "job"));
    }
}

#[test]
fn a_trainers_result_survives_deaths_at_random_moments() {
    for (transport, seed) in TRANSPORTS.into_iter().cycle().zip(0..4) {
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        let mut run = course(&format!("-n 3 --min 1 --standbys 1 {transport}"), "", 15);
        run.await_status("the first step", |status| status["step"].as_u64() > Some(0));
        let keeper = run.worker(1);
        for _ in 0..40 {
            std::thread::sleep(std::time::Duration::from_millis(random.random_range(0..30)));
            let mut victims = run.processes();
            victims.retain(|process| {
                process.env.contains_key("SHOAL_WORKER") && process.pid != keeper
            });
            if !victims.is_empty() {
                send(victims[random.random_range(0..victims.len())].pid, Signal::KILL);
            }
        }
        ends_like_a_calm_run(&mut run);
    }
}
