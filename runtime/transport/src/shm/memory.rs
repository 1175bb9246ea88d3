use std::collections::BTreeMap;
use std::fs::{File, OpenOptions};
use std::io;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use memmap2::{MmapOptions, MmapRaw};
use parking_lot::Mutex;
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::thread::futex;
use shoal_core::{MemoryAddress, WorkerId};

use super::buffer::Extent;

/// The most that a worker can post for one meeting.
pub const STAGE_BYTES: usize = 64 << 10;

/// A worker's own shared memory.
pub struct Memory {
    pub(super) region: Region,
    pub(super) heap: Mutex<Heap>,
}

pub(super) struct Heap {
    /// Offsets are never used twice, so a peer's old mapping cannot reach a newer buffer.
    pub end: u64,
    /// Live buffers, by address.
    pub buffers: BTreeMap<usize, Extent>,
}

impl Memory {
    pub fn new(owner: WorkerId) -> io::Result<Arc<Self>> {
        let file = File::from(memfd_create("shoal", MemfdFlags::CLOEXEC)?);
        let end = size_of::<Mailbox>().next_multiple_of(rustix::param::page_size()) as u64;
        file.set_len(end)?;
        let region = Region::map(file)?;
        region.mailbox().owner.store(owner.0, Ordering::Release);
        Ok(Arc::new(Self { region, heap: Mutex::new(Heap { end, buffers: BTreeMap::new() }) }))
    }

    pub fn address(&self, host: u64) -> MemoryAddress {
        MemoryAddress { host, pid: std::process::id(), fd: self.region.file.as_raw_fd() as u32 }
    }

    pub(crate) fn ring(&self) {
        self.region.mailbox().ring();
    }
}

/// A worker's memfd, with its mailbox mapped.
pub(super) struct Region {
    pub file: File,
    mapping: MmapRaw,
    /// Its owner's descriptor, under `/proc`.
    path: String,
}

impl Region {
    pub fn open(owner: WorkerId, MemoryAddress { pid, fd, .. }: MemoryAddress) -> io::Result<Self> {
        let gone = || io::Error::other("its process is gone");
        let path = format!("/proc/{pid}/fd/{fd}");
        // The numbers may have passed to another process and file, which must stay untouched.
        if !is_shoals(&path) {
            return Err(gone());
        }
        let region = Self {
            path: path.clone(),
            ..Self::map(OpenOptions::new().read(true).write(true).open(path)?)?
        };
        let is_theirs = region.mailbox().owner.load(Ordering::Acquire) == owner.0;
        is_theirs.then_some(region).ok_or_else(gone)
    }

    /// False once the owner has died.
    pub fn is_held(&self) -> bool {
        is_shoals(&self.path)
    }

    fn map(file: File) -> io::Result<Self> {
        let mapping = map_range(&file, 0, size_of::<Mailbox>() as u64)?;
        Ok(Self { file, mapping, path: String::new() })
    }

    #[inline]
    pub fn mailbox(&self) -> &Mailbox {
        // SAFETY: the mapping is page-aligned, as large as a mailbox and lives as long as `self`.
        // Every field is atomic or in a cell, and valid whatever its bytes.
        unsafe { &*self.mapping.as_ptr().cast() }
    }
}

fn is_shoals(descriptor: &str) -> bool {
    std::fs::read_link(descriptor)
        .is_ok_and(|file| file.to_string_lossy().starts_with("/memfd:shoal"))
}

/// Maps part of a file, which must exist: touching a page past its end would be fatal.
pub(super) fn map_range(file: &File, offset: u64, len: u64) -> io::Result<MmapRaw> {
    if offset.saturating_add(len) > file.metadata()?.len() {
        return Err(io::Error::other("it named memory that it does not have"));
    }
    MmapOptions::new().offset(offset).len(len as usize).map_raw(file)
}

/// Only its owner writes a mailbox, the bell aside.
#[repr(C)]
pub(super) struct Mailbox {
    owner: AtomicU64,
    /// The epoch that the slots and buffers belong to, with a mark once the owner has left it.
    pub epoch: AtomicU64,
    /// Where that epoch's cells begin in the memfd.
    pub cells: AtomicU64,
    pub bell: AtomicU32,
    pub asleep: AtomicU32,
    /// A robust futex, which one of the owner's threads holds.
    pub life: AtomicU32,
    /// Meetings alternate between the two, so one is filled while peers still read the other.
    pub slots: [Slot; 2],
}

/// A small payload shares a cache line with the stamp that announces it.
#[repr(C, align(4096))]
pub(super) struct Slot {
    pub stamp: AtomicU64,
    pub signature: [AtomicU64; 2],
    pub payload: std::cell::UnsafeCell<[u8; INLINE_BYTES + STAGE_BYTES]>,
}

pub(super) const INLINE_BYTES: usize = 40;

impl Mailbox {
    pub fn ring(&self) {
        self.bell.fetch_add(1, Ordering::SeqCst);
        let _ = futex::wake(&self.bell, futex::Flags::empty(), 1);
    }
}
