//! An upload, kept until it is whole: in memory while there is room, and otherwise on disk.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom, Write};
use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::Mutex;
use shoal_core::env;

/// For all uploads together.
pub const MEMORY_BYTES: usize = 17 << 20;

/// Buffers that are free, since new pages cost as much as the work on them, and the bytes of those that are not.
static POOL: Mutex<(Vec<Vec<u8>>, usize)> = Mutex::new((Vec::new(), 0));

/// Files that are free, whose pages the system still has.
static FILES: Mutex<Vec<Arc<File>>> = Mutex::new(Vec::new());

pub enum Staged {
    Memory(Vec<u8>),
    /// With the upload's length, past which it may have an earlier one's bytes.
    Disk(Arc<File>, usize),
}

impl Staged {
    /// No more than `len` bytes may be written.
    pub fn with_room(len: usize) -> io::Result<Self> {
        let (free, taken) = &mut *POOL.lock();
        let reused = free.pop().filter(|it| (len..=len + len / 8).contains(&it.capacity()));
        if reused.is_none() {
            free.clear();
        }
        if reused.is_none() && len > MEMORY_BYTES.saturating_sub(*taken) {
            let folder =
                || env::read::<PathBuf>(env::SCRATCH).unwrap_or_else(|_| std::env::temp_dir());
            let mut file = FILES
                .lock()
                .pop()
                .map_or_else(|| tempfile::tempfile_in(folder()).map(Arc::new), Ok)?;
            return file.rewind().map(|()| Self::Disk(file, len));
        }
        let buffer = reused.unwrap_or_else(|| Vec::with_capacity(len + len / 64));
        *taken += buffer.capacity();
        Ok(Self::Memory(buffer))
    }

    pub fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        match self {
            Self::Memory(buffer) => buffer.write_all(bytes),
            Self::Disk(file, _) => file.write_all(bytes),
        }
    }

    pub fn read_from(&mut self, start: usize) -> io::Result<Box<dyn BufRead + '_>> {
        Ok(match self {
            Self::Memory(buffer) => Box::new(buffer.get(start..).unwrap_or_default()),
            Self::Disk(file, len) => {
                file.seek(SeekFrom::Start(start as u64))?;
                Box::new(BufReader::with_capacity(
                    128 << 10,
                    (&**file).take(len.saturating_sub(start) as u64),
                ))
            }
        })
    }

    pub fn rest(&mut self, start: usize) -> io::Result<Vec<u8>> {
        let mut rest = Vec::new();
        self.read_from(start)?.read_to_end(&mut rest).map(|_| rest)
    }
}

impl Drop for Staged {
    fn drop(&mut self) {
        match self {
            Self::Memory(buffer) => {
                let (free, taken) = &mut *POOL.lock();
                *taken -= buffer.capacity();
                buffer.clear();
                free.push(std::mem::take(buffer));
            }
            Self::Disk(file, _) => FILES.lock().push(file.clone()),
        }
    }
}
