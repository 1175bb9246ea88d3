//! All the rows that one process keeps, within its budget. It knows nothing of ticks.

use std::collections::BTreeMap;
use std::num::NonZero;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Refusal;
use super::disk::Disk;
use super::room::Room;
use super::shard::{Keeping, Parcel, Shard};
use crate::change::Change;
use crate::found::Found;
use crate::rules::{Head, Order};
use crate::settings::MOST_WIDTH;
use crate::shards::{SHARDS, Shards, Slice, runs, shard_of, span};
use crate::{Settings, threads};

/// Shards that one thread takes at a time.
const GROUP: usize = 8;
/// What a row costs beside its record.
const OVERHEAD_BYTES: u64 = 32;

pub struct Shelves {
    pub room: Room,
    pub usage: Usage,
    pub(super) disk: Disk,
    pub(super) tables: BTreeMap<u64, Shelf>,
    /// Goes round the shards, for spilling.
    hand: usize,
}

pub(super) struct Shelf {
    pub settings: Arc<Settings>,
    pub clock: u32,
    pub shards: Vec<Shard>,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub struct Usage {
    pub rows: u64,
    pub memory: u64,
    pub disk: u64,
    /// Of the memory, what is kept for a checkpoint.
    pub pinned: u64,
}

impl Usage {
    pub fn bytes(&self) -> u64 {
        self.memory + self.disk
    }
}

impl Shelves {
    pub fn new((room, disk): (Room, Disk)) -> Self {
        Self { room, usage: Usage::default(), disk, tables: BTreeMap::new(), hand: 0 }
    }

    fn shelf(
        &mut self,
        settings: &Arc<Settings>,
        clock: u32,
    ) -> Result<(&mut Shelf, &Disk), Refusal> {
        let (key, width) = (settings.key(), settings.width());
        let shards = || (0..SHARDS).map(|shard| Shard::new((key, shard), width)).collect();
        let shelf = self.tables.entry(key).or_insert_with(|| Shelf {
            settings: settings.clone(),
            clock,
            shards: shards(),
        });
        shelf.clock = clock;
        (shelf.settings == *settings).then_some((shelf, &self.disk)).ok_or(Refusal::Malformed)
    }

    pub fn each_shard(
        &mut self,
        shards: Shards,
        work: impl Fn(&mut Shard, &Disk) -> Result<(), Refusal>,
    ) -> Result<(), Refusal> {
        for shelf in self.tables.values_mut().filter(|_| !shards.is_empty()) {
            shards.iter().try_for_each(|shard| work(&mut shelf.shards[shard], &self.disk))?;
        }
        self.tidy()
    }

    pub fn clear(&mut self) -> Result<(), Refusal> {
        self.each_shard(Shards::ALL, Shard::clear).map(|()| self.tables.clear())
    }

    /// `ids` are in order of shard.
    pub fn find(&self, key: u64, ids: &[u64], words: usize) -> Result<Found, Refusal> {
        let shelf = self.tables.get(&key);
        if words == 0 || words > shelf.map_or(MOST_WIDTH, |shelf| shelf.settings.width()) {
            return Err(Refusal::Malformed);
        }
        let mut found = Found::try_with_room(ids.len(), words).ok_or(Refusal::Malformed)?;
        let outcomes =
            threads::map(ids.len() * words.max(16), found.chunks(), |(first, (heads, records))| {
                let ids = &ids[first..first + heads.len()];
                let Some(Shelf { shards, .. }) = shelf else {
                    heads.iter_mut().zip(ids).for_each(|(head, &id)| *head = Head::absent(id));
                    return Ok(());
                };
                runs(ids).try_for_each(|(shard, run)| {
                    let records = &mut records[run.start * words..run.end * words];
                    shards[shard].find(&self.disk, &ids[run.clone()], &mut heads[run], records)
                })
            });
        outcomes.into_iter().collect::<Result<(), _>>().map(|()| found)
    }

