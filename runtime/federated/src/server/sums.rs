//! One server's running sum of updates, and combining it with the others'.

use std::io::{self, BufRead, Read};

use multiversion::multiversion;
use rand::RngExt;
use rand_distr::StandardNormal;
use shoal_collective::{Error, Group, Op};
use shoal_core::Metrics;

use super::desk::Offer;
use super::staging::Staged;
use crate::masking;
use crate::messages::{Encoding, Kind, Scalars};
use crate::robust::{Distances, trimmed_means};
use crate::rounds::Attempt;
use crate::scalars::{self, DIVISOR, FAINT, SAMPLES, WEIGHT, power_of_two};
use crate::settings::{Settings, Strategy};
use crate::update::layout;
use crate::weights::{CHUNK, count};

#[derive(Default)]
pub struct Sums {
    /// Integers under masking, and otherwise the bits of f64s.
    words: Vec<u64>,
    /// For a rule that needs each update.
    kept: Option<Vec<Staged>>,
}

pub struct Totals {
    pub weight: f64,
    pub divisor: f64,
    pub is_faint: bool,
    pub metrics: Metrics,
}

struct Reader<'a> {
    source: Box<dyn BufRead + 'a>,
    encoding: &'a Encoding,
    room: Vec<u8>,
}

impl<'a> Reader<'a> {
    fn new(staged: &'a mut Staged, encoding: &'a Encoding) -> io::Result<Self> {
        Ok(Self { source: staged.read_from(0)?, encoding, room: Vec::new() })
    }

    /// Gives `take` the next chunk, which has `len` values.
    fn chunk(&mut self, len: usize, take: impl FnOnce(&[u8])) -> Result<(), Error> {
        let bytes = self.encoding.bytes(len);
        if let Some(ready) = self.source.fill_buf().map_err(unreadable)?.get(..bytes) {
            take(ready);
            self.source.consume(bytes);
            return Ok(());
        }
        self.room.resize(bytes, 0);
        self.source.read_exact(&mut self.room).map(|()| take(&self.room)).map_err(unreadable)
    }
}

impl Sums {
    pub fn start(&mut self, offer: &Offer, strategy: &Strategy) {
        self.words.clear();
        self.words.resize(layout(&offer.model, offer.terms.kind).sum(), 0);
        self.kept = (strategy.is_robust() && offer.terms.kind == Kind::Train).then(Vec::new);
    }

