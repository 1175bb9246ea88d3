//! Who is in the next epoch.

use std::collections::HashSet;

use shoal_core::Member;

use super::epochs::{Worker, Workers};
use super::{Draft, Pod};
use crate::Waiting;

impl<'a> Draft<'a> {
    /// Announces a new epoch if the last one was aborted, or workers have come or gone.
    pub(super) fn form(&mut self, workers: &Workers<'a>) {
        let (roster, orders) = (&self.machine.roster, &self.next.orders);
        let membership = &orders.membership;
        let healthy = membership.is_live(membership.epoch);
        let unheard = self.unheard_members().next().is_some();
        if unheard && healthy {
            return;
        }
        let members: HashSet<_> = membership.members.iter().map(|member| member.id).collect();
        let holds = |worker: &Worker<'_>| orders.holders.contains_key(&worker.id);
        let reachable = |worker: &Worker<'_>| {
            worker.pod.is_connected() || (healthy && members.contains(&worker.id))
        };
        // A pod that is leaving stays for as long as it has the only state.
        let handed_over = workers.values().any(|w| holds(w) && w.pod.stays(orders) && reachable(w));
        let is_needed = |worker: &Worker<'_>| {
            !handed_over && holds(worker) && !orders.dismissed.contains(worker.pod.name)
        };
        let wanted = || workers.values().copied().filter(|w| w.pod.stays(orders) || is_needed(w));
        let (mut chosen, leaving): (Vec<_>, Vec<_>) =
            wanted().filter(reachable).partition(|worker| worker.pod.stays(orders));
        let place =
            |worker: &Worker<'a>| (worker.pod.facts.index, worker.pod.name, worker.local_rank);
        // Those who are left over stand by. Nobody at work makes way for them.
        chosen.sort_by_key(|worker| (!holds(worker), !members.contains(&worker.id), place(worker)));
        chosen.truncate((roster.replicas * roster.processes) as usize);
        let all_are_leaving = chosen.is_empty();
        chosen.extend(leaving);
        chosen.sort_by_key(place);

        let has_donor = chosen.iter().any(holds);
        let donor_is_away = !has_donor && (unheard || wanted().any(|worker| holds(&worker)));
        let kept: HashSet<_> = wanted().map(|worker| worker.pod.name).collect();
        let (have, least) = (chosen.len() as u32, roster.min_replicas * roster.processes);
        let launched =
            self.staying().filter(|pod| pod.is_connected()).count() as u32 * roster.processes;
        // With nobody at work, the job may as well start at its full size.
        let is_first = !has_donor && (members.is_empty() || membership.resting);
        let want = if is_first { launched.max(least) } else { least };
        let is_doomed = all_are_leaving && roster.has_storage;
        let trains = !(self.is_stopping() || donor_is_away || is_doomed)
            && self.has_gathered(have, least, want);
        if !trains {
            let holders = &self.next.orders.holders;
            chosen.retain(|worker| roster.has_storage && holders.contains_key(&worker.id));
            let have = if is_doomed { 0 } else { have };
            self.waiting = Some(if donor_is_away {
                Waiting::Donor
            } else {
                Waiting::Workers { have, need: want }
            });
        }
        // Once the state is saved they wait only for a successor that has a node.
        let is_coming = |pod: Pod<'_>| pod.facts.running || !pod.facts.node.is_empty();
        let is_free = is_doomed && self.is_saved() && !self.staying().any(is_coming);
        let going = self
            .machine
            .pods()
            .filter(|pod| pod.is_leaving() && (is_free || !kept.contains(pod.name)));
        self.next.orders.dismissed.extend(going.map(|pod| pod.name.clone()));
        self.announce(&chosen, !trains, healthy);
        if self.is_stopping() {
            self.stop_once_saved(has_donor || donor_is_away);
        }
    }

    fn announce(&mut self, chosen: &[Worker<'_>], resting: bool, healthy: bool) {
        let (membership, ledger) = (&mut self.next.orders.membership, &mut self.next.ledger);
        let resting = resting && !chosen.is_empty();
        let same = membership.resting == resting
            && chosen.iter().map(|w| w.id).eq(membership.members.iter().map(|member| member.id));
        if !same || !(healthy || chosen.is_empty()) {
            (membership.epoch, membership.resting) = (membership.epoch.next(), resting);
            membership.members = (chosen.iter())
                .map(|w| Member { id: w.id, pod: w.pod.name.clone(), contact: w.status.contact })
                .collect();
            ledger.strikes = std::mem::take(&mut ledger.accusations);
            if !ledger.strikes.is_empty() {
                membership.links_from = membership.epoch;
            }
        }
        // While the last started epoch runs on, the job is not waiting for its successor.
        if !membership.is_live(membership.started) {
            self.waiting.get_or_insert(Waiting::State);
        }
    }
}
