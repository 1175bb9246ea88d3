//! Programs that start and stop together, as under torchrun. Every job begins this way, since an
//! elastic program is known only by its joining.

use shoal_core::Gang;

use super::{Draft, Pod};
use crate::{Outcome, Waiting};

impl<'a> Draft<'a> {
    pub(super) fn advance_gang(&mut self) {
        let crashed = self.count_crashes();
        let leaving = self.machine.pods().filter(|pod| pod.is_leaving());
        self.next.orders.dismissed.extend(leaving.map(|pod| pod.name.clone()));
        let gang = self.next.orders.gang.take().filter(|_| !crashed);
        self.next.orders.gang = gang.and_then(|gang| self.tend(gang));
        if self.next.orders.gang.is_none() && !self.next.orders.ended && !self.next.orders.paused {
            self.launch();
        }
    }

    /// The gang as it goes on, or nothing if it must stop.
    fn tend(&mut self, mut gang: Gang) -> Option<Gang> {
        let replicas = self.machine.roster.replicas;
        let (inside, outside): (Vec<_>, Vec<_>) =
            self.staying().partition(|pod| gang.pods.contains(pod.name));
        if inside.len() < gang.pods.len() || self.next.orders.replicas != replicas {
            return None;
        }
        // The others fail when a pod vanishes. Whose fault that is shows once its fate is known.
        if inside.iter().all(|pod| pod.is_connected()) && self.count_exits(|exit| !exit.success) {
            return None;
        }
        for late in outside.iter().filter(|pod| pod.is_connected()) {
            if late.facts.index == 0 {
                return None; // The others were given the wrong address for rank 0.
            }
            gang.pods.insert(late.name.clone());
        }
        let attempt = self.next.orders.attempt;
        let succeeded = |pod: &Pod<'_>| {
            let exits =
                || pod.workers().iter().map(|w| w.exit.as_ref().filter(|_| w.launched == attempt));
            exits().len() > 0 && exits().all(|exit| exit.is_some_and(|exit| exit.success))
        };
        if inside.len() < replicas as usize {
            self.waiting = Some(Waiting::Workers { have: gang.pods.len() as u32, need: replicas });
        } else if inside.iter().all(succeeded) {
            self.end(Outcome::Succeeded);
        }
        Some(gang)
    }

    fn launch(&mut self) {
        let (machine, revision) = (self.machine, self.next.orders.revision);
        let present: Vec<_> = self.staying().filter(|pod| pod.is_connected()).collect();
        let (have, need) = (present.len() as u32, machine.roster.replicas);
        if !self.has_gathered(have, machine.roster.min_replicas, need) {
            self.waiting = Some(Waiting::Workers { have, need });
            return;
        }
        // An old process could still be writing the checkpoint that a new one would read.
        let stopped = |pod: Pod<'_>| {
            let current =
                pod.link.report.as_ref().is_some_and(|report| report.revision == revision);
            current && pod.workers().iter().all(|worker| worker.exit.is_some())
        };
        let audible =
            |pod: &Pod<'_>| pod.is_connected() && !self.next.ledger.lost.contains(pod.name);
        let first = present.iter().min_by_key(|pod| pod.facts.index);
        let master =
            first.and_then(|pod| pod.link.report.as_ref()).map(|report| report.spare_address);
        match master {
            Some(master) if machine.pods().filter(audible).all(stopped) => {
                let orders = &mut self.next.orders;
                let pods = present.iter().map(|pod| pod.name.clone()).collect();
                orders.gang = Some(Gang { pods, master });
                orders.attempt += 1;
                orders.launches += 1;
            }
            _ if self.next.orders.launches == 0 => {
                self.waiting = Some(Waiting::Workers { have, need })
            }
            _ => self.waiting = Some(Waiting::Stopping),
        }
    }

    /// Standbys are left out. They have no use until the program proves elastic.
    pub(super) fn staying(&self) -> impl Iterator<Item = Pod<'a>> {
        let replicas = self.machine.roster.replicas;
        self.machine
            .pods()
            .filter(move |pod| pod.stays(&self.next.orders) && pod.facts.index < replicas)
    }
}
