use std::io::ErrorKind;
use std::path::PathBuf;

use async_trait::async_trait;

pub type StoreError = Box<dyn std::error::Error + Send + Sync>;

pub struct Stored {
    pub bytes: Vec<u8>,
    /// Changes with every write. Never 0.
    pub version: i64,
}

/// Holds one record for each job, by the job's UID.
#[async_trait]
pub trait Store: Send + Sync {
    async fn load(&self, uid: &str) -> Result<Option<Stored>, StoreError>;

    /// Writes `bytes` if the record is still at `version`, where 0 means absent. Returns the new
    /// version, or nothing if it was not.
    async fn swap(
        &self,
        uid: &str,
        version: i64,
        bytes: Vec<u8>,
    ) -> Result<Option<i64>, StoreError>;
}

/// A file for each job, in one folder. The folder is one process's own, so every swap succeeds.
pub struct FileStore(pub PathBuf);

impl FileStore {
    pub fn path(&self, uid: &str) -> PathBuf {
        self.0.join(format!("control-{uid}.json"))
    }
}

#[async_trait]
impl Store for FileStore {
    async fn load(&self, uid: &str) -> Result<Option<Stored>, StoreError> {
        match std::fs::read(self.path(uid)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            bytes => Ok(Some(Stored { bytes: bytes?, version: 1 })),
        }
    }

    async fn swap(&self, uid: &str, _: i64, bytes: Vec<u8>) -> Result<Option<i64>, StoreError> {
        let draft = self.path(uid).with_extension("new");
        std::fs::write(&draft, bytes)?;
        std::fs::rename(draft, self.path(uid))?;
        Ok(Some(1))
    }
}
