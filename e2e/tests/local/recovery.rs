//! The probe checks its own state after every recovery, so success means that no sample was lost
//! or counted twice.

use std::collections::BTreeMap;
use std::net::{Shutdown, TcpStream};

use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};
use rustix::process::{PidfdFlags, PidfdGetfdFlags, Signal, pidfd_getfd, pidfd_open};
use serde_json::json;
use shoal_e2e::local::{Run, send};
use shoal_e2e::until;

pub const TRANSPORTS: [&str; 2] = ["--transport shm", "--transport tcp"];

pub fn running(replicas: u32, min: u32, words: &str) -> Run {
    let policy = json!({"heartbeatTimeoutSeconds": 3});
    let run = Run::probe(
        json!({"workers": {"replicas": replicas, "minReplicas": min}, "failurePolicy": policy}),
        words,
    );
    run.await_steps(replicas);
    run
}

/// The most steps that any one process did more than once.
pub fn most_repeated(run: &Run) -> usize {
    let mut by_process = BTreeMap::<_, Vec<_>>::new();
    run.steps().iter().for_each(|step| by_process.entry(step.pid).or_default().push(step.number));
    let repeats = |steps: &Vec<u64>| {
        steps.windows(2).map(|pair| (pair[0] + 1).saturating_sub(pair[1]) as usize).sum()
    };
    by_process.values().map(repeats).max().unwrap()
}

pub fn started_once(run: &Run) -> bool {
    let steps = run.steps();
    let late = steps.iter().position(|step| step.number > 3).unwrap();
    // Lines of different pods may pass each other, so the first step is told by its size.
    steps.iter().filter(|step| step.number == 1).count() == steps[late].size as usize
}

#[test]
fn killing_any_rank_costs_at_most_one_step() {
    for (transport, victim) in
        TRANSPORTS.into_iter().flat_map(|words| (0..3).map(move |rank| (words, rank)))
    {
        let mut run = running(3, 2, transport);
        kill_and_await_return(&run, &[victim], 3);
        let report = run.finish();
        assert!(
            most_repeated(&run) <= 1
                && started_once(&run)
                && report["lostSteps"].as_u64() <= Some(1),
            "{report}"
        );
        assert_eq!((&report["restarts"], &report["recoveries"]), (&json!(1), &json!(1)));
    }
}

pub fn kill_and_await_return(run: &Run, victims: &[u32], size: u32) {
    let pids: Vec<_> = victims.iter().map(|&index| run.worker(index)).collect();
    pids.iter().for_each(|&pid| send(pid, Signal::KILL));
    await_return(run, victims.iter().copied().zip(pids), size);
}

fn await_return(run: &Run, gone: impl IntoIterator<Item = (u32, rustix::process::Pid)>, size: u32) {
    for (index, old) in gone {
        until("a replacement's step", || {
            let new = run.worker(index);
            new != old && run.steps().iter().any(|step| step.pid == new.as_raw_pid())
        });
    }
    run.await_steps(size);
}

#[test]
fn survivors_below_the_minimum_keep_their_state_for_the_replacements() {
    for transport in TRANSPORTS {
        let mut run = running(3, 3, transport);
        // Or else a replacement might make steps between the two kills.
        send(run.worker(1), Signal::STOP);
        kill_and_await_return(&run, &[0, 1], 3);
        assert_eq!(run.finish()["restarts"], 1, "deaths at the same time count once");
        assert!(started_once(&run) && run.steps().iter().all(|step| step.size == 3));
    }
}

#[test]
fn with_no_donor_the_job_starts_again() {
    let mut run = running(2, 2, "");
    // Or else the second might save the state in the instant that it outlives the first.
    (0..2).for_each(|index| send(run.worker(index), Signal::STOP));
    kill_and_await_return(&run, &[0, 1], 2);
    run.finish();
    assert!(!started_once(&run));
}

#[test]
fn a_frozen_worker_is_restarted_and_a_frozen_or_killed_pod_replaced() {
    for (signal, whole_pod, reason, restarts) in [
        (Signal::STOP, false, "was frozen for 3 s", 1),
        (Signal::STOP, true, "sent no heartbeat for 3 s", 0),
        (Signal::KILL, true, "was killed by signal 9 (SIGKILL)", 1),
    ] {
        let mut run = running(3, 2, "");
        let worker = run.worker(0);
        if whole_pod {
            send(run.agent(0), signal);
        }
        send(worker, signal);
        await_return(&run, [(0, worker)], 3);
        let report = run.finish();
        assert_eq!(
            (&report["lastFailure"]["reason"], &report["restarts"]),
            (&json!(reason), &json!(restarts))
        );
        assert!(most_repeated(&run) <= 1 && started_once(&run));
    }
}

