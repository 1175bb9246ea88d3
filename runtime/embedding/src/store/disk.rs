//! Rows that have spilled. The file has no name, and goes with the process.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::OnceLock;

use redb::{BackendError, Database, ReadableDatabase, ReadableTable, TableDefinition};

use super::Refusal;
use crate::rules::Head;

/// A table's key, and a shard.
pub type Drawer = (u64, usize);

pub struct Disk {
    folder: PathBuf,
    cache_bytes: usize,
    database: OnceLock<Database>,
}

impl Disk {
    pub fn new(folder: PathBuf, cache_bytes: usize) -> Self {
        Self { folder, cache_bytes, database: OnceLock::new() }
    }

    /// Calls `each` for those of `ids` that are there, with their places among them.
    pub fn get(
        &self,
        drawer: Drawer,
        ids: &[u64],
        mut each: impl FnMut(usize, Head, &[f32]),
    ) -> Result<(), Refusal> {
        self.read(drawer, |table| {
            for (at, id) in ids.iter().enumerate() {
                table
                    .get(id)?
                    .inspect(|value| decode(value.value(), |head, record| each(at, head, record)));
            }
            Ok(())
        })
    }

    pub fn scan(&self, drawer: Drawer, mut each: impl FnMut(Head, &[f32])) -> Result<(), Refusal> {
        self.read(drawer, |table| {
            Ok(table
                .iter()?
                .try_for_each(|entry| entry.map(|(_, value)| decode(value.value(), &mut each)))?)
        })
    }

    pub fn put<'a>(
        &self,
        drawer: Drawer,
        rows: impl Iterator<Item = (Head, &'a [f32])>,
    ) -> Result<(), Refusal> {
        self.write(drawer, |writing, name| {
            let (mut table, mut value) = (writing.open_table(name)?, Vec::new());
            for (head, record) in rows {
                value.clear();
                value.extend_from_slice(bytemuck::bytes_of(&head));
                value.extend_from_slice(bytemuck::cast_slice(record));
                table.insert(head.id, &value[..])?;
            }
            Ok(())
        })
    }

    pub fn remove(&self, drawer: Drawer, ids: &[u64]) -> Result<(), Refusal> {
        self.write(drawer, |writing, name| {
            let mut table = writing.open_table(name)?;
            ids.iter().try_for_each(|id| Ok(table.remove(id).map(drop)?))
        })
    }

    pub fn clear(&self, drawer: Drawer) -> Result<(), Refusal> {
        self.write(drawer, |writing, name| Ok(writing.delete_table(name).map(drop)?))
    }

    fn read(
        &self,
        drawer: Drawer,
        work: impl FnOnce(&redb::ReadOnlyTable<u64, &[u8]>) -> Result<(), redb::Error>,
    ) -> Result<(), Refusal> {
        self.with(drawer, |database, name| work(&database.begin_read()?.open_table(name)?))
    }

    fn write(
        &self,
        drawer: Drawer,
        work: impl FnOnce(&redb::WriteTransaction, Name<'_>) -> Result<(), redb::Error>,
    ) -> Result<(), Refusal> {
        self.with(drawer, |database, name| {
            let writing = database.begin_write()?;
            work(&writing, name)?;
            Ok(writing.commit()?)
        })
    }

    /// The first call comes from whoever has the store to itself.
    fn with(
        &self,
        (key, shard): Drawer,
        work: impl FnOnce(&Database, Name<'_>) -> Result<(), redb::Error>,
    ) -> Result<(), Refusal> {
        let attempt = || {
            if self.database.get().is_none() {
                let file = tempfile::tempfile_in(&self.folder)?;
                let _ = self.database.set(
                    Database::builder()
                        .set_cache_size(self.cache_bytes)
                        .create_with_backend(Scratch(file))?,
                );
            }
            work(self.database.wait(), TableDefinition::new(&format!("{key}/{shard}")))
        };
        attempt().map_err(|error| {
            Refusal::Broken(format!("keep rows on disk in {}: {error}", self.folder.display()))
        })
    }
}

/// A file that need not survive a crash. Commits that redb knows not to be durable would do too, but
/// it keeps a list of all their pages in memory.
#[derive(Debug)]
struct Scratch(File);

impl redb::StorageBackend for Scratch {
    fn len(&self) -> Result<u64, BackendError> {
        Ok(self.0.metadata()?.len())
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
        Ok(self.0.read_exact_at(out, offset)?)
    }

    fn set_len(&self, len: u64) -> Result<(), BackendError> {
        Ok(self.0.set_len(len)?)
    }

    fn sync_data(&self) -> Result<(), BackendError> {
        Ok(())
    }

    fn write(&self, offset: u64, data: &[u8]) -> Result<(), BackendError> {
        Ok(self.0.write_all_at(data, offset)?)
    }
}

type Name<'a> = TableDefinition<'a, u64, &'static [u8]>;

fn decode(value: &[u8], each: impl FnOnce(Head, &[f32])) {
    let (head, record) = value.split_at(size_of::<Head>());
    each(bytemuck::pod_read_unaligned(head), &bytemuck::pod_collect_to_vec(record));
}
