//! A table's gradients on the GPU, summed by id.

use shoal_collective::Error;
use shoal_cuda::{Memory, Span};

use super::{Counts, DeviceQuery, Gpu, NONE, Scratch, Tier, launch, spread};
use crate::batch::Batch;
use crate::change::Change;

/// Pushes that may wait to be summed.
const WAITING: usize = 8;

/// Ids, each with a row of gradients.
#[derive(Default)]
pub struct Sums {
    pub(super) ids: Memory,
    pub(super) values: Memory,
    pub(super) count: usize,
    /// Their slots, once they have been located.
    pub(super) places: Memory,
}

#[derive(Default)]
pub struct Pushes {
    /// Each push's sums, one after another.
    pushed: Sums,
    count: usize,
    merged: Sums,
    is_merged: bool,
    /// For those that the tier lacks, or that come from the host.
    pub spare: Sums,
}

impl Sums {
    pub(super) fn ids(&self) -> Span<'_> {
        self.ids.span().first(8 * self.count)
    }

    /// Makes room for `more` after those that it has.
    fn reserve(&mut self, gpu: &Gpu, dim: usize, more: usize) -> Result<(), Error> {
        let (kept, all) = (self.count, self.count + more);
        self.ids.reserve(&gpu.lane, 8 * all, 8 * kept)?;
        self.values.reserve(&gpu.lane, 4 * dim * all, 4 * dim * kept)?;
        Ok(self.places.reserve(&gpu.lane, 4 * all, 0)?)
    }

    /// Appends a sum for each distinct id, unless the counts show a fault. Counting must have started.
    fn add(
        &mut self,
        gpu: &mut Gpu,
        scratch: &mut Scratch,
        (ids, gradients): (Span<'_>, Span<'_>),
        (dim, has_bags, factor): (usize, bool, f32),
    ) -> Result<Counts, Error> {
        let (count, spread) = (ids.len() / 8, spread(dim));
        self.reserve(gpu, dim, count)?;
        gpu.room(&mut scratch.totals, 8 * dim * (count / 2))?;
        let (start, end) = (self.count, self.count + count);
        scratch.deduplicate(gpu, ids, NONE, self.ids.span().slice(8 * start..8 * end))?;
        let [sources, shares] = [&scratch.sources, &scratch.shares]
            .map(|it| if has_bags { it.span().address() } else { NONE });
        let [owners, groups, totals, firsts] =
            [&scratch.owners, &scratch.groups, &scratch.totals, &scratch.firsts].map(Memory::span);
        let (threads, sums) =
            (count << spread, self.values.span().slice(4 * dim * start..4 * dim * end));
        launch!(
            gpu, c"measure", threads, spread, count, gradients, dim, sources, shares, factor,
            owners, groups, totals
        )?;
        launch!(
            gpu,
            c"accumulate",
            threads,
            spread,
            count,
            gradients,
            dim,
            sources,
            shares,
            factor,
            owners,
            groups,
            totals
        )?;
        launch!(
            gpu,
            c"finish_sums",
            threads,
            spread,
            gradients,
            dim,
            sources,
            shares,
            factor,
            firsts,
            groups,
            totals,
            sums,
            gpu.counts.span()
        )?;
        let counts = gpu.counts()?;
        self.count += if counts.faults == 0 { counts.distinct as usize } else { 0 };
        Ok(counts)
    }

    pub fn download(&self, gpu: &mut Gpu, dim: usize) -> Result<Option<Change>, Error> {
        let batch = Batch::new(&gpu.lane.to_vec(self.ids())?);
        let mut rows = crate::Buffer::of::<f32>(self.count * dim);
        gpu.lane.download::<f32>(self.values.span(), rows.view_mut())?;
        let values = batch.sum_of(dim, true, |at| (&rows.floats()[at * dim..][..dim], 1.0));
        Ok(values.map(|values| Change { ids: batch.distinct, values, ..Change::default() }))
    }

    pub fn upload(&mut self, gpu: &mut Gpu, dim: usize, change: &Change) -> Result<(), Error> {
        self.count = 0;
        self.reserve(gpu, dim, change.ids().len())?;
        gpu.lane.upload(change.ids(), self.ids.span())?;
        self.count = change.ids().len();
        Ok(gpu.lane.upload(change.values(), self.values.span())?)
    }

    pub fn locate(&self, gpu: &Gpu, tier: &Tier, oldest: u32) -> Result<(), Error> {
        gpu.start_counting()?;
        tier.locate(gpu, self.ids(), u64::MAX, (oldest, 0), self.places.span())
    }
}

impl Pushes {
    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    /// What [`Self::merge`] made stays until the next push.
    pub fn clear(&mut self) {
        self.count = 0;
    }

    /// False, with nothing pushed, if a sum is not finite.
    pub fn push(
        &mut self,
        gpu: &mut Gpu,
        scratch: &mut Scratch,
        query: &DeviceQuery<'_>,
        gradients: Span<'_>,
        factor: f32,
    ) -> Result<bool, Error> {
        let dim = query.table.settings.dim;
        if self.count == 0 {
            self.pushed.count = 0;
        } else if self.count >= WAITING {
            if !self.merge(gpu, scratch, dim, 1.0)? {
                return Ok(false);
            }
            std::mem::swap(&mut self.pushed, &mut self.merged);
            self.count = 1;
        }
        match query.table.settings.vocabulary {
            Some(_) => scratch.locate(gpu, &Tier::default(), query, (0, 0)),
            None => gpu.start_counting().and_then(|()| scratch.share_out(gpu, query)),
        }?;
        let counts = self.pushed.add(
            gpu,
            scratch,
            (query.ids, gradients),
            (dim, query.bags.is_some(), factor),
        )?;
        if !counts.is_query_sound() {
            return Err(query.fault(gpu));
        }
        self.count += usize::from(counts.are_finite());
        Ok(counts.are_finite())
    }

    /// Makes [`Self::sums`] those of all the pushes, times `factor`. False if one is not finite.
    pub fn merge(
        &mut self,
        gpu: &mut Gpu,
        scratch: &mut Scratch,
        dim: usize,
        factor: f32,
    ) -> Result<bool, Error> {
        self.is_merged = self.count > 1 || factor != 1.0;
        if !self.is_merged {
            return Ok(true);
        }
        self.merged.count = 0;
        gpu.start_counting()?;
        let pushed = (self.pushed.ids(), self.pushed.values.span());
        Ok(self.merged.add(gpu, scratch, pushed, (dim, false, factor))?.are_finite())
    }

    pub fn sums(&self) -> &Sums {
        if self.is_merged { &self.merged } else { &self.pushed }
    }

    /// Locates [`Self::sums`], and returns those whose rows the tier lacks.
    pub fn missing(
        &mut self,
        gpu: &mut Gpu,
        tier: &Tier,
        dim: usize,
        oldest: u32,
    ) -> Result<Option<Change>, Error> {
        let sums = if self.is_merged { &self.merged } else { &self.pushed };
        let (misses, spare, spread) = (
            sums.locate(gpu, tier, oldest).and_then(|()| gpu.counts())?.misses as usize,
            &mut self.spare,
            spread(dim),
        );
        if misses == 0 {
            return Ok(Some(Change::default()));
        }
        spare.count = 0;
        spare.reserve(gpu, dim, misses)?;
        spare.count = misses;
        launch!(
            gpu,
            c"copy_missing",
            sums.count << spread,
            spread,
            sums.places.span(),
            sums.count,
            dim,
            sums.ids(),
            sums.values.span(),
            spare.ids(),
            spare.values.span()
        )?;
        spare.download(gpu, dim)
    }
}