    /// No two of the `changes` have an id in common.
    pub fn apply(
        &mut self,
        order: &Order,
        changes: &[&Change],
        keeping: Keeping,
    ) -> Result<(), Refusal> {
        let ((shelf, disk), rules) = (self.shelf(&order.settings, order.clock)?, order.rules());
        let dim = order.settings.dim;
        let work = changes.iter().map(|it| (it.ids().len() + it.births().len()) * dim).sum();
        let groups = shelf.shards.chunks_mut(GROUP).zip((0..).step_by(GROUP));
        let outcomes = threads::map(work, groups, |(shards, first): (_, usize)| {
            let pushed = changes.iter().map(|change| (change.ids(), Some(change.values())));
            for (ids, values) in pushed.chain(changes.iter().map(|change| (change.births(), None)))
            {
                let own = span(ids, first..first + GROUP);
                for (shard, run) in runs(&ids[own.clone()]) {
                    let run = own.start + run.start..own.start + run.end;
                    let values = values.map(|values| &values[run.start * dim..run.end * dim]);
                    shards[shard - first].apply(disk, &rules, keeping, &ids[run], values)?;
                }
            }
            Ok(())
        });
        outcomes.into_iter().collect::<Result<(), Refusal>>()?;
        // Often enough that what has expired is never much more than what has not.
        if let Some(age) = order.settings.expire_after.filter(|_| !(keeping.undo || keeping.pinned))
        {
            let count = SHARDS.div_ceil(age.max(8) as usize);
            for turn in 0..count {
                let shard = &mut shelf.shards[(order.clock as usize * count + turn) % SHARDS];
                shard.sweep(disk, order.settings.oldest(order.clock))?;
            }
        }
        Ok(())
    }

    /// Takes those of `found` whose heads are rows', in any order.
    pub fn write_back(&mut self, key: u64, found: &Found, keeping: Keeping) -> Result<(), Refusal> {
        let (shelf, disk) = (self.tables.get_mut(&key).ok_or(Refusal::Lacking)?, &self.disk);
        let mut rows = vec![Vec::new(); SHARDS];
        found
            .rows()
            .filter(|(head, _)| head.is_row())
            .for_each(|row| rows[shard_of(row.0.id)].push(row));
        let groups = shelf.shards.chunks_mut(GROUP).zip(rows.chunks(GROUP));
        let outcomes = threads::map(found.records.floats().len(), groups, |(shards, rows)| {
            shards
                .iter_mut()
                .zip(rows)
                .try_for_each(|(shard, rows)| shard.write_back(disk, keeping, rows))
        });
        outcomes.into_iter().collect::<Result<(), _>>().and_then(|()| self.tidy())
    }

    /// Refuses changes that would not fit, and names the table that asks for the most.
    pub fn check_room<'a>(
        &self,
        changes: impl Iterator<Item = (&'a Order, &'a Change)> + Clone,
    ) -> Result<(), Refusal> {
        let bytes = |order: &Order, rows: usize| {
            rows as u64 * (4 * order.settings.width() as u64 + OVERHEAD_BYTES)
        };
        let at_most: u64 = changes
            .clone()
            .map(|(order, it)| bytes(order, it.ids().len() + it.births().len()))
            .sum();
        if self.usage.bytes() + at_most <= self.room.capacity() {
            return Ok(());
        }
        let mut needs = BTreeMap::<_, u64>::new();
        for (order, change) in changes {
            let found = self.find(order.settings.key(), change.ids(), 1)?;
            let new = found
                .heads()
                .iter()
                .filter(|head| !head.is_row())
                .count()
                .max(change.births().len());
            *needs.entry(order.settings.to_string()).or_default() += bytes(order, new);
        }
        let fits = self.usage.bytes() + needs.values().sum::<u64>() <= self.room.capacity();
        let largest =
            needs.into_iter().filter(|&(_, need)| need > 0 && !fits).max_by_key(|&(_, need)| need);
        largest.map_or(Ok(()), |(table, _)| Err(self.full(&table)))
    }

    fn full(&self, table: &str) -> Refusal {
        let [memory, disk] = [self.room.memory, self.room.disk].map(|bytes| bytes >> 20);
        Refusal::Full(format!(
            "add rows to {table}: its room for {memory} MiB of rows in memory and {disk} MiB on disk is full"
        ))
    }

