//! A snapshot's list of files. It has a checksum of its own, so no byte of a snapshot lacks one.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::Error;

pub const NAME: &str = "manifest.json";
const FORMAT: u32 = 1;

#[derive(Deserialize, Serialize)]
pub struct Manifest {
    format: u32,
    pub step: u64,
    pub files: BTreeMap<String, Entry>,
    /// The annexes that it needs.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub annexes: BTreeSet<String>,
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Entry {
    pub bytes: u64,
    xxh3_128: String,
}

impl Entry {
    pub fn of(bytes: &[u8]) -> Self {
        let xxh3_128 = format!("{:032x}", xxhash_rust::xxh3::xxh3_128(bytes));
        Self { bytes: bytes.len() as u64, xxh3_128 }
    }
}

impl Manifest {
    pub fn of(step: u64, files: &BTreeMap<String, Bytes>, annexes: BTreeSet<String>) -> Self {
        let files = files.iter().map(|(name, bytes)| (name.clone(), Entry::of(bytes))).collect();
        Self { format: FORMAT, step, files, annexes }
    }

    pub fn encode(&self) -> Bytes {
        let mut fields = serde_json::to_value(self).expect("it is plain data");
        fields["checksum"] = checksum(fields.clone()).into();
        format!("{fields:#}\n").into()
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, Error> {
        let damaged = || Error::Damaged(format!("{NAME} is damaged"));
        let mut fields: Map<String, Value> =
            serde_json::from_slice(bytes).map_err(|_| damaged())?;
        let (stated, fields) = (fields.remove("checksum"), Value::Object(fields));
        if stated != Some(checksum(fields.clone()).into()) {
            return Err(damaged());
        }
        if fields["format"] != FORMAT {
            let format = &fields["format"];
            return Err(Error::Invalid(format!(
                "it has format {format}, and this release reads {FORMAT}"
            )));
        }
        serde_json::from_value(fields).map_err(|_| damaged())
    }
}

/// Of the other fields, as compact JSON with sorted keys.
fn checksum(mut fields: Value) -> String {
    fields.sort_all_objects();
    Entry::of(fields.to_string().as_bytes()).xxh3_128
}
