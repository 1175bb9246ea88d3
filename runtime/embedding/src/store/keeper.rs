//! A store that several threads use, and its checkpoints.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::{RwLock, RwLockReadGuard, RwLockWriteGuard};
use shoal_core::env::Budget;
use shoal_storage::Archive;
use shoal_transport::waiting::{NAP, note_activity};

use super::room::Room;
use super::shard::Shard;
use super::{Parcel, Refusal, Share, Shelves, Store};
use crate::catalog::{Catalog, Packer, Part};
use crate::change::Change;
use crate::ledger::Position;
use crate::shards::{Shards, Slice};

/// For each table's key, the least stamp that is wanted.
pub type Floors = BTreeMap<u64, u32>;

pub struct Keeper(RwLock<Store>);

impl Keeper {
    pub fn new(budget: Budget, is_server: bool) -> Arc<Self> {
        Arc::new(Self(RwLock::new(Store::new(Shelves::new(Room::open(budget, is_server))))))
    }

    /// The store as it is.
    pub fn read(&self) -> RwLockReadGuard<'_, Store> {
        self.0.read()
    }

    pub fn write(&self) -> RwLockWriteGuard<'_, Store> {
        self.0.write()
    }

    /// The store at `at` or, unless it must be `exact`, at a later tick of that epoch.
    pub fn read_at(
        &self,
        at: &Position,
        shards: Shards,
        exact: bool,
    ) -> Result<RwLockReadGuard<'_, Store>, Refusal> {
        let mut store = self.read();
        if store.is_behind(at) {
            drop(store);
            let mut behind = self.write();
            behind.advance(at)?;
            store = RwLockWriteGuard::downgrade(behind);
        }
        check(&store, at, shards, exact).map(|()| store)
    }

    pub fn write_at(&self, at: &Position) -> Result<RwLockWriteGuard<'_, Store>, Refusal> {
        let mut store = self.write();
        store.advance(at)?;
        check(&store, at, Shards::NONE, true).map(|()| store)
    }

    pub fn stage(&self, at: &Position, share: Share, changes: Vec<Change>) -> Result<(), Refusal> {
        // Training waits for a checkpoint rather than let it take the rows' memory.
        let is_crowded = |store: &Store| store.shelves.usage.pinned > store.shelves.room.memory / 3;
        while is_crowded(&self.read()) {
            note_activity();
            std::thread::sleep(NAP);
        }
        self.write_at(at)?.stage(share, changes)
    }

    /// Keeps the rows as they are at `at` until the pin is dropped, or another is made.
    pub fn pin(self: &Arc<Self>, at: &Position) -> Result<Pin, Refusal> {
        let (mut store, number) = (self.write_at(at)?, shoal_transport::random_u64());
        unpin(&mut store)?;
        store.pin = Some(number);
        Ok(Pin { keeper: self.clone(), number })
    }

    /// Comes to hold `shards` and no others, from a checkpoint or with no rows.
    pub fn restore(
        &self,
        at: &Position,
        shards: Shards,
        from: Option<(&Archive, &Catalog)>,
    ) -> Result<(), Refusal> {
        self.write_at(at)?.clear()?;
        if let Some((archive, catalog)) = from {
            catalog.read(archive, shards, |account, shard, parcel| {
                note_activity();
                self.write_at(at)?.shelves.unpack(&account.settings, account.clock, shard, &parcel)
            })?;
        }
        let mut store = self.write_at(at)?;
        store.shelves.tidy().map(|()| store.held = shards)
    }
}

fn check(store: &Store, at: &Position, shards: Shards, exact: bool) -> Result<(), Refusal> {
    if store.epoch != at.epoch || (exact && store.mark != at.mark) {
        return Err(Refusal::Stale);
    }
    (shards - store.held).is_empty().then_some(()).ok_or(Refusal::Lacking)
}

fn unpin(store: &mut Store) -> Result<(), Refusal> {
    store.pin = None;
    store.shelves.tables.values_mut().flat_map(|shelf| &mut shelf.shards).for_each(Shard::unpin);
    store.shelves.tidy()
}

pub struct Pin {
    keeper: Arc<Keeper>,
    number: u64,
}

impl Pin {
    /// Writes files into `annex`, while ticks go on. It calls `between` after each shard.
    pub fn save(
        &self,
        archive: &Archive,
        annex: &str,
        shards: Shards,
        floors: &Floors,
        between: impl Fn(),
    ) -> Result<Vec<Part>, Refusal> {
        let mut packer = Packer::new(archive, annex, self.keeper.read().shelves.room.part);
        for shard in shards.iter() {
            let first = self.keeper.read().shelves.slice(shard);
            for slice in std::iter::successors(Some(first), |it| it.next()) {
                for (&key, &floor) in floors {
                    packer.add(key, shard, self.pack(key, (shard, slice), floor)?)?;
                }
            }
            between();
        }
        Ok(packer.finish()?)
    }

    fn pack(&self, key: u64, part: (usize, Slice), floor: u32) -> Result<Parcel, Refusal> {
        let store = self.keeper.read();
        if store.pin != Some(self.number) || !store.held.has(part.0) {
            return Err(Refusal::Lacking);
        }
        store.shelves.pack(key, part, true, floor)
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        let mut store = self.keeper.write();
        if store.pin == Some(self.number) {
            let _ = unpin(&mut store); // A broken disk shows again at the next tick.
        }
    }
}
