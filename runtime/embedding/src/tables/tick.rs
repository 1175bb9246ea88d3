//! One tick, which every rank takes part in.
//!
//! 1. Each rank owns a range of shards, and gets the others' pushes for them. It sums them in order
//!    of rank, so the sums do not depend on where the rows are.
//! 2. Ranks that keep rows, in a cache or with no servers, get all the sums.
//! 3. Each stages its sums on every copy.
//! 4. They vote. A server that any of them found gone is dropped by all.

use std::sync::Arc;
use std::time::Instant;

use serde::{Deserialize, Serialize};
use shoal_collective::{Error, Op};
use shoal_core::{Figure, Figures, WorkerId, digest};
use shoal_storage::Bytes;

use super::State;
use super::device::Taken;
use super::exchange::exchange;
use crate::batch::Batch;
use crate::buffer::Buffer;
use crate::change::Change;
use crate::ledger::{Account, Mark};
use crate::remote::{Placement, lost, refused};
use crate::rules::Order;
use crate::shards::{SHARDS, Shards};
use crate::store::{Refusal, Share};
use crate::wire::{Answer, Task};
use crate::{Query, Table};

/// What a rank brings to a tick of a load, at most.
const LOAD_BYTES: usize = 4 << 20;

/// What a rank has to say of one table.
struct Offer<'a> {
    table: &'a Table,
    /// Nothing if a sum is not finite.
    change: Option<Change>,
    has_pushed: bool,
    /// The GPU has the rest of it.
    is_split: bool,
}

/// What the ranks tell each other first.
#[derive(Deserialize, Serialize)]
pub(super) struct Card {
    /// Of everything that must be the same on all.
    pub digest: u64,
    pub has_pushed: Vec<bool>,
    pub wants_all: Vec<bool>,
    /// Rank 0's, if it has changed.
    pub placement: Option<Arc<Placement>>,
}

#[derive(Default, Deserialize, PartialEq, Serialize)]
pub(super) struct Vote {
    gone: Vec<WorkerId>,
    is_stale: bool,
    /// Completes "cannot …".
    objection: Option<String>,
}

impl Vote {
    fn object(&mut self, error: Error) {
        match error {
            Error::System(what) => drop(self.objection.get_or_insert(what)),
            _ => self.is_stale = true,
        }
    }
}

impl State {
    pub(super) fn step(&mut self, tables: &[&Table], factor: f32) -> Result<(), Error> {
        self.check(tables.iter().copied())?;
        if let Some(table) =
            tables.iter().find(|table| !(0.0..=f32::MAX.into()).contains(&table.rate))
        {
            return Err(table.invalid(format_args!("the learning rate is {}", table.rate)));
        }
        let taken = tables.iter().map(|table| self.take_from_device(table, factor));
        let taken = taken.collect::<Result<Vec<_>, _>>()?;
        let offers = tables.iter().zip(taken).map(|(&table, taken)| {
            let (settings, open) = (&table.settings, self.open(table));
            let mut parts = std::mem::take(&mut open.pushes);
            let has_pushed = !parts.is_empty() || taken.is_some();
            let Taken { change, is_scaled, is_split } = taken.unwrap_or(Taken {
                change: Some(Change::default()),
                is_scaled: false,
                is_split: false,
            });
            let (is_finite, factor) = (change.is_some(), if is_scaled { 1.0 } else { factor });
            parts.extend(change);
            open.discard();
            if let Some(rows) = settings.vocabulary.filter(|_| settings.dense && has_pushed) {
                let mut zeros = Buffer::of::<f32>(rows as usize * settings.dim);
                zeros.view_mut().fill(0f32);
                parts.push(Change {
                    ids: Batch::new(&Vec::from_iter(0..rows)).distinct,
                    values: zeros.freeze(),
                    ..Change::default()
                });
            }
            if !open.unborn.is_empty() {
                let unborn = Vec::from_iter(std::mem::take(&mut open.unborn));
                parts.push(Change { births: Batch::new(&unborn).distinct, ..Change::default() });
            }
            let change = Change::merge(&parts, settings.dim, false, factor).filter(|_| is_finite);
            Offer { table, change, has_pushed, is_split }
        });
        let offers = offers.collect();
        self.tick(offers, true)
    }

