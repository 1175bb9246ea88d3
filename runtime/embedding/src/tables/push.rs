//! A worker's gradients, summed for each id until the next step.

use shoal_collective::Error;

use super::lookup::cost;
use super::{Open, State};
use crate::change::Change;
use crate::{Query, Table, threads};

/// Pushes that may wait to be summed.
const PUSHES: usize = 8;

impl State {
    /// Returns the first table for which a sum is not finite. That one gets nothing.
    pub(super) fn push<'a>(
        &mut self,
        pushes: &[(Query<'a>, &[f32])],
        factor: f32,
    ) -> Result<Option<&'a Table>, Error> {
        for (query, gradients) in pushes {
            query.check()?;
            query.table.check_len(query.rows(), gradients.len(), "gradients")?;
        }
        let queries = Vec::from_iter(pushes.iter().map(|(query, _)| *query));
        let jobs = pushes.iter().zip(self.batches(&queries));
        let changes = threads::map(cost(&queries), jobs, |((query, gradients), batch)| {
            let values = batch.sum(gradients, query.table.settings.dim, query.bags, factor)?;
            Some(Change { ids: batch.distinct.clone(), values, ..Change::default() })
        });
        let mut unsound = None;
        for (Query { table, .. }, change) in queries.into_iter().zip(changes) {
            if change.and_then(|change| self.open(table).add(change)).is_none() {
                unsound.get_or_insert(table);
            }
        }
        Ok(unsound)
    }
}

impl Open {
    /// Nothing if a sum is not finite.
    fn add(&mut self, change: Change) -> Option<()> {
        if self.pushes.len() >= PUSHES {
            self.pushes = vec![Change::merge(&self.pushes, self.settings.dim, false, 1.0)?];
        }
        self.pushes.push(change);
        Some(())
    }
}
