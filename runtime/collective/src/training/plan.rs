//! Which samples make each step, and who takes which. Checkpoints rely on this never changing.

use std::ops::Range;

use shoal_core::{digest, mix};

const ROUNDS: u64 = 8;

/// One loop over a data set or a stream.
#[derive(Clone, Copy, Debug)]
pub struct Plan {
    /// Nothing for a stream.
    pub rows: Option<u64>,
    /// The global batch. It and `rows` are at least 1.
    pub batch: u64,
    pub seed: u64,
    pub shuffle: bool,
    /// The loop ends at whichever of these comes first. With neither, it makes one pass.
    pub epochs: Option<u64>,
    pub steps: Option<u64>,
}

impl Plan {
    pub fn total_steps(&self) -> u64 {
        let epochs = self.epochs.or(self.steps.is_none().then_some(1));
        let by_epochs = epochs.map(|epochs| epochs.saturating_mul(self.steps_per_pass()));
        by_epochs.into_iter().chain(self.steps).min().unwrap_or(u64::MAX)
    }

    pub fn steps_per_pass(&self) -> u64 {
        self.rows.map_or(u64::MAX, |rows| rows.div_ceil(self.batch))
    }

    /// The samples in the step that follows `done` steps of the loop. A pass's last may be short.
    pub fn batch_len(&self, done: u64) -> u64 {
        self.rows.map_or(self.batch, |rows| {
            self.batch.min(rows - done % self.steps_per_pass() * self.batch)
        })
    }

    /// A rank's places in that batch, in nearly equal pieces of at most `most`.
    pub fn pieces(&self, done: u64, rank: u64, size: u64, most: u64) -> Vec<Range<u64>> {
        let share = part(0..self.batch_len(done), size, rank);
        let count = (share.end - share.start).div_ceil(most);
        (0..count).map(|index| part(share.clone(), count, index)).collect()
    }

    /// The rows at `places` of that batch, in a loop that began after the job's step `first`.
    pub fn rows_at(&self, first: u64, done: u64, places: Range<u64>) -> impl Iterator<Item = u64> {
        let in_pass = done % self.steps_per_pass();
        // So that one loop of many passes and many loops of one go the same way.
        let key = digest((self.seed, first + done - in_pass));
        places.map(move |place| match (in_pass * self.batch + place, self.rows) {
            (at, Some(rows)) if self.shuffle => shuffled(at, rows, key),
            (at, _) => at,
        })
    }

    /// Everything but the length.
    pub(super) fn identity(&self) -> [u64; 4] {
        [self.rows.unwrap_or(0), self.batch, self.seed, self.shuffle.into()]
    }
}

/// The first parts are the larger, so rank 0 always has a sample.
fn part(whole: Range<u64>, parts: u64, index: u64) -> Range<u64> {
    let len = whole.end - whole.start;
    let start = |index: u64| whole.start + len / parts * index + index.min(len % parts);
    start(index)..start(index + 1)
}

/// Place `at` of a permutation of `0..len`, with no table: a Feistel network on the next power of
/// four, applied until it lands within `len`.
fn shuffled(mut at: u64, len: u64, key: u64) -> u64 {
    let half = (u64::BITS - (len - 1).leading_zeros()).div_ceil(2).max(3);
    let mask = (1 << half) - 1;
    loop {
        let (mut left, mut right) = (at >> half, at & mask);
        for round in 0..ROUNDS {
            (left, right) = (right, left ^ mix(key.wrapping_add(right * ROUNDS + round)) & mask);
        }
        at = left << half | right;
        if at < len {
            return at;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn plan(rows: u64, batch: u64) -> Plan {
        Plan { rows: Some(rows), batch, seed: 7, shuffle: true, epochs: Some(2), steps: None }
    }

    fn pass(plan: &Plan, number: u64, size: u64, most: u64) -> Vec<u64> {
        let mut rows = Vec::new();
        for done in number * plan.steps_per_pass()..(number + 1) * plan.steps_per_pass() {
            for piece in (0..size).flat_map(|rank| plan.pieces(done, rank, size, most)) {
                assert!((1..=most).contains(&(piece.end - piece.start)));
                rows.extend(plan.rows_at(0, done, piece));
            }
        }
        rows
    }

    #[test]
    fn each_pass_has_each_row_once_in_an_order_that_ignores_the_workers() {
        for (rows, batch) in [(1, 1), (2, 5), (64, 8), (65, 8), (1000, 33), (4097, 256)] {
            let plan = plan(rows, batch);
            let [mut first, second] = [0, 1].map(|number| pass(&plan, number, 1, batch));
            assert!(first == pass(&plan, 0, 7, 3) && (rows < 64 || first != second));
            first.sort();
            assert!(first.into_iter().eq(0..rows));
        }
    }

    #[test]
    fn every_row_is_as_likely_to_come_first() {
        let mut firsts = [0; 10];
        (0..10_000).for_each(|key| firsts[shuffled(0, 10, digest(key)) as usize] += 1);
        assert!(firsts.iter().all(|count| (880..1120).contains(count)), "{firsts:?}");
    }

    #[test]
    fn the_order_is_pinned() {
        assert_eq!(pass(&plan(10, 4), 1, 1, 4), [8, 0, 2, 5, 1, 3, 7, 4, 9, 6]);
    }
}
