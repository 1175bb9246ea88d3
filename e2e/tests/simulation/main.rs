//! The real membership machine and the real recovery rules, on a simulated network.
//!
//! Each seed is one schedule of crashes, delays, partitions, false expulsions, resizes, suspensions
//! and restarts of the control plane. `SHOAL_SCHEDULES=10000` runs that many.

mod cluster;
mod history;
mod worker;

#[test]
fn no_schedule_breaks_a_promise() {
    let count = std::env::var("SHOAL_SCHEDULES").map_or(300, |count| count.parse().unwrap());
    let (mut recoveries, mut rollbacks) = (0, 0);
    for seed in 0..count {
        let outcome = std::panic::catch_unwind(|| cluster::Cluster::new(seed).run());
        let (recovered, went_back) = outcome.unwrap_or_else(|_| panic!("seed {seed} failed"));
        (recoveries, rollbacks) = (recoveries + u64::from(recovered), rollbacks + went_back);
    }
    println!("{count} schedules, {recoveries} recoveries, {rollbacks} returns to a checkpoint");
    assert!(recoveries > count && rollbacks > 0, "the faults were too mild to show anything");
}
