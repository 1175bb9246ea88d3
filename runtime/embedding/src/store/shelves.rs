//! All the rows that one process keeps, within its budget. It knows nothing of ticks.

use std::collections::BTreeMap;
use std::num::NonZero;
use std::sync::Arc;

use super::Refusal;
use super::disk::Disk;
use super::room::Room;
use super::shard::{Keeping, Parcel, Shard};
use super::shelf::Shelf;
use super::usage::Usage;
use crate::change::Change;
use crate::found::Found;
use crate::rules::{Head, Order};
use crate::settings::MOST_WIDTH;
use crate::shards::{Shards, Slice};
use crate::{Settings, threads};

/// What a row costs beside its record.
const OVERHEAD_BYTES: u64 = 32;

pub struct Shelves {
    pub room: Room,
    pub usage: Usage,
    pub(super) disk: Disk,
    pub(super) tables: BTreeMap<u64, Shelf>,
    /// Goes round the shards, for spilling.
    hand: usize,
    /// Some shard may have a way back.
    has_undo: bool,
}

impl Shelves {
    pub fn new((room, disk): (Room, Disk)) -> Self {
        Self {
            room,
            usage: Usage::default(),
            disk,
            tables: BTreeMap::new(),
            hand: 0,
            has_undo: false,
        }
    }

    fn shelf(
        &mut self,
        settings: &Arc<Settings>,
        clock: u32,
    ) -> Result<(&mut Shelf, &Disk), Refusal> {
        let shelf = self.tables.entry(settings.key()).or_insert_with(|| Shelf::new(settings));
        shelf.clock = clock;
        (shelf.settings == *settings).then_some((shelf, &self.disk)).ok_or(Refusal::Malformed)
    }

    pub fn each_shard(
        &mut self,
        shards: Shards,
        work: impl Fn(&mut Shard, &Disk) -> Result<(), Refusal>,
    ) -> Result<(), Refusal> {
        if shards.is_empty() {
            return Ok(());
        }
        for shelf in self.tables.values_mut() {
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
        match shelf {
            Some(shelf) => shelf.find(&self.disk, ids, &mut found)?,
            None => {
                let heads = found.heads.view_mut().iter_mut().zip(ids);
                heads.for_each(|(head, &id)| *head = Head::absent(id));
            }
        }
        Ok(found)
    }

    /// [`Self::find`] for each key, ids and words.
    pub fn find_all(&self, wants: &[(u64, &[u64], usize)]) -> Result<Vec<Found>, Refusal> {
        let costs = wants.iter().map(|(_, ids, words)| threads::cost(ids.len(), *words));
        let work = costs.fold(0, usize::saturating_add);
        let found =
            threads::map(work, wants.iter(), |&(key, ids, words)| self.find(key, ids, words));
        found.into_iter().collect()
    }

    /// Each rank has a change for each order. No two changes of one order have an id in common.
    pub fn apply(
        &mut self,
        orders: &[Order],
        ranks: &[&Vec<Change>],
        keeping: Keeping,
    ) -> Result<(), Refusal> {
        let (mut jobs, mut work) = (BTreeMap::new(), 0);
        for (at, order) in orders.iter().enumerate() {
            self.shelf(&order.settings, order.clock)?;
            let changes = Vec::from_iter(ranks.iter().map(|changes| &changes[at]));
            work += Shelf::cost(order, &changes);
            jobs.insert(order.settings.key(), (order, changes));
        }
        self.has_undo |= keeping.undo;
        let jobs = self.tables.iter_mut().filter_map(|(key, shelf)| Some((shelf, jobs.get(key)?)));
        let growths = threads::map(work, jobs, |(shelf, (order, changes))| {
            shelf.apply(&self.disk, order, changes, keeping)
        });
        self.grow(growths.into_iter().sum::<Result<_, _>>()?)
    }

    /// Takes those of `found` whose heads are rows', in any order.
    pub fn write_back(&mut self, key: u64, found: &Found, keeping: Keeping) -> Result<(), Refusal> {
        let shelf = self.tables.get_mut(&key).ok_or(Refusal::Lacking)?;
        self.has_undo |= keeping.undo;
        shelf.write_back(&self.disk, found, keeping).and_then(|growth| self.grow(growth))
    }

    /// Drops the way back.
    pub fn commit(&mut self) {
        if std::mem::take(&mut self.has_undo) {
            let shards = self.tables.values_mut().flat_map(|shelf| &mut shelf.shards);
            self.usage.memory = self.usage.memory.saturating_sub(shards.map(Shard::commit).sum());
        }
    }

    fn grow(&mut self, growth: Usage) -> Result<(), Refusal> {
        self.usage = self.usage + growth;
        if self.usage.memory > self.room.memory { self.tidy() } else { Ok(()) }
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
        let growth = Usage::growth(&mut shelf.shards[shard], |shard| shard.unpack(disk, parcel))?;
        self.grow(growth)?;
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
        self.usage = shards.iter().map(|shard| shard.usage()).sum();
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
