//! One shard of one table: its rows in memory and on disk, and what they were before.

use shoal_storage::Bytes;
use shoal_tensor::prefetch;

use super::disk::{Disk, Drawer};
use super::rows::{Rows, Scout};
use super::{Refusal, Usage};
use crate::buffer::view;
use crate::found::copy_start;
use crate::rules::{Head, Rules};
use crate::shards::shard_of;

pub struct Shard {
    drawer: Drawer,
    width: usize,
    /// They hide any older copies on disk.
    rows: Rows,
    /// What has changed since the last final tick, as it was then.
    undo: Rows,
    /// Likewise, since the tick that a checkpoint is being written of.
    pinned: Rows,
    /// Ids and rows that are on disk only. Nothing if the disk has no part of the shard.
    spilled: Option<[u64; 2]>,
}

/// Which earlier states a change must leave a way back to.
#[derive(Clone, Copy)]
pub struct Keeping {
    pub undo: bool,
    pub pinned: bool,
}

/// Heads on their way, and the records of those that are rows'. A row's state is 1.
#[derive(Default)]
pub struct Parcel {
    pub heads: Bytes,
    pub records: Bytes,
}

impl Parcel {
    /// Nothing if a peer's or a file's bytes do not add up.
    pub fn open(&self, width: usize) -> Option<impl Iterator<Item = (Head, &[f32])>> {
        let (heads, records) = (view::<Head>(&self.heads), view::<f32>(&self.records));
        let rows = heads.iter().filter(|head| head.is_row()).count();
        let fits = size_of_val(heads) == self.heads.len()
            && Some(records.len()) == rows.checked_mul(width);
        let mut records = records.chunks(width);
        fits.then(|| {
            heads.iter().map(move |&head| {
                (head, head.is_row().then(|| records.next()).flatten().unwrap_or_default())
            })
        })
    }
}

impl Shard {
    pub fn new(drawer: Drawer, width: usize) -> Self {
        let [rows, undo, pinned] = [(); 3].map(|()| Rows::new(width));
        Self { drawer, width, rows, undo, pinned, spilled: None }
    }

    pub fn clear(&mut self, disk: &Disk) -> Result<(), Refusal> {
        let old = std::mem::replace(self, Self::new(self.drawer, self.width));
        old.spilled.map_or(Ok(()), |_| disk.clear(self.drawer))
    }

    /// Asks memory for the rows of `ids`, if they are too few in each of the `shards` for a scout to
    /// get ahead. The first shard has the number `first`.
    pub fn prefetch(shards: &[Self], first: usize, ids: &[u64], words: usize) {
        let Some((&low, &high)) = ids.first().zip(ids.last()) else { return };
        if ids.len() < 4 * (1 + shard_of(high).saturating_sub(shard_of(low))) {
            let rows = |id| &shards[shard_of(id) - first].rows;
            ids.iter().for_each(|&id| prefetch(std::slice::from_ref(rows(id))));
            ids.iter().for_each(|&id| rows(id).prefetch_head(id));
            ids.iter().for_each(|&id| _ = rows(id).prefetch_record(id, words.min(64)));
        }
    }

    pub fn usage(&self) -> Usage {
        let (memory, disk) = (self.memory_bytes(), self.disk_bytes());
        Usage { rows: self.rows(), memory, disk, pinned: self.pinned.bytes() }
    }

    /// Some may have expired.
    pub fn rows(&self) -> u64 {
        self.rows.rows() + self.spilled.unwrap_or_default()[1]
    }

    pub fn memory_bytes(&self) -> u64 {
        self.rows.bytes() + self.undo.bytes() + self.pinned.bytes()
    }

    pub fn disk_bytes(&self) -> u64 {
        let [ids, rows] = self.spilled.unwrap_or_default();
        24 * ids + 4 * self.width as u64 * rows
    }

