use shoal_control::{Outcome, Waiting};
use shoal_core::Epoch;

use crate::sim::{Sim, TIMEOUT};

#[test]
fn healthy_steps_write_nothing() {
    let mut sim = Sim::elastic(3, 2);
    let writes = sim.writes;
    (11..100).for_each(|step| sim.reach(step));
    sim.wait(3 * TIMEOUT);
    assert_eq!((sim.writes, sim.machine.view().step, sim.machine.view().ready), (writes, 99, 3));
}

#[test]
fn two_deaths_share_one_epoch_one_write_and_one_restart() {
    let mut sim = Sim::elastic(4, 2);
    let writes = sim.writes;
    sim.exit("a", 1);
    sim.exit("c", 1);
    sim.settle();
    assert_eq!((sim.members(), sim.epoch(), sim.is_live(1)), ("bd".into(), Epoch(2), false));
    assert_eq!((sim.writes, sim.record.ledger.restarts), (writes + 1, 1));
}

#[test]
fn deaths_count_once_though_word_of_earlier_steps_comes_between_them() {
    let mut sim = Sim::elastic(3, 3);
    sim.exit("a", 1);
    sim.settle();
    sim.status("c").step = 15;
    sim.settle();
    sim.exit("b", 1);
    sim.settle();
    assert_eq!(sim.record.ledger.restarts, 1);
}

#[test]
fn deaths_count_once_though_a_survivor_makes_the_step_in_flight_final_between_them() {
    let mut sim = Sim::elastic(3, 3);
    sim.roster.has_storage = true;
    sim.exit("a", 1);
    sim.worker("b").joined = false;
    sim.start(11);
    assert_eq!((sim.members(), sim.record.ledger.step), ("c".into(), 11));
    sim.exit("b", 1);
    sim.settle();
    assert_eq!(sim.record.ledger.restarts, 1);
}

#[test]
fn an_epoch_starts_only_when_all_its_members_hold_its_state() {
    let mut sim = Sim::elastic(3, 2);
    sim.exit("c", 1);
    sim.settle();
    sim.sync("a", 10);
    sim.wait(10 * TIMEOUT); // Loading the state has no time limit.
    assert_eq!(sim.orders().membership.started, Epoch(1));
    sim.sync("b", 10);
    sim.settle();
    assert_eq!((sim.orders().membership.started, sim.record.ledger.recoveries), (Epoch(2), 1));
}

#[test]
fn a_death_during_recovery_starts_it_over() {
    let mut sim = Sim::elastic(3, 1);
    sim.exit("c", 1);
    sim.settle();
    sim.sync("a", 10);
    sim.sync("b", 10);
    sim.exit("b", 1);
    sim.settle();
    assert_eq!(
        (sim.members(), sim.epoch(), sim.orders().membership.started),
        ("a".into(), Epoch(3), Epoch(1))
    );
}

#[test]
fn below_the_minimum_survivors_wait_for_a_replacement() {
    let mut sim = Sim::elastic(2, 2);
    sim.exit("a", 1);
    sim.wait(10 * TIMEOUT);
    assert_eq!(
        (sim.members(), sim.machine.view().waiting),
        ("".into(), Some(Waiting::Workers { have: 1, need: 2 }))
    );
    sim.restart("a");
    assert_eq!(sim.members(), "ab");
}

#[test]
fn joining_and_leaving_abort_nothing() {
    let mut sim = Sim::elastic(2, 2);
    sim.roster.replicas = 3;
    sim.add_pod("c", 2);
    sim.restart("c");
    assert_eq!((sim.members(), sim.is_live(1)), ("abc".into(), true));
    sim.start(11);
    sim.facts("a").leaving = true;
    sim.settle();
    assert_eq!((sim.members(), sim.is_live(2), sim.dismissed()), ("bc".into(), true, "a".into()));
    sim.exit("a", 0);
    sim.start(12);
    assert_eq!(
        (sim.record.ledger.restarts, sim.record.ledger.recoveries, sim.record.ledger.lost_steps),
        (0, 0, 0)
    );
}

#[test]
fn a_leaver_that_dies_in_its_last_step_aborts_that_step() {
    let mut sim = Sim::elastic(3, 2);
    sim.facts("a").leaving = true;
    sim.settle();
    sim.silent.insert("a".into());
    sim.wait(TIMEOUT);
    assert_eq!((sim.is_live(1), sim.is_live(2)), (false, true));
}

#[test]
fn the_only_holder_stays_until_it_has_handed_over() {
    let mut sim = Sim::elastic(1, 1);
    sim.facts("a").leaving = true;
    sim.add_pod("b", 0);
    sim.restart("b");
    assert_eq!((sim.members(), sim.dismissed()), ("ab".into(), "".into()));
    sim.start(11);
    assert_eq!((sim.members(), sim.dismissed()), ("b".into(), "a".into()));
}

#[test]
fn newcomers_do_not_start_again_while_a_holder_may_come_back() {
    let mut sim = Sim::elastic(2, 1);
    sim.hang_up("a");
    sim.exit("b", 1);
    sim.settle();
    sim.restart("b");
    sim.wait(4 * TIMEOUT);
    assert_eq!((sim.members(), sim.machine.view().waiting), ("".into(), Some(Waiting::Donor)));
    sim.silent.clear();
    sim.settle();
    assert_eq!(sim.members(), "ab");
}

#[test]
fn a_broken_link_is_repaired_once_and_then_one_end_is_expelled() {
    let mut sim = Sim::elastic(3, 2);
    sim.accuse("a", Epoch(1), "b");
    sim.start(10);
    assert_eq!((sim.members(), sim.orders().membership.links_from), ("abc".into(), Epoch(2)));
    sim.accuse("b", Epoch(2), "a");
    sim.settle();
    assert_eq!(
        (sim.members(), sim.dismissed(), sim.record.ledger.restarts),
        ("ac".into(), "b".into(), 0)
    );
}

