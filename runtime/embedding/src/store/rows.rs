//! Heads and records by id, in memory.

use shoal_tensor::prefetch;

use super::blocks::Blocks;
use super::index::Index;
use crate::rules::Head;

pub struct Rows {
    /// A row's state is its slot plus 1.
    index: Index,
    rows: u64,
    records: Blocks,
    free: Vec<u32>,
}

impl Rows {
    pub fn new(width: usize) -> Self {
        Self { index: Index::new(), rows: 0, records: Blocks::new(width), free: Vec::new() }
    }

    pub fn clear(&mut self) {
        if !self.index.is_empty() {
            *self = Self::new(self.records.width());
        }
    }

    pub fn rows(&self) -> u64 {
        self.rows
    }

    pub fn bytes(&self) -> u64 {
        self.index.bytes() + self.records.bytes()
    }

    #[inline(always)]
    pub fn get(&self, id: u64) -> Option<Head> {
        self.index.get(id)
    }

    /// `head` must have come from here. Empty if it has no row.
    #[inline]
    pub fn record(&self, head: Head) -> &[f32] {
        if head.is_row() { self.records.get(head.state - 1) } else { &[] }
    }

    /// Asks memory for an id's head.
    #[inline]
    pub fn prefetch_head(&self, id: u64) {
        self.index.prefetch(id);
    }

    /// Finds an id's head, and asks memory for so many `words` of its record.
    #[inline(always)]
    pub fn prefetch_record(&self, id: u64, words: usize) -> Head {
        let head = self.get(id).unwrap_or(Head::absent(id));
        prefetch(self.record(head).get(..words).unwrap_or_default());
        head
    }

    /// Sets a head, and returns its record: as it was, if it had one, and empty if it is no row's.
    #[inline(always)]
    pub fn set(&mut self, mut head: Head) -> &mut [f32] {
        let head = self.index.set(head.id, |old| {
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
            head
        });
        if head.is_row() { self.records.get_mut(head.state - 1) } else { &mut [] }
    }

    pub fn put(&mut self, head: Head, record: &[f32]) {
        self.set(head).copy_from_slice(record);
    }

    pub fn reserve(&mut self, more: usize) {
        self.index.reserve(more);
    }

    pub fn heads(&self) -> impl Iterator<Item = Head> {
        self.index.heads()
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
        ids.iter().take(2 * Self::LEAD).for_each(|&id| rows.prefetch_head(id));
        (0..Self::LEAD).for_each(|at| scout.look(rows, at));
        scout
    }

    #[inline(always)]
    fn look(&mut self, rows: &Rows, at: usize) {
        self.ids.get(at + 2 * Self::LEAD).inspect(|&&id| rows.prefetch_head(id));
        if let Some(&id) = self.ids.get(at) {
            self.found[at % Self::LEAD] = rows.prefetch_record(id, self.words);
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
