//! A client's change to the model, as it travels: tensor after tensor, in order of name.

use std::ops::Range;
use std::sync::Arc;

use multiversion::multiversion;
use shoal_core::Metrics;
use shoal_storage::{Bytes, Dtype, Tensor};

use crate::masking::{self, Mask};
use crate::messages::{Encoding, Kind, Terms, Weighting, encode};
use crate::scalars::{
    self, DIVISOR, FAINT, MOST_METRICS, NAME_BYTES, SAMPLES, Scalars, WEIGHT, power_of_two,
};
use crate::weights::{self, CHUNK, Weights, chunks, count, largest, not_finite, read};

/// Values that are encoded at a time.
const PIECE: usize = 15 * CHUNK;
/// Past this, a number of samples is not exact as f64.
const MOST_SAMPLES: u64 = 1 << 53;

pub struct Update {
    encoding: Encoding,
    /// Each with what its values are multiplied by.
    tensors: Vec<(Pair, f64)>,
    masks: Vec<Mask>,
    scalars: Bytes,
    /// Of the whole upload.
    pub len: usize,
}

#[derive(Debug)]
pub enum Unfit {
    Invalid(String),
    /// By so many bits.
    TooLarge(u16),
}

impl From<String> for Unfit {
    fn from(why: String) -> Self {
        Self::Invalid(why)
    }
}

impl Encoding {
    /// Of a chunk of `values`.
    pub fn bytes(&self, values: usize) -> usize {
        match self {
            Self::Floats => 4 * values,
            Self::Int8 => 4 + values,
            Self::Masked(_) => 8 * values,
        }
    }

    fn encode(&self, values: &mut [f64], factor: f64, bytes: &mut [u8]) {
        match self {
            Self::Floats => {
                values.iter_mut().filter(|_| factor != 1.0).for_each(|it| *it *= factor);
                weights::store(Dtype::F32, values, bytes);
            }
            Self::Int8 => {
                let (size, (scale, codes)) = (largest(values), bytes.split_at_mut(4));
                scale.copy_from_slice(&((size * factor / 127.0) as f32).to_le_bytes());
                values.iter_mut().for_each(|it| *it *= 127.0 / size.max(f64::MIN_POSITIVE));
                weights::store(Dtype::I8, values, codes);
            }
            Self::Masked(_) => quantise(values, factor, bytemuck::cast_slice_mut(bytes)),
        }
    }

    /// Takes a chunk that is not masked.
    pub fn decode(&self, bytes: &[u8], values: &mut [f64]) {
        match bytes.split_first_chunk() {
            Some((&scale, codes)) if *self == Self::Int8 => {
                let scale = f64::from(f32::from_le_bytes(scale));
                values
                    .iter_mut()
                    .zip(codes)
                    .for_each(|(value, &code)| *value = f64::from(code as i8) * scale);
            }
            _ => weights::load(Dtype::F32, bytes, values),
        }
    }
}

/// The length of each chunk of an update of `model`. An evaluation has none.
pub fn layout(model: &Weights, kind: Kind) -> impl Iterator<Item = usize> {
    let tensors = model.tensors.values().filter(move |_| kind == Kind::Train);
    tensors.flat_map(|tensor| chunks(count(tensor))).map(|chunk| chunk.len())
}

pub fn payload_bytes(model: &Weights, terms: &Terms) -> usize {
    layout(model, terms.kind).map(|len| terms.encoding.bytes(len)).sum()
}

impl Terms {
    /// Whether a tensor travels as it is, which spares the client from keeping the one that it got.
    pub fn takes_whole(&self, tensor: &Tensor) -> bool {
        self.encoding == Encoding::Floats
            && matches!(self.weighting, Weighting::Samples | Weighting::Equal)
            && tensor.dtype == Dtype::F32
    }
}

/// One tensor, before and after training.
struct Pair {
    name: String,
    old: Tensor,
    new: Tensor,
    is_buffer: bool,
    sent: Sent,
}

#[derive(Clone, Copy, PartialEq)]
enum Sent {
    Whole,
    Change,
    Gradient,
    Zeros,
}

impl Pair {
    fn all(terms: &Terms, model: &Weights, own: &Weights) -> Vec<Self> {
        let pair = |((name, old), new): ((&String, &Tensor), &Tensor)| {
            let is_buffer = model.is_buffer(name);
            let sent = match terms.weighting {
                _ if terms.takes_whole(old) => Sent::Whole,
                // Noise could make a variance negative, so buffers stay out of a private update.
                Weighting::Clipped { .. } if is_buffer => Sent::Zeros,
                it if it.takes_gradients() && !is_buffer => Sent::Gradient,
                _ => Sent::Change,
            };
            Self { name: name.clone(), old: old.clone(), new: new.clone(), is_buffer, sent }
        };
        model.tensors.iter().zip(own.tensors.values()).map(pair).collect()
    }