#[test]
fn a_terminated_pod_costs_no_step_even_if_it_is_the_only_one() {
    for (replicas, min) in [(3, 2), (2, 2), (1, 1)] {
        let mut run = running(replicas, min, "--transport tcp");
        let worker = run.worker(0);
        send(run.agent(0), Signal::TERM);
        until("the leaver to go", || run.processes().iter().all(|process| process.pid != worker));
        await_return(&run, [(0, worker)], replicas);
        let report = run.finish();
        assert!(
            most_repeated(&run) == 0
                && run.steps().iter().filter(|step| step.number == 1).count() == replicas as usize
        );
        assert_eq!((&report["restarts"], &report["lostSteps"]), (&json!(0), &json!(0)));
    }
}

#[test]
fn healthy_steps_go_on_without_the_control_plane_and_nobody_is_expelled_for_it() {
    let mut run = running(2, 2, "");
    // The log stands still meanwhile, so steps are counted by the worker's writes.
    let (agent, worker) = (run.agent(0), run.worker(0));
    let written = |pid: rustix::process::Pid| {
        let io = std::fs::read_to_string(format!("/proc/{}/io", pid.as_raw_pid())).unwrap();
        io.lines().find_map(|line| line.strip_prefix("syscw: ")?.parse::<u64>().ok()).unwrap()
    };
    send(run.pid(), Signal::STOP);
    let before = written(worker);
    until("steps for longer than the timeout", || written(worker) > before + 700);
    send(run.pid(), Signal::CONT);
    run.await_steps(2);
    assert_eq!((run.agent(0), run.worker(0)), (agent, worker));
    assert_eq!(run.finish()["recoveries"], 0);
}

#[test]
fn a_connection_that_breaks_between_live_workers_is_made_again() {
    let mut run = running(2, 2, "--transport tcp");
    let worker = run.worker(0);
    let handle = pidfd_open(worker, PidfdFlags::empty()).unwrap();
    let descriptors =
        (3..64).filter_map(|fd| pidfd_getfd(&handle, fd, PidfdGetfdFlags::empty()).ok());
    let link = descriptors.map(TcpStream::from).find(|socket| socket.peer_addr().is_ok());
    link.unwrap().shutdown(Shutdown::Both).unwrap();
    // The break may fall in a checkpoint, and then no step is lost to show for it.
    let shown = run.path().join(".shoal/probe/latest/job.json");
    until("a recovery", || std::fs::read_to_string(&shown).unwrap().contains(r#""recoveries": 1"#));
    run.await_steps(2);
    assert_eq!(run.worker(0), worker);
    let report = run.finish();
    assert_eq!((&report["recoveries"], &report["restarts"]), (&json!(1), &json!(0)));
}

/// Large buffers and no pause, so that kills land inside collectives and state transfers.
#[test]
fn kills_at_random_moments_lose_no_sample() {
    for (transport, seed) in TRANSPORTS.into_iter().zip(0..) {
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        let workers = json!({"replicas": 3, "minReplicas": 1, "processesPerPod": 2});
        let spec = json!({"workers": workers, "failurePolicy": {"maxRestarts": 1000}});
        let mut run = Run::probe(spec, &format!("{transport} -- --step-ms 0 --len 100000"));
        run.await_steps(6);
        let keeper = run.worker(1);
        for _ in 0..40 {
            let lines = run.steps().len() + random.random_range(0..4);
            until("more steps", || run.steps().len() >= lines);
            let mut victims = run.processes();
            victims.retain(|process| {
                process.env.contains_key("SHOAL_WORKER") && process.pid != keeper
            });
            if !victims.is_empty() {
                send(victims[random.random_range(0..victims.len())].pid, Signal::KILL);
            }
        }
        until("every worker to be back", || {
            let steps = run.steps();
            let live: Vec<_> =
                run.processes().iter().map(|process| process.pid.as_raw_pid()).collect();
            let recent: std::collections::BTreeSet<_> =
                steps.iter().rev().take(60).map(|step| step.pid).collect();
            recent.len() == 6 && recent.iter().all(|pid| live.contains(pid))
        });
        run.finish();
        assert!(!run.log().contains("wrong state") && started_once(&run));
    }
}
