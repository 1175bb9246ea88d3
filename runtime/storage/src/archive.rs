//! One job's snapshots.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use shoal_core::Saved;
use shoal_core::env::S3Settings;

use crate::Error;
use crate::manifest::{self, Manifest};
use crate::place::{Place, in_batches};

const CHECKPOINTS: &str = "checkpoints";
const MANIFEST_BYTES: u64 = 64 << 20;

#[derive(Clone)]
pub struct Archive {
    pub(crate) uri: String,
    pub(crate) s3: S3Settings,
}

#[derive(Debug, PartialEq)]
pub struct Snapshot {
    pub saved: Saved,
    pub files: BTreeMap<String, Bytes>,
}

impl Snapshot {
    /// The names of the file with the workers' state: if it is tensors, and if it is not.
    pub const STATE: [&str; 2] = ["state.safetensors", "state.bin"];

    pub fn state(&self) -> Result<&Bytes, Error> {
        let state = Self::STATE.iter().find_map(|name| self.files.get(*name));
        state.ok_or_else(|| Error::Invalid(format!("{} holds no state", self.saved.uri)))
    }
}

impl Archive {
    /// `uri` is a job's folder or, for reading, one of its checkpoints.
    pub fn new(uri: &str, s3: &S3Settings) -> Self {
        Self { uri: uri.trim_end_matches('/').into(), s3: s3.clone() }
    }

    /// Writes a snapshot, and only then removes all but the newest `keep`.
    pub fn save(
        &self,
        step: u64,
        files: &BTreeMap<String, Bytes>,
        keep: usize,
    ) -> Result<Saved, Error> {
        self.save_with(step, files, &BTreeSet::new(), keep)
    }

    /// Like [`Self::save`], for a snapshot that needs `annexes`. Those that none needs are removed.
    pub fn save_with(
        &self,
        step: u64,
        files: &BTreeMap<String, Bytes>,
        annexes: &BTreeSet<String>,
        keep: usize,
    ) -> Result<Saved, Error> {
        self.with(async |place| {
            let earlier = folders(place).await?;
            let number = earlier.first().map_or(0, |(number, _)| *number).saturating_add(1);
            let folder = format!("{CHECKPOINTS}/{number:06}-step-{step}");
            // The checksums are worked out while the files are written.
            let (all, needed) = (files.clone(), annexes.clone());
            let manifest = tokio::task::spawn_blocking(move || Manifest::of(step, &all, needed));
            let writes = files.iter().map(|(name, bytes)| {
                let file = format!("{folder}/{name}");
                (bytes.len() as u64, async move { place.write(&file, bytes.clone()).await })
            });
            if let Err(error) = in_batches(writes).await {
                let _ = place.remove_folder(&folder).await; // It may be what fills the disk.
                return Err(error);
            }
            let manifest = manifest.await.expect("it does not panic");
            place.write(&manifest_in(&folder), manifest.encode()).await?;
            let tidy = async {
                let mut needed = prune(place, &earlier, keep.saturating_sub(1)).await?;
                needed.extend(annexes.iter().cloned());
                if annexes.is_empty() { Ok(()) } else { crate::annex::prune(place, &needed).await }
            };
            // It is tried again after the next snapshot.
            if (earlier.len() >= keep || !annexes.is_empty())
                && let Err(error) = tidy.await
            {
                eprintln!("shoal: cannot remove old checkpoints from {}: {error}", self.uri);
            }
            Ok(Saved { number, step, uri: format!("{}/{folder}", self.uri) })
        })
    }

    /// The newest snapshot that is whole. `passed_over` hears what is wrong with each newer one.
    /// That all are damaged is an error, so that nobody starts afresh by accident.
    pub fn newest(&self, passed_over: impl FnMut(String)) -> Result<Option<Snapshot>, Error> {
        self.newest_that(passed_over, Ok)
    }

