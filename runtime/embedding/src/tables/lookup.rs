//! Lookups, which a worker makes by itself.

use std::sync::Arc;
use std::time::Instant;

use shoal_collective::Error;
use shoal_core::Figure;

use super::{Open, State};
use crate::batch::Batch;
use crate::found::Found;
use crate::shards::Shards;
use crate::wire::{Answer, Task};
use crate::{Buffer, Query, Settings, Table, threads};

const RECENT: usize = 4;

/// For each query, its ids and what was read of the distinct ones.
pub(super) type Finds = Vec<(Arc<Batch>, Found)>;

impl Open {
    fn known(&self, ids: &[u64]) -> Option<Arc<Batch>> {
        self.recent.iter().rev().find(|batch| batch.is_of(ids)).cloned()
    }

    pub(super) fn remember(&mut self, batch: Arc<Batch>) -> Arc<Batch> {
        self.recent.drain(..self.recent.len().saturating_sub(RECENT - 1));
        self.recent.push_back(batch.clone());
        batch
    }
}

impl State {
    pub(super) fn lookup(
        &mut self,
        queries: &[Query<'_>],
        insert: bool,
    ) -> Result<Vec<Buffer>, Error> {
        let started = Instant::now();
        self.check(queries.iter().map(|query| query.table))?;
        queries.iter().try_for_each(Query::check)?;
        queries.iter().try_for_each(|query| self.write_back(query.table.key))?;
        let found = self.find(queries, Settings::value_words)?;
        let rows = self.finish(queries, found, insert);
        queries.first().inspect(|first| self.open(first.table).count_lookup(started));
        Ok(rows)
    }

    /// From the distinct ids' records, as far as their values go, to each query's rows.
    pub(super) fn finish(
        &mut self,
        queries: &[Query<'_>],
        found: Finds,
        insert: bool,
    ) -> Vec<Buffer> {
        let jobs = queries.iter().zip(found).map(|(query, found)| {
            let key = query.table.key;
            (query, found, self.ledger.clock(key), &self.open[&key].unborn)
        });
        let done = threads::map(cost(queries), jobs, |(query, (batch, found), clock, unborn)| {
            let settings = &query.table.settings;
            let (values, births) = found.into_values(settings, clock, insert, unborn);
            (batch.spread(values.floats(), settings.dim, query.bags), births)
        });
        let keep = |(query, (rows, births)): (&Query<'_>, (_, Vec<_>))| {
            self.open(query.table).unborn.extend(births);
            rows
        };
        queries.iter().zip(done).map(keep).collect()
    }

    /// One for each query.
    pub(super) fn batches(&mut self, queries: &[Query<'_>]) -> Vec<Arc<Batch>> {
        let known = Vec::from_iter(queries.iter().map(|it| self.open(it.table).known(it.ids)));
        let new = queries.iter().zip(&known).filter(|(_, known)| known.is_none());
        let made = threads::map(cost(queries), new, |(query, _)| Arc::new(Batch::new(query.ids)));
        let mut made = made.into_iter();
        let take = |(query, known): (&Query<'_>, Option<_>)| {
            known.or_else(|| made.next().map(|batch| self.open(query.table).remember(batch)))
        };
        queries.iter().zip(known).filter_map(take).collect()
    }

    /// For the GPU: whole records, of those of the `queries` that have ids.
    pub(super) fn find_whole(&mut self, queries: &[Query<'_>]) -> Result<Finds, Error> {
        let queries = Vec::from_iter(queries.iter().copied().filter(|query| !query.ids.is_empty()));
        for query in queries.iter().filter(|_| self.keeper.is_some()).collect::<Vec<_>>() {
            self.open(query.table).figures[Figure::HostHits] += query.ids.len() as u64;
        }
        if queries.is_empty() { Ok(Vec::new()) } else { self.find(&queries, Settings::width) }
    }

    /// Reads so many `words` of each record.
    fn find(
        &mut self,
        queries: &[Query<'_>],
        words: fn(&Settings) -> usize,
    ) -> Result<Finds, Error> {
        let Some(keeper) = self.keeper.clone() else { return self.find_on_servers(queries, words) };
        let batches = self.batches(queries);
        let wants = queries.iter().zip(&batches).map(|(Query { table, .. }, batch)| {
            (table.key, batch.distinct(), words(&table.settings))
        });
        let store = keeper.read_at(&self.at, Shards::ALL, true);
        let found = store.and_then(|store| store.shelves.find_all(&Vec::from_iter(wants)));
        let found = found.map_err(|refusal| self.own_refusal(refusal))?;
        Ok(batches.into_iter().zip(found).collect())
    }

    pub fn count(&mut self, table: &Table) -> Result<u64, Error> {
        self.write_back(table.key)?;
        let (key, oldest) = (table.key, table.settings.oldest(self.ledger.clock(table.key)));
        let stored = match &self.keeper {
            Some(keeper) => {
                let store = keeper.read_at(&self.at, Shards::ALL, true);
                store
                    .and_then(|it| it.shelves.count(key, Shards::ALL, oldest))
                    .map_err(|it| self.own_refusal(it))?
            }
            None => {
                let answers = self.links.gather(&self.at, Shards::ALL, |shards| Task::Count {
                    shards,
                    key,
                    oldest,
                })?;
                answers
                    .iter()
                    .map(|answer| if let (Answer::Count(count), _) = answer { *count } else { 0 })
                    .fold(0, u64::saturating_add)
            }
        };
        Ok(stored.saturating_add(self.open(table).unborn.len() as u64))
    }
}

pub(super) fn cost(queries: &[Query<'_>]) -> usize {
    queries.iter().map(|query| threads::cost(query.ids.len(), query.table.settings.dim)).sum()
}
