//! A checkpoint's tables as one safetensors file, with `NAME.ids` and `NAME.weights` for each.

use std::collections::HashMap;

use memmap2::MmapMut;
use shoal_collective::COMPANION_FILE;
use shoal_storage::{Archive, Bundle, Bytes, Dtype, Error, Snapshot, Tensor};

use crate::buffer::view;
use crate::catalog::Catalog;
use crate::shards::Shards;
use crate::store::Refusal;

/// The file's parts, or nothing if there are no tables. The ids are int64, in rising order. Only
/// they take memory: the weights pass through a temporary file.
pub fn export(archive: &Archive, snapshot: &Snapshot) -> Result<Option<Vec<Bytes>>, Error> {
    let Some(file) = snapshot.files.get(COMPANION_FILE) else { return Ok(None) };
    let (catalog, archive) = (Catalog::decode(file)?, archive.around(&snapshot.saved.uri));
    let each_row = |take: &mut dyn FnMut(u64, i64, &[u8])| {
        let read = catalog.read(&archive, Shards::ALL, |account, _, parcel| {
            let settings = &account.settings;
            let (key, oldest, bytes) = (
                settings.key(),
                settings.oldest(account.clock),
                settings.dim * value_bytes(settings.half),
            );
            let rows = parcel.open(settings.width()).ok_or(Refusal::Malformed)?;
            // A row that has not expired has had no head since but a row's.
            for (head, record) in rows.filter(|(head, _)| head.is_live_row(oldest)) {
                take(key, head.id as i64, &bytemuck::cast_slice(record)[..bytes]);
            }
            Ok(())
        });
        read.map_err(|refusal| match refusal {
            Refusal::Storage(why) => Error::Unreachable(why),
            refusal => Error::Damaged(refusal.to_string()),
        })
    };
    let mut ids = HashMap::<u64, Vec<i64>>::new();
    each_row(&mut |key, id, _| ids.entry(key).or_default().push(id))?;
    let mut tables = HashMap::new();
    for (&key, account) in &catalog.ledger.tables {
        let mut ids = ids.remove(&key).unwrap_or_default();
        ids.sort_unstable();
        ids.dedup();
        let bytes = ids.len() * account.settings.dim * value_bytes(account.settings.half);
        let weights = scratch(bytes).map_err(|error| {
            let folder = std::env::temp_dir();
            Error::Unreachable(format!(
                "the tables need room in {} (TMPDIR): {error}",
                folder.display()
            ))
        })?;
        tables.insert(key, (crate::Buffer::copy_of(&ids), weights));
    }
    each_row(&mut |key, id, values| {
        let (ids, weights) = tables.get_mut(&key).expect("the ledger names every table");
        let at = view::<i64>(ids).partition_point(|&other| other < id);
        weights[at * values.len()..][..values.len()].copy_from_slice(values);
    })?;
    let mut bundle = Bundle::default();
    for (key, (ids, weights)) in tables {
        let (settings, rows) = (&catalog.ledger.tables[&key].settings, ids.len() / 8);
        let dtype = if settings.half { Dtype::F16 } else { Dtype::F32 };
        let weights =
            Tensor { dtype, shape: vec![rows, settings.dim], data: Bytes::from_owner(weights) };
        bundle.tensors.insert(
            format!("{}.ids", settings.name),
            Tensor { dtype: Dtype::I64, shape: vec![rows], data: ids },
        );
        bundle.tensors.insert(format!("{}.weights", settings.name), weights);
    }
    bundle.into_parts().map(Some)
}

fn value_bytes(half: bool) -> usize {
    if half { 2 } else { 4 }
}

fn scratch(bytes: usize) -> std::io::Result<MmapMut> {
    let file = tempfile::tempfile()?;
    if bytes > 0 {
        // A full disk is then an error here, and not a signal later.
        rustix::fs::fallocate(&file, rustix::fs::FallocateFlags::empty(), 0, bytes as u64)?;
    }
    // SAFETY: the file has no name, so nothing else can change it.
    unsafe { MmapMut::map_mut(&file) }
}
