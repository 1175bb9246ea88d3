//! A folder on a volume or in S3, and moving large files to and from it.

use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::PathBuf;

use bytes::Bytes;
use futures::future::join_all;
use futures::{StreamExt, TryStreamExt, stream};
use object_store::aws::AmazonS3Builder;
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::{GetResultPayload, ObjectStore, ObjectStoreExt, WriteMultipart};
use shoal_core::env::S3Settings;

use crate::{Entry, Error, Pages, s3};

/// S3 takes parts of 5 MiB to 5 GiB, and at most 10,000 of them.
const PART_BYTES: usize = 16 << 20;
const PARTS: usize = 10_000;
const PARTS_AT_ONCE: usize = 4;
const FILES_AT_ONCE: usize = 32;

pub struct Place {
    store: Box<dyn ObjectStore>,
    prefix: Path,
    folder: Option<PathBuf>,
}

impl Place {
    pub fn open(uri: &str, s3: &S3Settings) -> Result<Self, Error> {
        let invalid = |why: &dyn std::fmt::Display| Error::Invalid(format!("{uri}: {why}"));
        let Some(rest) = uri.strip_prefix("s3://") else {
            let path = uri.strip_prefix("file://").unwrap_or(uri);
            if path.contains("://") {
                return Err(invalid(&"storage is a path, or s3://BUCKET/PREFIX"));
            }
            let folder = std::fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
            let prefix = Path::from_absolute_path(&folder).map_err(|error| invalid(&error))?;
            let store = Box::new(LocalFileSystem::new().with_fsync(true));
            return Ok(Self { store, prefix, folder: Some(folder) });
        };
        let (bucket, prefix) = rest.split_once('/').unwrap_or((rest, ""));
        let store = s3::open(AmazonS3Builder::from_env(), bucket, s3);
        let store = store.map_err(|error| invalid(&error))?;
        let prefix = Path::parse(prefix).map_err(|error| invalid(&error))?;
        Ok(Self { store: Box::new(store), prefix, folder: None })
    }

    /// The names of the folders in `folder`.
    pub async fn folders(&self, folder: &str) -> Result<Vec<String>, Error> {
        let listing = self.store.list_with_delimiter(Some(&self.path(folder))).await?;
        Ok(listing.common_prefixes.iter().filter_map(Path::filename).map(Into::into).collect())
    }

    /// Nothing if there is no such file.
    pub async fn len(&self, file: &str) -> Result<Option<u64>, Error> {
        match self.store.head(&self.path(file)).await {
            Err(object_store::Error::NotFound { .. }) => Ok(None),
            found => Ok(Some(found?.size)),
        }
    }