    pub fn load(&mut self, query: Query<'_>, rows: &[f32]) -> Result<bool, Error> {
        let Query { table, ids, .. } = query;
        self.check([table].into_iter())?;
        query.check().and_then(|()| table.check_len(ids.len(), rows.len(), "rows to load"))?;
        if !rows.iter().fold(true, |all, value| all & value.is_finite()) {
            return Err(table.invalid("a row to load is not finite"));
        }
        if self.applied.tables.contains_key(&table.key) {
            return Ok(false);
        }
        self.write_back(table.key)?;
        let (dim, each) =
            (table.settings.dim, LOAD_BYTES.div_ceil(4 * table.settings.width() + 16));
        let mut ticks = [ids.len().div_ceil(each).max(1) as u64];
        self.group.allreduce(&mut ticks, Op::Max)?;
        let mut chunks = ids.chunks(each).zip(rows.chunks(each * dim));
        for _ in 0..ticks[0] {
            let (ids, rows) = chunks.next().unwrap_or_default();
            let batch = Batch::new(ids);
            let values = batch.sum_of(dim, true, |at| (&rows[at * dim..][..dim], 1.0));
            let change =
                values.map(|values| Change { ids: batch.distinct, values, ..Change::default() });
            self.tick(vec![Offer { table, change, has_pushed: false, is_split: false }], false)?;
        }
        self.open(table).unborn.clear();
        Ok(true)
    }

    fn tick(&mut self, mut offers: Vec<Offer<'_>>, is_step: bool) -> Result<(), Error> {
        self.group.ready().and_then(|()| self.settle())?;
        let (mut vote, before) = (Vote::default(), self.links.placement.clone());
        if self.group.rank() == 0 && self.keeper.is_none() {
            let may_move = !self.at.needs_undo() && !self.saving.lock().is_under_way;
            self.mover.tend(&mut self.links, &self.at, may_move)?;
        }
        let mut card = Card {
            digest: 0,
            has_pushed: offers.iter().map(|offer| offer.has_pushed).collect(),
            wants_all: offers
                .iter()
                .map(|it| self.keeper.is_some() || self.open[&it.table.key].cache.is_some())
                .collect(),
            placement: Some(self.links.placement.clone()).filter(|now| !Arc::ptr_eq(now, &before)),
        };
        let mut own: Vec<_> = offers
            .iter_mut()
            .map(|offer| finite(offer.change.take(), offer.table, &mut vote))
            .collect();
        let mut all = vec![own.clone()];
        if self.group.size() > 1 {
            let tables: Vec<_> = offers.iter().map(|offer| offer.table).collect();
            (own, all) = self.sum_over_ranks(&tables, &own, &mut card, is_step, &mut vote)?;
        }

        let accounts = offers
            .iter()
            .zip(card.has_pushed)
            .map(|(offer, has_pushed)| self.next_account(offer.table, is_step, has_pushed));
        let accounts = accounts.collect::<Result<Vec<_>, _>>()?;
        let order = |(offer, it): (&Offer<'_>, &Account)| Order {
            settings: it.settings.clone(),
            clock: it.clock,
            step: is_step.then_some((it.updates, offer.table.rate)),
        };
        self.attempts += 1;
        let share = Share {
            mark: Mark { epoch: self.at.epoch, tick: self.at.opening.tick + self.attempts },
            rank: self.group.rank(),
            ranks: self.group.size(),
            keep: Shards::ALL,
            orders: offers.iter().zip(&accounts).map(order).collect(),
        };
        self.stage(&share, &own, &all, &mut vote)?;
        if let Some(prefetcher) = &self.prefetcher {
            let started = Instant::now();
            prefetcher.wait(|| false)?;
            offers
                .first()
                .inspect(|first| self.open(first.table).add_time(Figure::WaitMicros, started));
        }
        self.vote(vote)?;

        (self.at.mark, self.ledger.mark) = (share.mark, share.mark);
        self.ledger.tables.extend(offers.iter().map(|offer| offer.table.key).zip(accounts));
        self.hasten();
        for (at, (offer, order)) in offers.iter().zip(&share.orders).enumerate() {
            if let Some(cache) = &self.open(offer.table).cache {
                let (mut tiers, rules) = (cache.tiers.lock(), order.rules());
                all.iter().for_each(|changes| tiers.apply(&rules, &changes[at]));
            }
            self.follow_on_device(
                offer.table.key,
                order,
                offer.is_split,
                all.iter().map(|changes| &changes[at]),
            )?;
        }
        self.report();
        Ok(())
    }

