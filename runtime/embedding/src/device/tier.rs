//! The rows that a GPU has of one table, with their optimiser's state.

use shoal_collective::Error;
use shoal_cuda::{Memory, Span};

use super::swaps::Staging;
use super::{Gpu, Sums, launch, spread};
use crate::rules::Order;
use crate::{Optimizer, Settings};

const MOST_ROWS: usize = 1 << 30;
/// A slot has 30 bits for the turn.
const TURNS: u32 = 1 << 30;

/// The default has no room.
#[derive(Default)]
pub struct Tier {
    pub(super) capacity: usize,
    pub(super) slots: Memory,
    pub(super) records: Memory,
    pub(super) index: Memory,
    pub(super) staging: Staging,
    /// The slots that have rows, which are the first.
    pub(super) filled: usize,
    /// In the index, of which some may be out of date.
    pub(super) entries: usize,
    pub(super) hand: usize,
    /// Counts lookups and prefetches, from 1.
    pub(super) turn: u32,
    /// Some row may have an update that the host lacks.
    pub may_be_dirty: bool,
}

impl Tier {
    /// It takes all its memory now, so that no later lack of it can strand an update.
    pub fn new(gpu: &Gpu, settings: &Settings, rows: usize) -> Result<Self, Error> {
        let capacity = rows.min(MOST_ROWS).min(settings.vocabulary.unwrap_or(u64::MAX) as usize);
        let (device, entries) =
            (gpu.lane.device(), if capacity == 0 { 0 } else { (3 * capacity).next_power_of_two() });
        let mut tier = Self {
            capacity,
            records: Memory::new(device, 4 * settings.width() * capacity)?,
            slots: Memory::new(device, 16 * capacity)?,
            index: Memory::new(device, 4 * entries)?,
            staging: Staging::new(device, settings, capacity)?,
            ..Self::default()
        };
        tier.clear(gpu).map(|()| tier)
    }

    pub fn has_room(&self) -> bool {
        self.capacity > 0
    }

    pub fn clear(&mut self, gpu: &Gpu) -> Result<(), Error> {
        (self.filled, self.entries, self.may_be_dirty) = (0, 0, false);
        Ok(gpu.lane.zero(self.index.span())?)
    }

    pub fn next_turn(&mut self) -> u32 {
        self.turn = self.turn % (TURNS - 1) + 1;
        self.turn
    }

    pub(super) fn mask(&self) -> usize {
        (self.index.span().len() / 4).saturating_sub(1)
    }

    /// `places` has room for a number for each id.
    pub(super) fn locate(
        &self,
        gpu: &Gpu,
        ids: Span<'_>,
        last: u64,
        (oldest, turn): (u32, u32),
        places: Span<'_>,
    ) -> Result<(), Error> {
        let count = ids.len() / 8;
        launch!(
            gpu,
            c"locate",
            count,
            ids,
            count,
            last,
            self.slots.span(),
            self.index.span(),
            self.mask(),
            oldest,
            turn,
            places,
            gpu.counts.span()
        )
    }

    /// Updates the rows that it has of `sums`, which have been located. The host lacks a `dirty` update.
    pub fn update(
        &mut self,
        gpu: &Gpu,
        order: &Order,
        sums: &Sums,
        is_dirty: bool,
    ) -> Result<(), Error> {
        let (settings, (step, rate)) =
            (&order.settings, order.step.expect("a load empties the tier"));
        let (rule, [rate, decay, p0, p1, p2, p3, p4, p5, p6]) =
            settings.optimizer.at(step, rate).flat();
        let (places, count, values, records) =
            (sums.places.span(), sums.count, sums.values.span(), self.records.span());
        let (dim, width, words, half, spread) = (
            settings.dim,
            settings.width(),
            settings.value_words(),
            settings.half,
            spread(settings.dim),
        );
        if matches!(settings.optimizer, Optimizer::RowWiseAdagrad { .. }) {
            launch!(
                gpu,
                c"add_row_squares",
                count,
                places,
                count,
                values,
                dim,
                records,
                width,
                words,
                half,
                decay
            )?;
        }
        self.may_be_dirty |= is_dirty;
        launch!(
            gpu,
            c"update",
            count << spread,
            spread,
            places,
            count,
            values,
            dim,
            records,
            width,
            words,
            half,
            self.slots.span(),
            order.clock,
            is_dirty,
            rule,
            rate,
            decay,
            p0,
            p1,
            p2,
            p3,
            p4,
            p5,
            p6
        )
    }
}