    /// Checks the lengths of `files`, which are in `folder`.
    pub async fn check_lens<'a>(
        &self,
        folder: &str,
        files: impl IntoIterator<Item = (&'a str, &'a Entry)>,
    ) -> Result<(), Error> {
        let check = async |name, entry| self.check_len(&format!("{folder}/{name}"), entry).await;
        in_batches(files.into_iter().map(|(name, entry)| (0, check(name, entry)))).await.map(drop)
    }

    async fn check_len(&self, file: &str, Entry { bytes, .. }: &Entry) -> Result<(), Error> {
        match self.len(file).await? {
            None => Err(damaged(file, "is missing")),
            Some(len) if len != *bytes => {
                Err(damaged(file, &format!("has {len} bytes, not {bytes}")))
            }
            Some(_) => Ok(()),
        }
    }

    pub async fn read_checked(&self, file: &str, entry: &Entry) -> Result<Bytes, Error> {
        let bytes = self.read(file, entry.bytes).await?;
        (Entry::of(&bytes) == *entry)
            .then_some(bytes)
            .ok_or_else(|| damaged(file, "does not match its checksum"))
    }

    /// Lets pods of other users write in `folder`.
    pub fn open_to_all(&self, folder: &str) -> Result<(), Error> {
        if let Some(path) = self.folder.as_ref().map(|root| root.join(folder)) {
            std::fs::create_dir_all(&path)?;
            // Some volumes have fixed modes, and then everyone can write already.
            let _ = std::fs::set_permissions(path, PermissionsExt::from_mode(0o777));
        }
        Ok(())
    }

    pub async fn read(&self, file: &str, len: u64) -> Result<Bytes, Error> {
        let (path, mut pages) = (&self.path(file), Pages::new(len)?);
        // A volume's large file goes straight into the pages.
        if self.folder.is_some()
            && len > PART_BYTES as u64
            && let GetResultPayload::File(open, _) = self.store.get(path).await?.payload
        {
            pages.fill(len as usize, |start, share| open.read_exact_at(share, start as u64))?;
            return Ok(pages.freeze());
        }
        let parts = pages.bytes().chunks_mut(PART_BYTES).zip((0..).step_by(PART_BYTES));
        let read = async |(part, start): (&mut [u8], u64)| {
            let bytes = self.store.get_range(path, start..start + part.len() as u64).await?;
            let whole = (bytes.len() == part.len()).then(|| part.copy_from_slice(&bytes));
            whole.ok_or_else(|| Error::Unreachable(format!("{file} changed while it was read")))
        };
        stream::iter(parts).map(read).buffer_unordered(PARTS_AT_ONCE).try_collect::<()>().await?;
        Ok(pages.freeze())
    }

    /// The file appears whole, or not at all.
    pub async fn write(&self, file: &str, mut bytes: Bytes) -> Result<(), Error> {
        let (path, part) = (self.path(file), PART_BYTES.max(bytes.len().div_ceil(PARTS)));
        if bytes.len() <= part {
            return Ok(self.store.put(&path, bytes.into()).await.map(drop)?);
        }
        let mut upload =
            WriteMultipart::new_with_chunk_size(self.store.put_multipart(&path).await?, part);
        while !bytes.is_empty() {
            if let Err(error) = upload.wait_for_capacity(PARTS_AT_ONCE).await {
                let _ = upload.abort().await;
                return Err(error.into());
            }
            upload.put(bytes.split_to(part.min(bytes.len())));
        }
        Ok(upload.finish().await.map(drop)?)
    }

    pub async fn remove_file(&self, file: &str) -> Result<(), Error> {
        match self.store.delete(&self.path(file)).await {
            Err(object_store::Error::NotFound { .. }) => Ok(()),
            removed => Ok(removed?),
        }
    }

    pub async fn remove_folder(&self, folder: &str) -> Result<(), Error> {
        // A listing would not show the half-written files of a writer that was killed.
        if let Some(root) = &self.folder {
            return Ok(std::fs::remove_dir_all(root.join(folder))?);
        }
        let files = self.store.list(Some(&self.path(folder))).map_ok(|file| file.location);
        Ok(self.store.delete_stream(files.boxed()).map_ok(drop).try_collect().await?)
    }

    fn path(&self, relative: &str) -> Path {
        // `from` escapes such characters as `[` and `é`, so it is only for names like `..`.
        let relative = Path::parse(relative).unwrap_or_else(|_| Path::from(relative));
        self.prefix.parts().chain(relative.parts()).collect()
    }
}

/// Runs tasks that each move so many bytes. Small ones go together, since in S3 each costs a round
/// trip. None is dropped half done, which would leave its upload behind.
pub async fn in_batches<T>(
    tasks: impl IntoIterator<Item = (u64, impl Future<Output = Result<T, Error>>)>,
) -> Result<Vec<T>, Error> {
    let (mut tasks, mut results) = (tasks.into_iter().peekable(), Vec::new());
    while let Some((mut bytes, first)) = tasks.next() {
        let mut fits = |(len, _): &(u64, _)| {
            bytes = bytes.saturating_add(*len);
            bytes <= (PART_BYTES * PARTS_AT_ONCE) as u64
        };
        let more = std::iter::from_fn(|| tasks.next_if(&mut fits)).map(|(_, task)| task);
        for result in join_all(std::iter::once(first).chain(more).take(FILES_AT_ONCE)).await {
            results.push(result?);
        }
    }
    Ok(results)
}

fn damaged(file: &str, how: &str) -> Error {
    Error::Damaged(format!("{} {how}", file.rsplit('/').next().unwrap_or(file)))
}
