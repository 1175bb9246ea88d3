//! Every table is cut into the same shards, by a hash of the id. Checkpoints rely on it.

use std::num::NonZero;
use std::ops::{BitAnd, BitOr, Range, Sub};

use serde::{Deserialize, Serialize};
use shoal_core::mix;

pub const SHARDS: usize = 256;

#[inline]
pub fn shard_of(id: u64) -> usize {
    (mix(id) >> 56) as usize
}

/// One of so many equal parts of a shard, which may be too large to handle at once.
#[derive(Clone, Copy, Deserialize, Serialize)]
pub struct Slice {
    pub index: u64,
    pub of: NonZero<u64>,
}

impl Slice {
    pub const WHOLE: Self = Self { index: 0, of: NonZero::<u64>::MIN };

    pub fn has(self, id: u64) -> bool {
        self.of.get() == 1 || mix(id) % self.of == self.index
    }

    pub fn next(self) -> Option<Self> {
        (self.index < self.of.get() - 1).then(|| Self { index: self.index + 1, ..self })
    }
}

/// Where the ids of those `shards` are among `ids`, which are in order of shard.
pub fn span(ids: &[u64], shards: Range<usize>) -> Range<usize> {
    let start = |shard| ids.partition_point(|&id| shard_of(id) < shard);
    start(shards.start)..start(shards.end)
}

/// Each shard that has any of `ids`, which are in order of shard, and where.
pub fn runs(ids: &[u64]) -> impl Iterator<Item = (usize, Range<usize>)> {
    let mut start = 0;
    std::iter::from_fn(move || {
        let shard = shard_of(*ids.get(start)?);
        // In a small batch most runs have one id.
        let is_within = |&id: &u64| shard_of(id) == shard;
        let rest = Some(&ids[start + 1..]).filter(|rest| rest.first().is_some_and(is_within));
        let end = start + 1 + rest.map_or(0, |rest| rest.partition_point(is_within));
        Some((shard, std::mem::replace(&mut start, end)..end))
    })
}

#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct Shards([u64; SHARDS / 64]);

impl Shards {
    pub const ALL: Self = Self([u64::MAX; SHARDS / 64]);
    pub const NONE: Self = Self([0; SHARDS / 64]);

    pub fn has(self, shard: usize) -> bool {
        self.0[shard / 64] >> (shard % 64) & 1 == 1
    }

    pub fn add(&mut self, shard: usize) {
        self.0[shard / 64] |= 1 << (shard % 64);
    }

    pub fn iter(self) -> impl Iterator<Item = usize> {
        (0..SHARDS).filter(move |&shard| self.has(shard))
    }

    pub fn len(self) -> u64 {
        self.0.iter().map(|word| u64::from(word.count_ones())).sum()
    }

    pub fn is_empty(self) -> bool {
        self == Self::NONE
    }

    /// Where these shards' ids are among `ids`, which are in order of shard.
    pub fn spans(self, ids: &[u64]) -> Vec<Range<usize>> {
        let firsts = self.iter().filter(|&shard| shard == 0 || !self.has(shard - 1));
        let lasts = self.iter().filter(|&shard| shard + 1 == SHARDS || !self.has(shard + 1));
        firsts.zip(lasts).map(|(first, last)| span(ids, first..last + 1)).collect()
    }
}

impl FromIterator<usize> for Shards {
    fn from_iter<I: IntoIterator<Item = usize>>(shards: I) -> Self {
        let mut all = Self::NONE;
        shards.into_iter().for_each(|shard| all.add(shard));
        all
    }
}

impl BitAnd for Shards {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        Self(std::array::from_fn(|at| self.0[at] & other.0[at]))
    }
}

impl BitOr for Shards {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(std::array::from_fn(|at| self.0[at] | other.0[at]))
    }
}

impl Sub for Shards {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self(std::array::from_fn(|at| self.0[at] & !other.0[at]))
    }
}
