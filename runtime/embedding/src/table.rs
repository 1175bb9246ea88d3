//! One table, as a program sees it.

use std::sync::Arc;

use shoal_collective::Error;
use shoal_core::Figures;

use crate::wire::BLOB_BYTES;
use crate::{Bags, Buffer, Settings, Tables};

#[derive(Clone)]
pub struct Table {
    /// The learning rate of the next step. It must be the same on every rank.
    pub rate: f64,
    pub(crate) key: u64,
    pub(crate) settings: Arc<Settings>,
    pub(crate) tables: Tables,
}

/// Some ids of one table.
#[derive(Clone, Copy)]
pub struct Query<'a> {
    pub table: &'a Table,
    pub ids: &'a [u64],
    pub bags: Option<Bags<'a>>,
}

impl Query<'_> {
    pub(crate) fn check(&self) -> Result<(), Error> {
        let Self { table, ids, bags } = *self;
        table.check_size(ids.len().max(self.rows()))?;
        bags.map_or(Ok(()), |bags| bags.check(ids.len())).map_err(|rule| table.invalid(rule))?;
        let Some(vocabulary) = table.settings.vocabulary else { return Ok(()) };
        match ids.iter().max().filter(|&&id| id >= vocabulary) {
            Some(&id) => Err(table.invalid(format_args!(
                "id {} is outside its vocabulary, 0 to {}",
                id as i64,
                vocabulary - 1
            ))),
            None => Ok(()),
        }
    }

    /// Those of its result, and of its gradient.
    pub(crate) fn rows(&self) -> usize {
        self.bags.map_or(self.ids.len(), |bags| bags.offsets.len())
    }
}

impl Table {
    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    pub fn query<'a>(&'a self, ids: &'a [u64]) -> Query<'a> {
        Query { table: self, ids, bags: None }
    }

    /// A row for each id. With `insert`, an id that has none gets its first values, and the next step
    /// stores them. Without, it reads as zeros.
    pub fn lookup(&self, ids: &[u64], insert: bool) -> Result<Buffer, Error> {
        self.tables.lookup(&[self.query(ids)], insert).map(|mut rows| rows.remove(0))
    }

    /// Has the cache fetch rows for a later lookup of the same `ids`. With no cache it does nothing.
    pub fn prefetch(&self, ids: &[u64]) -> Result<(), Error> {
        self.tables.prefetch(&[self.query(ids)])
    }

    /// Adds a row of `gradients` for each id to those of the next step.
    pub fn push(&self, ids: &[u64], gradients: &[f32]) -> Result<(), Error> {
        self.tables.push(self.query(ids), gradients, 1.0)
    }

    /// Sums all the ranks' pushes, and updates each row once. Every rank calls it.
    pub fn step(&self) -> Result<(), Error> {
        self.tables.step(&[self], 1.0)
    }

    /// Sets the rows of `ids`, and starts their optimiser's state afresh. Every rank calls it, with
    /// its share or with all of them. Once a checkpoint holds the table it does nothing, and returns
    /// false, so a program that starts again can make the same call.
    pub fn load(&self, ids: &[u64], rows: &[f32]) -> Result<bool, Error> {
        self.tables.with(|state| state.load(self.query(ids), rows))
    }

    /// The number of rows.
    pub fn count(&self) -> Result<u64, Error> {
        self.tables.with(|state| state.count(self))
    }

    /// Nothing until it has had a step or a load.
    pub fn steps(&self) -> Option<u32> {
        self.tables.state().ledger.tables.get(&self.key).map(|account| account.clock)
    }

    /// This worker's lookups, hits and swaps.
    pub fn figures(&self) -> Figures {
        self.tables.state().open[&self.key].figures()
    }

    /// Forgets what has been pushed since the last step.
    pub fn discard(&self) {
        self.tables.state().open(self).discard();
    }

    /// What a push gives for a gradient that is not.
    pub fn not_finite(&self) -> Error {
        self.invalid("a gradient is not finite")
    }

    pub(crate) fn check_size(&self, rows: usize) -> Result<(), Error> {
        let bytes = rows.saturating_mul(4 * self.settings.width().max(self.settings.dim).max(4));
        (bytes <= BLOB_BYTES)
            .then_some(())
            .ok_or_else(|| self.invalid("one call's rows may come to 16 GiB"))
    }

    pub(crate) fn check_len(&self, rows: usize, len: usize, what: &str) -> Result<(), Error> {
        let dim = self.settings.dim;
        (len == rows * dim).then_some(()).ok_or_else(|| {
            self.invalid(format_args!("the {what} have {len} numbers, not {rows} rows of {dim}"))
        })
    }

    pub(crate) fn invalid(&self, why: impl std::fmt::Display) -> Error {
        Error::Invalid(format!("{}: {why}", self.settings))
    }
}
