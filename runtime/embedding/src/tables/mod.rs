//! All of one worker's tables.

mod device;
mod epochs;
mod exchange;
mod fetch;
pub mod fuzzing;
mod lookup;
mod push;
mod tick;

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use hashbrown::HashSet;
use parking_lot::{Mutex, MutexGuard};
use shoal_collective::{Companion, Error, Group};
use shoal_core::env::{Budget, StorageSettings};
use shoal_core::{Figure, Figures};
use shoal_cuda::{Span, Stream};
use shoal_storage::Archive;

use self::device::OnDevice;
use self::epochs::{Prepared, Saving, Source};
use crate::batch::Batch;
use crate::cache::{Cache, Prefetcher};
use crate::change::Change;
use crate::device::{DeviceQuery, Gpu};
use crate::ledger::{Ledger, Mark, Position};
use crate::remote::{Links, Mover};
use crate::store::Keeper;
use crate::{Buffer, Query, Settings, Table};

const MOST_TABLES: usize = 4096;

/// Clones are handles to the same tables.
#[derive(Clone)]
pub struct Tables(Arc<Shared>);

struct Shared {
    budget: Budget,
    archive: Option<Archive>,
    state: OnceLock<Mutex<State>>,
}

pub(crate) struct State {
    /// It is dropped first, and waits for its work on the memory of the tables.
    gpu: Option<Gpu>,
    /// The last final tick before which the GPU wrote its rows back.
    written_back: Mark,
    pub ledger: Ledger,
    pub open: HashMap<u64, Open>,
    /// The ledger at the last step of the world's that this rank applied.
    applied: Ledger,
    at: Position,
    /// Ticks that were tried in this epoch, whether or not they were refused.
    attempts: u64,
    group: Group,
    links: Links,
    /// The rows, in a job with no servers.
    keeper: Option<Arc<Keeper>>,
    budget: Budget,
    archive: Option<Archive>,
    mover: Mover,
    prefetcher: Option<Prefetcher>,
    prepared: Option<Prepared>,
    /// What the rows have yet to be restored from, since the epoch opened.
    source: Option<Source>,
    /// They were, so caches have something to warm up from.
    is_restored: bool,
    saving: Arc<Mutex<Saving>>,
}

/// What a worker has of a table between ticks.
pub(crate) struct Open {
    pushes: Vec<Change>,
    device: OnDevice,
    settings: Arc<Settings>,
    /// Ids that lookups have given first values for.
    unborn: HashSet<u64>,
    /// A push most likely has the ids of one of these.
    recent: VecDeque<Arc<Batch>>,
    cache_rows: usize,
    /// Made on first use in each epoch.
    cache: Option<Cache>,
    figures: Figures,
}

impl Open {
    pub fn figures(&self) -> Figures {
        let mut figures = self.figures;
        figures[Figure::Swaps] += self.cache.as_ref().map_or(0, |cache| cache.tiers.lock().swaps);
        figures
    }

    pub fn discard(&mut self) {
        self.pushes.clear();
        self.device.pushes.clear();
    }

    fn count_lookup(&mut self, started: Instant) {
        self.figures[Figure::Lookups] += 1;
        self.add_time(Figure::LookupMicros, started);
    }

    fn add_time(&mut self, figure: Figure, since: Instant) {
        self.figures[figure] += since.elapsed().as_micros() as u64;
    }

    /// Whatever updates only the GPU has are lost.
    fn empty_cache(&mut self, gpu: Option<&Gpu>) {
        (self.figures, self.cache) = (self.figures(), None);
        let _ = gpu.map(|gpu| gpu.lane.synchronize());
        self.device.forget_rows();
    }
}

impl Tables {
    pub(crate) fn new() -> Result<Self, Error> {
        let cannot = |error| Error::System(format!("join the job: {error}"));
        let archive =
            StorageSettings::from_env().map_err(cannot)?.map(|it| Archive::new(&it.uri, &it.s3));
        Ok(Self(Arc::new(Shared {
            budget: Budget::from_env().map_err(cannot)?,
            archive,
            state: OnceLock::new(),
        })))
    }

    pub(crate) fn companion(&self) -> Arc<dyn Companion> {
        self.0.clone()
    }