    fn next_account(
        &self,
        table: &Table,
        is_step: bool,
        has_pushed: bool,
    ) -> Result<Account, Error> {
        let (clock, updates) =
            self.ledger.tables.get(&table.key).map_or((0, 0), |it| (it.clock, it.updates));
        let clock = clock
            .checked_add(is_step.into())
            .ok_or_else(|| table.invalid("a table may have 2³² steps"))?;
        Ok(Account {
            settings: table.settings.clone(),
            clock,
            updates: updates + u64::from(has_pushed),
        })
    }

    /// This rank's sums for each table, and every rank's where it wants them. `card` comes to hold
    /// what any rank has pushed to.
    fn sum_over_ranks(
        &mut self,
        tables: &[&Table],
        pushed: &[Change],
        card: &mut Card,
        is_step: bool,
        vote: &mut Vote,
    ) -> Result<(Vec<Change>, Vec<Vec<Change>>), Error> {
        let size = self.group.size();
        card.digest = terms(tables, is_step);
        let part = |rank: usize| {
            let owned = SHARDS * rank / size..SHARDS * (rank + 1) / size;
            let parts = tables.iter().zip(pushed).flat_map(move |(table, change)| {
                change.within(owned.clone(), table.settings.dim).into_blobs()
            });
            parts.chain([json(&card)]).collect()
        };
        let mut incoming = exchange(&self.group, (0..size).map(part).collect())?;
        let cards = incoming.iter_mut().map(|blobs| serde_json::from_slice(&blobs.pop()?).ok());
        let cards: Vec<Card> = cards.collect::<Option<_>>().ok_or_else(garbled)?;
        if let Some(rank) = cards.iter().position(|card| card.digest != cards[0].digest) {
            let names: Vec<_> = tables.iter().map(|table| table.settings.to_string()).collect();
            let names = names.join(", ");
            return Err(Error::Mismatch(format!(
                "ranks 0 and {rank} differ in the tables that they step, or in their settings or learning rates; this one has {names}"
            )));
        }
        cards[0]
            .placement
            .clone()
            .into_iter()
            .filter(|_| self.group.rank() > 0)
            .for_each(|placement| self.links.place(placement));
        let changes = |blobs: Vec<Bytes>| {
            let changes = tables
                .iter()
                .zip(blobs.as_chunks().0)
                .map(|(table, blobs)| Change::of_blobs(blobs.clone(), table.settings.dim));
            changes.collect::<Option<Vec<_>>>().ok_or_else(garbled)
        };
        let incoming = incoming.into_iter().map(changes).collect::<Result<Vec<_>, _>>()?;
        let mut own = Vec::new();
        for (at, table) in tables.iter().enumerate() {
            card.has_pushed[at] = cards.iter().any(|card| card.has_pushed.get(at) == Some(&true));
            let parts: Vec<_> = incoming.iter().map(|changes| changes[at].clone()).collect();
            own.push(finite(Change::merge(&parts, table.settings.dim, !is_step, 1.0), table, vote));
        }
        if !cards.iter().any(|card| card.wants_all.contains(&true)) {
            return Ok((own, Vec::new()));
        }
        let wanted = |card: &Card| {
            let wanted = |(at, change): (usize, &Change)| {
                if card.wants_all.get(at) == Some(&true) {
                    change.clone()
                } else {
                    Change::default()
                }
            };
            own.iter().enumerate().map(wanted).flat_map(Change::into_blobs).collect()
        };
        let all = exchange(&self.group, cards.iter().map(wanted).collect())?;
        Ok((own, all.into_iter().map(changes).collect::<Result<_, _>>()?))
    }

