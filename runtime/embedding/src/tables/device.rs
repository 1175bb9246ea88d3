//! A worker's calls on tables whose ids, rows and gradients are on its GPU.
//!
//! With servers or other workers, every tick is applied on the host too, so the tier is only a copy.
//! A lone worker's own table is updated on the GPU alone, and *written back* before the host needs it:
//! for a checkpoint, a new epoch, a lookup from the host, or a tick that may have to be undone.

use std::collections::VecDeque;
use std::time::Instant;

use shoal_collective::Error;
use shoal_core::Figure;
use shoal_cuda::{Memory, Span, Stream};

use super::State;
use crate::change::Change;
use crate::device::{DeviceQuery, Gpu, Pushes, Scratch, Tier, WriteBack};
use crate::found::Found;
use crate::ledger::Position;
use crate::rules::Order;
use crate::{Query, Table};

/// The most prefetched batches whose rows are kept for their turn.
const AHEAD: u32 = 32;

/// What a worker has of a table on its GPU.
#[derive(Default)]
pub(crate) struct OnDevice {
    pub pushes: Pushes,
    scratch: Scratch,
    /// Made on first use in each epoch.
    tier: Option<Tier>,
    /// The last tick, which the tier is to apply once it is known whether that is final.
    pending: Option<Order>,
    /// Prefetched ids, on their way from the servers to the host.
    coming: VecDeque<Vec<u64>>,
    prefetched: Memory,
    /// Prefetches that no lookup has followed.
    ahead: u32,
}

/// A table's pushes on the GPU, as a tick takes them.
pub(super) struct Taken {
    /// Nothing if a sum is not finite.
    pub change: Option<Change>,
    /// It has been multiplied by the step's factor.
    pub is_scaled: bool,
    /// It lacks the ids that the tier has, which only the tier is to update.
    pub is_split: bool,
}

impl OnDevice {
    pub fn is_in_use(&self) -> bool {
        self.tier.is_some()
    }

    /// The lane must have nothing left to do.
    pub fn forget_rows(&mut self) {
        (self.tier, self.pending, self.ahead) = (None, None, 0);
        self.coming.clear();
    }
}

impl State {
    /// Runs `work` after what the caller's stream has been given, and before what it is given next.
    fn between<T>(
        &mut self,
        stream: &Stream,
        work: impl FnOnce(&mut Self) -> Result<T, Error>,
    ) -> Result<T, Error> {
        if self.gpu.is_none() {
            self.gpu = Some(Gpu::new(stream.device())?);
        }
        let (own, theirs) = (self.gpu().lane.device(), stream.device());
        if own != theirs {
            return Err(Error::Invalid(format!(
                "this worker's tables are on {own}, and the tensor is on {theirs}"
            )));
        }
        self.gpu().lane.follow(&stream.mark()?)?;
        let outcome = work(self);
        stream.follow(&self.gpu().lane.mark()?)?;
        outcome
    }

    fn gpu(&mut self) -> &mut Gpu {
        self.gpu.as_mut().expect("a table has been used on it")
    }

    fn parts(&mut self, key: u64) -> (&mut Gpu, &mut OnDevice) {
        let open = self.open.get_mut(&key).expect("a table stays open");
        (self.gpu.as_mut().expect("a table has been used on it"), &mut open.device)
    }

    fn oldest(&self, table: &Table) -> u32 {
        table.settings.oldest(self.ledger.clock(table.key))
    }

    pub(super) fn lookup_on_device(
        &mut self,
        queries: &[(DeviceQuery<'_>, Span<'_>)],
        insert: bool,
        stream: &Stream,
    ) -> Result<(), Error> {
        let started = Instant::now();
        self.check(queries.iter().map(|(query, _)| query.table))?;
        let found = self.between(stream, |state| {
            let mut missing = Vec::new();
            for (query, out) in queries {
                query.check_sizes(state.gpu(), *out, "results")?;
                missing.push(state.locate(query)?);
            }
            let wanted =
                queries.iter().zip(&missing).map(|((query, _), ids)| query.table.query(ids));
            let wanted: Vec<_> = wanted.collect();
            let (mut found, mut all) = (state.find_whole(&wanted)?.into_iter(), Vec::new());
            for ((query, out), wanted) in queries.iter().zip(&wanted) {
                let own = (!wanted.ids.is_empty()).then(|| found.next()).flatten();
                let values = own.as_ref().map(|(batch, found)| {
                    let found = found.first_words(query.table.settings.value_words());
                    state.finish(&[*wanted], vec![(batch.clone(), found)], insert).remove(0)
                });
                let (gpu, OnDevice { scratch, tier, .. }) = state.parts(query.table.key);
                scratch.gather(
                    gpu,
                    tier.as_ref().expect("it was located"),
                    query,
                    values.as_ref().map_or(&[], |it| it.floats()),
                    *out,
                )?;
                all.extend(own.map(|(_, found)| (query.table, found)));
            }
            Ok(all)
        })?;
        // The caller's stream does not wait for these.
        found.iter().try_for_each(|(table, found)| self.admit(table, found))?;
        for (query, _) in queries {
            while self.promote(query.table, false)? {}
            let ahead = &mut self.open(query.table).device.ahead;
            *ahead = ahead.saturating_sub(1);
        }
        queries.first().inspect(|(first, _)| self.open(first.table).count_lookup(started));
        Ok(())
    }

