//! One call's ids on the GPU: checking them, finding the distinct ones, and spreading their rows.

use shoal_collective::Error;
use shoal_cuda::{Memory, Span};

use super::{Counts, Gpu, NONE, Tier, launch, spread};
use crate::{Bags, Query, Table};

/// Like [`Query`], in device memory. Ids and offsets have 64 bits, and weights are f32.
#[derive(Clone, Copy)]
pub struct DeviceQuery<'a> {
    pub table: &'a Table,
    pub ids: Span<'a>,
    pub bags: Option<DeviceBags<'a>>,
}

#[derive(Clone, Copy)]
pub struct DeviceBags<'a> {
    pub offsets: Span<'a>,
    pub weights: Option<Span<'a>>,
    pub mean: bool,
}

impl DeviceQuery<'_> {
    pub(crate) fn count(&self) -> usize {
        self.ids.len() / 8
    }

    pub(crate) fn rows(&self) -> usize {
        self.bags.map_or(self.count(), |bags| bags.offsets.len() / 8)
    }

    /// All that kernels rely on. `values` are the result, or the gradients.
    pub(crate) fn check_sizes(
        &self,
        gpu: &mut Gpu,
        values: Span<'_>,
        what: &str,
    ) -> Result<(), Error> {
        self.table.check_size(self.count().max(self.rows()))?;
        self.table.check_len(self.rows(), values.len() / 4, what)?;
        let weights = self.bags.and_then(|bags| bags.weights).map_or(4 * self.count(), Span::len);
        let is_sound = weights == 4 * self.count() && (self.rows() > 0 || self.count() == 0);
        if is_sound { Ok(()) } else { Err(self.fault(gpu)) }
    }

    /// What is wrong with it, in the host's words.
    pub(crate) fn fault(&self, gpu: &mut Gpu) -> Error {
        let mut check = || {
            let ids = gpu.lane.to_vec(self.ids)?;
            let offsets = self.bags.map(|bags| gpu.lane.to_vec(bags.offsets)).transpose()?;
            let weights = self
                .bags
                .and_then(|bags| bags.weights)
                .map(|it| gpu.lane.to_vec(it))
                .transpose()?;
            let bags = offsets.as_deref().map(|offsets| Bags {
                offsets,
                weights: weights.as_deref(),
                mean: false,
            });
            Query { table: self.table, ids: &ids, bags }.check()
        };
        check().err().unwrap_or_else(|| self.table.invalid("the ids changed during the call"))
    }
}

/// A table's working memory. Its fields are named as in `kernels.cu`.
#[derive(Default)]
pub struct Scratch {
    places: Memory,
    seen: Memory,
    pub(super) owners: Memory,
    pub(super) groups: Memory,
    pub(super) firsts: Memory,
    pub(super) totals: Memory,
    pub(super) sources: Memory,
    pub(super) shares: Memory,
    missing: Memory,
    fetched: Memory,
}

impl Scratch {
    /// Starts to find each id's slot, and to check the query. With a `turn`, the rows count as used.
    pub fn locate(
        &mut self,
        gpu: &Gpu,
        tier: &Tier,
        query: &DeviceQuery<'_>,
        (oldest, turn): (u32, u32),
    ) -> Result<(), Error> {
        let (count, last) =
            (query.count(), query.table.settings.vocabulary.map_or(u64::MAX, |it| it - 1));
        gpu.start_counting()?;
        tier.locate(gpu, query.ids, last, (oldest, turn), gpu.room(&mut self.places, 4 * count)?)?;
        self.share_out(gpu, query)
    }

    pub(super) fn share_out(&mut self, gpu: &Gpu, query: &DeviceQuery<'_>) -> Result<(), Error> {
        let Some(DeviceBags { offsets, weights, mean }) = query.bags else { return Ok(()) };
        let (count, bags, weights) =
            (query.count(), query.rows(), weights.map_or(NONE, Span::address));
        let (sources, shares) =
            (gpu.room(&mut self.sources, 4 * count)?, gpu.room(&mut self.shares, 4 * count)?);
        launch!(
            gpu,
            c"share_out",
            count.max(bags),
            offsets,
            bags,
            count,
            weights,
            mean,
            sources,
            shares,
            gpu.counts.span()
        )
    }

    /// Starts to list the distinct `ids` in `distinct`, which has room for all. `places` may be [`NONE`].
    pub(super) fn deduplicate(
        &mut self,
        gpu: &Gpu,
        ids: Span<'_>,
        places: u64,
        distinct: Span<'_>,
    ) -> Result<(), Error> {
        let count = ids.len() / 8;
        let entries = (count * 3 / 2 + 1).next_power_of_two();
        let (seen, groups) =
            (gpu.room(&mut self.seen, 4 * entries)?, gpu.room(&mut self.groups, 16 * count)?);
        let (owners, firsts) =
            (gpu.room(&mut self.owners, 4 * count)?, gpu.room(&mut self.firsts, 4 * count)?);
        gpu.lane.zero(seen).and_then(|()| gpu.lane.zero(groups))?;
        launch!(
            gpu,
            c"deduplicate",
            count,
            ids,
            count,
            places,
            seen,
            entries - 1,
            owners,
            groups,
            distinct,
            firsts,
            gpu.counts.span()
        )
    }

    /// The distinct ids that [`Self::locate`] did not find, given its `counts`.
    pub fn missing(
        &mut self,
        gpu: &mut Gpu,
        ids: Span<'_>,
        counts: &Counts,
    ) -> Result<Vec<u64>, Error> {
        if counts.misses == 0 {
            return Ok(Vec::new());
        }
        let mut missing = std::mem::take(&mut self.missing);
        let (room, places) =
            (gpu.room(&mut missing, 8 * counts.misses as usize)?, self.places.span().address());
        let listed = self.deduplicate(gpu, ids, places, room).and_then(|()| gpu.counts());
        let listed = listed
            .and_then(|counts| Ok(gpu.lane.to_vec(room.first(8 * counts.distinct as usize))?));
        self.missing = missing;
        listed
    }

    /// Fills `out`. `fetched` has the values of the [`Self::missing`] ids, in their order.
    pub fn gather(
        &mut self,
        gpu: &mut Gpu,
        tier: &Tier,
        query: &DeviceQuery<'_>,
        fetched: &[f32],
        out: Span<'_>,
    ) -> Result<(), Error> {
        let (settings, rows, room) = (
            &query.table.settings,
            query.rows(),
            gpu.room(&mut self.fetched, size_of_val(fetched))?,
        );
        gpu.lane.upload(fetched, room)?;
        let (spread, offsets) =
            (spread(settings.dim), query.bags.map_or(NONE, |bags| bags.offsets.address()));
        launch!(
            gpu,
            c"gather",
            rows << spread,
            spread,
            rows,
            query.count(),
            settings.dim,
            self.places.span(),
            tier.records.span(),
            settings.width(),
            settings.half,
            room,
            self.owners.span(),
            self.groups.span(),
            offsets,
            self.shares.span(),
            out
        )
    }
}
