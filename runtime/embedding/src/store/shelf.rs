//! One table's shards, and sharing the work on them among threads. A change returns its growth.

use std::sync::Arc;

use super::disk::Disk;
use super::shard::{Keeping, Shard};
use super::{Refusal, Usage};
use crate::change::Change;
use crate::found::Found;
use crate::rules::Order;
use crate::shards::{SHARDS, runs, shard_of, span};
use crate::{Settings, threads};

/// Shards that one thread takes at a time.
const GROUP: usize = 8;

pub struct Shelf {
    pub settings: Arc<Settings>,
    pub clock: u32,
    pub shards: Vec<Shard>,
}

impl Shelf {
    pub fn new(settings: &Arc<Settings>) -> Self {
        let (key, width) = (settings.key(), settings.width());
        let shards = (0..SHARDS).map(|shard| Shard::new((key, shard), width)).collect();
        Self { settings: settings.clone(), clock: 0, shards }
    }

    /// `ids` are in order of shard.
    pub fn find(&self, disk: &Disk, ids: &[u64], found: &mut Found) -> Result<(), Refusal> {
        let (words, work) = (found.words, threads::cost(ids.len(), found.words));
        let outcomes = threads::map(work, found.chunks(), |(first, (heads, records))| {
            let ids = &ids[first..first + heads.len()];
            Shard::prefetch(&self.shards, 0, ids, words);
            runs(ids).try_for_each(|(shard, run)| {
                let records = &mut records[run.start * words..run.end * words];
                self.shards[shard].find(disk, &ids[run.clone()], &mut heads[run], records)
            })
        });
        outcomes.into_iter().collect()
    }

    /// Of [`Self::apply`].
    pub fn cost(order: &Order, changes: &[&Change]) -> usize {
        let ids = changes.iter().map(|it| it.ids().len() + it.births().len()).sum();
        threads::cost(ids, order.settings.dim)
    }

    /// No two of the `changes` have an id in common.
    pub fn apply(
        &mut self,
        disk: &Disk,
        order: &Order,
        changes: &[&Change],
        keeping: Keeping,
    ) -> Result<Usage, Refusal> {
        let (rules, dim, work) = (order.rules(), order.settings.dim, Self::cost(order, changes));
        let each = if threads::count(work) > 1 { GROUP } else { SHARDS };
        let groups = self.shards.chunks_mut(each).zip((0..).step_by(each));
        let growths = threads::map(work, groups, |(shards, first): (_, usize)| {
            let mut growth = Usage::default();
            let pushed = changes.iter().map(|change| (change.ids(), Some(change.values())));
            for (ids, values) in pushed.chain(changes.iter().map(|change| (change.births(), None)))
            {
                let own = span(ids, first..first + each);
                Shard::prefetch(shards, first, &ids[own.clone()], order.settings.width());
                for (shard, run) in runs(&ids[own.clone()]) {
                    let run = own.start + run.start..own.start + run.end;
                    let values = values.map(|values| &values[run.start * dim..run.end * dim]);
                    let apply = |it: &mut Shard| it.apply(disk, &rules, keeping, &ids[run], values);
                    growth = growth + Usage::growth(&mut shards[shard - first], apply)?;
                }
            }
            Ok(growth)
        });
        let growth: Usage = growths.into_iter().sum::<Result<_, Refusal>>()?;
        Ok(if keeping.undo || keeping.pinned { growth } else { growth + self.sweep(disk)? })
    }

    /// Takes enough shards that what has expired is never much more than what has not.
    fn sweep(&mut self, disk: &Disk) -> Result<Usage, Refusal> {
        let count =
            self.settings.expire_after.map_or(0, |age| SHARDS.div_ceil(age.max(8) as usize));
        let oldest = self.settings.oldest(self.clock);
        let sweep = |turn| {
            let shard = &mut self.shards[(self.clock as usize * count + turn) % SHARDS];
            Usage::growth(shard, |shard| shard.sweep(disk, oldest))
        };
        (0..count).map(sweep).sum()
    }

    /// Takes those of `found` whose heads are rows', in any order.
    pub fn write_back(
        &mut self,
        disk: &Disk,
        found: &Found,
        keeping: Keeping,
    ) -> Result<Usage, Refusal> {
        let mut rows = vec![Vec::new(); SHARDS];
        found
            .rows()
            .filter(|(head, _)| head.is_row())
            .for_each(|row| rows[shard_of(row.0.id)].push(row));
        let (work, shards) = (found.records.floats().len(), self.shards.iter_mut().zip(rows));
        let growths = threads::map(work, shards, |(shard, rows)| {
            Usage::growth(shard, |shard| shard.write_back(disk, keeping, &rows))
        });
        growths.into_iter().sum()
    }
}
