//! When silence means death. It may just as well be the control plane that cannot hear.

use std::cell::LazyCell;
use std::collections::HashSet;
use std::time::{Duration, Instant};

use shoal_core::Role;

use super::{Draft, GATHER, Machine, Pod};
use crate::Failure;

pub(super) struct Liveness {
    last_decision: Instant,
    /// Until then, only pods that Kubernetes also doubts are expelled.
    listening_until: Instant,
    /// Most pods fell silent at once, and have had their extra timeout.
    majority_excused: bool,
    /// Some pod is past its timeout and has not been expelled.
    pub in_doubt: bool,
}

impl Liveness {
    pub fn new(now: Instant, timeout: Duration) -> Self {
        let listening_until = now + timeout;
        Self { last_decision: now, listening_until, majority_excused: false, in_doubt: false }
    }
}

impl Machine {
    /// When to call [`Self::decide`] again if nothing is heard. A much later call is a stall.
    pub fn deadline(&self) -> Option<Instant> {
        let (timeout, last) = (self.roster.heartbeat_timeout, self.liveness.last_decision);
        let expiries = self.watched().map(|pod| pod.link.heard + timeout);
        let others = [
            Some(self.liveness.listening_until),
            self.enough_since.map(|t| t + GATHER),
            self.pause_end(),
        ];
        let soonest =
            expiries.chain(others.into_iter().flatten()).filter(|&time| time > last).min();
        let tick = last + timeout / 5;
        let idle =
            self.record.orders.ended || (self.roster.pods.is_empty() && !self.record.orders.paused);
        (!idle).then(|| soonest.map_or(tick, |soonest| soonest.min(tick)))
    }

    pub(super) fn now(&self) -> Instant {
        self.liveness.last_decision
    }

    /// Gives every pod a full timeout from now, after a time in which none could have been heard.
    pub fn listen_afresh(&mut self, now: Instant) {
        self.liveness = Liveness::new(now, self.roster.heartbeat_timeout);
        self.links.values_mut().for_each(|link| link.heard = now);
    }

    /// The pods to expel.
    pub(super) fn silent_pods(&mut self, now: Instant) -> Vec<String> {
        let timeout = self.roster.heartbeat_timeout;
        if now > self.liveness.last_decision + timeout / 2 {
            self.listen_afresh(now);
        }
        self.liveness.last_decision = now;
        let count =
            |longer: Duration| self.watched().filter(|pod| now >= pod.link.heard + longer).count();
        let (all, quiet, expired) = (self.watched().count(), count(timeout / 2), count(timeout));
        let unreached = all == 0 && self.pods().any(|pod| pod.facts.running);
        let most_at_once = expired > 0 && quiet * 2 > all;
        if unreached
            || (all > 0 && quiet == all)
            || (most_at_once && !self.liveness.majority_excused)
        {
            self.liveness.listening_until = now + timeout;
        }
        self.liveness.majority_excused = most_at_once;

        // Expelling the last pods that hold the state would throw the job's work away.
        let holders = &self.record.orders.holders;
        let is_worker = |pod: Pod<'_>| pod.facts.role == Role::Worker;
        let holds = |pod: Pod<'_>| {
            (pod.link.report.is_none() && is_worker(pod))
                || pod.workers().iter().any(|w| w.joined && holders.contains_key(&w.id))
        };
        let is_expired = |pod: &Pod<'_>| now >= pod.link.heard + timeout;
        let state_is_safe =
            expired == 0 || self.watched().any(|pod| !is_expired(&pod) && holds(pod));
        let listening = now < self.liveness.listening_until;
        let mut silent: Vec<_> = (self.watched().filter(is_expired))
            .filter(|&pod| {
                pod.facts.doubted
                    || (!listening && is_worker(pod) && (state_is_safe || !holds(pod)))
            })
            .map(|pod| pod.name.clone())
            .collect();
        // One server at a time, since two may each count on the other's copies.
        let is_frozen = |pod: &Pod<'_>| pod.workers().iter().any(|process| process.is_frozen);
        let mut servers = self.watched().filter(|&pod| !is_worker(pod) && !pod.facts.doubted);
        let spare = servers.find(|pod| {
            (is_frozen(pod) || (is_expired(pod) && !listening)) && self.can_spare(*pod)
        });
        silent.extend(spare.map(|pod| pod.name.clone()));
        drop(servers);
        self.liveness.in_doubt = silent.len() < expired;
        silent
    }

    /// A control plane that has just started decides nothing until it has heard its pods. They may
    /// remember more than its store does.
    pub(super) fn is_still_listening(&self, now: Instant) -> bool {
        let unheard = |pod: Pod<'_>| {
            let lost = pod.facts.doubted || self.record.ledger.lost.contains(pod.name);
            pod.facts.running && pod.link.report.is_none() && !lost
        };
        !self.committed && now < self.liveness.listening_until && self.all_pods().any(unheard)
    }

    /// Pods that ought to be sending heartbeats.
    fn watched(&self) -> impl Iterator<Item = Pod<'_>> {
        let orders = self.remembered.as_ref().unwrap_or(&self.record.orders);
        let named = LazyCell::new(move || {
            let servers = orders.membership.servers.list.iter().map(|it| &it.member);
            let members = orders.membership.members.iter().chain(servers).map(|it| &it.pod);
            let gang = orders.gang.iter().flat_map(|gang| &gang.pods);
            members.chain(gang).chain(orders.holders.values()).collect::<HashSet<_>>()
        });
        self.all_pods().filter(move |pod| {
            let known = pod.link.report.is_some() || pod.facts.doubted || named.contains(pod.name);
            known && pod.facts.crash.is_none() && !self.record.ledger.lost.contains(pod.name)
        })
    }
}

impl Draft<'_> {
    /// Fences a pod. That is no fault of the program's, so it spends no restart.
    pub(super) fn expel(&mut self, pod: &str, reason: String) {
        self.next.ledger.lost.insert(pod.into());
        if self.next.orders.dismissed.insert(pod.into()) {
            let (pod, step) = (pod.into(), self.step);
            self.next.ledger.last_failure =
                Some(Failure { pod, local_rank: None, reason, log: Vec::new(), step });
        }
    }
}
