//! The shards that one process keeps, and how they follow the workers' ticks.
//!
//! A tick is *staged* by every rank before the ranks vote on it, and applied when a request first
//! names it. So the store never has to be told of a failure: a tick that nobody names is replaced.

mod blocks;
mod disk;
mod index;
mod keeper;
mod room;
mod rows;
mod shard;
mod shelf;
mod shelves;
mod usage;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use shoal_core::Epoch;

pub use self::blocks::Blocks;
pub use self::index::Index;
pub use self::keeper::{Floors, Keeper, Pin};
pub use self::shard::Parcel;
use self::shard::{Keeping, Shard};
pub use self::shelves::Shelves;
pub use self::usage::Usage;
use crate::change::Change;
use crate::found::Found;
use crate::ledger::{Mark, Position};
use crate::rules::Order;
use crate::shards::Shards;

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize, thiserror::Error)]
pub enum Refusal {
    #[error("the job has gone on without this worker")]
    Stale,
    #[error("it does not have those shards at that step")]
    Lacking,
    #[error("a message made no sense")]
    Malformed,
    /// These two complete "cannot …".
    #[error("cannot {0}")]
    Full(String),
    /// The store can no longer be trusted.
    #[error("cannot {0}")]
    Broken(String),
    #[error("{0}")]
    Storage(String),
    #[error("{0}")]
    Damaged(String),
}

impl From<shoal_storage::Error> for Refusal {
    fn from(error: shoal_storage::Error) -> Self {
        match error {
            shoal_storage::Error::Damaged(why) => Self::Damaged(why),
            error => Self::Storage(error.to_string()),
        }
    }
}

/// One rank's part in a tick.
#[derive(Clone, Deserialize, Serialize)]
pub struct Share {
    pub mark: Mark,
    pub rank: usize,
    pub ranks: usize,
    /// The store's shards from this tick on.
    pub keep: Shards,
    pub orders: Vec<Order>,
}

struct Staged {
    share: Share,
    /// By rank, a change for each order.
    changes: BTreeMap<usize, Vec<Change>>,
}

pub struct Store {
    pub shelves: Shelves,
    /// Those that are whole at the last tick.
    pub held: Shards,
    /// Those that are being copied here, and which request that is for.
    pub incoming: (Shards, u64),
    epoch: Epoch,
    base: Mark,
    mark: Mark,
    staged: Option<Staged>,
    /// The checkpoint that is being written.
    pin: Option<u64>,
}

impl Store {
    fn new(shelves: Shelves) -> Self {
        let (none, origin) = (Shards::NONE, Mark::ORIGIN);
        Self {
            shelves,
            held: none,
            incoming: (none, 0),
            epoch: Epoch::NONE,
            base: origin,
            mark: origin,
            staged: None,
            pin: None,
        }
    }

    /// The shards that it would have if the job went on from `mark`.
    pub fn reach(&self, mark: Mark) -> Shards {
        match self.whole(mark) {
            Some(staged) => self.held & staged.share.keep,
            None if mark != Mark::ORIGIN && (mark == self.mark || mark == self.base) => self.held,
            None => Shards::NONE,
        }
    }

    fn whole(&self, mark: Mark) -> Option<&Staged> {
        self.staged
            .as_ref()
            .filter(|it| it.share.mark == mark && it.changes.len() == it.share.ranks)
    }

    fn is_behind(&self, at: &Position) -> bool {
        (at.epoch, at.mark, at.base) > (self.epoch, self.mark, self.base)
    }

    fn advance(&mut self, at: &Position) -> Result<(), Refusal> {
        if at.epoch > self.epoch {
            self.open(at.opening)?;
            self.epoch = at.epoch;
        }
        if at.epoch < self.epoch || at.mark < self.mark {
            return Ok(());
        }
        self.commit(at.base);
        if self.whole(at.mark).is_some() {
            self.apply(at.needs_undo())?;
        } else if at.mark > self.mark {
            // It has missed a tick, so its rows are of no use.
            self.forget(self.held)?;
            (self.mark, self.base) = (at.mark, at.base);
        }
        self.commit(at.base);
        Ok(())
    }