    pub fn unpack(
        &mut self,
        settings: &Arc<Settings>,
        clock: u32,
        shard: usize,
        parcel: &Parcel,
    ) -> Result<(), Refusal> {
        let (shelf, disk) = self.shelf(settings, clock)?;
        let shard = &mut shelf.shards[shard];
        let before = shard.memory_bytes();
        shard.unpack(disk, parcel)?;
        let after = shard.memory_bytes();
        self.usage.memory = (self.usage.memory + after).saturating_sub(before);
        if self.usage.memory > self.room.memory {
            self.tidy()?;
        }
        (self.usage.bytes() <= self.room.capacity())
            .then_some(())
            .ok_or_else(|| self.full(&settings.to_string()))
    }

    /// Spills what is past the budget, and takes stock.
    pub fn tidy(&mut self) -> Result<(), Refusal> {
        let mut shards: Vec<_> =
            self.tables.values_mut().flat_map(|shelf| &mut shelf.shards).collect();
        let mut memory: u64 = shards.iter().map(|shard| shard.memory_bytes()).sum();
        for _ in 0..4 * shards.len() {
            if memory <= self.room.memory || self.room.disk == 0 {
                break;
            }
            self.hand = (self.hand + 1) % shards.len();
            let shard = &mut shards[self.hand];
            memory -= shard.memory_bytes();
            shard.spill(&self.disk)?;
            memory += shard.memory_bytes();
        }
        let total = |part: fn(&Shard) -> u64| shards.iter().map(|shard| part(shard)).sum();
        self.usage = Usage {
            rows: total(Shard::rows),
            memory,
            disk: total(Shard::disk_bytes),
            pinned: total(Shard::pinned_bytes),
        };
        Ok(())
    }

    pub fn count(&self, key: u64, shards: Shards, oldest: u32) -> Result<u64, Refusal> {
        let mut count = 0;
        for shard in self.shards(key, shards) {
            match oldest {
                0 => count += shard.rows(),
                _ => shard.visit(&self.disk, false, |head, _| {
                    count += u64::from(head.is_live_row(oldest))
                })?,
            }
        }
        Ok(count)
    }

    /// For each of the shards, the `most` ids that were updated last.
    pub fn newest(&self, key: u64, shards: Shards, most: usize) -> Result<Vec<Parcel>, Refusal> {
        let newest = |shard: &Shard| {
            let mut stamps = Vec::new();
            shard.visit(&self.disk, false, |head, _| stamps.push((head.stamp, head.id)))?;
            let floor = (stamps.len().checked_sub(most.max(1)))
                .map_or((0, 0), |at| *stamps.select_nth_unstable(at).1);
            shard.pack(&self.disk, false, |head| (head.stamp, head.id) >= floor)
        };
        self.shards(key, shards).map(newest).collect()
    }

    /// The first of as many slices as keep each within what is handled at a time.
    pub fn slice(&self, shard: usize) -> Slice {
        let parts = self.tables.values().map(|shelf| &shelf.shards[shard]);
        let bytes: u64 = parts.map(|part| part.memory_bytes() + part.disk_bytes()).sum();
        Slice { index: 0, of: NonZero::<u64>::MIN.saturating_add(bytes / self.room.part as u64) }
    }

    /// The ids with a stamp of at least `floor`.
    pub fn pack(
        &self,
        key: u64,
        (shard, slice): (usize, Slice),
        as_pinned: bool,
        floor: u32,
    ) -> Result<Parcel, Refusal> {
        let pack = |shelf: &Shelf| {
            shelf.shards[shard]
                .pack(&self.disk, as_pinned, |head| head.stamp >= floor && slice.has(head.id))
        };
        self.tables.get(&key).map_or(Ok(Parcel::default()), pack)
    }

    /// Each table's settings and clock.
    pub fn contents(&self) -> Vec<(Arc<Settings>, u32)> {
        self.tables.values().map(|shelf| (shelf.settings.clone(), shelf.clock)).collect()
    }

    fn shards(&self, key: u64, shards: Shards) -> impl Iterator<Item = &Shard> {
        self.tables
            .get(&key)
            .into_iter()
            .flat_map(move |shelf| shards.iter().map(|shard| &shelf.shards[shard]))
    }
}