    fn stage(
        &mut self,
        share: &Share,
        own: &[Change],
        all: &[Vec<Change>],
        vote: &mut Vote,
    ) -> Result<(), Error> {
        if let Some(keeper) = &self.keeper {
            let stage = |(rank, changes): (_, &Vec<_>)| {
                keeper.stage(&self.at, Share { rank, ..share.clone() }, changes.clone())
            };
            all.iter()
                .enumerate()
                .try_for_each(stage)
                .err()
                .into_iter()
                .for_each(|refusal| vote.object(self.own_refusal(refusal)));
            return Ok(());
        }
        let placement = self.links.placement.clone();
        self.mover.loads.clear();
        for (server, (id, reply)) in
            placement.servers.iter().zip(self.links.stage(&self.at, share, own)?)
        {
            match reply {
                Ok(Answer::Staged(load)) => drop(self.mover.loads.insert(id, load)),
                Ok(_) | Err(Refusal::Lacking) => vote.gone.push(id),
                Err(refusal) => vote.object(refused(&server.pod, refusal)),
            }
        }
        Ok(())
    }

    fn vote(&mut self, own: Vote) -> Result<(), Error> {
        let mut is_contested = [u8::from(own != Vote::default())];
        self.group.allreduce(&mut is_contested, Op::Max)?;
        if is_contested == [0] {
            return Ok(());
        }
        let votes = self.group.allgather_uneven(&json(&own))?;
        let votes = votes.iter().map(|vote| serde_json::from_slice(vote).ok());
        let votes: Vec<Vote> = votes.collect::<Option<_>>().ok_or_else(garbled)?;
        let mut placement = Placement::clone(&self.links.placement);
        votes.iter().flat_map(|vote| &vote.gone).for_each(|&server| placement.remove(server));
        if votes.iter().any(|vote| vote.is_stale) {
            return Err(refused("", Refusal::Stale));
        }
        if self.keeper.is_none() && placement.least_copies() == 0 {
            return Err(lost());
        }
        self.links.place(Arc::new(placement));
        votes
            .into_iter()
            .find_map(|vote| vote.objection)
            .map_or(Ok(()), |what| Err(Error::System(what)))
    }

    /// Lets the servers apply the last tick while the workers get their next batch ready.
    pub(super) fn hasten(&mut self) {
        if self.group.rank() == 0 && self.keeper.is_none() && !self.at.needs_undo() {
            self.links.tell_all(&self.at, Task::Advance);
        }
    }

    fn report(&self) {
        let (mut figures, leads) = (Figures::default(), self.group.rank() == 0);
        self.open.values().for_each(|open| figures.add(&open.figures()));
        match &self.keeper {
            Some(keeper) if leads => {
                let usage = keeper.read().shelves.usage;
                (figures[Figure::Rows], figures[Figure::Copies]) =
                    (usage.rows, self.group.size() as u64);
                (figures[Figure::MemoryBytes], figures[Figure::DiskBytes]) =
                    (usage.memory, usage.disk);
            }
            None if leads => self.mover.describe(&self.links.placement, &mut figures),
            _ => {}
        }
        self.links.reporter.tables(|report| {
            (report.figures, report.trouble) = (figures, self.mover.trouble.clone())
        });
    }
}

pub(super) fn terms(tables: &[&Table], is_step: bool) -> u64 {
    let terms = tables.iter().map(|table| (&table.settings, is_step.then_some(table.rate)));
    digest(json(&Vec::from_iter(terms)))
}

fn finite(change: Option<Change>, table: &Table, vote: &mut Vote) -> Change {
    change.unwrap_or_else(|| {
        vote.object(Error::System(format!(
            "step {}: a sum of its gradients is not finite",
            table.settings
        )));
        Change::default()
    })
}

pub(super) fn json(value: &impl Serialize) -> Bytes {
    serde_json::to_vec(value).expect("it is plain data").into()
}

pub(super) fn garbled() -> Error {
    Error::Failed("a rank sent tables that make no sense".into())
}
