//! What a step does to one row. Stores and caches both follow these rules,
//! which is why they agree to the bit.

use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use serde::{Deserialize, Serialize};
use shoal_tensor::Update;

use crate::Settings;

/// What is known of an id, apart from its record.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct Head {
    pub id: u64,
    /// The table's clock after the last step that touched it.
    pub stamp: u32,
    /// [`WAITING`] plus its sightings, or else above 0 for a row. Whoever keeps the row chooses which.
    pub state: u32,
}

const WAITING: u32 = 1 << 31;

impl Head {
    pub fn absent(id: u64) -> Self {
        Self { id, stamp: 0, state: WAITING }
    }

    pub fn is_absent(self) -> bool {
        self.state == WAITING
    }

    #[inline]
    pub fn is_row(self) -> bool {
        self.state as i32 > 0
    }

    #[inline]
    pub fn is_live_row(self, oldest: u32) -> bool {
        self.is_row() && self.stamp >= oldest
    }
}

/// What one tick does to one table.
#[derive(Clone, Deserialize, Serialize)]
pub struct Order {
    pub settings: Arc<Settings>,
    /// After it. Only a step advances it.
    pub clock: u32,
    /// The optimiser's step and rate. Without them, the values are rows to load.
    pub step: Option<(u64, f64)>,
}

pub struct Rules<'a> {
    pub settings: &'a Settings,
    key: u64,
    stamp: u32,
    oldest: u32,
    update: Option<Update>,
}

impl Order {
    /// The least stamp of a row that is live when it comes.
    pub fn oldest(&self) -> u32 {
        self.settings.oldest(self.clock.saturating_sub(self.step.is_some().into()))
    }

    pub fn rules(&self) -> Rules<'_> {
        let Self { settings, clock, step } = self;
        Rules {
            settings,
            key: settings.key(),
            stamp: *clock,
            oldest: self.oldest(),
            update: step.map(|(step, rate)| settings.optimizer.at(step, rate)),
        }
    }
}

impl Rules<'_> {
    /// The id's next head, and whether that is a new row's. Nothing if it stays as it is.
    /// An id that `is_pushed` has values, and any other was only looked up.
    #[inline]
    pub fn judge(&self, old: Head, is_pushed: bool) -> Option<(Head, bool)> {
        let is_live = old.is_live_row(self.oldest);
        if is_live && (self.update.is_some() || !is_pushed) {
            return is_pushed.then_some((Head { stamp: self.stamp, ..old }, false));
        }
        let is_counting = !old.is_row() && old.stamp >= self.oldest;
        let sightings = if is_counting { old.state & !WAITING } else { 0 } + 1;
        let is_admitted = sightings >= self.settings.admit_after || self.update.is_none();
        let state = if is_admitted { 1 } else { WAITING | sightings };
        Some((Head { id: old.id, stamp: self.stamp, state }, is_admitted))
    }

    #[inline]
    pub fn write(
        &self,
        id: u64,
        is_new: bool,
        record: &mut [f32],
        pushed: Option<&[f32]>,
        scratch: &mut Vec<f32>,
    ) {
        let settings = self.settings;
        let (stored, state) = record.split_at_mut(settings.value_words());
        if settings.half {
            scratch.resize(settings.dim, 0.0);
            settings.widen(stored, scratch);
        }
        let values = if settings.half { &mut scratch[..] } else { &mut *stored };
        if is_new {
            settings.optimizer.start(state);
            match pushed.filter(|_| self.update.is_none()) {
                Some(loaded) => values.copy_from_slice(loaded),
                None => settings.draw(self.key, id, values),
            }
        }
        if let Some((update, gradient)) = self.update.as_ref().zip(pushed) {
            update.apply(values, state, gradient);
        }
        if settings.half {
            settings.narrow(scratch, stored);
        }
    }
}
