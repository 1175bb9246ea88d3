//! Heads and records by id, in memory.
//!
//! The index is open, with the heads in it, so that one prefetch covers a probe. General hash tables
//! offer no prefetch, and take three misses to a row.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use shoal_core::mix;
use shoal_tensor::prefetch;

use super::blocks::{Blocks, Heads};
use crate::rules::Head;

/// The index is never fuller than this, and grows by a quarter to a half, so it has at most 30 bytes a row.
const FULLEST: f64 = 0.8;

pub struct Rows {
    /// A row's state is its slot plus 1, and a vacant place's is 0.
    index: Heads,
    /// Each has its own, or copying one in order into another would pile the heads up.
    seed: u64,
    len: usize,
    most: usize,
    rows: u64,
    records: Blocks,
    free: Vec<u32>,
}

impl Rows {
    pub fn new(width: usize) -> Self {
        static SEEDS: AtomicU64 = AtomicU64::new(0);
        let seed = mix(SEEDS.fetch_add(1, Relaxed) ^ u64::from(std::process::id()) << 32);
        Self {
            index: Heads::default(),
            seed,
            len: 0,
            most: 0,
            rows: 0,
            records: Blocks::new(width),
            free: Vec::new(),
        }
    }

    pub fn clear(&mut self) {
        if self.len > 0 {
            *self = Self::new(self.records.width());
        }
    }

    pub fn rows(&self) -> u64 {
        self.rows
    }

    pub fn bytes(&self) -> u64 {
        (self.index.len() * size_of::<Head>()) as u64 + self.records.bytes()
    }

    #[inline]
    fn home(&self, id: u64) -> usize {
        ((u128::from(mix(id ^ self.seed)) * self.index.len() as u128) >> 64) as usize
    }

    #[inline]
    fn prefetch(&self, id: u64) {
        let run = self.index.run(self.home(id));
        prefetch(&run[..run.len().min(5)]);
    }

    /// The id's place, or the vacant one that it would take, and what is there. The index must not be empty.
    #[inline(always)]
    fn place(&self, id: u64) -> (usize, Head) {
        let mut at = self.home(id);
        loop {
            for &head in self.index.run(at) {
                if head.id == id || head.state == 0 {
                    return (at, head);
                }
                at += 1;
            }
            at %= self.index.len();
        }
    }

    #[inline(always)]
    pub fn get(&self, id: u64) -> Option<Head> {
        (self.len > 0).then(|| self.place(id).1).filter(|head| head.state != 0)
    }

    /// `head` must have come from here. Empty if it has no row.
    #[inline]
    pub fn record(&self, head: Head) -> &[f32] {
        if head.is_row() { self.records.get(head.state - 1) } else { &[] }
    }

    /// Sets a head, and returns its record: as it was, if it had one, and empty if it is no row's.
    #[inline(always)]
    pub fn set(&mut self, mut head: Head) -> &mut [f32] {
        if self.len == self.most {
            // Shards fill at one rate. If they all grew alike, one step would wait for them all.
            self.reserve(12 + self.len / 4 + self.seed as usize % (self.len / 4 + 1));
        }
        let (at, old) = self.place(head.id);
        self.len += usize::from(old.state == 0);
        match (old.is_row(), head.is_row()) {
            (true, true) => head.state = old.state,
            (false, true) => {
                head.state = self.free.pop().unwrap_or_else(|| self.records.push()) + 1;
                self.rows += 1;
            }
            (true, false) => {
                self.free.push(old.state - 1);
                self.rows -= 1;
            }
            (false, false) => head = if head.state == 0 { Head::absent(head.id) } else { head },
        }
        self.index.set(at, head);
        if head.is_row() { self.records.get_mut(head.state - 1) } else { &mut [] }
    }

    pub fn put(&mut self, head: Head, record: &[f32]) {
        self.set(head).copy_from_slice(record);
    }

    #[cold]
    pub fn reserve(&mut self, more: usize) {
        if self.len + more > self.most {
            let places = Heads::at_least(((self.len + more) as f64 / FULLEST) as usize + 2);
            self.most = (places.len() as f64 * FULLEST) as usize;
            for head in std::mem::replace(&mut self.index, places).taken() {
                self.index.set(self.place(head.id).0, head);
            }
        }
    }

    pub fn heads(&self) -> impl Iterator<Item = Head> {
        self.index.taken()
    }

    /// Leaves only `kept`, which must have come from here, and gives the rest of the memory back.
    pub fn keep_only(&mut self, kept: &[Head]) {
        let mut rest = Self::new(self.records.width());
        rest.reserve(kept.len());
        kept.iter().for_each(|&head| rest.put(head, self.record(head)));
        *self = rest;
    }
}

/// Finds the heads of distinct ids ahead of their use, so that the waits for memory overlap.
pub struct Scout<'a> {
    ids: &'a [u64],
    /// How much of each record is wanted.
    words: usize,
    found: [Head; Scout::LEAD],
    at: usize,
}

impl<'a> Scout<'a> {
    const LEAD: usize = 8;

    #[inline]
    pub fn start(rows: &Rows, ids: &'a [u64], words: usize) -> Self {
        let mut scout = Self { ids, words, found: [Head::absent(0); Scout::LEAD], at: 0 };
        ids.iter().take(2 * Self::LEAD).for_each(|&id| rows.prefetch(id));
        (0..Self::LEAD).for_each(|at| scout.look(rows, at));
        scout
    }

    #[inline(always)]
    fn look(&mut self, rows: &Rows, at: usize) {
        self.ids.get(at + 2 * Self::LEAD).inspect(|&&id| rows.prefetch(id));
        if let Some(&id) = self.ids.get(at) {
            let head = rows.get(id).unwrap_or(Head::absent(id));
            prefetch(rows.record(head).get(..self.words).unwrap_or_default());
            self.found[at % Self::LEAD] = head;
        }
    }

    /// The head of the next id, which is absent if it is not in memory.
    #[inline(always)]
    pub fn next(&mut self, rows: &Rows) -> Head {
        let head = self.found[self.at % Self::LEAD];
        self.look(rows, self.at + Self::LEAD);
        self.at += 1;
        head
    }
}