    /// `records` gets the start of each id's.
    pub fn find(
        &self,
        disk: &Disk,
        ids: &[u64],
        heads: &mut [Head],
        records: &mut [f32],
    ) -> Result<(), Refusal> {
        let words = records.len() / ids.len();
        let mut scout = Scout::start(&self.rows, ids, words);
        for (head, into) in heads.iter_mut().zip(records.chunks_mut(words)) {
            *head = scout.next(&self.rows);
            copy_start(into, self.rows.record(*head));
        }
        if self.spilled.is_none() {
            return Ok(());
        }
        let missed = heads
            .iter()
            .enumerate()
            .filter(|(_, head)| head.is_absent() && self.rows.get(head.id).is_none());
        let (places, ids): (Vec<_>, Vec<_>) = missed.map(|(at, head)| (at, head.id)).unzip();
        disk.get(self.drawer, &ids, |at, head, record| {
            heads[places[at]] = head;
            copy_start(&mut records[places[at] * words..][..words], record);
        })
    }

    /// Brings those of `ids` that are on disk only into memory.
    fn fetch(&mut self, disk: &Disk, ids: impl Iterator<Item = u64>) -> Result<(), Refusal> {
        let Some(spilled) = &mut self.spilled else { return Ok(()) };
        let missing: Vec<_> = ids.filter(|&id| self.rows.get(id).is_none()).collect();
        disk.get(self.drawer, &missing, |_, head, record| {
            *spilled =
                [spilled[0].saturating_sub(1), spilled[1].saturating_sub(head.is_row().into())];
            self.rows.put(head, record);
        })
    }

    /// `values` has a row for each id, or is absent if they were only looked up.
    pub fn apply(
        &mut self,
        disk: &Disk,
        rules: &Rules<'_>,
        keeping: Keeping,
        ids: &[u64],
        values: Option<&[f32]>,
    ) -> Result<(), Refusal> {
        self.fetch(disk, ids.iter().copied())?;
        let (dim, mut scratch) = (rules.settings.dim, Vec::new());
        let mut scout = Scout::start(&self.rows, ids, self.width);
        for at in 0..ids.len() {
            let old = scout.next(&self.rows);
            let Some((head, is_new)) = rules.judge(old, values.is_some()) else { continue };
            self.remember(old, keeping);
            let record = self.rows.set(head);
            if head.is_row() {
                let pushed = values.map(|values| &values[at * dim..][..dim]);
                rules.write(old.id, is_new, record, pushed, &mut scratch);
            }
        }
        Ok(())
    }

    /// A row that has expired on a GPU may have been made anew here since, and is then passed over.
    pub fn write_back(
        &mut self,
        disk: &Disk,
        keeping: Keeping,
        rows: &[(Head, &[f32])],
    ) -> Result<(), Refusal> {
        let ids = Vec::from_iter(rows.iter().map(|(head, _)| head.id));
        self.fetch(disk, ids.iter().copied())?;
        let mut scout = Scout::start(&self.rows, &ids, self.width);
        for &(head, record) in rows {
            // One id may come twice, so what the scout saw may be out of date.
            let id = scout.next(&self.rows).id;
            let old = self.rows.get(id).unwrap_or(Head::absent(id));
            if old.stamp < head.stamp {
                self.remember(old, keeping);
                self.rows.put(head, record);
            }
        }
        Ok(())
    }

    /// Comes before a change to the id of `old`.
    #[inline(always)]
    fn remember(&mut self, old: Head, keeping: Keeping) {
        for (past, is_kept) in [(&mut self.undo, keeping.undo), (&mut self.pinned, keeping.pinned)]
        {
            if is_kept && past.get(old.id).is_none() {
                past.put(old, self.rows.record(old));
            }
        }
    }

    /// Returns the bytes that it frees.
    pub fn commit(&mut self) -> u64 {
        let before = self.undo.bytes();
        self.undo.clear();
        before - self.undo.bytes()
    }

    pub fn roll_back(&mut self, disk: &Disk) -> Result<(), Refusal> {
        let undo = std::mem::replace(&mut self.undo, Rows::new(self.width));
        self.fetch(disk, undo.heads().map(|head| head.id))?;
        undo.heads().for_each(|head| self.rows.put(head, undo.record(head)));
        Ok(())
    }

    pub fn unpin(&mut self) {
        self.pinned.clear();
    }

