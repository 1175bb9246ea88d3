//! Rank 0's work between ticks: bringing the placement towards its target.
//!
//! A server that lacks shards copies them in the background. At the next tick it *adopts* those
//! that have arrived, which takes only the rows that changed meanwhile, and they count as copies.

use std::collections::HashMap;
use std::sync::Arc;

use shoal_collective::Error;
use shoal_core::{Figure, Figures, Member, Servers, WorkerId};

use super::{Call, Links, Placement, lost};
use crate::ledger::Position;
use crate::shards::{SHARDS, Shards};
use crate::wire::{Answer, Load, Task};

/// A move may fill a server to this share of its room, which leaves some for new rows.
const FULLEST: f64 = 0.9;

#[derive(Default)]
pub struct Mover {
    /// From the last tick.
    pub loads: HashMap<WorkerId, Load>,
    pub trouble: Option<String>,
    target: Placement,
    /// The revision of the list for which each server was last told to fetch.
    told: HashMap<WorkerId, u64>,
    moving: u64,
    moved: u64,
    /// The placement that was found to be the target.
    settled: Option<Arc<Placement>>,
}

impl Mover {
    pub fn forget(&mut self) {
        *self = Self { moved: self.moved, ..Self::default() };
    }

    /// Changes the placement of `links`. Shards move only if they `may_move`.
    pub fn tend(&mut self, links: &mut Links, at: &Position, may_move: bool) -> Result<(), Error> {
        let servers = &links.reporter.membership().servers;
        let is_settled = self.settled.as_ref().is_some_and(|it| Arc::ptr_eq(it, &links.placement));
        if is_settled && servers.revision == self.target.revision {
            return Ok(());
        }
        if servers.revision != self.target.revision {
            self.target = Placement::target(servers);
        }
        let mut next = links.placement.among(servers);
        if next.least_copies() == 0 {
            return Err(lost());
        }
        if may_move {
            self.adopt(links, at, &mut next)?;
            next.trim(&self.target, servers);
        }
        if next != *links.placement {
            links.place(Arc::new(next));
        }
        let missing = links.placement.missing(&self.target);
        self.moving = missing.iter().map(|(_, shards)| shards.len()).sum();
        self.trouble = missing.iter().find_map(|(server, _)| self.misfit(server, servers));
        let is_idle = |server: &Member| {
            let is_outdated = self.told.get(&server.id) != Some(&servers.revision);
            self.loads.get(&server.id).is_some_and(|load| !load.is_fetching || is_outdated)
        };
        let starting = missing
            .iter()
            .filter(|(server, _)| may_move && self.trouble.is_none() && is_idle(server));
        let fetch = |&(server, shards): &(_, Shards)| {
            Call::bare(server, Task::Fetch(shards, links.placement.clone()))
        };
        let calls: Vec<_> = starting.map(fetch).collect();
        self.told.extend(calls.iter().map(|call| (call.server.id, servers.revision)));
        links.replies(at, calls)?;
        self.settled = (*links.placement == self.target).then(|| links.placement.clone());
        Ok(())
    }

    fn adopt(
        &mut self,
        links: &mut Links,
        at: &Position,
        next: &mut Placement,
    ) -> Result<(), Error> {
        let has_arrivals =
            |server: &&Member| self.loads.get(&server.id).is_some_and(|load| load.has_arrivals);
        let ready = self.target.servers.iter().filter(has_arrivals);
        for (server, reply) in
            links.replies(at, ready.map(|it| Call::bare(it, Task::Adopt)).collect())?
        {
            if let Ok(Answer::Holds(shards)) = reply {
                next.add(server, shards);
                self.moved += shards.len();
            }
        }
        Ok(())
    }

    fn misfit(&self, server: &Member, servers: &Servers) -> Option<String> {
        let holding = || self.loads.values().filter(|load| load.shards > 0);
        let each = holding().map(|load| load.usage.bytes() / load.shards).min()?;
        let (need, room) = (
            each.saturating_mul(self.target.on(server.id).len()),
            self.loads.get(&server.id)?.capacity,
        );
        (need as f64 > FULLEST * room as f64).then(|| {
            let (count, pod, [need, room]) = (servers.staying().count(), &server.pod, [need, room].map(|bytes| bytes >> 20));
            let servers = if count == 1 { "1 server".into() } else { format!("{count} servers") };
            format!("The tables stay where they are, since they would not fit on {servers}: pod {pod} would have {need} MiB of rows, and has room for {room} MiB")
        })
    }

    pub fn describe(&self, placement: &Placement, figures: &mut Figures) {
        let total =
            |part: fn(&Load) -> u64| self.loads.values().map(part).fold(0, u64::saturating_add);
        figures[Figure::Rows] = total(|load| load.usage.rows).saturating_mul(SHARDS as u64)
            / total(|load| load.shards).max(1);
        figures[Figure::MemoryBytes] = total(|load| load.usage.memory);
        figures[Figure::DiskBytes] = total(|load| load.usage.disk);
        figures[Figure::Servers] = total(|load| (load.shards > 0).into());
        figures[Figure::Copies] = placement.least_copies() as u64;
        // A server lets go of a shard a tick after the placement has.
        let placed: u64 = (0..SHARDS).map(|shard| placement.of(shard).len() as u64).sum();
        figures[Figure::MovingShards] =
            total(|load| load.shards).saturating_sub(placed).saturating_add(self.moving);
        figures[Figure::MovedShards] = self.moved;
        let fullness = |load: &Load| {
            (load.usage.bytes() - load.usage.pinned.min(load.usage.memory)).saturating_mul(1000)
                / load.memory.max(1)
        };
        figures[Figure::Fullest] = self.loads.values().map(fullness).max().unwrap_or(0);
    }
}