    /// Returns the distinct ids that the tier lacks.
    fn locate(&mut self, query: &DeviceQuery<'_>) -> Result<Vec<u64>, Error> {
        let (table, rows, oldest) =
            (query.table, self.open(query.table).cache_rows, self.oldest(query.table));
        let (gpu, own) = self.parts(table.key);
        if own.tier.is_none() {
            let tier = Tier::new(gpu, &table.settings, rows);
            own.tier = Some(tier.map_err(|error| {
                Error::System(format!(
                    "make the cache of {}: {error}; lower cache_rows",
                    table.settings
                ))
            })?);
        }
        // If no later batch has been announced, the next to come must be this one.
        while self.open(table).device.coming.len() as u32 >= self.open(table).device.ahead.max(1)
            && self.promote(table, true)?
        {}
        let (gpu, OnDevice { scratch, tier, .. }) = self.parts(table.key);
        let tier = tier.as_mut().expect("it was made");
        let turn = tier.next_turn();
        let counts =
            scratch.locate(gpu, tier, query, (oldest, turn)).and_then(|()| gpu.counts())?;
        if !counts.is_query_sound() {
            return Err(query.fault(gpu));
        }
        let missing = scratch.missing(gpu, query.ids, &counts)?;
        self.open(table).figures[Figure::DeviceHits] += u64::from(counts.hits);
        Ok(missing)
    }

    /// Has the tier fetch the rows of `query`, by way of the host's if they are on servers.
    pub(super) fn prefetch_to_device(&mut self, query: &Query<'_>) -> Result<Vec<u64>, Error> {
        let (table, own) = (query.table, &mut self.open(query.table).device);
        if !own.tier.as_ref().is_some_and(Tier::has_room) {
            return Ok(Vec::new());
        }
        own.ahead = AHEAD.min(own.ahead + 1);
        if self.keeper.is_some() {
            return self.fill(table, query.ids).map(|()| Vec::new());
        }
        let missing = self.lacking(table, query.ids)?;
        let coming = &mut self.open(table).device.coming;
        coming.drain(..coming.len().saturating_sub(AHEAD as usize - 1));
        coming.push_back(missing.clone());
        Ok(missing)
    }

    /// Takes the oldest prefetched rows from the host. False if there are none, or they are not there yet.
    fn promote(&mut self, table: &Table, may_wait: bool) -> Result<bool, Error> {
        let open = self.open(table);
        let is_there = |ids: &mut Vec<u64>| {
            may_wait || open.cache.as_ref().is_none_or(|cache| !cache.is_fetching(ids))
        };
        let Some(ids) = open.device.coming.pop_front_if(is_there) else { return Ok(false) };
        if !ids.is_empty() {
            self.await_turn(&table.query(&ids))?;
            self.fill(table, &ids)?;
        }
        Ok(true)
    }

    fn fill(&mut self, table: &Table, ids: &[u64]) -> Result<(), Error> {
        let (missing, counted) = (self.lacking(table, ids)?, self.open(table).figures);
        let found = self.find_whole(&[table.query(&missing)])?;
        // They count as hits or misses when they are looked up.
        for figure in [Figure::HostHits, Figure::Misses] {
            self.open(table).figures[figure] = counted[figure];
        }
        found.iter().try_for_each(|(_, found)| self.admit(table, found))
    }

    /// Those of `ids` that the tier lacks. It keeps the rest for a while.
    fn lacking(&mut self, table: &Table, ids: &[u64]) -> Result<Vec<u64>, Error> {
        let oldest = self.oldest(table);
        let (gpu, OnDevice { scratch, tier, prefetched, .. }) = self.parts(table.key);
        let tier = tier.as_mut().expect("it is in use");
        prefetched.reserve(&gpu.lane, size_of_val(ids), 0)?;
        let (query, turn) = (
            DeviceQuery { table, ids: prefetched.span().first(size_of_val(ids)), bags: None },
            tier.next_turn(),
        );
        gpu.lane.upload(ids, query.ids)?;
        let counts =
            scratch.locate(gpu, tier, &query, (oldest, turn)).and_then(|()| gpu.counts())?;
        scratch.missing(gpu, query.ids, &counts)
    }

    fn admit(&mut self, table: &Table, found: &Found) -> Result<(), Error> {
        // A batch that is fetched ahead takes up to three turns.
        let ages = (self.oldest(table), 1 + 3 * self.open(table).device.ahead);
        let moved = self.with_tier(table.key, Some(self.at), |gpu, tier, write_back| {
            tier.admit(gpu, found, ages, write_back)
        })?;
        self.open(table).figures[Figure::Swaps] += moved.unwrap_or(0);
        Ok(())
    }