    /// A new epoch has started from `mark`.
    fn open(&mut self, mark: Mark) -> Result<(), Refusal> {
        self.expect(Shards::NONE)?;
        if self.reach(mark).is_empty() {
            self.clear()?;
        } else if self.whole(mark).is_some() {
            self.apply(false)?;
        } else if mark != self.mark {
            self.shelves.each_shard(Shards::ALL, Shard::roll_back)?;
        }
        (self.mark, self.staged) = (mark, None);
        self.commit(mark);
        Ok(())
    }

    /// Drops the way back, if the last tick is `base`.
    fn commit(&mut self, base: Mark) {
        if base == self.mark && std::mem::replace(&mut self.base, base) != base {
            self.shelves.commit();
        }
    }

    fn apply(&mut self, undo: bool) -> Result<(), Refusal> {
        let Some(Staged { share, changes }) = self.staged.take() else { return Ok(()) };
        // If this fails halfway, nothing is held.
        let held = std::mem::take(&mut self.held);
        let keeping = Keeping { undo, pinned: self.pin.is_some() };
        self.shelves.apply(&share.orders, &Vec::from_iter(changes.values()), keeping)?;
        self.shelves.each_shard(held - share.keep, Shard::clear)?;
        (self.held, self.mark) = (held & share.keep, share.mark);
        Ok(())
    }

    fn stage(&mut self, share: Share, changes: Vec<Change>) -> Result<(), Refusal> {
        if share.mark <= self.mark
            || self.staged.as_ref().is_some_and(|it| it.share.mark > share.mark)
        {
            return Err(Refusal::Stale);
        }
        if !(share.keep - self.held).is_empty() {
            return Err(Refusal::Lacking);
        }
        let rank = share.rank;
        self.staged.take_if(|staged| staged.share.mark != share.mark);
        let same = |(a, b): (&Order, &Order)| a.settings == b.settings;
        let is_alike = |it: &Staged| {
            it.share.orders.len() == share.orders.len()
                && it.share.orders.iter().zip(&share.orders).all(same)
        };
        if rank >= share.ranks
            || changes.len() != share.orders.len()
            || !self.staged.as_ref().is_none_or(is_alike)
        {
            return Err(Refusal::Malformed);
        }
        let staged = self.staged.get_or_insert(Staged { share, changes: BTreeMap::new() });
        staged.changes.insert(rank, changes);
        self.shelves.check_room(
            staged.changes.values().flat_map(|changes| staged.share.orders.iter().zip(changes)),
        )
    }

    /// Takes rows that a GPU has updated, as of the last tick.
    pub fn write_back(&mut self, key: u64, rows: &Found) -> Result<(), Refusal> {
        let undo =
            Position { base: self.base, mark: self.mark, ..Position::default() }.needs_undo();
        self.shelves.write_back(key, rows, Keeping { undo, pinned: self.pin.is_some() })
    }

    pub fn forget(&mut self, shards: Shards) -> Result<(), Refusal> {
        self.held = self.held - shards;
        self.shelves.each_shard(shards, Shard::clear)
    }

    /// Gives up the copies that were on their way, for those of `shards`. Returns the new request's number.
    pub fn expect(&mut self, shards: Shards) -> Result<u64, Refusal> {
        self.forget(self.incoming.0 | shards)?;
        self.incoming = (shards, self.incoming.1 + 1);
        Ok(self.incoming.1)
    }

    fn clear(&mut self) -> Result<(), Refusal> {
        (self.held, self.pin) = (Shards::NONE, None);
        self.shelves.clear()
    }
}

#[cfg(test)]
mod tests {
    use shoal_core::env::Budget;
    use shoal_core::mix;

    use super::*;
    use crate::buffer::Buffer;
    use crate::shards::{Slice, shard_of};
    use crate::{Optimizer, Settings};

