//! Counting failures against `maxRestarts`.
//!
//! The count is of generations, not deaths. A process that was already running at the last counted
//! failure, with no new step since, dies of the same cause, however much later it gets round to it.

use shoal_core::{Exit, WorkerId};

use super::Draft;
use crate::{Failure, Outcome};

impl Draft<'_> {
    /// Steps are reported late. Those heard of while the job stands still after a failure were made
    /// before it, and are no progress.
    pub(super) fn discount_late_steps(&mut self) {
        let (membership, ledger) = (&self.next.orders.membership, &mut self.next.ledger);
        if !membership.is_live(membership.started) && ledger.failed_at_step == ledger.step {
            ledger.failed_at_step = self.step;
        }
    }

    /// Counts pods that died whole, and dismisses them. True if there were any.
    pub(super) fn count_crashes(&mut self) -> bool {
        let mut any = false;
        for pod in self.machine.all_pods() {
            let Some(crash) = &pod.facts.crash else { continue };
            let matters = !pod.is_leaving() && self.matters(|_, holder| holder == pod.name);
            if self.next.orders.dismissed.insert(pod.name.clone()) && matters {
                let launched =
                    pod.workers().iter().map(|w| w.launched).fold(pod.link.born, u64::max);
                let (reason, log) = (crash.reason.clone(), crash.log.clone());
                let (pod, step) = (pod.name.clone(), self.step);
                self.count(Failure { pod, local_rank: None, reason, log, step }, launched, false);
                any = true;
            }
        }
        any
    }

    /// Counts the new exits that `is_failure` picks, earliest first. True if there were any.
    pub(super) fn count_exits(&mut self, is_failure: impl Fn(&Exit) -> bool) -> bool {
        let machine = self.machine;
        let mut pods: Vec<_> =
            machine.all_pods().filter(|pod| pod.stays(&self.next.orders)).collect();
        pods.sort_by_key(|pod| pod.link.failed);
        let attempt = machine.remembered.as_ref().unwrap_or(&machine.record.orders).attempt;
        let mut any = false;
        for (pod, worker) in
            pods.iter().flat_map(|&pod| pod.workers().iter().map(move |w| (pod, w)))
        {
            let is_new = |exit: &&Exit| exit.attempt >= attempt && is_failure(exit);
            let Some(exit) = worker.exit.as_ref().filter(is_new) else { continue };
            if !self.matters(|id, _| id == worker.id) {
                continue;
            }
            let early = if exit.success { " before the job had finished" } else { "" };
            let failure = Failure {
                pod: pod.name.clone(),
                local_rank: Some(worker.local_rank),
                reason: format!("{}{early}", exit.reason),
                log: exit.log.clone(),
                step: self.step,
            };
            self.count(failure, worker.launched, exit.fatal);
            any = true;
        }
        any
    }

    /// The others may finish the job before a death that they went on from is reported.
    fn matters(&self, is_it: impl Fn(WorkerId, &String) -> bool) -> bool {
        let orders = &self.next.orders;
        !orders.membership.finished || orders.holders.iter().any(|(&id, pod)| is_it(id, pod))
    }

    fn count(&mut self, failure: Failure, launched: u64, fatal: bool) {
        if self.next.orders.ended || self.next.orders.closing {
            return;
        }
        let (orders, ledger) = (&mut self.next.orders, &mut self.next.ledger);
        orders.attempt += 1;
        // A job that starts again and dies at the same step each time is not getting anywhere.
        if self.step > ledger.failed_at_step {
            (ledger.failures, ledger.failed_at_step) = (0, self.step);
        }
        if ledger.failures > 0 && launched < ledger.counted_attempt && !fatal {
            return;
        }
        ledger.failures += 1;
        ledger.counted_attempt = orders.attempt;
        ledger.last_failure = Some(failure);
        if fatal || orders.membership.finished {
            self.end(Outcome::Fatal);
        } else if ledger.failures > self.machine.roster.max_restarts {
            orders.closing = orders.elastic && self.machine.roster.has_storage;
            if !orders.closing {
                self.end(Outcome::OutOfRestarts);
            }
        } else {
            ledger.restarts += 1;
        }
    }

    pub(super) fn end(&mut self, outcome: Outcome) {
        self.next.ledger.outcome.get_or_insert(outcome);
        self.next.orders.ended = true;
    }
}
