use std::time::Duration;

use shoal_control::{Action, Outcome, Rule, Waiting};
use shoal_core::Reason;

use crate::sim::Sim;

fn rule(action: Action, codes: &[i32], reasons: &[Reason]) -> Rule {
    Rule { action, codes: codes.into(), reasons: reasons.into() }
}

/// `b` exits with `code`, which makes `a` exit with 1. Both start again if they may.
fn fail(sim: &mut Sim, code: i32) {
    sim.launch("a");
    sim.launch("b");
    sim.settle();
    sim.exit("b", code);
    sim.settle();
    sim.exit("a", 1);
    sim.settle();
}

#[test]
fn the_first_rule_that_matches_the_first_cause_decides() {
    let mut sim = Sim::gang(2, 2);
    sim.roster.max_restarts = 1;
    sim.roster.rules = vec![
        rule(Action::RestartForFree, &[42], &[]),
        rule(Action::Restart, &[], &[Reason::Killed]),
        rule(Action::Fail, &[], &[]),
    ];
    [42, 42, 42, 137, 42].into_iter().for_each(|code| fail(&mut sim, code));
    assert_eq!((sim.record.ledger.outcome, sim.record.ledger.restarts), (None, 5));
    fail(&mut sim, 3);
    assert_eq!(sim.record.ledger.outcome, Some(Outcome::Ruled(2)));
}

#[test]
fn deaths_that_follow_a_free_one_are_free_too() {
    let mut sim = Sim::elastic(3, 1);
    (sim.roster.max_restarts, sim.roster.rules) =
        (0, vec![rule(Action::RestartForFree, &[42], &[])]);
    for (pod, code) in [("a", 42), ("b", 1)] {
        sim.exit(pod, code);
        sim.settle();
    }
    assert_eq!((sim.record.ledger.outcome, sim.record.ledger.restarts), (None, 1));
}

#[test]
fn quick_failures_wait_twice_as_long_each_time_and_a_calm_spell_ends_that() {
    let mut sim = Sim::gang(2, 2);
    (sim.roster.max_restarts, sim.roster.backoff_seconds) = (99, (2, 5));
    for (calm, pause) in [(0, 0), (0, 2), (0, 4), (0, 5), (0, 5), (40, 0), (0, 2)] {
        sim.wait(Duration::from_secs(calm));
        fail(&mut sim, 1);
        if pause > 0 {
            sim.wait(Duration::from_millis(u64::from(pause) * 1000 - 200));
            assert_eq!(
                (&sim.orders().gang, sim.machine.view().waiting),
                (&None, Some(Waiting::Backoff(pause)))
            );
            sim.wait(Duration::from_millis(300));
        }
        assert!(sim.orders().gang.is_some() && !sim.orders().paused);
    }
}

#[test]
fn a_worker_that_had_made_steps_starts_again_at_once() {
    let mut sim = Sim::elastic(2, 1);
    sim.roster.backoff_seconds = (1, 60);
    for step in 11..15 {
        sim.exit("b", 137);
        sim.settle();
        assert!(!sim.orders().paused);
        sim.restart("b");
        sim.start(step - 1);
        sim.reach(step);
    }
}

#[test]
fn a_deadline_or_a_rule_fails_the_job_only_after_a_checkpoint() {
    for outcome in [Outcome::Expired, Outcome::Ruled(0)] {
        let mut sim = Sim::elastic(2, 1);
        (sim.roster.has_storage, sim.roster.rules) = (true, vec![rule(Action::Fail, &[], &[])]);
        match outcome {
            Outcome::Expired => sim.roster.expired = true,
            _ => sim.exit("b", 1),
        }
        sim.start(10);
        assert_eq!(
            (sim.record.ledger.outcome, sim.machine.view().waiting),
            (None, Some(Waiting::Checkpoint))
        );
        sim.status("a").saving.tried = sim.epoch();
        sim.settle();
        assert_eq!(sim.record.ledger.outcome, Some(outcome));
    }
}

#[test]
fn preempted_pods_go_once_they_have_saved_and_not_before() {
    let mut sim = Sim::elastic(2, 2);
    sim.roster.has_storage = true;
    (sim.facts("a").leaving, sim.facts("b").leaving) = (true, true);
    sim.start(10);
    assert_eq!(sim.dismissed(), "");
    sim.status("a").saving.rested = sim.epoch();
    sim.settle();
    assert_eq!(sim.dismissed(), "ab");
}
