//! A model's tensors, read and written as f64 whatever their type.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use multiversion::multiversion;
use shoal_core::Metrics;
use shoal_storage::{Bundle, Bytes, Dtype, Tensor};
use shoal_tensor::{bf16, f16};

use crate::messages::{Digest, encode};

/// Values that are handled at a time. It is also the size of an int8 block.
pub const CHUNK: usize = 1024;
/// In a file's header: the buffers' names, and metrics.
const TEXT: &str = "shoal.federated";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Weights {
    pub tensors: BTreeMap<String, Tensor>,
    /// Those that are averaged and never optimised. So are all that are not floats.
    pub buffers: BTreeSet<String>,
}

/// Evaluates `$body` with `$load` and `$store` between f64 and the `$stored` type, or else `$other`.
macro_rules! with_type {
    ($dtype:expr, |$stored:ident, $load:ident, $store:ident| $body:expr, $other:expr) => {{
        macro_rules! case {
            ($kind:ty) => {
                case!($kind, |it: $kind| it as f64, |it: f64| it.round_ties_even() as $kind)
            };
            ($kind:ty, $from:expr, $to:expr) => {{
                type $stored = $kind;
                let ($load, $store) = ($from, $to);
                $body
            }};
        }
        match $dtype {
            Dtype::F32 => case!(f32, |it: f32| f64::from(it), |it: f64| it as f32),
            Dtype::F64 => case!(f64, |it: f64| it, |it: f64| it),
            Dtype::F16 => {
                case!(f16, |it: f16| f64::from(it.to_f32()), |it: f64| f16::from_f32(it as f32))
            }
            Dtype::BF16 => {
                case!(bf16, |it: bf16| f64::from(it.to_f32()), |it: f64| bf16::from_f32(it as f32))
            }
            Dtype::BOOL => case!(u8, |it: u8| f64::from(it), |it: f64| u8::from(it >= 0.5)),
            Dtype::U8 => case!(u8),
            Dtype::I8 => case!(i8),
            Dtype::U16 => case!(u16),
            Dtype::I16 => case!(i16),
            Dtype::U32 => case!(u32),
            Dtype::I32 => case!(i32),
            Dtype::U64 => case!(u64),
            Dtype::I64 => case!(i64),
            _ => $other,
        }
    }};
}

#[multiversion(targets("x86_64+avx2"))]
pub fn load(dtype: Dtype, bytes: &[u8], values: &mut [f64]) {
    with_type!(
        dtype,
        |Stored, from, _to| {
            for (value, bytes) in values.iter_mut().zip(bytes.chunks_exact(size_of::<Stored>())) {
                *value = from(bytemuck::pod_read_unaligned(bytes));
            }
        },
        values.fill(f64::NAN)
    );
}

#[multiversion(targets("x86_64+avx2"))]
pub fn store(dtype: Dtype, values: &[f64], bytes: &mut [u8]) {
    with_type!(
        dtype,
        |Stored, _from, to| {
            for (&value, bytes) in values.iter().zip(bytes.chunks_exact_mut(size_of::<Stored>())) {
                bytes.copy_from_slice(bytemuck::bytes_of(&to(value)));
            }
        },
        ()
    );
}

/// The greatest magnitude, or something that is not finite if any value is not.
#[multiversion(targets("x86_64+avx2"))]
pub fn largest(values: &[f64]) -> f64 {
    f64::from_bits(
        values.iter().fold(0, |most, value| most.max(value.abs().to_bits() as i64)) as u64
    )
}

/// Like [`largest`], for the bytes of f32 values.
#[multiversion(targets("x86_64+avx2"))]
pub fn largest_float(bytes: &[u8]) -> f32 {
    let magnitudes = bytes.as_chunks().0.iter().map(|it| u32::from_le_bytes(*it) << 1);
    f32::from_bits(magnitudes.fold(0, u32::max) >> 1)
}

pub fn count(tensor: &Tensor) -> usize {
    tensor.shape.iter().product()
}

pub fn chunks(len: usize) -> impl Iterator<Item = Range<usize>> {
    (0..len).step_by(CHUNK).map(move |start| start..len.min(start + CHUNK))
}

pub fn span(tensor: &Tensor, values: &Range<usize>) -> Range<usize> {
    let each = tensor.dtype.bitsize() / 8;
    values.start * each..values.end * each
}

/// Some of a tensor's values, in the start of `room`.
pub fn read<'a>(tensor: &Tensor, values: &Range<usize>, room: &'a mut [f64]) -> &'a mut [f64] {
    let room = &mut room[..values.len()];
    load(tensor.dtype, &tensor.data[span(tensor, values)], room);
    room
}

/// Its [`largest`] value.
pub fn scale(tensor: &Tensor) -> f64 {
    if tensor.dtype == Dtype::F32 {
        return largest_float(&tensor.data).into();
    }
    let mut room = [0.0; CHUNK];
    largest(&Vec::from_iter(
        chunks(count(tensor)).map(|chunk| largest(read(tensor, &chunk, &mut room))),
    ))
}