    #[test]
    fn a_pin_keeps_the_rows_of_its_tick_while_later_ones_change_and_add_rows() {
        let settings = std::sync::Arc::new(Settings::new("t", 1, Optimizer::SGD));
        let (keeper, mut at) = (Keeper::new(Budget::default(), false), Position::default());
        keeper.write().held = Shards::ALL;
        let load = |at: &mut Position, id: u64, value: f32| {
            let mark = Mark { tick: at.mark.tick + 1, ..at.mark };
            let orders = vec![Order { settings: settings.clone(), clock: 0, step: None }];
            let change = Change {
                ids: Buffer::copy_of(&[id]),
                values: Buffer::copy_of(&[value]),
                ..Change::default()
            };
            keeper
                .stage(
                    at,
                    Share { mark, rank: 0, ranks: 1, keep: Shards::ALL, orders },
                    vec![change],
                )
                .unwrap();
            (at.base, at.mark) = (mark, mark);
        };
        load(&mut at, 5, 1.0);
        let _pin = keeper.pin(&at).unwrap();
        load(&mut at, 5, 2.0);
        load(&mut at, 6, 3.0);
        let store = keeper.read_at(&at, Shards::ALL, true).unwrap();
        let values = |id, as_pinned| {
            let parcel =
                store.shelves.pack(settings.key(), (shard_of(id), Slice::WHOLE), as_pinned, 0);
            crate::buffer::view::<f32>(&parcel.unwrap().records).to_vec()
        };
        assert_eq!(
            [values(5, true), values(6, true), values(5, false)],
            [vec![1.0], vec![], vec![2.0]]
        );
    }

    #[test]
    fn a_peers_nonsense_is_refused_or_kept_but_causes_no_panic() {
        let (mut counter, mut outcomes) = (0, [0; 2]);
        let mut draw = |below: u64| {
            counter += 1;
            mix(counter) % below
        };
        let settings = Settings {
            admit_after: 2,
            expire_after: Some(3),
            ..Settings::new("t", 2, Optimizer::ADAGRAD)
        };
        let (key, settings) = (settings.key(), std::sync::Arc::new(settings));
        let keeper = Keeper::new(Budget { memory_mib: Some(1), disk_mib: Some(64) }, true);
        let mut at = Position::default();
        for turn in 0..2000 {
            if turn % 50 == 0 {
                at = Position {
                    epoch: Epoch(at.epoch.0 + 1),
                    opening: at.base,
                    mark: at.base,
                    ..at
                };
                keeper.write_at(&at).unwrap().held = Shards::ALL;
            }
            let mut words = |count: u64| -> Vec<u64> {
                let odd = [0, 1 << 32, 1 << 63, u64::MAX, u64::MAX >> 1];
                let count = count + draw(12) / 11;
                let mut words: Vec<_> =
                    (0..count).map(|_| odd[draw(5) as usize] ^ draw(4)).collect();
                words.sort_by_key(|&id| shard_of(id));
                words
            };
            let (ids, numbers) = (words(3), words(3));
            let [values, births, heads, records] =
                [3, 2, 4, 2].map(|it| Buffer::copy_of(&words(it)));
            let changes = Change::of_blobs([Buffer::copy_of(&ids), values, births], 2);
            let step = Some((numbers[1], f64::from_bits(numbers[2]))).filter(|_| draw(4) > 0);
            let share = Share {
                mark: Mark { epoch: at.epoch, tick: at.mark.tick + 1 },
                rank: draw(9) as usize / 8,
                ranks: 1,
                keep: Shards::ALL,
                orders: vec![Order { settings: settings.clone(), clock: numbers[0] as u32, step }],
            };
            let staged = keeper.stage(&at, share.clone(), Vec::from_iter(changes));
            outcomes[usize::from(staged.is_ok())] += 1;
            if staged.is_ok() {
                (at.base, at.mark) = ([at.base, at.mark][draw(2) as usize], share.mark);
            }
            let (shelves, shard) = (&mut keeper.write_at(&at).unwrap().shelves, shard_of(ids[0]));
            let _ = shelves.unpack(&settings, 1, shard, &Parcel { heads, records });
            let counted = shelves.usage;
            shelves.tidy().unwrap();
            assert_eq!(counted, shelves.usage);
            let _ = shelves.find(key ^ draw(2), &ids, numbers[0] as usize);
            assert!(shelves.pack(key, (shard, Slice::WHOLE), false, 0).unwrap().open(4).is_some());
        }
        assert!(outcomes.iter().all(|&count| count > 200), "{outcomes:?}");
    }
}