    pub fn add(
        &mut self,
        Offer { terms, model, .. }: &Offer,
        mut staged: Staged,
        weight: f64,
    ) -> Result<(), Error> {
        if let Some(kept) = &mut self.kept {
            kept.push(staged);
            return Ok(());
        }
        let (mut reader, mut rest) =
            (Reader::new(&mut staged, &terms.encoding).map_err(unreadable)?, &mut self.words[..]);
        for len in layout(model, terms.kind) {
            let sums = rest.split_off_mut(..len).expect("it was counted");
            reader.chunk(len, |bytes| match terms.encoding {
                Encoding::Masked(_) => add_words(sums, bytes),
                Encoding::Floats => add_floats(bytemuck::cast_slice_mut(sums), bytes, weight),
                Encoding::Int8 => {
                    let values = &mut [0.0; CHUNK][..len];
                    terms.encoding.decode(bytes, values);
                    let sums = bytemuck::cast_slice_mut::<_, f64>(sums);
                    sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += weight * *value);
                }
            })?;
        }
        Ok(())
    }

    /// The mean change of each value, once [`Self::combine`] has succeeded.
    pub fn means(&self) -> &[f64] {
        bytemuck::cast_slice(&self.words)
    }

    /// Every server calls it, and gets the same bits. The inner error fails the attempt.
    pub fn combine(
        &mut self,
        group: &Group,
        offer: &Offer,
        attempt: &Attempt,
        settings: &Settings,
    ) -> Result<Result<Totals, String>, Error> {
        let mut scalars = scalars::total(attempt.scalars());
        if group.rank() == 0 {
            self.add_noise(offer, settings);
        }
        if attempt.is_masked() {
            if !self.unmask(group, attempt, &mut scalars)? {
                return Ok(Err(
                    "some client's shares do not give the secret that it committed to".into()
                ));
            }
        } else if self.kept.is_some() {
            self.choose(group, offer, &settings.strategy)?;
        } else {
            group.allreduce::<f64>(bytemuck::cast_slice_mut(&mut self.words), Op::Sum)?;
        }
        let [weight, divisor, samples, faint] = [WEIGHT, DIVISOR, SAMPLES, FAINT]
            .map(|name| scalars.remove(name).map_or(0.0, |it| scalars::join(&it)));
        let mean = |(name, sum): (String, _)| (name, scalars::join(&sum) / samples);
        let metrics = scalars.into_iter().filter(|_| samples > 0.0).map(mean).collect();
        if offer.terms.kind == Kind::Train && !(weight > 0.0 && divisor > 0.0) {
            return Ok(Err(
                "the updates have no weight, as when every client reports 0 samples".into()
            ));
        }
        let mut rest = &mut self.words[..];
        for (number, (name, tensor)) in offer.model.tensors.iter().enumerate() {
            let sums = rest.split_off_mut(..count(tensor)).unwrap_or_default();
            let divisor = match settings.privacy {
                // The number of updates has had no noise.
                Some(_) => attempt.cohort.size as f64,
                _ if self.kept.is_some() => 1.0,
                _ if offer.model.is_buffer(name) => weight,
                _ => divisor,
            };
            match &offer.terms.encoding {
                Encoding::Masked(units) => {
                    let factor = power_of_two(units[number]) / divisor;
                    sums.iter_mut().for_each(|sum| *sum = (*sum as i64 as f64 * factor).to_bits());
                }
                _ if offer.terms.takes_whole(tensor) => {
                    mean_changes(bytemuck::cast_slice_mut(sums), divisor, &tensor.data)
                }
                _ => sums
                    .iter_mut()
                    .for_each(|sum| *sum = (f64::from_bits(*sum) * divisor.recip()).to_bits()),
            }
        }
        Ok(Ok(Totals { weight, divisor, is_faint: faint > 0.0, metrics }))
    }

    fn add_noise(&mut self, Offer { terms, model, .. }: &Offer, settings: &Settings) {
        let Some(privacy) = settings.privacy else { return };
        let (mut rest, mut random) = (&mut self.words[..], rand::rng());
        for (number, (name, tensor)) in model.tensors.iter().enumerate() {
            let sums = rest.split_off_mut(..count(tensor)).unwrap_or_default();
            for sum in sums.iter_mut().filter(|_| !model.is_buffer(name)) {
                let noise = random.sample::<f64, _>(StandardNormal)
                    * privacy.noise_multiplier
                    * privacy.clip_norm;
                *sum = match &terms.encoding {
                    Encoding::Masked(units) => sum
                        .wrapping_add_signed((noise / power_of_two(units[number])).round() as i64),
                    _ => (f64::from_bits(*sum) + noise).to_bits(),
                };
            }
        }
    }

    /// Each server takes some of the masks out. False if shares are wrong.
    fn unmask(
        &mut self,
        group: &Group,
        attempt: &Attempt,
        scalars: &mut Scalars,
    ) -> Result<bool, Error> {
        let masks = attempt.leftover_masks(group.rank(), group.size());
        scalars.values_mut().filter(|_| group.rank() > 0).for_each(|limbs| limbs.fill(0));
        masking::apply(masks.as_deref().unwrap_or_default(), &mut self.words, scalars);
        let mut small: Vec<_> =
            scalars.values().flatten().copied().chain([masks.is_none().into()]).collect();
        group.allreduce(&mut small, Op::Sum)?;
        scalars.values_mut().flatten().zip(&small).for_each(|(limb, sum)| *limb = *sum);
        group.allreduce(&mut self.words, Op::Sum).map(|()| small.last() == Some(&0))
    }

    fn choose(&mut self, group: &Group, offer: &Offer, strategy: &Strategy) -> Result<(), Error> {
        let (kept, means) = (
            self.kept.get_or_insert_default(),
            bytemuck::cast_slice_mut::<_, f64>(&mut self.words),
        );
        let mut clients = [kept.len() as u64];
        group.allreduce(&mut clients, Op::Sum)?;
        let clients = clients[0] as usize;
        // Gives `each` a chunk of every client's update, and that chunk of the result.
        let mut sweep = |each: &mut dyn FnMut(&[f64], &mut [f64])| {
            let readers = kept.iter_mut().map(|staged| Reader::new(staged, &offer.terms.encoding));
            let (mut readers, mut rest) =
                (readers.collect::<io::Result<Vec<_>>>().map_err(unreadable)?, &mut *means);
            layout(&offer.model, Kind::Train).try_for_each(|len| {
                let mut own = vec![0.0; len * readers.len()];
                for (reader, values) in readers.iter_mut().zip(own.chunks_mut(len)) {
                    reader.chunk(len, |bytes| offer.terms.encoding.decode(bytes, values))?;
                }
                each(
                    &group.allgather_uneven(&own)?.concat(),
                    rest.split_off_mut(..len).expect("it was counted"),
                );
                Ok::<_, Error>(())
            })
        };
        if let Some(cut) = strategy.cut(clients) {
            return sweep(&mut |values, means| trimmed_means(values, cut, means));
        }
        let mut distances = Distances::new(clients);
        sweep(&mut |values, means| distances.add(values, means.len()))?;
        let chosen = distances.krum(strategy.byzantine.unwrap_or(1));
        sweep(&mut |values, means| {
            means.copy_from_slice(&values[chosen * means.len()..][..means.len()])
        })
    }
}

#[multiversion(targets("x86_64+avx2"))]
fn add_floats(sums: &mut [f64], bytes: &[u8], weight: f64) {
    for (sum, value) in sums.iter_mut().zip(bytes.as_chunks().0) {
        *sum += weight * f64::from(f32::from_le_bytes(*value));
    }
}

#[multiversion(targets("x86_64+avx2"))]
fn add_words(sums: &mut [u64], bytes: &[u8]) {
    for (sum, word) in sums.iter_mut().zip(bytes.as_chunks().0) {
        *sum = sum.wrapping_add(u64::from_le_bytes(*word));
    }
}

/// From sums of whole f32 values to their mean change from the `old` ones.
#[multiversion(targets("x86_64+avx2"))]
fn mean_changes(sums: &mut [f64], divisor: f64, old: &[u8]) {
    for (sum, old) in sums.iter_mut().zip(old.as_chunks().0) {
        *sum = *sum / divisor - f64::from(f32::from_le_bytes(*old));
    }
}

fn unreadable(error: io::Error) -> Error {
    Error::System(format!("read a staged upload: {error}"))
}
