//! Elastic programs: aborting and starting epochs.

use std::collections::{BTreeMap, HashSet};

use shoal_core::{Epoch, Member, WorkerId, WorkerStatus};

use super::{Draft, Pod};
use crate::{Outcome, Waiting};

/// A worker that is alive and has joined.
#[derive(Clone, Copy)]
pub(super) struct Worker<'a> {
    pub id: WorkerId,
    pub local_rank: u32,
    pub status: &'a WorkerStatus,
    pub pod: Pod<'a>,
}

pub(super) type Workers<'a> = BTreeMap<WorkerId, Worker<'a>>;

impl<'a> Draft<'a> {
    pub(super) fn advance_epochs(&mut self) {
        let finished = self.machine.statuses().any(|status| status.finished);
        self.next.orders.membership.finished |= finished;
        if self.next.orders.membership.finished {
            return self.conclude();
        }
        self.discount_late_steps();
        self.count_crashes();
        self.count_exits(|_| true);
        if self.next.orders.ended {
            return;
        }
        self.abort(&self.workers());
        self.start(&self.workers());
        if self.judge_links(&self.workers()) {
            self.form(&self.workers());
        } else {
            self.waiting = Some(Waiting::State);
        }
    }

    /// The last step is final. The job succeeds when its programs have exited cleanly.
    fn conclude(&mut self) {
        self.waiting = Some(Waiting::Exit);
        self.stop_the_clock();
        self.count_crashes();
        self.count_exits(|exit| !exit.success);
        let running = |pod: Pod<'_>| {
            let lost = self.next.ledger.lost.contains(pod.name) || pod.facts.crash.is_some();
            !lost && pod.workers().iter().any(|worker| worker.exit.is_none())
        };
        if !self.machine.pods().any(running) {
            self.end(Outcome::Succeeded);
        }
    }

    fn abort(&mut self, workers: &Workers<'_>) {
        let unheard: HashSet<_> = self.unheard_members().collect();
        let (orders, ledger) = (&mut self.next.orders, &mut self.next.ledger);
        let membership = &mut orders.membership;
        let broken_in = |epoch: Epoch, id: &WorkerId| match workers.get(id) {
            Some(worker) => worker.status.broken.is_some_and(|broken| broken.epoch == epoch),
            None => !unheard.contains(id),
        };
        let (epoch, started) = (membership.epoch, membership.started);
        if membership.is_live(epoch) && membership.members.iter().any(|m| broken_in(epoch, &m.id)) {
            membership.aborted = epoch;
            if started > Epoch::NONE {
                ledger.aborted_at.get_or_insert(self.step);
            }
            // Later reports accuse nobody, since the abort itself may be what they saw.
            ledger.accusations = (workers.values())
                .filter_map(|worker| Some((worker.id, worker.status.broken?)))
                .filter_map(|(id, broken)| {
                    Some((id, broken.suspect.filter(|_| broken.epoch == epoch)?))
                })
                .collect();
        } else if membership.is_live(started)
            && orders.holders.keys().any(|id| broken_in(started, id))
        {
            membership.aborted = started;
        }
    }

    fn start(&mut self, workers: &Workers<'_>) {
        let (orders, ledger) = (&mut self.next.orders, &mut self.next.ledger);
        let membership = &mut orders.membership;
        let epoch = membership.epoch;
        let synced = |member: &Member| {
            workers.get(&member.id).map(|w| w.status.synced).filter(|synced| synced.epoch == epoch)
        };
        let all: Option<Vec<_>> = membership.members.iter().map(synced).collect();
        let Some(&[opening, ..]) = all.as_deref() else { return };
        if membership.started == epoch || !membership.is_live(epoch) {
            return;
        }
        // The step in flight at a failure may become final only now, and is no progress since then.
        if !membership.is_live(membership.started) && ledger.failed_at_step == self.step {
            ledger.failed_at_step = opening.step.max(self.step);
        }
        membership.started = epoch;
        orders.holders =
            membership.members.iter().map(|member| (member.id, member.pod.clone())).collect();
        ledger.lost_steps += opening.begun.max(self.step).saturating_sub(opening.step);
        ledger.recoveries += u32::from(ledger.aborted_at.take().is_some());
        self.restart_the_clock(opening.step);
        self.step = opening.step;
    }

    /// Settles who is to blame for a broken link. False while an accused worker has yet to show
    /// whether it is alive.
    fn judge_links(&mut self, workers: &Workers<'_>) -> bool {
        let aborted = self.next.orders.membership.aborted;
        let live = |id| workers.get(id).filter(|worker| worker.pod.is_connected());
        let failed: Vec<_> = (self.next.ledger.accusations.iter())
            .filter_map(|(accuser, accused)| Some((*live(accuser)?, *live(accused)?)))
            .collect();
        if failed.iter().any(|(_, accused)| accused.status.heard_abort < aborted) {
            return false;
        }
        self.next.ledger.accusations = failed.iter().map(|(a, b)| (a.id, b.id)).collect();
        let strikes = &self.next.ledger.strikes;
        let blame = |id| strikes.iter().filter(|&&(a, b)| a == id || b == id).count();
        let again = |(a, b): &&(Worker<'_>, Worker<'_>)| {
            strikes.contains(&(a.id, b.id)) || strikes.contains(&(b.id, a.id))
        };
        if let Some(&(a, b)) = failed.iter().find(again) {
            let holds = |worker: Worker<'_>| self.next.orders.holders.contains_key(&worker.id);
            let expendable = |w: Worker<'_>| (!holds(w), blame(w.id), w.pod.facts.index);
            let (out, kept) = if expendable(a) > expendable(b) { (a, b) } else { (b, a) };
            let reason = format!("lost its link to pod {} in two epochs running", kept.pod.name);
            self.expel(out.pod.name, reason);
        }
        true
    }

    fn workers(&self) -> Workers<'a> {
        let alive =
            |pod: &Pod<'_>| pod.facts.crash.is_none() && !self.next.ledger.lost.contains(pod.name);
        let mut workers = Workers::new();
        for pod in self.machine.pods().filter(alive) {
            for report in pod.workers().iter().filter(|w| w.joined && w.exit.is_none()) {
                if let Some(status) = &report.status {
                    let (id, local_rank) = (report.id, report.local_rank);
                    workers.insert(id, Worker { id, local_rank, status, pod });
                }
            }
        }
        workers
    }

    /// Members and holders from whose pods this control plane has yet to hear. They count as alive.
    pub(super) fn unheard_members(&self) -> impl Iterator<Item = WorkerId> {
        let unheard = |(_, pod): &(_, &String)| {
            self.machine.roster.pods.get(*pod).is_some_and(|facts| facts.crash.is_none())
                && self.machine.links[*pod].report.is_none()
                && !self.next.ledger.lost.contains(*pod)
        };
        let orders = &self.next.orders;
        let members = orders.membership.members.iter().map(|member| (&member.id, &member.pod));
        members.chain(&orders.holders).filter(unheard).map(|(id, _)| *id)
    }
}
