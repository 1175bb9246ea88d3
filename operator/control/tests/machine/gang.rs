use shoal_control::{Crash, Outcome, Waiting};

use crate::sim::{Sim, TIMEOUT};

#[test]
fn nothing_starts_until_all_pods_are_there() {
    let mut sim = Sim::new(2, 2);
    sim.add_pod("b", 1);
    sim.wait(3 * TIMEOUT);
    assert_eq!(sim.machine.view().waiting, Some(Waiting::Workers { have: 1, need: 2 }));
    sim.add_pod("a", 0);
    sim.settle();
    assert_eq!(sim.orders().gang.as_ref().unwrap().master, sim.reports["a"].spare_address);
}

#[test]
fn a_job_starts_at_its_minimum_after_waiting_for_the_rest() {
    let mut sim = Sim::new(3, 2);
    sim.add_pod("a", 0);
    sim.add_pod("b", 1);
    sim.wait(TIMEOUT / 2);
    assert_eq!(sim.orders().launches, 0);
    sim.wait(TIMEOUT);
    sim.add_pod("c", 2);
    sim.settle();
    assert_eq!((sim.orders().launches, sim.orders().gang.as_ref().unwrap().pods.len()), (1, 3));
}

#[test]
fn a_failure_restarts_everyone_once_the_old_processes_have_stopped() {
    let mut sim = Sim::gang(2, 2);
    sim.exit("b", 1);
    sim.settle();
    assert_eq!(
        (sim.orders().gang.is_some(), sim.machine.view().waiting),
        (false, Some(Waiting::Stopping))
    );
    sim.exit("a", 1);
    sim.settle();
    assert_eq!((sim.orders().launches, sim.record.ledger.restarts), (2, 1));
    assert_eq!(
        sim.record.ledger.last_failure.as_ref().unwrap().pod,
        "b",
        "the first cause is kept"
    );
}

#[test]
fn it_succeeds_only_when_every_process_has() {
    let mut sim = Sim::gang(2, 2);
    sim.exit("a", 0);
    sim.wait(TIMEOUT);
    assert!(!sim.orders().ended);
    sim.exit("b", 0);
    sim.settle();
    assert_eq!(sim.record.ledger.outcome, Some(Outcome::Succeeded));
}

#[test]
fn a_missing_program_fails_the_job_at_once() {
    let mut sim = Sim::gang(2, 2);
    sim.exit("a", 127);
    sim.settle();
    assert_eq!((sim.record.ledger.outcome, sim.record.ledger.restarts), (Some(Outcome::Fatal), 0));
}

#[test]
fn failures_that_follow_a_vanished_pod_are_free() {
    let mut sim = Sim::gang(2, 2);
    sim.hang_up("b");
    sim.exit("a", 1);
    sim.settle();
    sim.remove_pod("b");
    sim.add_pod("c", 1);
    sim.settle();
    assert_eq!((sim.orders().launches, sim.record.ledger.restarts), (2, 0));
}

#[test]
fn pods_that_crash_again_and_again_reach_the_limit() {
    let mut sim = Sim::new(2, 2);
    for generation in 0..4 {
        assert_eq!((sim.record.ledger.restarts, sim.orders().ended), (generation, false));
        let names = [0, 1].map(|index| format!("{generation}-{index}"));
        names.iter().zip(0..).for_each(|(name, index)| sim.add_pod(name, index));
        sim.settle();
        for name in &names {
            sim.hang_up(name);
            sim.facts(name).crash =
                Some(Crash { reason: "ran out of memory".into(), ..Crash::default() });
            sim.settle();
        }
        names.iter().for_each(|name| sim.remove_pod(name));
    }
    assert_eq!(sim.record.ledger.outcome, Some(Outcome::OutOfRestarts));
}

#[test]
fn a_resize_restarts_everyone_at_the_new_size_for_free() {
    let mut sim = Sim::gang(2, 1);
    sim.roster.replicas = 1;
    sim.facts("b").leaving = true;
    sim.settle();
    sim.stop("a");
    sim.settle();
    assert!(sim.orders().gang.is_none(), "the leaver is still running");
    sim.stop("b");
    sim.settle();
    assert_eq!(
        (sim.orders().launches, sim.orders().replicas, sim.record.ledger.restarts),
        (2, 1, 0)
    );
}
