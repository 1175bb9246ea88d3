//! Counting failures against `maxRestarts` and the failure rules, and backing off.
//!
//! The count is of generations, not deaths. A process that was already running at the last counted
//! failure, with no new step since, dies of the same cause, however much later it gets round to it.

use std::time::{Duration, Instant};

use shoal_core::{Cause, Exit, WorkerId, WorkerReport};

use super::{Draft, Machine};
use crate::{Action, Failure, Outcome};

/// A failure that comes later than this after the last pause ends the back-off.
const CALM: Duration = Duration::from_secs(30);

/// What decides a failure's consequences.
struct Death {
    cause: Cause,
    /// The attempt that it was started in.
    launched: u64,
    is_fatal: bool,
    has_stepped: bool,
}

fn has_stepped(worker: &WorkerReport) -> bool {
    worker.status.as_ref().is_some_and(|status| status.step > status.synced.step)
}

impl Machine {
    /// When the pause after the last failure ends, or ended.
    pub(super) fn pause_end(&self) -> Option<Instant> {
        Some(self.failed_at? + Duration::from_secs(self.record.ledger.backoff_seconds.into()))
    }
}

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
                let has_stepped = pod.workers().iter().any(has_stepped);
                let death = Death { cause: crash.cause, launched, is_fatal: false, has_stepped };
                let (reason, log) = (crash.reason.clone(), crash.log.clone());
                let (pod, step) = (pod.name.clone(), self.step);
                self.count(Failure { pod, local_rank: None, reason, log, step }, death);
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
            let (launched, has_stepped) = (worker.launched, has_stepped(worker));
            self.count(
                failure,
                Death { cause: exit.cause, launched, is_fatal: exit.fatal, has_stepped },
            );
            any = true;
        }
        any
    }

    /// The others may finish the job before a death that they went on from is reported.
    fn matters(&self, is_it: impl Fn(WorkerId, &String) -> bool) -> bool {
        let orders = &self.next.orders;
        !orders.membership.finished || orders.holders.iter().any(|(&id, pod)| is_it(id, pod))
    }

    fn count(&mut self, failure: Failure, death: Death) {
        if self.next.orders.ended || self.next.orders.closing {
            return;
        }
        let (orders, ledger) = (&mut self.next.orders, &mut self.next.ledger);
        orders.attempt += 1;
        // A job that starts again and dies at the same step each time is not getting anywhere.
        if self.step > ledger.failed_at_step {
            (ledger.failures, ledger.excused, ledger.failed_at_step) = (0, 0, self.step);
        }
        // No rule applies to it either: a crash makes the other ranks exit with codes of their own.
        let is_echo =
            ledger.failures + ledger.excused > 0 && death.launched < ledger.counted_attempt;
        if is_echo && !death.is_fatal {
            return;
        }
        ledger.counted_attempt = orders.attempt;
        ledger.last_failure = Some(failure);
        let roster = &self.machine.roster;
        let rule = roster.rules.iter().position(|rule| rule.matches(death.cause));
        match rule.map(|at| (at, roster.rules[at].action)) {
            _ if death.is_fatal || orders.membership.finished => return self.end(Outcome::Fatal),
            Some((at, Action::Fail)) => return self.close(Outcome::Ruled(at)),
            Some((_, Action::RestartForFree)) => ledger.excused += 1,
            _ if ledger.failures >= roster.max_restarts => {
                return self.close(Outcome::OutOfRestarts);
            }
            _ => ledger.failures += 1,
        }
        ledger.restarts += 1;
        let is_soon = self.machine.pause_end().is_some_and(|end| self.machine.now() < end + CALM);
        let (first, longest) = roster.backoff_seconds;
        ledger.backoff_seconds = match is_soon && !death.has_stepped {
            true => ledger.backoff_seconds.saturating_mul(2).min(longest).max(first),
            false => 0,
        };
        orders.paused = ledger.backoff_seconds > 0;
    }

    /// Fails the job, after a checkpoint if there can be one.
    pub(super) fn close(&mut self, outcome: Outcome) {
        self.next.orders.closing = self.next.orders.elastic && self.machine.roster.has_storage;
        self.next.ledger.verdict = Some(outcome);
        if !self.next.orders.closing {
            self.end(outcome);
        }
    }

    pub(super) fn end(&mut self, outcome: Outcome) {
        self.next.ledger.outcome.get_or_insert(outcome);
        self.next.orders.ended = true;
    }
}
