//! Getting rows that live on servers: through the cache, and ahead of their lookups.

use std::sync::Arc;
use std::time::Instant;

use shoal_collective::Error;
use shoal_core::Figure;

use super::lookup::Finds;
use super::{Open, State};
use crate::batch::Batch;
use crate::cache::{Cache, HOST_FACTOR, Job, Place, Prefetcher, Tiers};
use crate::found::{Found, copy_start};
use crate::remote::{Manner, Want};
use crate::{Query, Settings, Table};

/// One table's part in a lookup.
struct Plan {
    batch: Arc<Batch>,
    cached: Option<Cached>,
}

struct Cached {
    /// It was prefetched, so its rows are pinned already.
    is_pinned: bool,
    places: Vec<Place>,
    missing: Vec<u64>,
}

impl State {
    pub(super) fn find_on_servers(
        &mut self,
        queries: &[Query<'_>],
        words: fn(&Settings) -> usize,
    ) -> Result<Finds, Error> {
        let mut plans = self.plans(queries)?;
        // The prefetcher must not move rows between finding them and reading them.
        let caches: Vec<_> = queries
            .iter()
            .map(|query| self.open(query.table).cache.as_ref().map(|it| it.tiers.clone()))
            .collect();
        let mut caches: Vec<_> =
            caches.iter().map(|tiers| tiers.as_ref().map(|tiers| tiers.lock())).collect();
        for ((Plan { batch, cached }, tiers), query) in plans.iter_mut().zip(&caches).zip(queries) {
            let Open { figures, device, .. } = self.open(query.table);
            let Some((cached, tiers)) = cached.as_mut().zip(tiers.as_ref()) else {
                figures[Figure::Misses] += batch.distinct().len() as u64;
                continue;
            };
            if !cached.is_pinned {
                cached.places = tiers.find_all(batch.distinct());
            }
            for (at, &id) in batch.distinct().iter().enumerate() {
                cached.places.get(at + 16).inspect(|&&place| tiers.prefetch(place));
                let place = tiers.find(id, cached.places[at]);
                cached.missing.extend(place.is_none().then_some(id));
                figures[place.map_or(Figure::Misses, |it| {
                    [Figure::DeviceHits, Figure::HostHits]
                        [usize::from(it.is_on_host() || device.is_in_use())]
                })] += 1;
                cached.places[at] = place.unwrap_or(Place::NOWHERE);
            }
        }
        let wants =
            plans.iter().zip(queries).map(|(plan, Query { table, .. })| match &plan.cached {
                Some(cached) => {
                    Want { key: table.key, words: table.settings.width(), ids: &cached.missing }
                }
                None => Want {
                    key: table.key,
                    words: words(&table.settings),
                    ids: plan.batch.distinct(),
                },
            });
        let started = Instant::now();
        let fetched = self.links.read(&self.at, &wants.collect::<Vec<_>>())?;
        queries
            .first()
            .inspect(|first| self.open(first.table).add_time(Figure::WaitMicros, started));

        let mut rows = Vec::new();
        for (((query, plan), fetched), tiers) in
            queries.iter().zip(&plans).zip(fetched).zip(&mut caches)
        {
            let found = match plan.cached.as_ref().zip(tiers.as_mut()) {
                Some((cached, tiers)) => {
                    let found = cached.found(tiers, &fetched, words(&query.table.settings));
                    cached.keep(tiers, plan.batch.distinct(), &fetched);
                    found
                }
                None => fetched,
            };
            rows.push((plan.batch.clone(), found));
        }
        Ok(rows)
    }

    /// Waits for prefetched ids, and lets go of those that were prefetched before them.
    pub(super) fn await_turn(&mut self, query: &Query<'_>) -> Result<(), Error> {
        self.plan_through_cache(query).map(drop)
    }

    fn plans(&mut self, queries: &[Query<'_>]) -> Result<Vec<Plan>, Error> {
        let plans = queries.iter().map(|query| self.plan_through_cache(query));
        let plans = plans.collect::<Result<Vec<_>, _>>()?;
        // The other tables' batches are made side by side.
        let rest = queries.iter().zip(&plans).filter(|(_, plan)| plan.is_none());
        let batches = self.batches(&Vec::from_iter(rest.map(|(query, _)| *query)));
        let mut rest = batches.into_iter().map(|batch| Plan { batch, cached: None });
        Ok(plans.into_iter().filter_map(|plan| plan.or_else(|| rest.next())).collect())
    }

    /// Nothing if the table has no cache.
    fn plan_through_cache(&mut self, query: &Query<'_>) -> Result<Option<Plan>, Error> {
        let Some(cache) = self.cache(query.table)? else { return Ok(None) };
        let ((turn, upcoming), tiers, started) =
            (cache.begin(query.ids), cache.tiers.clone(), Instant::now());
        if let Some((upcoming, prefetcher)) = upcoming.as_ref().zip(self.prefetcher.as_ref()) {
            prefetcher.wait(|| upcoming.filled.get().is_some())?;
        }
        turn.inspect(|&turn| tiers.lock().turn = turn);
        let open = self.open(query.table);
        open.add_time(Figure::WaitMicros, started);
        let filled = upcoming.as_ref().and_then(|upcoming| upcoming.filled.get());
        let batch = match filled {
            Some((batch, _)) => open.remember(batch.clone()),
            None => self.batches(&[*query]).remove(0),
        };
        let places = filled.map(|(_, places)| places.clone()).unwrap_or_default();
        let cached = Some(Cached { is_pinned: filled.is_some(), places, missing: Vec::new() });
        Ok(Some(Plan { batch, cached }))
    }

    /// Nothing if the table has no use for one.
    fn cache(&mut self, table: &Table) -> Result<Option<&mut Cache>, Error> {
        let rows = self.open(table).cache_rows;
        if rows == 0 || self.keeper.is_some() {
            return Ok(None);
        }
        if self.open(table).cache.is_none() {
            let cache = Cache::new(table.settings.clone(), rows);
            if self.is_restored {
                self.in_background(Job::Warm(
                    cache.settings.clone(),
                    cache.tiers.clone(),
                    rows.saturating_mul(HOST_FACTOR),
                ))?;
            }
            self.open(table).cache = Some(cache);
        }
        Ok(self.open(table).cache.as_mut())
    }

    fn in_background(&mut self, job: Job) -> Result<(), Error> {
        let prefetcher = self
            .prefetcher
            .take()
            .map_or_else(|| Prefetcher::start(self.links.twin(Manner::Open)), Ok)?;
        self.prefetcher.insert(prefetcher).add(self.at, self.links.placement.clone(), job);
        Ok(())
    }

    pub(super) fn prefetch(&mut self, queries: &[Query<'_>]) -> Result<(), Error> {
        let mut batches = Vec::new();
        for query in queries {
            query.check()?;
            let is_on_device = self.open(query.table).device.is_in_use();
            let missing = is_on_device.then(|| self.prefetch_to_device(query)).transpose()?;
            let ids = missing.as_deref().unwrap_or(query.ids);
            if let Some(cache) =
                self.cache(query.table)?.filter(|_| !(is_on_device && ids.is_empty()))
            {
                batches.push((cache.settings.clone(), cache.tiers.clone(), cache.announce(ids)));
            }
        }
        if batches.is_empty() { Ok(()) } else { self.in_background(Job::Fill(batches)) }
    }
}

impl Cached {
    fn found(&self, tiers: &Tiers, fetched: &Found, words: usize) -> Found {
        let (mut found, mut fetched) = (Found::with_room(self.places.len(), words), fetched.rows());
        let rows =
            found.heads.view_mut().iter_mut().zip(found.records.view_mut().chunks_mut(words));
        for (at, (head, into)) in rows.enumerate() {
            let ahead = self.places.get(at + 16).filter(|&&place| place != Place::NOWHERE);
            ahead.inspect(|&&place| shoal_tensor::prefetch(&tiers.get(place).1[..words]));
            let record;
            (*head, record) = match self.places[at] {
                Place::NOWHERE => fetched.next().expect("every missing row was fetched"),
                place => tiers.get(place),
            };
            copy_start(into, record);
        }
        found
    }

    fn keep(&self, tiers: &mut Tiers, ids: &[u64], fetched: &Found) {
        let turn = tiers.turn;
        for (&id, &hint) in ids
            .iter()
            .zip(&self.places)
            .filter(|(_, place)| !self.is_pinned && **place != Place::NOWHERE)
        {
            tiers.find(id, hint).map(|place| tiers.pin(place, turn));
        }
        for (head, record) in fetched.rows() {
            tiers.insert(head, record, Some(turn));
        }
    }
}
