use std::time::Duration;

use shoal_control::{Record, Waiting};
use shoal_core::Epoch;

use crate::sim::{Sim, TIMEOUT};

const MOMENT: Duration = Duration::from_millis(100);

fn silence(sim: &mut Sim, pods: &str) {
    sim.silent = pods.chars().map(String::from).collect();
}

#[test]
fn silence_expels_at_the_timeout_and_spends_no_restart() {
    let mut sim = Sim::elastic(4, 2);
    silence(&mut sim, "cd");
    sim.wait(TIMEOUT - MOMENT);
    assert_eq!((sim.members(), sim.machine.deadline()), ("abcd".into(), Some(sim.now + MOMENT)));
    sim.wait(MOMENT);
    assert_eq!(
        (sim.members(), sim.epoch(), sim.record.ledger.restarts),
        ("ab".into(), Epoch(2), 0)
    );
    silence(&mut sim, "");
    sim.settle();
    assert_eq!(sim.members(), "ab", "the expelled stay fenced");
}

#[test]
fn a_closed_stream_alone_aborts_nothing() {
    let mut sim = Sim::elastic(3, 2);
    sim.hang_up("a");
    sim.wait(TIMEOUT / 2);
    silence(&mut sim, "");
    sim.wait(TIMEOUT);
    assert!(sim.is_live(1) && sim.epoch() == Epoch(1));
}

#[test]
fn losing_most_heartbeats_at_once_buys_them_another_timeout() {
    let mut sim = Sim::elastic(4, 1);
    silence(&mut sim, "bcd");
    sim.wait(2 * TIMEOUT - MOMENT);
    assert_eq!(
        (sim.members(), sim.machine.view().waiting),
        ("abcd".into(), Some(Waiting::Heartbeats))
    );
    sim.wait(MOMENT);
    assert_eq!(sim.members(), "a");
}

#[test]
fn a_control_plane_that_hears_nobody_expels_nobody_unless_kubernetes_agrees() {
    let mut sim = Sim::elastic(3, 1);
    silence(&mut sim, "abc");
    sim.wait(20 * TIMEOUT);
    silence(&mut sim, "bc");
    sim.wait(TIMEOUT - 2 * MOMENT);
    assert_eq!(sim.dismissed(), "", "the first to return starts the others' timeout");
    sim.facts("c").doubted = true;
    sim.settle();
    assert_eq!(sim.dismissed(), "c");
}

#[test]
fn a_stalled_control_plane_listens_again_first() {
    let mut sim = Sim::elastic(3, 2);
    silence(&mut sim, "c");
    sim.now += 3 * TIMEOUT;
    sim.settle();
    sim.wait(TIMEOUT - MOMENT);
    assert_eq!(sim.members(), "abc");
    sim.wait(MOMENT);
    assert_eq!(sim.members(), "ab");
}

#[test]
fn a_new_control_plane_changes_nothing_while_its_pods_come_back() {
    let mut sim = Sim::elastic(3, 2);
    let writes = sim.writes;
    sim.reboot(sim.record.clone());
    for (away, time) in [("abc", 3 * TIMEOUT), ("c", TIMEOUT / 2), ("", 2 * TIMEOUT)] {
        silence(&mut sim, away);
        sim.wait(time);
    }
    assert_eq!((sim.writes, sim.machine.view().step), (writes, 10));
}

#[test]
fn a_pod_that_died_while_the_control_plane_was_away_is_expelled() {
    let mut sim = Sim::elastic(3, 2);
    sim.reboot(sim.record.clone());
    silence(&mut sim, "c");
    sim.wait(TIMEOUT + MOMENT);
    assert_eq!(sim.members(), "ab");
}

#[test]
fn after_losing_its_store_it_goes_on_from_the_newest_orders_that_any_pod_has() {
    let mut sim = Sim::elastic(3, 2);
    let stale = sim.orders().clone();
    sim.exit("c", 1);
    sim.start(10);
    sim.restart("c");
    sim.start(10);
    let newest = sim.orders().clone();
    sim.roster.restarts = 1;
    sim.reboot(Record::default());
    sim.machine.hear_remembered(stale);
    silence(&mut sim, "bc");
    sim.wait(TIMEOUT / 2);
    sim.machine.hear_remembered(newest.clone());
    silence(&mut sim, "");
    sim.settle();
    assert_eq!((&sim.orders().membership, sim.record.ledger.restarts), (&newest.membership, 1));
    sim.exit("a", 1);
    sim.settle();
    assert_eq!(sim.epoch(), newest.membership.epoch.next());
}