    /// Calls `each` with every chunk of what is sent for these `values`.
    fn each_chunk(&self, values: Range<usize>, mut each: impl FnMut(&mut [f64])) {
        let (mut before, mut after) = ([0.0; CHUNK], [0.0; CHUNK]);
        for start in values.clone().step_by(CHUNK) {
            let chunk = start..values.end.min(start + CHUNK);
            let change = read(&self.new, &chunk, &mut after);
            match self.sent {
                Sent::Whole => {}
                Sent::Change => subtract(change, read(&self.old, &chunk, &mut before)),
                Sent::Gradient => change.iter_mut().for_each(|it| *it = -*it),
                Sent::Zeros => change.fill(0.0),
            }
            each(change);
        }
    }

    /// The greatest magnitude of what is sent.
    fn size(&self) -> Result<f64, String> {
        let mut size = 0.0;
        match self.sent {
            Sent::Whole => size = weights::scale(&self.new),
            _ => self.each_chunk(0..count(&self.new), |it| size = largest(&[size, largest(it)])),
        }
        (size as f32).is_finite().then_some(size).ok_or_else(|| not_finite(&self.name))
    }
}

impl Update {
    /// Checks all of it, so that nothing can go wrong halfway through an upload. An evaluation has no
    /// `own` weights, and `members` is the size of the cohort.
    pub fn new(
        terms: &Terms,
        model: &Weights,
        own: Option<&Weights>,
        (samples, metrics): (u64, &Metrics),
        (members, masks): (usize, &[Mask]),
    ) -> Result<Self, Unfit> {
        check_metrics(metrics)?;
        if samples > MOST_SAMPLES {
            return Err(format!("there may be {MOST_SAMPLES} samples").into());
        }
        let samples = samples as f64;
        let mut numbers: Metrics =
            metrics.iter().map(|(name, value)| (name.clone(), value * samples)).collect();
        numbers.insert(SAMPLES.into(), samples);
        let mut tensors = Vec::new();
        if let Some(own) = own {
            own.check_like(model, false)?;
            let pairs = Pair::all(terms, model, own);
            let mut sizes = pairs.iter().map(Pair::size).collect::<Result<Vec<_>, _>>()?;
            let [factor, weight, divisor] = weigh(terms.weighting, &pairs, samples, metrics)?;
            let is_private = matches!(terms.weighting, Weighting::Clipped { .. });
            numbers.retain(|_, _| !is_private);
            numbers.extend([(WEIGHT.into(), weight), (DIVISOR.into(), divisor)]);
            tensors.extend(pairs.into_iter().map(|pair| (pair, factor)));
            if let Encoding::Masked(units) = &terms.encoding {
                for (at, ((_, factor), size)) in tensors.iter_mut().zip(&mut sizes).enumerate() {
                    *factor *= weight / power_of_two(units.get(at).copied().unwrap_or(0));
                    *size = (*size * *factor).max(0.0);
                }
                let is_faint = |(size, old): (&f64, &Tensor)| {
                    *size > 0.0 && *size < 16.0 && weights::scale(old) == 0.0
                };
                if !is_private {
                    let is_faint = sizes.iter().zip(model.tensors.values()).any(is_faint);
                    numbers.insert(FAINT.into(), is_faint.into());
                }
                let excess = largest(&sizes) / (power_of_two(62) / members as f64);
                if excess >= 1.0 {
                    // In steps, so that it tells the servers little.
                    let bits = (excess.log2().min(1000.0) as u16 + 1).next_multiple_of(16);
                    return Err(Unfit::TooLarge(bits));
                }
            }
        }
        let split = |(name, value): (String, f64)| match scalars::split(value) {
            Some(limbs) => Ok((name, limbs)),
            None => {
                Err(format!("{:?} is {value:e}, which is past 1e48", name.trim_start_matches('\0')))
            }
        };
        let mut scalars: Scalars = numbers.into_iter().map(split).collect::<Result<_, _>>()?;
        masking::apply(masks, &mut [], &mut scalars);
        let scalars = Bytes::from(encode(&scalars));
        let len = payload_bytes(model, terms) + scalars.len();
        Ok(Self { encoding: terms.encoding.clone(), tensors, masks: masks.into(), scalars, len })
    }

