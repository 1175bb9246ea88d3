//! Tables in a durable checkpoint.
//!
//! The checkpoint has a [`Catalog`], which lists files in annexes: those of a full copy, and then
//! those of each increment. A later head of an id replaces an earlier one. Expiry goes by stamps, so
//! an increment need not say what has gone.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use shoal_storage::{Archive, Bundle, Bytes, Dtype, Entry, Error, Tensor};

use crate::ledger::{Account, Ledger};
use crate::shards::Shards;
use crate::store::{Floors, Parcel, Refusal};

const FORMAT: u32 = 1;
/// Increments after which the next checkpoint is full. So it is once they are half the size of the last.
const MOST_INCREMENTS: usize = 8;

#[derive(Clone, Deserialize, Serialize)]
pub struct Catalog {
    format: u32,
    pub ledger: Ledger,
    layers: Vec<Layer>,
}

#[derive(Clone, Deserialize, Serialize)]
struct Layer {
    annex: String,
    parts: Vec<Part>,
}

/// A safetensors file, with `KEY.SHARD.heads` and `KEY.SHARD.records` for some tables and shards.
#[derive(Clone, Deserialize, Serialize)]
pub struct Part {
    file: String,
    #[serde(flatten)]
    entry: Entry,
    shards: Shards,
}

impl Catalog {
    pub fn decode(bytes: &[u8]) -> Result<Self, Error> {
        let unreadable = |why: &dyn std::fmt::Display| {
            Error::Invalid(format!("this release cannot read its tables: {why}"))
        };
        let fields: serde_json::Value =
            serde_json::from_slice(bytes).map_err(|error| unreadable(&error))?;
        if fields["format"] != FORMAT {
            return Err(unreadable(&format_args!(
                "they have format {}, not {FORMAT}",
                fields["format"]
            )));
        }
        let catalog: Self = serde_json::from_value(fields).map_err(|error| unreadable(&error))?;
        catalog.check().map(|()| catalog).map_err(|why| unreadable(&why))
    }

    fn check(&self) -> Result<(), String> {
        self.ledger.check()?;
        if self.layers.is_empty() { Err("they have no full copy".into()) } else { Ok(()) }
    }

    /// Writes the tables of `ledger` with `save`, as an increment on `last` if that is worth it.
    pub fn write(
        archive: &Archive,
        ledger: Ledger,
        last: Option<Self>,
        save: impl FnOnce(&str, &Floors) -> Result<Vec<Part>, Error>,
    ) -> Result<Self, Error> {
        let last = last.filter(|last| last.is_worth_adding_to(archive));
        let floor = |(&key, account): (&u64, &Account)| {
            let saved = last.as_ref().and_then(|last| last.ledger.tables.get(&key));
            (
                key,
                saved
                    .map_or(0, |saved| saved.clock.saturating_add(1))
                    .max(account.settings.oldest(account.clock)),
            )
        };
        let floors = ledger.tables.iter().map(floor).collect();
        let kind = if last.is_some() { "increment" } else { "full" };
        let annex =
            format!("{:09}-{kind}-{:08x}", ledger.mark.tick, shoal_transport::random_u64() as u32);
        archive.open_annex(&annex)?;
        // What is left of a failure may be what fills the disk.
        let parts = save(&annex, &floors).inspect_err(|_| drop(archive.remove_annex(&annex)))?;
        let mut layers = last.map(|last| last.layers).unwrap_or_default();
        layers.push(Layer { annex, parts });
        Ok(Self { format: FORMAT, ledger, layers })
    }

    fn is_worth_adding_to(&self, archive: &Archive) -> bool {
        let sizes: Vec<u64> = self
            .layers
            .iter()
            .map(|layer| layer.parts.iter().map(|part| part.entry.bytes).sum())
            .collect();
        let is_short =
            sizes.len() <= MOST_INCREMENTS && 2 * sizes[1..].iter().sum::<u64>() < sizes[0];
        is_short && archive.check(self.parts().map(|part| (&*part.file, &part.entry))).is_ok()
    }

    fn parts(&self) -> impl Iterator<Item = &Part> {
        self.layers.iter().flat_map(|layer| &layer.parts)
    }

    /// The file, and the annexes that it names.
    pub fn encode(&self) -> (Bytes, BTreeSet<String>) {
        let file = serde_json::to_vec(self).expect("it is plain data");
        (file.into(), self.layers.iter().map(|layer| layer.annex.clone()).collect())
    }

    /// Gives `take` the parcels of `shards`, the oldest first.
    pub fn read(
        &self,
        archive: &Archive,
        shards: Shards,
        mut take: impl FnMut(&Account, usize, Parcel) -> Result<(), Refusal>,
    ) -> Result<(), Refusal> {
        for part in self.parts().filter(|part| !(part.shards & shards).is_empty()) {
            let tensors = Bundle::parse(&archive.get(&part.file, &part.entry)?)?.tensors;
            for shard in (part.shards & shards).iter() {
                for (&key, account) in &self.ledger.tables {
                    let [heads, records] =
                        names(key, shard).map(|name| tensors.get(&name).map(|it| it.data.clone()));
                    if let Some((heads, records)) = heads.zip(records) {
                        take(account, shard, Parcel { heads, records })?;
                    }
                }
            }
        }
        Ok(())
    }
}

fn names(key: u64, shard: usize) -> [String; 2] {
    ["heads", "records"].map(|part| format!("{key}.{shard}.{part}"))
}

/// Gathers parcels into files of about one size.
pub struct Packer<'a> {
    archive: &'a Archive,
    annex: &'a str,
    most_bytes: usize,
    tensors: BTreeMap<String, Tensor>,
    bytes: usize,
    shards: Shards,
    parts: Vec<Part>,
}

impl<'a> Packer<'a> {
    pub fn new(archive: &'a Archive, annex: &'a str, most_bytes: usize) -> Self {
        Self {
            archive,
            annex,
            most_bytes,
            tensors: BTreeMap::new(),
            bytes: 0,
            shards: Shards::NONE,
            parts: Vec::new(),
        }
    }

    pub fn add(
        &mut self,
        key: u64,
        shard: usize,
        Parcel { heads, records }: Parcel,
    ) -> Result<(), Error> {
        if heads.is_empty() {
            return Ok(());
        }
        if self.tensors.contains_key(&names(key, shard)[0]) {
            self.flush()?;
        }
        self.bytes += heads.len() + records.len();
        self.shards.add(shard);
        let heads = Tensor { dtype: Dtype::U64, shape: vec![heads.len() / 16, 2], data: heads };
        let records = Tensor { dtype: Dtype::F32, shape: vec![records.len() / 4], data: records };
        self.tensors.extend(names(key, shard).into_iter().zip([heads, records]));
        if self.bytes >= self.most_bytes { self.flush() } else { Ok(()) }
    }

    fn flush(&mut self) -> Result<(), Error> {
        if std::mem::take(&mut self.bytes) > 0 {
            let bundle = Bundle { tensors: std::mem::take(&mut self.tensors), ..Bundle::default() };
            let bytes = shoal_storage::joined(&bundle.into_parts()?, None)?;
            let file = format!("{}/{:016x}.safetensors", self.annex, shoal_transport::random_u64());
            let (entry, shards) =
                (self.archive.put(&file, bytes)?, std::mem::take(&mut self.shards));
            self.parts.push(Part { file, entry, shards });
        }
        Ok(())
    }

    pub fn finish(mut self) -> Result<Vec<Part>, Error> {
        self.flush().map(|()| self.parts)
    }
}
