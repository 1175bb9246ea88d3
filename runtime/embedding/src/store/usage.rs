//! What rows take.

use std::iter::Sum;
use std::ops::Add;

use serde::{Deserialize, Serialize};

use super::Refusal;
use super::shard::Shard;

/// A change in it is counted modulo 2⁶⁴, so that it may be negative.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct Usage {
    pub rows: u64,
    pub memory: u64,
    pub disk: u64,
    /// Of the memory, what is kept for a checkpoint.
    pub pinned: u64,
}

impl Usage {
    pub fn bytes(&self) -> u64 {
        self.memory.saturating_add(self.disk)
    }

    /// The change that `work` makes.
    #[inline]
    pub(super) fn growth(
        shard: &mut Shard,
        work: impl FnOnce(&mut Shard) -> Result<(), Refusal>,
    ) -> Result<Self, Refusal> {
        let before = shard.usage();
        work(shard).map(|()| shard.usage().combine(before, u64::wrapping_sub))
    }

    fn combine(self, other: Self, rule: impl Fn(u64, u64) -> u64) -> Self {
        Self {
            rows: rule(self.rows, other.rows),
            memory: rule(self.memory, other.memory),
            disk: rule(self.disk, other.disk),
            pinned: rule(self.pinned, other.pinned),
        }
    }
}

impl Add for Usage {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        self.combine(other, u64::wrapping_add)
    }
}

impl Sum for Usage {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self::default(), Self::add)
    }
}
