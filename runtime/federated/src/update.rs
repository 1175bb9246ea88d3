//! A client's change to the model, as it travels: tensor after tensor, in order of name.

use multiversion::multiversion;
use shoal_core::Metrics;
use shoal_storage::{Dtype, Tensor};

use crate::messages::{Encoding, Kind, Terms, Weighting};
use crate::scalars::{
    self, DIVISOR, FAINT, MOST_METRICS, NAME_BYTES, SAMPLES, Scalars, WEIGHT, power_of_two,
};
use crate::weights::{self, CHUNK, Weights, chunks, count, largest, not_finite, read};

/// Past this, a number of samples is not exact as f64.
const MOST_SAMPLES: u64 = 1 << 53;

pub struct Update {
    /// The values' bytes are at the start.
    pub words: Vec<u64>,
    pub scalars: Scalars,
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

    /// Takes a chunk that is not masked.
    #[inline]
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

/// Calls `each` with a tensor's number and name, and each chunk of its change.
fn changes(
    model: &Weights,
    own: &Weights,
    weighting: Weighting,
    mut each: impl FnMut(usize, &str, &mut [f64]) -> Result<(), Unfit>,
) -> Result<(), Unfit> {
    let (mut before, mut after) = ([0.0; CHUNK], [0.0; CHUNK]);
    let are_gradients = weighting.takes_gradients();
    for (number, ((name, old), new)) in model.tensors.iter().zip(own.tensors.values()).enumerate() {
        let is_buffer = model.is_buffer(name);
        for chunk in chunks(count(old)) {
            let change = read(new, &chunk, &mut after);
            match weighting {
                // Noise could make a variance negative, so buffers stay out of a private update.
                Weighting::Clipped { .. } if is_buffer => change.fill(0.0),
                _ if are_gradients && !is_buffer => change.iter_mut().for_each(|it| *it = -*it),
                _ => change
                    .iter_mut()
                    .zip(read(old, &chunk, &mut before))
                    .for_each(|(new, old)| *new -= *old),
            }
            each(number, name, change)?;
        }
    }
    Ok(())
}

impl Update {
    /// An evaluation has no `own` weights. `members` is the size of the cohort, and `words` is memory to use.
    pub fn new(
        terms: &Terms,
        model: &Weights,
        own: Option<&Weights>,
        (samples, metrics): (u64, &Metrics),
        members: usize,
        mut words: Vec<u64>,
    ) -> Result<Self, Unfit> {
        check_metrics(metrics)?;
        if samples > MOST_SAMPLES {
            return Err(format!("there may be {MOST_SAMPLES} samples").into());
        }
        let samples = samples as f64;
        let mut numbers: Metrics =
            metrics.iter().map(|(name, value)| (name.clone(), value * samples)).collect();
        numbers.insert(SAMPLES.into(), samples);
        words.resize(payload_bytes(model, terms).div_ceil(8), 0);
        if let Some(own) = own {
            own.check_like(model, false)?;
            let [factor, weight, divisor] = weigh(terms.weighting, model, own, samples, metrics)?;
            numbers.retain(|_, _| !matches!(terms.weighting, Weighting::Clipped { .. }));
            numbers.extend([(WEIGHT.into(), weight), (DIVISOR.into(), divisor)]);
            let limit = power_of_two(62) / members as f64;
            let (mut rest, mut sizes) =
                (bytemuck::cast_slice_mut::<_, u8>(&mut words), vec![0f64; model.tensors.len()]);
            changes(model, own, terms.weighting, |tensor, name, change| {
                let size = largest(change);
                if !(size as f32).is_finite() {
                    return Err(not_finite(name).into());
                }
                let bytes = rest
                    .split_off_mut(..terms.encoding.bytes(change.len()))
                    .expect("it was counted");
                match &terms.encoding {
                    Encoding::Floats => {
                        change.iter_mut().filter(|_| factor != 1.0).for_each(|it| *it *= factor);
                        weights::store(Dtype::F32, change, bytes);
                    }
                    Encoding::Int8 => {
                        let (scale, codes) = bytes.split_at_mut(4);
                        scale.copy_from_slice(&((size * factor / 127.0) as f32).to_le_bytes());
                        change.iter_mut().for_each(|it| *it *= 127.0 / size.max(f64::MIN_POSITIVE));
                        weights::store(Dtype::I8, change, codes);
                    }
                    Encoding::Masked(units) => {
                        let factor =
                            factor * weight / power_of_two(units.get(tensor).copied().unwrap_or(0));
                        sizes[tensor] = sizes[tensor].max(size * factor);
                        quantise(change, factor, bytemuck::cast_slice_mut(bytes));
                    }
                }
                Ok(())
            })?;
            let is_faint = |(size, old): (&f64, &Tensor)| {
                *size > 0.0 && *size < 16.0 && weights::scale(old) == 0.0
            };
            if matches!(terms.encoding, Encoding::Masked(_))
                && !matches!(terms.weighting, Weighting::Clipped { .. })
            {
                numbers.insert(
                    FAINT.into(),
                    sizes.iter().zip(model.tensors.values()).any(is_faint).into(),
                );
            }
            let most = largest(&sizes);
            if most >= limit {
                // In steps, so that it tells the servers little.
                return Err(Unfit::TooLarge(
                    ((most / limit).log2().min(1000.0) as u16 + 1).next_multiple_of(16),
                ));
            }
        }
        let split = |(name, value): (String, f64)| match scalars::split(value) {
            Some(limbs) => Ok((name, limbs)),
            None => {
                Err(format!("{:?} is {value:e}, which is past 1e48", name.trim_start_matches('\0')))
            }
        };
        Ok(Self { words, scalars: numbers.into_iter().map(split).collect::<Result<_, _>>()? })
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
    model: &Weights,
    own: &Weights,
    samples: f64,
    metrics: &Metrics,
) -> Result<[f64; 3], Unfit> {
    let squares = || {
        let mut sum = 0.0;
        changes(model, own, weighting, |_, name, change| {
            let part = change.iter().map(|it| it * it).sum::<f64>();
            sum += if model.is_buffer(name) { 0.0 } else { part };
            part.is_finite().then_some(()).ok_or_else(|| not_finite(name).into())
        })
        .map(|()| sum)
    };
    Ok(match weighting {
        Weighting::Samples => [1.0, samples, samples],
        Weighting::Equal | Weighting::Gradients => [1.0; 3],
        Weighting::Clipped { norm, .. } => [(norm / squares()?.sqrt()).min(1.0), 1.0, 1.0],
        Weighting::Fair { q, rate } => {
            let loss = metrics.get("loss").filter(|loss| **loss >= 0.0).map(|loss| loss + 1e-10);
            let loss = loss.ok_or(
                "q-FFL needs the metric \"loss\": the loss before training, not negative"
                    .to_owned(),
            )?;
            let weight = loss.powf(q) / rate;
            [1.0, weight, q * loss.powf(q - 1.0) * squares()? / (rate * rate) + weight]
        }
    })
}

#[multiversion(targets("x86_64+avx512f+avx512dq+avx512vl", "x86_64+avx2"))]
fn quantise(values: &[f64], factor: f64, words: &mut [i64]) {
    words
        .iter_mut()
        .zip(values)
        .for_each(|(word, value)| *word = (value * factor).round_ties_even() as i64);
}
