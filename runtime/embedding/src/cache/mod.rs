//! A worker's copies of rows that live on servers.
//!
//! A worker with a cache gets the whole of every tick, and applies it to the rows that it has, with
//! their optimiser's state. So a cached row is never stale, and a hot one is never fetched again.

mod prefetch;
mod tiers;

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use shoal_storage::Bytes;

pub use self::prefetch::{Job, Prefetcher};
pub use self::tiers::{HOST_FACTOR, Place, Tiers};
use crate::Settings;
use crate::batch::Batch;
use crate::buffer::{Buffer, view};

/// The most batches that may wait for their turn: 16 ahead, for a table that is used several times in each.
const WAITING: usize = 64;

pub struct Cache {
    pub settings: Arc<Settings>,
    pub tiers: Arc<Mutex<Tiers>>,
    upcoming: VecDeque<Arc<Upcoming>>,
    tickets: u64,
}

/// A batch that is being prefetched.
pub struct Upcoming {
    ids: Bytes,
    pub ticket: u64,
    /// With where each distinct id was put.
    pub filled: OnceLock<(Arc<Batch>, Vec<Place>)>,
}

impl Cache {
    pub fn new(settings: Arc<Settings>, rows: usize) -> Self {
        let tiers = Arc::new(Mutex::new(Tiers::new(rows, settings.width())));
        Self { settings, tiers, upcoming: VecDeque::new(), tickets: 0 }
    }

    /// If too many wait, the oldest is given up.
    pub fn announce(&mut self, ids: &[u64]) -> Arc<Upcoming> {
        self.tickets += 1;
        let upcoming = Arc::new(Upcoming {
            ids: Buffer::copy_of(ids),
            ticket: self.tickets,
            filled: OnceLock::new(),
        });
        self.upcoming.push_back(upcoming.clone());
        if self.upcoming.len() > WAITING {
            self.tiers.lock().turn =
                self.upcoming.pop_front().map_or(0, |oldest| oldest.ticket + 1);
        }
        upcoming
    }

    pub fn is_fetching(&self, ids: &[u64]) -> bool {
        self.upcoming.iter().any(|it| it.filled.get().is_none() && view::<u64>(&it.ids) == ids)
    }

    /// It is the turn of `ids`. Returns the ticket, and the batch if it was announced.
    pub fn begin(&mut self, ids: &[u64]) -> (Option<u64>, Option<Arc<Upcoming>>) {
        match self.upcoming.iter().position(|upcoming| view::<u64>(&upcoming.ids) == ids) {
            Some(at) => {
                let upcoming = self.upcoming.drain(..=at).next_back();
                (upcoming.as_ref().map(|it| it.ticket), upcoming)
            }
            // It takes no turn from those that wait.
            None if !self.upcoming.is_empty() => (None, None),
            None => {
                self.tickets += 1;
                (Some(self.tickets), None)
            }
        }
    }
}