    /// Every id that has a head, as it is now or as it was pinned.
    pub fn visit(
        &self,
        disk: &Disk,
        as_pinned: bool,
        mut each: impl FnMut(Head, &[f32]),
    ) -> Result<(), Refusal> {
        let is_current = |head: &Head| !as_pinned || self.pinned.get(head.id).is_none();
        let mut each = |head: Head, record: &[f32]| {
            if !head.is_absent() {
                each(head, record);
            }
        };
        self.pinned
            .heads()
            .filter(|_| as_pinned)
            .for_each(|head| each(head, self.pinned.record(head)));
        self.rows.heads().filter(is_current).for_each(|head| each(head, self.rows.record(head)));
        self.spilled.map_or(Ok(()), |_| {
            disk.scan(self.drawer, |head, record| {
                if is_current(&head) && self.rows.get(head.id).is_none() {
                    each(head, record);
                }
            })
        })
    }

    /// The ids that `is_wanted` picks.
    pub fn pack(
        &self,
        disk: &Disk,
        as_pinned: bool,
        mut is_wanted: impl FnMut(Head) -> bool,
    ) -> Result<Parcel, Refusal> {
        let (mut heads, mut records) = (Vec::new(), Vec::new());
        self.visit(disk, as_pinned, |head, record| {
            if is_wanted(head) {
                heads.push(Head { state: if head.is_row() { 1 } else { head.state }, ..head });
                records.extend_from_slice(record);
            }
        })?;
        Ok(Parcel {
            heads: shoal_storage::bytes_of(heads),
            records: shoal_storage::bytes_of(records),
        })
    }

    pub fn unpack(&mut self, disk: &Disk, parcel: &Parcel) -> Result<(), Refusal> {
        let rows = parcel.open(self.width).ok_or(Refusal::Malformed)?;
        let heads = view::<Head>(&parcel.heads);
        self.fetch(disk, heads.iter().map(|head| head.id))?;
        if self.rows.bytes() == 0 {
            self.rows.reserve(heads.len());
        }
        rows.for_each(|(head, record)| self.rows.put(head, record));
        Ok(())
    }

    /// Moves the half of its rows that were updated longest ago to disk.
    pub fn spill(&mut self, disk: &Disk) -> Result<(), Refusal> {
        let mut heads: Vec<_> = self.rows.heads().collect();
        if heads.is_empty() {
            return Ok(());
        }
        let half = heads.len().div_ceil(2);
        heads.select_nth_unstable_by_key(half - 1, |head| head.stamp);
        let (cold, warm) = heads.split_at_mut(half);
        cold.sort_unstable_by_key(|head| head.id);
        disk.put(self.drawer, cold.iter().map(|&head| (head, self.rows.record(head))))?;
        let spilled = self.spilled.get_or_insert_default();
        spilled[0] += half as u64;
        spilled[1] += cold.iter().filter(|head| head.is_row()).count() as u64;
        self.rows.keep_only(warm);
        Ok(())
    }

    /// Frees what has expired, if that is worth the work. It changes nothing that can be seen.
    pub fn sweep(&mut self, disk: &Disk, oldest: u32) -> Result<(), Refusal> {
        let (live, dead): (Vec<_>, Vec<_>) =
            self.rows.heads().partition(|head| head.stamp >= oldest);
        let is_worth_it = dead.len() * 8 > live.len();
        if let Some(spilled) = &mut self.spilled {
            // An older copy must not show again once what hid it has gone.
            let mut doomed: Vec<_> =
                dead.iter().filter(|_| is_worth_it).map(|head| head.id).collect();
            disk.scan(self.drawer, |head, _| {
                if head.stamp < oldest && self.rows.get(head.id).is_none() {
                    *spilled = [
                        spilled[0].saturating_sub(1),
                        spilled[1].saturating_sub(head.is_row().into()),
                    ];
                    doomed.push(head.id);
                }
            })?;
            disk.remove(self.drawer, &doomed)?;
        }
        if is_worth_it {
            self.rows.keep_only(&live);
        }
        Ok(())
    }
}