    /// Rows are written back to the store as it is `at` a position, or else just as it is.
    fn with_tier<T>(
        &mut self,
        key: u64,
        at: Option<Position>,
        work: impl FnOnce(&mut Gpu, &mut Tier, WriteBack<'_>) -> Result<T, Error>,
    ) -> Result<Option<T>, Error> {
        let (open, group, keeper) =
            (self.open.get_mut(&key).expect("a table stays open"), &self.group, &self.keeper);
        let write_back = |found: &Found| {
            let keeper = keeper.as_ref().expect("only a table that is here has dirty rows");
            let store = at.map_or_else(|| Ok(keeper.write()), |at| keeper.write_at(&at));
            store
                .and_then(|mut store| store.write_back(key, found))
                .map_err(|refusal| super::own_refusal(group, refusal))
        };
        self.gpu
            .as_mut()
            .zip(open.device.tier.as_mut())
            .map(|(gpu, tier)| work(gpu, tier, &write_back))
            .transpose()
    }

    pub(super) fn write_back(&mut self, key: u64) -> Result<(), Error> {
        self.with_tier(key, Some(self.at), |gpu, tier, write_back| tier.flush(gpu, write_back))
            .map(drop)
    }

    pub(super) fn write_back_all(&mut self) -> Result<(), Error> {
        Vec::from_iter(self.open.keys().copied())
            .into_iter()
            .try_for_each(|key| self.write_back(key))
    }

    /// Brings the tiers to the last tick. It comes before anything else that could advance the store.
    pub(super) fn settle(&mut self) -> Result<(), Error> {
        if self.gpu.is_none() {
            return Ok(());
        }
        let keys = Vec::from_iter(self.open.keys().copied());
        // The store's way back is to lead to the last final tick, so it must first have all of that.
        if self.at.needs_undo() && self.written_back != self.at.base {
            keys.iter().try_for_each(|&key| {
                self.with_tier(key, None, |gpu, tier, write_back| tier.flush(gpu, write_back))
                    .map(drop)
            })?;
            self.written_back = self.at.base;
        }
        for key in keys {
            let (gpu, OnDevice { pending, tier, pushes, .. }) = self.parts(key);
            pending
                .take()
                .zip(tier.as_mut())
                .map(|(order, tier)| tier.update(gpu, &order, pushes.sums(), true))
                .transpose()?;
        }
        Ok(())
    }

    pub(super) fn push_on_device(
        &mut self,
        query: &DeviceQuery<'_>,
        gradients: Span<'_>,
        factor: f32,
        stream: &Stream,
    ) -> Result<bool, Error> {
        self.between(stream, |state| {
            let (gpu, OnDevice { pushes, scratch, .. }) = state.parts(query.table.key);
            query.check_sizes(gpu, gradients, "gradients")?;
            pushes.push(gpu, scratch, query, gradients, factor)
        })
    }

    /// It changes nothing that could be seen, so a step that fails here can be tried again.
    pub(super) fn take_from_device(
        &mut self,
        table: &Table,
        factor: f32,
    ) -> Result<Option<Taken>, Error> {
        let (is_alone, oldest, dim) = (
            self.group.size() == 1 && self.keeper.is_some(),
            self.oldest(table),
            table.settings.dim,
        );
        let open = self.open(table);
        let is_all = open.pushes.is_empty() && !table.settings.dense;
        let is_split = is_alone && is_all && open.device.tier.as_ref().is_some_and(Tier::has_room);
        let has_pushed = !open.device.pushes.is_empty();
        if !is_split {
            self.write_back(table.key)?;
        }
        if !has_pushed {
            return Ok(None);
        }
        let (gpu, OnDevice { pushes, scratch, tier, .. }) = self.parts(table.key);
        let change = match (
            pushes.merge(gpu, scratch, dim, if is_all { factor } else { 1.0 })?,
            tier.as_ref(),
        ) {
            (false, _) => None,
            (true, Some(tier)) if is_split => pushes.missing(gpu, tier, dim, oldest)?,
            (true, _) => pushes.sums().download(gpu, dim)?,
        };
        Ok(Some(Taken { change, is_scaled: is_all, is_split }))
    }

    /// Does to the tier what a tick that has been agreed does to the table.
    pub(super) fn follow_on_device<'a>(
        &mut self,
        key: u64,
        order: &Order,
        is_split: bool,
        mut changes: impl Iterator<Item = &'a Change>,
    ) -> Result<(), Error> {
        if !self.open[&key].device.tier.as_ref().is_some_and(Tier::has_room) {
            return Ok(());
        }
        let (gpu, OnDevice { pushes: Pushes { spare, .. }, tier, pending, .. }) = self.parts(key);
        let (tier, oldest) = (tier.as_mut().expect("it has room"), order.oldest());
        if is_split {
            *pending = Some(order.clone());
            return Ok(());
        }
        let mut apply = |change: &Change| {
            spare.upload(gpu, order.settings.dim, change)?;
            spare.locate(gpu, tier, oldest).and_then(|()| tier.update(gpu, order, spare, false))
        };
        // The host has all of it, so a lack of memory costs only the tier's rows.
        if order.step.is_some()
            && changes
                .try_for_each(|it| if it.ids().is_empty() { Ok(()) } else { apply(it) })
                .is_ok()
        {
            return Ok(());
        }
        tier.clear(gpu)
    }
}
