//! What is to happen to some of one table's ids in one tick.

use std::ops::Range;

use shoal_storage::Bytes;

use crate::batch::Batch;
use crate::buffer::view;
use crate::shards::{shard_of, span};

/// Both lists of ids are distinct, and in order of shard.
#[derive(Clone, Default)]
pub struct Change {
    pub ids: Bytes,
    /// A gradient or a row for each of those.
    pub values: Bytes,
    /// Ids that were looked up, and are to get rows if they have none.
    pub births: Bytes,
}

impl Change {
    pub fn ids(&self) -> &[u64] {
        view(&self.ids)
    }

    pub fn values(&self) -> &[f32] {
        view(&self.values)
    }

    pub fn births(&self) -> &[u64] {
        view(&self.births)
    }

    pub fn into_blobs(self) -> [Bytes; 3] {
        [self.ids, self.values, self.births]
    }

    /// Nothing if a peer's blobs are no change to a table of `dim`.
    pub fn of_blobs([ids, values, births]: [Bytes; 3], dim: usize) -> Option<Self> {
        let change = Self { ids, values, births };
        let is_ordered = |ids: &[u64]| ids.is_sorted_by_key(|&id| shard_of(id));
        let fits = Some(change.values().len()) == change.ids().len().checked_mul(dim);
        (fits && is_ordered(change.ids()) && is_ordered(change.births())).then_some(change)
    }

    pub fn within(&self, shards: Range<usize>, dim: usize) -> Self {
        let (pushed, born) = (span(self.ids(), shards.clone()), span(self.births(), shards));
        let cut = |bytes: &Bytes, span: &Range<usize>, each: usize| {
            bytes.slice(span.start * each..span.end * each)
        };
        Self {
            ids: cut(&self.ids, &pushed, 8),
            values: cut(&self.values, &pushed, 4 * dim),
            births: cut(&self.births, &born, 8),
        }
    }

    /// Sums the values of each id in the order of `changes`, or takes the first only, and multiplies
    /// them by `factor`. Nothing if a result is not finite.
    pub fn merge(changes: &[Self], dim: usize, first_only: bool, factor: f32) -> Option<Self> {
        let all = |part: fn(&Self) -> &[u64]| changes.iter().map(part).collect::<Vec<_>>().concat();
        let mut sources = changes.iter().filter(|change| !change.births.is_empty());
        let births = match (sources.next(), sources.next()) {
            (only, None) => only.map(|change| change.births.clone()).unwrap_or_default(),
            _ => Batch::new(&all(Self::births)).distinct,
        };
        let mut sources = changes.iter().filter(|change| !change.ids.is_empty());
        if let (only, None, 1.0) = (sources.next(), sources.next(), factor) {
            return Some(Self { births, ..only.cloned().unwrap_or_default() });
        }
        let rows: Vec<_> = changes.iter().flat_map(|change| change.values().chunks(dim)).collect();
        let batch = Batch::new(&all(Self::ids));
        let values = batch.sum_of(dim, first_only, |at| (rows[at], factor))?;
        Some(Self { ids: batch.distinct, values, births })
    }
}
