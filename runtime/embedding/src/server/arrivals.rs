//! Copying shards from other servers while ticks go on.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::{Server, check};
use crate::ledger::Position;
use crate::remote::{Links, Manner, Placement, parcels};
use crate::shards::{Shards, Slice};
use crate::store::{Floors, Refusal};
use crate::wire::{Answer, Task};

/// A step waits for adoptions, so those that are left after this long wait for the next.
const ADOPTING: Duration = Duration::from_millis(15);

pub struct Arrivals {
    /// For adopting.
    links: Mutex<Links>,
    progress: Mutex<Progress>,
}

#[derive(Default)]
struct Progress {
    /// The store's number for the request.
    request: u64,
    is_fetching: bool,
    /// For each shard that has been copied, the stamps from which rows may have changed since.
    arrived: BTreeMap<usize, Floors>,
}

impl Arrivals {
    pub fn new(links: Links) -> Self {
        Self { links: links.into(), progress: Mutex::default() }
    }

    /// Whether a request is under way, and whether anything has arrived.
    pub fn progress(&self) -> (bool, bool) {
        let progress = self.progress.lock();
        let has_arrivals = !progress.arrived.is_empty();
        (progress.is_fetching || has_arrivals, has_arrivals)
    }
}

impl Server {
    pub(super) fn fetch(
        self: &Arc<Self>,
        at: Position,
        shards: Shards,
        placement: Arc<Placement>,
    ) -> Result<(), Refusal> {
        let mut adopting = self.arrivals.links.lock();
        let request = self.keeper.write_at(&at)?.expect(shards)?;
        adopting.place(placement);
        *self.arrivals.progress.lock() =
            Progress { request, is_fetching: true, arrived: BTreeMap::new() };
        let (server, mut links) = (self.clone(), adopting.twin(Manner::Brief));
        let note = move |server: &Self, change: &mut dyn FnMut(&mut Progress)| {
            Some(&mut *server.arrivals.progress.lock())
                .filter(|it| it.request == request)
                .map(change)
        };
        // If a copy fails, rank 0 asks again.
        let work = move || {
            for shard in shards.iter() {
                let Ok(floors) = server.copy(&mut links, &at, request, shard, None) else { break };
                note(&server, &mut |progress| drop(progress.arrived.insert(shard, floors.clone())));
            }
            note(&server, &mut |progress| progress.is_fetching = false);
        };
        let started = std::thread::Builder::new().name("shoal-fetching".into()).spawn(work);
        started.map(drop).map_err(|error| Refusal::Broken(format!("start a thread: {error}")))
    }

    pub(super) fn adopt(&self, at: &Position) -> Result<Shards, Refusal> {
        let (mut links, mut adopted) = (self.arrivals.links.lock(), Shards::NONE);
        drop(self.keeper.write_at(at)?);
        let (request, started) = (self.arrivals.progress.lock().request, Instant::now());
        let next = || self.arrivals.progress.lock().arrived.pop_first();
        while let Some((shard, floors)) = (started.elapsed() < ADOPTING).then(next).flatten() {
            if self.copy(&mut links, at, request, shard, Some(floors)).is_err() {
                break;
            }
            adopted.add(shard);
        }
        let mut store = self.keeper.write_at(at)?;
        if store.incoming.1 != request {
            return Ok(Shards::NONE);
        }
        (store.held, store.incoming.0) = (store.held | adopted, store.incoming.0 - adopted);
        store.shelves.tidy().map(|()| adopted)
    }

    /// Takes all of a shard or, with `floors`, what brings it to `at`. Returns the floors for next time.
    pub(super) fn copy(
        &self,
        links: &mut Links,
        at: &Position,
        request: u64,
        shard: usize,
        floors: Option<Floors>,
    ) -> Result<Floors, Refusal> {
        // What changed in a few steps is small.
        let (mut slice, mut clocks) = (floors.as_ref().map(|_| Slice::WHOLE), None);
        loop {
            let task = |shards| Task::Give(shards, slice, floors.clone());
            let given = links.gather(at, [shard].into_iter().collect(), task);
            let Some((Answer::Given(part, tables), blobs)) = given.ok().and_then(|mut it| it.pop())
            else {
                return Err(Refusal::Lacking);
            };
            self.during("taking");
            for ((settings, clock), parcel) in tables.iter().zip(parcels(&blobs)) {
                check(settings)?;
                let mut store = self.keeper.write();
                if store.incoming.1 != request {
                    return Err(Refusal::Stale);
                }
                store.shelves.unpack(settings, *clock, shard, &parcel)?;
            }
            let now = || tables.iter().map(|(settings, clock)| (settings.key(), *clock)).collect();
            let earliest = clocks.take().unwrap_or_else(now);
            match part.next() {
                None => return Ok(earliest),
                next => (slice, clocks) = (next, Some(earliest)),
            }
        }
    }
}
