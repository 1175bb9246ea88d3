//! Stopping with the state saved: for a suspension, or before the job fails.
//!
//! The workers that hold the state form a resting epoch, and its rank 0 writes a checkpoint.

use shoal_core::{Epoch, Saving};

use super::Draft;
use crate::{Outcome, Waiting};

impl Draft<'_> {
    pub(super) fn is_stopping(&self) -> bool {
        self.machine.roster.suspended || self.next.orders.closing
    }

    pub(super) fn is_saved(&self) -> bool {
        self.has_rested(|saving| saving.rested)
    }

    /// Whether a worker names the current epoch, and that is a resting one.
    fn has_rested(&self, named: fn(&Saving) -> Epoch) -> bool {
        let membership = &self.next.orders.membership;
        membership.resting
            && self.machine.statuses().any(|it| named(&it.saving) == membership.epoch)
    }

    /// `is_held` says that some live worker has the state.
    pub(super) fn stop_once_saved(&mut self, is_held: bool) {
        let (is_saved, was_tried) = (self.is_saved(), self.has_rested(|saving| saving.tried));
        let has_state = is_held && self.step > 0;
        if self.next.orders.closing && (was_tried || !has_state) {
            let likely =
                if self.machine.roster.expired { Outcome::Expired } else { Outcome::OutOfRestarts };
            self.end(self.next.ledger.verdict.unwrap_or(likely)); // A lost store forgets it.
        } else if is_saved || !has_state {
            self.dismiss_everyone();
        } else if self.machine.roster.has_storage {
            self.waiting = Some(Waiting::Checkpoint);
        } else {
            self.stop_the_clock();
            self.waiting = Some(Waiting::Resume);
        }
    }

    pub(super) fn dismiss_everyone(&mut self) {
        self.stop_the_clock();
        let (orders, pods) = (&mut self.next.orders, &self.machine.roster.pods);
        orders.dismissed.extend(pods.keys().cloned());
        orders.gang = None;
        // The job begins anew when it resumes, perhaps with another program.
        orders.elastic &= !pods.is_empty();
        self.waiting = None;
    }

    pub(super) fn note_checkpoints(&mut self) {
        let reported = self.machine.statuses().filter_map(|status| status.saving.last.as_ref());
        let newest = self.next.ledger.checkpoint.iter().chain(reported).max_by_key(|it| it.number);
        self.next.ledger.checkpoint = newest.cloned();
    }
}