    /// Makes a table, or finds the one of that name. A worker's cache of rows that live on servers
    /// has `cache_rows` in its device tier, and ten times as many in its host tier.
    pub fn open(&self, settings: Settings, cache_rows: usize) -> Result<Table, Error> {
        settings.check().map_err(Error::Invalid)?;
        let (key, settings, state) = (settings.key(), Arc::new(settings), &mut *self.state());
        let stored = state.ledger.tables.get(&key).map(|account| &account.settings);
        let mut earlier = stored.into_iter().chain(state.open.get(&key).map(|open| &open.settings));
        earlier.try_for_each(|earlier| settings.check_same(earlier)).map_err(Error::Invalid)?;
        if state.open.len() >= MOST_TABLES && !state.open.contains_key(&key) {
            return Err(Error::Invalid(format!("a job may have {MOST_TABLES} tables")));
        }
        let open = state.open.entry(key).or_insert_with(|| Open {
            pushes: Vec::new(),
            device: OnDevice::default(),
            settings: settings.clone(),
            unborn: HashSet::new(),
            recent: VecDeque::new(),
            cache_rows,
            cache: None,
            figures: Figures::default(),
        });
        if open.cache_rows != cache_rows {
            state.settle().and_then(|()| state.write_back(key))?;
            let open = state.open.get_mut(&key).expect("a table stays open");
            open.cache_rows = cache_rows;
            open.empty_cache(state.gpu.as_ref());
        }
        Ok(Table { rate: 0.01, key, settings, tables: self.clone() })
    }

    /// Like [`Table::lookup`], in one round trip. A query with bags gets a row for each bag.
    pub fn lookup(&self, queries: &[Query<'_>], insert: bool) -> Result<Vec<Buffer>, Error> {
        self.with(|state| state.lookup(queries, insert))
    }

    /// Like [`Self::lookup`] on a GPU, whose memory then has the table's device tier. Each query comes
    /// with room for its rows. The work takes its place in `stream`.
    pub fn lookup_on_device(
        &self,
        queries: &[(DeviceQuery<'_>, Span<'_>)],
        insert: bool,
        stream: &Stream,
    ) -> Result<(), Error> {
        self.with(|state| state.lookup_on_device(queries, insert, stream))
    }

    /// Like [`Self::push`] on a GPU. False, with nothing pushed, if a gradient is not finite.
    pub fn try_push_on_device(
        &self,
        query: &DeviceQuery<'_>,
        gradients: Span<'_>,
        factor: f32,
        stream: &Stream,
    ) -> Result<bool, Error> {
        self.with(|state| state.push_on_device(query, gradients, factor, stream))
    }

    pub fn prefetch(&self, queries: &[Query<'_>]) -> Result<(), Error> {
        self.with(|state| state.prefetch(queries))
    }

    /// Like [`Table::push`], of each query's gradients times `factor`. Returns the first table whose
    /// gradients are not finite. Nothing of such a query is pushed.
    pub fn try_push<'a>(
        &self,
        pushes: &[(Query<'a>, &[f32])],
        factor: f32,
    ) -> Result<Option<&'a Table>, Error> {
        self.with(|state| state.push(pushes, factor))
    }

    pub fn push(&self, query: Query<'_>, gradients: &[f32], factor: f32) -> Result<(), Error> {
        let unsound = self.try_push(&[(query, gradients)], factor)?;
        unsound.map_or(Ok(()), |table| Err(table.not_finite()))
    }

    /// Like [`Table::step`] for all of `tables` at once, with the pushes multiplied by `factor`.
    pub fn step(&self, tables: &[&Table], factor: f32) -> Result<(), Error> {
        self.with(|state| state.step(tables, factor))
    }

    pub(crate) fn state(&self) -> MutexGuard<'_, State> {
        self.0.state()
    }

    pub(crate) fn with<T>(
        &self,
        work: impl FnOnce(&mut State) -> Result<T, Error>,
    ) -> Result<T, Error> {
        self.0.with(work)
    }
}

impl Shared {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.get().expect("the world has joined").lock()
    }

    /// A shard that is lost ends the epoch, as a lost worker does.
    fn with<T>(&self, work: impl FnOnce(&mut State) -> Result<T, Error>) -> Result<T, Error> {
        shoal_collective::note_activity();
        let state = &mut *self.state();
        state.settle().and_then(|()| work(state)).map_err(|error| match error {
            Error::MembershipChanged(text) => state.group.abort_epoch(text),
            error => error,
        })
    }
}

impl State {
    pub fn open(&mut self, table: &Table) -> &mut Open {
        self.open.get_mut(&table.key).expect("a table stays open")
    }

    /// A table that was opened before the job went back to a checkpoint may not be the one there.
    fn check<'a>(&self, tables: impl Iterator<Item = &'a Table>) -> Result<(), Error> {
        let mut seen = HashSet::new();
        for table in tables {
            if let Some(account) = self.ledger.tables.get(&table.key) {
                table.settings.check_same(&account.settings).map_err(Error::Invalid)?;
            }
            if !seen.insert(table.key) {
                return Err(table.invalid("one call may name it only once"));
            }
        }
        Ok(())
    }

    fn own_refusal(&self, refusal: crate::store::Refusal) -> Error {
        own_refusal(&self.group, refusal)
    }
}

fn own_refusal(group: &Group, refusal: crate::store::Refusal) -> Error {
    crate::remote::refused(&group.host(group.rank()).unwrap_or_default(), refusal)
}