#[test]
fn closures_caused_by_an_abort_accuse_nobody() {
    let mut sim = Sim::elastic(3, 2);
    sim.exit("c", 1);
    sim.settle();
    sim.accuse("a", Epoch(1), "b");
    sim.start(10);
    assert_eq!(sim.epoch(), Epoch(2));
    sim.accuse("a", Epoch(2), "b");
    sim.settle();
    assert_eq!((sim.members(), sim.dismissed()), ("ab".into(), "".into()));
}

#[test]
fn an_accused_worker_must_answer_before_it_is_in_another_epoch() {
    let mut sim = Sim::elastic(3, 2);
    sim.silent.insert("b".into());
    sim.accuse("a", Epoch(1), "b");
    sim.settle();
    assert_eq!((sim.epoch(), sim.is_live(1)), (Epoch(1), false));
    sim.hang_up("b");
    sim.settle();
    assert_eq!((sim.members(), sim.orders().membership.links_from), ("ac".into(), Epoch::NONE));
}

#[test]
fn progress_clears_the_count_of_failures() {
    let mut sim = Sim::elastic(2, 1);
    for step in 11..30 {
        sim.exit("b", 1);
        sim.settle();
        sim.restart("b");
        sim.start(step - 1);
        sim.reach(step);
    }
    assert_eq!((sim.orders().ended, sim.record.ledger.restarts), (false, 19));
}

#[test]
fn starting_again_and_dying_at_the_same_step_is_no_progress() {
    let mut sim = Sim::elastic(2, 1);
    for _ in 0..3 {
        for pod in ["a", "b"] {
            sim.exit(pod, 1);
            sim.settle();
        }
        sim.restart("a");
        sim.restart("b");
        sim.start(0);
        sim.reach(10);
    }
    assert_eq!(
        (sim.orders().ended, sim.record.ledger.restarts, sim.record.ledger.lost_steps),
        (false, 3, 30)
    );
    sim.exit("a", 1);
    sim.settle();
    assert_eq!(sim.record.ledger.outcome, Some(Outcome::OutOfRestarts));
    assert_eq!(sim.record.ledger.last_failure.unwrap().step, 10);
}

#[test]
fn the_end_is_recorded_before_the_exits_decide_the_outcome() {
    for (code, outcome) in [(0, Outcome::Succeeded), (1, Outcome::Fatal)] {
        let mut sim = Sim::elastic(2, 2);
        sim.status("b").finished = true;
        sim.settle();
        sim.exit("b", 0);
        sim.settle();
        assert!(sim.orders().membership.finished && !sim.orders().ended);
        sim.exit("a", code);
        sim.settle();
        assert_eq!(sim.record.ledger.outcome, Some(outcome));
    }
}

#[test]
fn a_death_that_is_reported_only_after_the_survivors_have_finished_fails_nothing() {
    let mut sim = Sim::elastic(2, 1);
    sim.worker("b").joined = false;
    sim.start(10);
    sim.status("a").finished = true;
    sim.exit("b", 1);
    sim.exit("a", 0);
    sim.settle();
    assert_eq!(sim.record.ledger.outcome, Some(Outcome::Succeeded));
}

#[test]
fn the_lowest_rank_sets_a_metric_and_nan_is_left_out() {
    let mut sim = Sim::elastic(2, 2);
    sim.status("a").metrics = [("loss".into(), 1.0), ("bad".into(), f64::NAN)].into();
    sim.status("b").metrics = [("loss".into(), 2.0), ("own".into(), 3.0)].into();
    sim.settle();
    assert_eq!(sim.machine.view().metrics, [("loss".into(), 1.0), ("own".into(), 3.0)].into());
}

#[test]
fn a_new_control_plane_waits_for_a_holder_that_is_in_no_epoch() {
    let mut sim = Sim::elastic(2, 2);
    sim.exit("b", 1);
    sim.settle();
    sim.silent.insert("a".into());
    sim.reboot(sim.record.clone());
    sim.add_pod("c", 2);
    ["b", "c"].iter().for_each(|pod| sim.restart(pod));
    sim.wait(3 * TIMEOUT);
    assert_eq!(sim.members(), "");
    sim.silent.clear();
    sim.settle();
    assert_eq!(sim.members(), "ab");
}

#[test]
fn without_storage_a_suspended_job_keeps_the_pods_that_hold_its_state() {
    let mut sim = Sim::elastic(2, 2);
    sim.roster.suspended = true;
    sim.wait(TIMEOUT);
    assert_eq!((sim.dismissed(), sim.machine.view().waiting), ("".into(), Some(Waiting::Resume)));
    let mut sim = Sim::gang(2, 2);
    sim.roster.suspended = true;
    sim.settle();
    assert_eq!(sim.dismissed(), "ab");
}

#[test]
fn goodput_is_the_share_of_the_time_spent_on_steps_that_were_kept() {
    let mut sim = Sim::elastic(2, 1);
    sim.status("a").useful = 2 * TIMEOUT;
    sim.hang_up("b");
    sim.wait(TIMEOUT);
    sim.start(10);
    assert_eq!(sim.machine.view().goodput, Some(2.0 / 3.0));
    // With the last worker goes all the work.
    sim.exit("a", 1);
    sim.settle();
    sim.restart("a");
    sim.start(0);
    sim.status("a").useful = TIMEOUT;
    sim.reach(5);
    assert_eq!(sim.machine.view().goodput, Some(1.0 / 4.0));
}
