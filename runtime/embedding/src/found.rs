//! Rows as they were read from a store or a cache, and the values that a lookup gives for them.

use hashbrown::HashSet;

use crate::buffer::{Buffer, view};
use crate::rules::Head;
use crate::wire::BLOB_BYTES;
use crate::{Settings, threads};

/// For some ids, a head and the first `words` of the record. An id that has no row has anything there.
pub struct Found {
    pub heads: Buffer,
    pub records: Buffer,
    pub words: usize,
}

impl Found {
    /// It holds anything at first.
    pub fn with_room(ids: usize, words: usize) -> Self {
        Self { heads: Buffer::of::<Head>(ids), records: Buffer::of::<f32>(ids * words), words }
    }

    /// Nothing if a peer asks for more than there is.
    pub fn try_with_room(ids: usize, words: usize) -> Option<Self> {
        let bytes = ids.checked_mul(words)?.checked_mul(4).filter(|&bytes| bytes <= BLOB_BYTES)?;
        let [heads, records] =
            [ids * size_of::<Head>(), bytes].map(|len| Buffer::try_new(len).ok());
        Some(Self { heads: heads?, records: records?, words })
    }

    pub fn heads(&self) -> &[Head] {
        view(self.heads.as_ref())
    }

    pub fn rows(&self) -> impl Iterator<Item = (Head, &[f32])> {
        self.heads().iter().copied().zip(self.records.floats().chunks(self.words))
    }

    /// A copy, with the start of each record.
    pub fn first_words(&self, words: usize) -> Self {
        let mut copy = Self::with_room(self.heads().len(), words);
        copy.heads.view_mut().copy_from_slice(self.heads());
        let pairs = copy.records.view_mut().chunks_mut(words).zip(self.rows());
        pairs.for_each(|(into, (_, record))| copy_start(into, record));
        copy
    }

    /// Runs of heads and their records, each with the number of its first.
    pub fn chunks(&mut self) -> impl Iterator<Item = (usize, (&mut [Head], &mut [f32]))> {
        let each = threads::chunk(self.words);
        let records = self.records.view_mut().chunks_mut(each * self.words);
        (0..).step_by(each).zip(self.heads.view_mut().chunks_mut(each).zip(records))
    }

    /// The f32 values that a lookup gives, from records that were read as far as their values go.
    /// With `insert`, also the ids that are to get rows at the next step, as the `unborn` are already.
    pub fn into_values(
        mut self,
        settings: &Settings,
        clock: u32,
        insert: bool,
        unborn: &HashSet<u64>,
    ) -> (Buffer, Vec<u64>) {
        let (key, oldest, dim) = (settings.key(), settings.oldest(clock), settings.dim);
        if settings.half {
            let mut wide = Buffer::of::<f32>(self.heads().len() * dim);
            let pairs = wide.view_mut().chunks_mut(dim).zip(self.rows());
            pairs.for_each(|(values, (_, record))| settings.widen(record, values));
            (self.records, self.words) = (wide, dim);
        }
        let odd = self.heads().iter().filter(|head| !head.is_live_row(oldest)).count();
        let chunks = self.chunks().filter(|_| odd > 0);
        let births = threads::map(odd * dim, chunks, |(_, (heads, values))| {
            let (rows, mut births) = (heads.iter().zip(values.chunks_mut(dim)), Vec::new());
            for (head, values) in rows.filter(|(head, _)| !head.is_live_row(oldest)) {
                if settings.admit_after == 1 && (insert || unborn.contains(&head.id)) {
                    settings.draw(key, head.id, values);
                    births.push(head.id);
                } else {
                    values.fill(0.0);
                }
            }
            births
        });
        (self.records, births.concat())
    }
}

/// Copies as much of `record` as fits. One that is no row's is empty, and gives zeros.
#[inline]
pub fn copy_start(into: &mut [f32], record: &[f32]) {
    match record.get(..into.len()) {
        Some(start) => crate::batch::combine(into, start, |_, value| value),
        None => into.fill(0.0),
    }
}