    /// Like [`Self::newest`], but `take` may find a snapshot damaged too.
    pub fn newest_that<T>(
        &self,
        mut passed_over: impl FnMut(String),
        mut take: impl FnMut(Snapshot) -> Result<T, Error>,
    ) -> Result<Option<T>, Error> {
        let mut damage = None;
        for (number, folder) in self.with(folders)?.into_iter().chain([(0, String::new())]) {
            let uri = format!("{}/{folder}", self.uri).trim_end_matches('/').to_owned();
            let snapshot =
                |(step, files)| Snapshot { saved: Saved { number, step, uri: uri.clone() }, files };
            let found = self.with(async |place| read(place, &folder).await);
            match found.and_then(|found| found.map(snapshot).map(&mut take).transpose()) {
                Ok(None) => {}
                Err(Error::Damaged(why)) => {
                    passed_over(damage.insert(format!("the checkpoint {uri}: {why}")).clone());
                }
                Err(Error::Invalid(why)) => return Err(Error::Invalid(format!("{uri}: {why}"))),
                taken => return taken,
            }
        }
        damage.map_or(Ok(None), |why| Err(Error::Damaged(format!("no checkpoint is whole; {why}"))))
    }

    /// Of the newest snapshot of `step`, for reading that one.
    pub fn at_step(&self, step: u64) -> Result<Option<Self>, Error> {
        let found = self
            .with(folders)?
            .into_iter()
            .find(|(_, folder)| folder.ends_with(&format!("-step-{step}")));
        Ok(found.map(|(_, folder)| Self::new(&format!("{}/{folder}", self.uri), &self.s3)))
    }

    pub fn uri(&self) -> &str {
        &self.uri
    }

    pub(crate) fn with<T>(
        &self,
        work: impl AsyncFnOnce(&Place) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        runtime.block_on(async { work(&Place::open(&self.uri, &self.s3)?).await })
    }
}

/// Any file on a volume or in S3.
pub fn read_file(uri: &str, s3: &S3Settings) -> Result<Bytes, Error> {
    let (folder, file) = uri.rsplit_once('/').unwrap_or((".", uri));
    Archive::new(folder, s3).with(async |place| {
        let len = place.len(file).await?.ok_or(Error::Invalid("there is no such file".into()))?;
        place.read(file, len).await
    })
}

/// Each snapshot's number and folder, finished or not, the newest first.
async fn folders(place: &Place) -> Result<Vec<(u64, String)>, Error> {
    let numbered = |name: String| {
        Some((name.split_once("-step-")?.0.parse().ok()?, format!("{CHECKPOINTS}/{name}")))
    };
    let mut folders: Vec<_> =
        place.folders(CHECKPOINTS).await?.into_iter().filter_map(numbered).collect();
    folders.sort_by(|a, b| b.cmp(a));
    Ok(folders)
}

/// Removes all but the first `keep` snapshots that look whole. A damaged one takes no good one's
/// place, and stays for as long as a good one as old would. Returns the annexes that the whole ones need.
async fn prune(
    place: &Place,
    folders: &[(u64, String)],
    mut keep: usize,
) -> Result<BTreeSet<String>, Error> {
    let mut needed = BTreeSet::new();
    for (_, folder) in folders {
        match if keep > 0 { inspect(place, folder).await } else { Ok(None) } {
            Ok(Some(manifest)) => {
                keep -= 1;
                needed.extend(manifest.annexes);
            }
            Ok(None) => {
                place.remove_file(&manifest_in(folder)).await?;
                place.remove_folder(folder).await?;
            }
            Err(Error::Damaged(_)) => {}
            Err(error) => return Err(error),
        }
    }
    Ok(needed)
}

/// Checks all that can be without reading the files. Nothing if the snapshot was never finished.
async fn inspect(place: &Place, folder: &str) -> Result<Option<Manifest>, Error> {
    let Some(len) = place.len(&manifest_in(folder)).await? else { return Ok(None) };
    let manifest =
        Manifest::decode(&place.read(&manifest_in(folder), len.min(MANIFEST_BYTES)).await?)?;
    place.check_lens(folder, manifest.files.iter().map(|(name, entry)| (&**name, entry))).await?;
    Ok(Some(manifest))
}

async fn read(
    place: &Place,
    folder: &str,
) -> Result<Option<(u64, BTreeMap<String, Bytes>)>, Error> {
    let Some(manifest) = inspect(place, folder).await? else { return Ok(None) };
    let reads = manifest.files.iter().map(|(name, entry)| {
        (entry.bytes, async move { place.read_checked(&format!("{folder}/{name}"), entry).await })
    });
    let contents = in_batches(reads).await?;
    Ok(Some((manifest.step, manifest.files.into_keys().zip(contents).collect())))
}

fn manifest_in(folder: &str) -> String {
    format!("{folder}/{}", manifest::NAME)
}
