//! The thread that fills caches ahead of their lookups.
//!
//! A worker does not vote on a tick until this is idle, so what it fetches is never behind.

use std::sync::{Arc, mpsc};

use parking_lot::{Condvar, Mutex};
use shoal_collective::Error;
use shoal_transport::waiting::{self, NAP};

use super::{Place, Tiers, Upcoming};
use crate::Settings;
use crate::batch::Batch;
use crate::buffer::view;
use crate::ledger::Position;
use crate::remote::{Links, Placement, Want, parcels};
use crate::shards::{SHARDS, Shards};
use crate::wire::Task;

/// Ids that are handled between two offers of the cache to a lookup.
const CHUNK: usize = 512;

type Announced = (Arc<Settings>, Arc<Mutex<Tiers>>, Arc<Upcoming>);

pub enum Job {
    Fill(Vec<Announced>),
    /// With about this many of the rows that were updated last.
    Warm(Arc<Settings>, Arc<Mutex<Tiers>>, usize),
}

pub struct Prefetcher {
    jobs: mpsc::Sender<(Position, Arc<Placement>, Job)>,
    /// The number of jobs that are not done.
    pending: Arc<(Mutex<usize>, Condvar)>,
}

impl Prefetcher {
    pub fn start(mut links: Links) -> Result<Self, Error> {
        let ((jobs, queue), pending) = (mpsc::channel(), Arc::<(Mutex<usize>, Condvar)>::default());
        let left = pending.clone();
        let work = move || {
            for (at, placement, job) in queue {
                links.place(placement);
                // What goes wrong here goes wrong again in the lookup, which can report it.
                match job {
                    Job::Fill(batches) => fill(&mut links, &at, &batches),
                    Job::Warm(settings, tiers, rows) => {
                        drop(warm(&mut links, &at, &settings, &tiers, rows))
                    }
                }
                *left.0.lock() -= 1;
                left.1.notify_all();
            }
        };
        let started = std::thread::Builder::new().name("shoal-prefetch".into()).spawn(work);
        started
            .map(|_| Self { jobs, pending })
            .map_err(|error| Error::System(format!("start a thread: {error}")))
    }

    pub fn add(&self, at: Position, placement: Arc<Placement>, job: Job) {
        let mut pending = self.pending.0.lock();
        *pending += usize::from(self.jobs.send((at, placement, job)).is_ok());
    }

    /// Waits until it is idle, or `is_done` holds after a job.
    pub fn wait(&self, is_done: impl Fn() -> bool) -> Result<(), Error> {
        loop {
            let mut pending = self.pending.0.lock();
            if *pending == 0 || is_done() {
                return Ok(());
            }
            let has_napped = self.pending.1.wait_for(&mut pending, NAP).timed_out();
            drop(pending);
            if has_napped && !waiting::may_go_on() {
                return Err(Error::Cancelled);
            }
        }
    }
}

fn fill(links: &mut Links, at: &Position, batches: &[Announced]) {
    let mut plans = Vec::new();
    for (_, tiers, upcoming) in batches {
        let (batch, mut places, mut missing) =
            (Batch::new(view(&upcoming.ids)), Vec::new(), Vec::new());
        for ids in batch.distinct().chunks(CHUNK) {
            let mut tiers = tiers.lock();
            for (&id, hint) in ids.iter().zip(tiers.find_all(ids)) {
                let place = tiers.find(id, hint).map(|place| tiers.pin(place, upcoming.ticket));
                missing.extend(place.is_none().then_some(id));
                places.push(place.unwrap_or(Place::NOWHERE));
            }
            parking_lot::MutexGuard::unlock_fair(tiers);
        }
        plans.push((batch, places, missing));
    }
    let wants = batches.iter().zip(&plans).map(|((settings, ..), (.., ids))| Want {
        key: settings.key(),
        words: settings.width(),
        ids,
    });
    let mut fetched = links.read(at, &wants.collect::<Vec<_>>()).unwrap_or_default().into_iter();
    for ((_, tiers, upcoming), (batch, mut places, _)) in batches.iter().zip(plans) {
        let fetched = fetched.next();
        let mut rows = fetched.iter().flat_map(|fetched| fetched.rows());
        for places in places.chunks_mut(CHUNK) {
            let mut tiers = tiers.lock();
            for (place, (head, record)) in
                places.iter_mut().filter(|place| **place == Place::NOWHERE).zip(&mut rows)
            {
                *place =
                    tiers.insert(head, record, Some(upcoming.ticket)).unwrap_or(Place::NOWHERE);
            }
            parking_lot::MutexGuard::unlock_fair(tiers);
        }
        let _ = upcoming.filled.set((Arc::new(batch), places));
    }
}

fn warm(
    links: &mut Links,
    at: &Position,
    settings: &Settings,
    tiers: &Mutex<Tiers>,
    rows: usize,
) -> Result<(), Error> {
    let (key, most) = (settings.key(), rows.div_ceil(SHARDS));
    // A few shards at a time, so that neither end holds a second copy of the whole cache.
    for first in (0..SHARDS).step_by(16) {
        let some: Shards = (first..first + 16).collect();
        for (_, blobs) in links.gather(at, some, |shards| Task::Newest { shards, key, most })? {
            for parcel in parcels(&blobs) {
                let mut tiers = tiers.lock();
                for (head, record) in parcel.open(settings.width()).into_iter().flatten() {
                    tiers.insert(head, record, None);
                }
            }
        }
    }
    Ok(())
}
