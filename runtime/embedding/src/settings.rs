//! What a table is. It is fixed for life, and stored with the rows.

use std::convert::Infallible;

use rand::{RngExt, TryRng};
use rand_distr::StandardNormal;
use serde::{Deserialize, Serialize};
use shoal_core::{digest, mix};
use shoal_tensor::{Optimizer, f16, halves};

const MOST_DIM: usize = 1 << 16;
/// A record has the values, and at most twice as many words of the optimiser's.
pub(crate) const MOST_WIDTH: usize = 3 * MOST_DIM;
const NAME_BYTES: usize = 256;

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Settings {
    pub name: String,
    pub dim: usize,
    pub optimizer: Optimizer,
    pub init: Init,
    pub seed: u64,
    /// With one, ids must be below it.
    pub vocabulary: Option<u64>,
    /// Every row of the vocabulary is updated in every step, as a dense parameter is.
    pub dense: bool,
    /// The values are kept as f16. The optimiser's state is not.
    pub half: bool,
    /// An id gets a row in the step that is the so-manyth to push it, and reads as zeros until then.
    pub admit_after: u32,
    /// An id is forgotten once this many steps have not pushed it.
    pub expire_after: Option<u32>,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
#[serde(tag = "name")]
pub enum Init {
    Normal { mean: f32, std: f32 },
    Uniform { low: f32, high: f32 },
    Constant { value: f32 },
}

impl Settings {
    pub fn new(name: &str, dim: usize, optimizer: Optimizer) -> Self {
        Self {
            name: name.into(),
            dim,
            optimizer,
            init: Init::Normal { mean: 0.0, std: 0.01 },
            seed: 0,
            vocabulary: None,
            dense: false,
            half: false,
            admit_after: 1,
            expire_after: None,
        }
    }

    pub(crate) fn check(&self) -> Result<(), String> {
        let is_init_sound = match self.init {
            Init::Normal { mean, std } => mean.is_finite() && (0.0..=f32::MAX).contains(&std),
            Init::Uniform { low, high } => (0.0..=f32::MAX).contains(&(high - low)),
            Init::Constant { value } => value.is_finite(),
        };
        let is_plain = self.admit_after == 1 && self.expire_after.is_none();
        let rules = [
            ((1..=NAME_BYTES).contains(&self.name.len()), "the name must have 1 to 256 bytes"),
            ((1..=MOST_DIM).contains(&self.dim), "dim must be from 1 to 65536"),
            (is_init_sound, "init must be finite, with no negative std and with low up to high"),
            (self.vocabulary != Some(0), "vocabulary must be at least 1"),
            ((1..1 << 30).contains(&self.admit_after), "admit_after must be from 1 to a billion"),
            (self.expire_after != Some(0), "expire_after must be at least 1"),
            (
                !self.dense || (is_plain && self.vocabulary.is_some_and(|count| count < 1 << 31)),
                "a dense table needs a vocabulary, and has no admission or expiry",
            ),
        ];
        let broken = rules.into_iter().find(|(holds, _)| !holds).map(|(_, rule)| rule);
        broken.map_or(self.optimizer.check(), Err).map_err(|rule| format!("{self}: {rule}"))
    }

    /// The error names the first setting that differs.
    pub(crate) fn check_same(&self, earlier: &Self) -> Result<(), String> {
        if self == earlier {
            return Ok(());
        }
        let [new, old] = [self, earlier].map(|it| serde_json::to_value(it).unwrap_or_default());
        let mut fields = new.as_object().into_iter().flatten();
        let field =
            fields.find(|(name, value)| old[name] != **value).map_or("name", |(name, _)| name);
        Err(format!(
            "{self} was made with {field} {}, and cannot be opened with {}",
            old[field], new[field]
        ))
    }

    pub(crate) fn key(&self) -> u64 {
        digest(&self.name)
    }

    /// The words of a record that hold its values. The optimiser's state follows them.
    pub(crate) fn value_words(&self) -> usize {
        self.dim.div_ceil(1 + usize::from(self.half))
    }

    pub(crate) fn width(&self) -> usize {
        self.value_words() + self.optimizer.state_len(self.dim)
    }

    /// The least stamp that has not expired after `clock` steps.
    pub(crate) fn oldest(&self, clock: u32) -> u32 {
        self.expire_after.map_or(0, |age| clock.saturating_sub(age - 1))
    }

    /// A new row's values, as they read once stored. `key` is [`Self::key`].
    pub(crate) fn draw(&self, key: u64, id: u64, values: &mut [f32]) {
        let mut random = SplitMix(mix(mix(key ^ mix(self.seed)) ^ id));
        match self.init {
            Init::Normal { mean, std } => {
                values.fill_with(|| mean + std * random.sample::<f32, _>(StandardNormal))
            }
            Init::Uniform { low, high } => {
                values.fill_with(|| low + (high - low) * random.random::<f32>())
            }
            Init::Constant { value } => values.fill(value),
        }
        if self.half {
            values.iter_mut().for_each(|value| *value = f16::from_f32(within_half(*value)).into());
        }
    }

    pub(crate) fn widen(&self, record: &[f32], values: &mut [f32]) {
        halves::f16::widen(&bytemuck::cast_slice(record)[..self.dim], values);
    }

    pub(crate) fn narrow(&self, values: &mut [f32], record: &mut [f32]) {
        values.iter_mut().for_each(|value| *value = within_half(*value));
        record[self.value_words() - 1] = 0.0;
        halves::f16::narrow(values, &mut bytemuck::cast_slice_mut(record)[..self.dim]);
    }
}

fn within_half(value: f32) -> f32 {
    value.clamp(-65504.0, 65504.0)
}

impl std::fmt::Display for Settings {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "table {:?}", self.name)
    }
}

/// It costs nothing to start, which a generator for every row must.
struct SplitMix(u64);

impl TryRng for SplitMix {
    type Error = Infallible;

    #[inline]
    fn try_next_u64(&mut self) -> Result<u64, Infallible> {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        Ok(mix(self.0))
    }

    #[inline]
    fn try_next_u32(&mut self) -> Result<u32, Infallible> {
        self.try_next_u64().map(|word| (word >> 32) as u32)
    }

    fn try_fill_bytes(&mut self, bytes: &mut [u8]) -> Result<(), Infallible> {
        rand::rand_core::utils::fill_bytes_via_next_word(bytes, || self.try_next_u64())
    }
}
