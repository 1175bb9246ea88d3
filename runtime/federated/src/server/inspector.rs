//! Checks what can be seen of an upload, as it arrives.

use super::desk::Offer;
use crate::messages::{Encoding, Kind, Refusal, Scalars, Terms, Weighting};
use crate::scalars::{self, DIVISOR, MOST_METRICS, NAME_BYTES, SAMPLES, WEIGHT};
use crate::update::layout;
use crate::weights::{CHUNK, largest, largest_float};

pub struct Inspector<'a> {
    terms: &'a Terms,
    /// The lengths of the chunks that are still to come.
    chunks: std::iter::Peekable<Box<dyn Iterator<Item = usize> + Send + 'a>>,
    /// The start of the next.
    begun: Vec<u8>,
    is_finite: bool,
    squares: f64,
}

impl<'a> Inspector<'a> {
    pub fn new(Offer { terms, model, .. }: &'a Offer) -> Self {
        let is_masked = matches!(terms.encoding, Encoding::Masked(_));
        let chunks: Box<dyn Iterator<Item = _> + Send> =
            Box::new(layout(model, terms.kind).take_while(move |_| !is_masked));
        Self { terms, chunks: chunks.peekable(), begun: Vec::new(), is_finite: true, squares: 0.0 }
    }

    pub fn see(&mut self, mut bytes: &[u8]) {
        let Terms { encoding, weighting, .. } = self.terms;
        while let Some(&len) = self.chunks.peek() {
            let Some(mut chunk) = bytes.split_off(..encoding.bytes(len) - self.begun.len()) else {
                return self.begun.extend_from_slice(bytes);
            };
            if !self.begun.is_empty() {
                self.begun.extend_from_slice(chunk);
                chunk = &self.begun;
            }
            if *encoding == Encoding::Floats && !matches!(weighting, Weighting::Clipped { .. }) {
                self.is_finite &= largest_float(chunk).is_finite();
            } else {
                let values = &mut [0.0; CHUNK][..len];
                encoding.decode(chunk, values);
                self.is_finite &= largest(values).is_finite();
                self.squares += values.iter().map(|it| it * it).sum::<f64>();
            }
            self.begun.clear();
            self.chunks.next();
        }
    }

    /// Of an upload that is whole.
    pub fn weight(self, scalars: &Scalars) -> Result<f64, Refusal> {
        let terms = self.terms;
        let invalid = |why: &str| Err(Refusal::Invalid(format!("the update {why}")));
        let needed: &[_] = if terms.kind == Kind::Train { &[WEIGHT, DIVISOR] } else { &[SAMPLES] };
        let are_names_sound = scalars.len() <= MOST_METRICS + 4
            && scalars.keys().all(|name| name.len() <= NAME_BYTES);
        if !are_names_sound || !needed.iter().all(|name| scalars.contains_key(*name)) {
            return invalid("lacks its weight, or has too many metrics");
        }
        if matches!(terms.encoding, Encoding::Masked(_)) {
            return Ok(1.0);
        }
        let [weight, divisor, samples] =
            [WEIGHT, DIVISOR, SAMPLES].map(|name| scalars.get(name).map_or(0.0, scalars::join));
        let is_weight_sound = match terms.weighting {
            _ if terms.kind != Kind::Train => true,
            Weighting::Samples => weight == samples && divisor == samples,
            Weighting::Fair { .. } => (0.0..=divisor).contains(&weight),
            _ => weight == 1.0 && divisor == 1.0,
        };
        if !is_weight_sound || samples < 0.0 {
            return invalid("has a weight that cannot be right");
        }
        match terms.weighting {
            _ if !self.is_finite => invalid("has a value that is not finite"),
            Weighting::Clipped { norm, .. } if self.squares.sqrt() > norm * 1.000001 => {
                invalid("is past clipNorm")
            }
            _ => Ok(weight),
        }
    }
}

#[test]
fn a_bad_value_is_seen_wherever_the_upload_is_cut() {
    let tensor = shoal_storage::Tensor {
        dtype: shoal_storage::Dtype::F32,
        shape: vec![CHUNK + 9],
        data: <_>::default(),
    };
    let model = crate::Weights { tensors: [("w".into(), tensor)].into(), ..<_>::default() };
    let (config, weighting, encoding) = (<_>::default(), Weighting::Equal, Encoding::Floats);
    let terms = Terms {
        attempt: 1,
        iteration: 1,
        kind: Kind::Train,
        model: [0; 32],
        config,
        weighting,
        encoding,
    };
    let offer = Offer { terms, model, file: Vec::new() };
    let scalars = [WEIGHT, DIVISOR].map(|name| (name.into(), scalars::split(1.0).unwrap())).into();
    for (piece, bad) in [1, 7, 4 * CHUNK + 1]
        .into_iter()
        .flat_map(|it| [0, CHUNK - 1, CHUNK + 8, CHUNK + 9].map(|bad| (it, bad)))
    {
        let (mut values, mut inspector) = ([f32::MAX; CHUNK + 10], Inspector::new(&offer));
        values[bad] = f32::NEG_INFINITY;
        bytemuck::cast_slice(&values).chunks(piece).for_each(|bytes| inspector.see(bytes));
        assert_eq!(inspector.weight(&scalars).is_ok(), bad == CHUNK + 9);
    }
}
