//! Heads by id.
//!
//! The table is open, with the heads in it, so that one prefetch covers a probe. General hash tables
//! offer no prefetch, and take three misses to a row.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bytemuck::Zeroable;
use shoal_core::mix;
use shoal_tensor::prefetch;

use super::blocks::Heads;
use crate::rules::Head;

/// It is never fuller than this, and grows by a quarter to a half, so an id takes at most 30 bytes.
const FULLEST: f64 = 0.8;

/// A state of 0 marks a vacant place, so no head may have it.
pub struct Index {
    places: Heads,
    /// Each has its own, or copying one in order into another would pile the heads up.
    seed: u64,
    len: usize,
    most: usize,
}

impl Index {
    pub fn new() -> Self {
        static SEEDS: AtomicU64 = AtomicU64::new(0);
        let seed = mix(SEEDS.fetch_add(1, Relaxed) ^ u64::from(std::process::id()) << 32);
        Self { places: Heads::default(), seed, len: 0, most: 0 }
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn bytes(&self) -> u64 {
        (self.places.len() * size_of::<Head>()) as u64
    }

    #[inline]
    fn home(&self, id: u64) -> usize {
        ((u128::from(mix(id ^ self.seed)) * self.places.len() as u128) >> 64) as usize
    }

    #[inline]
    pub fn prefetch(&self, id: u64) {
        let run = self.places.run(self.home(id));
        prefetch(&run[..run.len().min(5)]);
    }

    /// The id's place, or the vacant one that it would take, and what is there. There must be places.
    #[inline(always)]
    fn place(&self, id: u64) -> (usize, Head) {
        let mut at = self.home(id);
        loop {
            for &head in self.places.run(at) {
                if head.id == id || head.state == 0 {
                    return (at, head);
                }
                at += 1;
            }
            at %= self.places.len();
        }
    }

    #[inline(always)]
    pub fn get(&self, id: u64) -> Option<Head> {
        if self.len == 0 { None } else { Some(self.place(id).1).filter(|head| head.state != 0) }
    }

    /// Gives the id the head that `next` makes of its last, whose state is 0 if it had none.
    #[inline(always)]
    pub fn set(&mut self, id: u64, next: impl FnOnce(Head) -> Head) -> Head {
        if self.len == self.most {
            // Shards fill at one rate. If they all grew alike, one step would wait for them all.
            self.reserve(12 + self.len / 4 + self.seed as usize % (self.len / 4 + 1));
        }
        let (at, old) = self.place(id);
        let head = next(old);
        self.len += usize::from(old.state == 0);
        self.places.set(at, head);
        head
    }

    pub fn remove(&mut self, id: u64) {
        if self.get(id).is_none() {
            return;
        }
        let (mut gap, count) = (self.place(id).0, self.places.len());
        let distance =
            |from: usize, to: usize| if from <= to { to - from } else { to + count - from };
        // Heads that had passed over the gap move back into it.
        for at in (gap + 1..count).chain(0..gap) {
            let head = self.places.run(at)[0];
            if head.state == 0 {
                break;
            }
            if distance(self.home(head.id), at) >= distance(gap, at) {
                self.places.set(std::mem::replace(&mut gap, at), head);
            }
        }
        self.places.set(gap, Head::zeroed());
        self.len -= 1;
    }

    #[cold]
    pub fn reserve(&mut self, more: usize) {
        if self.len + more > self.most {
            let places = Heads::at_least(((self.len + more) as f64 / FULLEST) as usize + 2);
            self.most = (places.len() as f64 * FULLEST) as usize;
            for head in std::mem::replace(&mut self.places, places).taken() {
                self.places.set(self.place(head.id).0, head);
            }
        }
    }

    pub fn heads(&self) -> impl Iterator<Item = Head> {
        self.places.taken()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;

    #[test]
    fn it_agrees_with_a_map_through_growth_and_removals() {
        for ids in [9, 300, 5000] {
            let (mut index, mut map) = (Index::new(), HashMap::new());
            for turn in 1..60_000 {
                let id = mix(turn.into()) % ids;
                assert_eq!(index.get(id), map.get(&id).copied());
                if turn % 3 == 0 {
                    index.remove(id);
                    map.remove(&id);
                } else {
                    map.insert(id, index.set(id, |_| Head { id, stamp: 0, state: turn }));
                }
            }
            assert_eq!(index.heads().count(), map.len());
        }
    }
}
