//! Heads and records by id, in memory.
//!
//! The index is open, with the heads in it, so that one prefetch covers a probe. General hash tables
//! offer no prefetch, and take three misses to a row.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bytemuck::Zeroable;
use shoal_core::mix;
use shoal_tensor::prefetch;

use super::blocks::Blocks;
use crate::rules::Head;

/// The index is never fuller than this, and grows by [`GROWTH`], which keeps it under 28 bytes a row.
const FULLEST: f64 = 0.8;
const GROWTH: f64 = 1.375;

pub struct Rows {
    /// A row's state is its slot plus 1, and a vacant place's is 0.
    index: Vec<Head>,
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
            index: Vec::new(),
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
        size_of_val(&self.index[..]) as u64 + self.records.bytes()
    }

    #[inline]
    fn home(&self, id: u64) -> usize {
        ((u128::from(mix(id ^ self.seed)) * self.index.len() as u128) >> 64) as usize
    }

    #[inline]
    pub fn prefetch(&self, id: u64) {
        let home = self.home(id);
        prefetch(&self.index[home..self.index.len().min(home + 5)]);
    }

    /// The id's place, or the vacant one that it would take. The index must not be empty.
    #[inline]
    fn place(&self, id: u64) -> usize {
        let mut at = self.home(id);
        while self.index[at].id != id && self.index[at].state != 0 {
            at = if at + 1 == self.index.len() { 0 } else { at + 1 };
        }
        at
    }

    #[inline]
    pub fn get(&self, id: u64) -> Option<Head> {
        (self.len > 0).then(|| self.index[self.place(id)]).filter(|head| head.state != 0)
    }

    /// `head` must have come from here. Empty if it has no row.
    #[inline]
    pub fn record(&self, head: Head) -> &[f32] {
        if head.is_row() { self.records.get(head.state - 1) } else { &[] }
    }

    /// Sets a head, and returns its record: as it was, if it had one, and empty if it is no row's.
    #[inline]
    pub fn set(&mut self, mut head: Head) -> &mut [f32] {
        if self.len == self.most {
            self.reserve(((self.len as f64 * GROWTH) as usize).max(12) - self.len);
        }
        let at = self.place(head.id);
        let old = self.index[at];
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
        self.index[at] = head;
        if head.is_row() { self.records.get_mut(head.state - 1) } else { &mut [] }
    }

    pub fn put(&mut self, head: Head, record: &[f32]) {
        self.set(head).copy_from_slice(record);
    }

    #[cold]
    pub fn reserve(&mut self, more: usize) {
        if self.len + more > self.most {
            self.most = self.len + more;
            let places = vec![Head::zeroed(); (self.most as f64 / FULLEST) as usize + 1];
            for head in std::mem::replace(&mut self.index, places)
                .into_iter()
                .filter(|head| head.state != 0)
            {
                let at = self.place(head.id);
                self.index[at] = head;
            }
        }
    }

    pub fn heads(&self) -> impl Iterator<Item = Head> {
        self.index.iter().copied().filter(|head| head.state != 0)
    }

    /// Leaves only `kept`, which must have come from here, and gives the rest of the memory back.
    pub fn keep_only(&mut self, kept: &[Head]) {
        let mut rest = Self::new(self.records.width());
        rest.reserve(kept.len());
        kept.iter().for_each(|&head| rest.put(head, self.record(head)));
        *self = rest;
    }
}