    /// The upload's bytes. Each piece is made when it is asked for, and is sent while in the cache.
    pub fn pieces(self: Arc<Self>) -> impl Iterator<Item = Bytes> + Send + Sync + 'static {
        let (mut tensor, mut start, mut passed, scalars) = (0, 0, 0, self.scalars.clone());
        let values = std::iter::from_fn(move || {
            while start == count(&self.tensors.get(tensor)?.0.new) {
                (tensor, start) = (tensor + 1, 0);
            }
            let values = start..count(&self.tensors[tensor].0.new).min(start + PIECE);
            let piece = self.piece(&self.tensors[tensor], values.clone(), passed);
            (start, passed) = (values.end, passed + values.len());
            Some(piece)
        });
        values.chain([scalars])
    }

    /// `passed` values come before it.
    fn piece(&self, (pair, factor): &(Pair, f64), values: Range<usize>, passed: usize) -> Bytes {
        if pair.sent == Sent::Whole && pair.new.dtype == Dtype::F32 {
            return pair.new.data.slice(weights::span(&pair.new, &values));
        }
        let len: usize = chunks(values.len()).map(|it| self.encoding.bytes(it.len())).sum();
        let mut words = vec![0u64; len.div_ceil(8)];
        let mut rest = bytemuck::cast_slice_mut::<_, u8>(&mut words);
        pair.each_chunk(values, |change| {
            let bytes = rest.split_off_mut(..self.encoding.bytes(change.len()));
            self.encoding.encode(change, *factor, bytes.expect("it was counted"));
        });
        masking::apply_at(&self.masks, passed, &mut words);
        shoal_storage::bytes_of(words).slice(..len)
    }
}

pub fn check_metrics(metrics: &Metrics) -> Result<(), String> {
    let is_wrong = |name: &&String| name.len() > NAME_BYTES || name.starts_with('\0');
    if metrics.len() > MOST_METRICS || metrics.keys().any(|name| is_wrong(&name)) {
        return Err(format!(
            "there may be {MOST_METRICS} metrics, with names of {NAME_BYTES} bytes"
        ));
    }
    let wrong = metrics.iter().find(|(_, value)| !value.is_finite());
    wrong.map_or(Ok(()), |(name, value)| Err(format!("the metric {name:?} is {value}")))
}

/// What the change is multiplied by, its weight in the sum, and its part of the parameters' divisor.
fn weigh(
    weighting: Weighting,
    pairs: &[Pair],
    samples: f64,
    metrics: &Metrics,
) -> Result<[f64; 3], Unfit> {
    let squares = || {
        let mut sum = 0.0;
        for pair in pairs.iter().filter(|pair| !pair.is_buffer) {
            let add = |change: &mut [f64]| sum += change.iter().map(|it| it * it).sum::<f64>();
            pair.each_chunk(0..count(&pair.new), add);
        }
        sum
    };
    Ok(match weighting {
        Weighting::Samples => [1.0, samples, samples],
        Weighting::Equal | Weighting::Gradients => [1.0; 3],
        Weighting::Clipped { norm, .. } => [(norm / squares().sqrt()).min(1.0), 1.0, 1.0],
        Weighting::Fair { q, rate } => {
            let loss = metrics.get("loss").filter(|loss| **loss >= 0.0).map(|loss| loss + 1e-10);
            let loss = loss.ok_or(
                "q-FFL needs the metric \"loss\": the loss before training, not negative"
                    .to_owned(),
            )?;
            let weight = loss.powf(q) / rate;
            [1.0, weight, q * loss.powf(q - 1.0) * squares() / (rate * rate) + weight]
        }
    })
}

#[multiversion(targets("x86_64+avx2"))]
fn quantise(values: &[f64], factor: f64, words: &mut [i64]) {
    // Adding this leaves a small number, rounded, in the low bits. AVX2 has no such conversion.
    const SHIFT: f64 = (3u64 << 51) as f64;
    if largest(values) * factor.abs() < SHIFT / 4.0 {
        for (word, value) in words.iter_mut().zip(values) {
            *word = (value * factor + SHIFT).to_bits() as i64 - SHIFT.to_bits() as i64;
        }
        return;
    }
    words
        .iter_mut()
        .zip(values)
        .for_each(|(word, value)| *word = (value * factor).round_ties_even() as i64);
}

#[multiversion(targets("x86_64+avx2"))]
fn subtract(values: &mut [f64], others: &[f64]) {
    values.iter_mut().zip(others).for_each(|(value, other)| *value -= other);
}

#[test]
fn small_and_large_values_are_rounded_alike() {
    let mut words = [0; 5];
    for last in [7.0, 3e18] {
        quantise(&[-0.25, 1.25, -1.3, 1e14, last / 2.0], 2.0, &mut words);
        assert_eq!(words, [0, 2, -3, 2e14 as i64, last as i64]);
    }
}