pub fn is_float(tensor: &Tensor) -> bool {
    matches!(tensor.dtype, Dtype::F16 | Dtype::BF16 | Dtype::F32 | Dtype::F64)
}

impl Weights {
    /// The number of values.
    pub fn count(&self) -> usize {
        self.tensors.values().map(count).sum()
    }

    pub fn is_buffer(&self, name: &str) -> bool {
        self.buffers.contains(name) || !self.tensors.get(name).is_some_and(is_float)
    }

    /// Each tensor's greatest magnitude. The error names one that cannot be a model's.
    pub(crate) fn scales(&self) -> Result<Vec<f64>, String> {
        let checked = |(name, tensor): (&String, &Tensor)| {
            check_form(name, tensor)?;
            Some(scale(tensor)).filter(|scale| scale.is_finite()).ok_or_else(|| not_finite(name))
        };
        if self.count() == 0 {
            return Err("the model has no values".into());
        }
        self.tensors.iter().map(checked).collect()
    }

    /// Whether it has the `model`'s names and shapes and, if it must be `exact`, its types.
    pub(crate) fn check_like(&self, model: &Self, exact: bool) -> Result<(), String> {
        if let Some(name) = self.tensors.keys().find(|name| !model.tensors.contains_key(*name)) {
            return Err(format!("the instance's model has no tensor {name:?}"));
        }
        model.tensors.iter().try_for_each(|(name, theirs)| match self.tensors.get(name) {
            None => Err(format!("the tensor {name:?} is missing")),
            Some(own) if own.shape != theirs.shape => Err(format!(
                "{name:?} has shape {:?}, and the model's has {:?}",
                own.shape, theirs.shape
            )),
            Some(own) if exact && own.dtype != theirs.dtype => {
                Err(format!("{name:?} is {}, and the model's is {}", own.dtype, theirs.dtype))
            }
            Some(own) => check_form(name, own),
        })
    }

    /// Every masked client works this out for every model, and BLAKE3 is the fastest that is safe.
    pub(crate) fn digest(&self) -> Digest {
        let mut digest = blake3::Hasher::new();
        digest.update(&encode(&self.buffers));
        for (name, tensor) in &self.tensors {
            digest.update(&encode(&(name, tensor.dtype.to_string(), &tensor.shape)));
            digest.update(&tensor.data);
        }
        digest.finalize().into()
    }

    /// The same values in the `model`'s types.
    pub(crate) fn cast_like(&self, model: &Self) -> Result<Self, String> {
        self.check_like(model, false)?;
        let mut cast = model.clone();
        for (tensor, own) in cast.tensors.values_mut().zip(self.tensors.values()) {
            let (mut data, mut room) = (vec![0; tensor.data.len()], [0.0; CHUNK]);
            chunks(count(own)).for_each(|it| {
                store(tensor.dtype, read(own, &it, &mut room), &mut data[span(tensor, &it)])
            });
            tensor.data = if own.dtype == tensor.dtype { own.data.clone() } else { data.into() };
        }
        cast.scales().map(|_| cast)
    }

    /// As a safetensors file in parts.
    pub(crate) fn to_parts(&self, metrics: &Metrics) -> Result<Vec<Bytes>, String> {
        let text = [(
            TEXT.into(),
            serde_json::to_string(&(&self.buffers, metrics)).expect("it is plain data"),
        )];
        Bundle { text: text.into(), tensors: self.tensors.clone() }
            .into_parts()
            .map_err(|error| error.to_string())
    }

    pub(crate) fn with_metrics(file: &Bytes) -> Result<(Self, Metrics), String> {
        let Bundle { text, tensors } = Bundle::parse(file).map_err(|error| error.to_string())?;
        let lists = text.get(TEXT).map(|text| serde_json::from_str(text)).transpose();
        let lists = lists.map_err(|error| format!("its header's {TEXT:?} is damaged: {error}"))?;
        let (buffers, metrics) = lists.unwrap_or_default();
        tensors.iter().try_for_each(|(name, tensor)| check_form(name, tensor))?;
        crate::update::check_metrics(&metrics).map(|()| (Self { tensors, buffers }, metrics))
    }
}

fn check_form(name: &str, tensor: &Tensor) -> Result<(), String> {
    let each = with_type!(tensor.dtype, |Stored, _from, _to| size_of::<Stored>(), {
        return Err(format!("{name:?} is {}, which cannot be averaged", tensor.dtype));
    });
    let bytes = tensor.shape.iter().try_fold(each, |bytes, &len| bytes.checked_mul(len));
    (bytes == Some(tensor.data.len()))
        .then_some(())
        .ok_or(format!("the bytes of {name:?} do not fit its shape"))
}

pub fn not_finite(name: &str) -> String {
    format!("{name:?} has a value that is not finite")
}
