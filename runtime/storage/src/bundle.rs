//! Named tensors and some text, as the bytes of a safetensors file. Neither way copies a tensor.

use std::collections::BTreeMap;

use bytes::Bytes;
use safetensors::tensor::{Metadata, TensorInfo};
use safetensors::{Dtype, SafeTensors};

use crate::Error;

/// What readers of the format accept.
const HEADER_BYTES: usize = 100_000_000;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Bundle {
    pub text: BTreeMap<String, String>,
    pub tensors: BTreeMap<String, Tensor>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Tensor {
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub data: Bytes,
}

impl Tensor {
    pub fn of_bytes(data: Bytes) -> Self {
        Self { dtype: Dtype::U8, shape: vec![data.len()], data }
    }
}

impl Bundle {
    /// The file's header, and then each tensor's bytes.
    pub fn into_parts(self) -> Result<Vec<Bytes>, Error> {
        let mut tensors: Vec<_> = self.tensors.into_iter().collect();
        // The widest types go first, which leaves every tensor aligned.
        tensors.sort_by_key(|(_, tensor)| std::cmp::Reverse(tensor.dtype.bitsize()));
        let (mut parts, mut end) = (vec![Bytes::new()], 0);
        let place = |(name, Tensor { dtype, shape, data })| {
            let data_offsets = (end, end + data.len());
            end += data.len();
            parts.push(data);
            (name, TensorInfo { dtype, shape, data_offsets })
        };
        let places = tensors.into_iter().map(place).collect();
        let metadata = Metadata::new(Some(self.text.into_iter().collect()), places);
        let metadata = metadata.map_err(|error| Error::Invalid(error.to_string()))?;
        let mut header = serde_json::to_vec(&metadata).expect("it is plain data");
        header.resize(header.len().next_multiple_of(8), b' ');
        if header.len() > HEADER_BYTES {
            return Err(Error::Invalid("a state may have 100 MB outside its arrays".into()));
        }
        parts[0] = [&(header.len() as u64).to_le_bytes()[..], &header].concat().into();
        Ok(parts)
    }

    pub fn parse(file: &Bytes) -> Result<Self, Error> {
        let (header, metadata) = SafeTensors::read_metadata(file)
            .map_err(|error| Error::Invalid(format!("the state is not safetensors: {error}")))?;
        let data = file.slice(8 + header..);
        let tensor = |(name, info): (String, &TensorInfo)| {
            let TensorInfo { dtype, shape, data_offsets: (start, end) } = info.clone();
            (name, Tensor { dtype, shape, data: data.slice(start..end) })
        };
        Ok(Self {
            text: metadata.metadata().clone().into_iter().flatten().collect(),
            tensors: metadata.tensors().into_iter().map(tensor).collect(),
        })
    }
}
