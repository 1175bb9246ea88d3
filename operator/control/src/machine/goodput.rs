//! Goodput: the share of the time that went into steps that were kept.
//!
//! Workers time their own epoch, up to its last final step. The rest of the time until the next
//! epoch starts is waste, a frozen worker's timeout included.

use std::time::Duration;

use super::{Draft, Machine};
use crate::TimeSpent;

impl Machine {
    pub(super) fn goodput(&self) -> Option<f64> {
        let membership = &self.record.orders.membership;
        let is_stalled = !membership.is_live(membership.started) || membership.resting;
        let time = self.time_spent(is_stalled && !membership.finished);
        let total = time.useful_seconds + time.wasted_seconds;
        (time.steps > 0 && total > 0.0).then(|| time.useful_seconds / total)
    }

    /// The ledger's figures, and the last started epoch's on top. Unless that epoch `is_over`, the
    /// time since its last known step may yet prove useful.
    fn time_spent(&self, is_over: bool) -> TimeSpent {
        let mut time = self.record.ledger.time;
        let Some(from_step) = time.from_step.take() else { return time };
        let lasted = self.started_at.filter(|_| is_over).map(|at| self.now().duration_since(at));
        time.useful_seconds += self.useful.as_secs_f64();
        time.wasted_seconds += lasted.unwrap_or_default().saturating_sub(self.useful).as_secs_f64();
        time.steps += self.step().saturating_sub(from_step);
        time
    }

    /// Keeps the epoch's time, which would otherwise go when its workers do.
    pub(super) fn note_useful_time(&mut self) {
        let started = self.record.orders.membership.started;
        let current = self.statuses().filter(|status| status.synced.epoch == started);
        self.useful = current.map(|status| status.useful).fold(self.useful, Duration::max);
    }
}

impl Draft<'_> {
    /// An epoch starts from `step`, which may be behind the job's.
    pub(super) fn restart_the_clock(&mut self, step: u64) {
        let mut time = self.machine.time_spent(true);
        let undone = self.step.saturating_sub(step).min(time.steps);
        let undone_seconds = time.useful_seconds * undone as f64 / time.steps.max(1) as f64;
        time.useful_seconds -= undone_seconds;
        time.wasted_seconds += undone_seconds;
        self.next.ledger.time =
            TimeSpent { steps: time.steps - undone, from_step: Some(step), ..time };
    }

    /// Time spent suspended is neither useful nor wasted.
    pub(super) fn stop_the_clock(&mut self) {
        self.next.ledger.time = self.machine.time_spent(false);
    }
}
