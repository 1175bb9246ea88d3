use std::io;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use memmap2::MmapRaw;
use rustix::fs::{FallocateFlags, fallocate};
use rustix::mm::{MapFlags, ProtFlags, mmap};

use super::memory::{Heap, Memory, map_range};

/// A zeroed array that the other workers of the pod can reach, so that a collective on it needs
/// no copy.
pub struct SharedBuffer<T> {
    memory: Arc<Memory>,
    mapping: MmapRaw,
    len: usize,
    element: PhantomData<T>,
}

/// A buffer's pages within its owner's memfd.
#[derive(Clone, Copy, Debug, Default, Eq, Hash, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Extent {
    pub offset: u64,
    pub len: u64,
}

/// Where a slice lies in its owner's shared memory. The default is nowhere.
#[derive(Clone, Copy, Debug, Default, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct Place {
    pub(super) extent: Extent,
    pub(super) start: u64,
}

impl Place {
    pub fn is_shared(&self) -> bool {
        self.extent.len > 0
    }
}

impl Memory {
    pub fn allocate<T: Pod>(self: &Arc<Self>, len: usize) -> io::Result<SharedBuffer<T>> {
        let bytes = (len.checked_mul(size_of::<T>()))
            .and_then(|bytes| bytes.max(1).checked_next_multiple_of(rustix::param::page_size()))
            .ok_or(io::ErrorKind::OutOfMemory)?;
        let mut heap = self.heap.lock();
        let extent = self.grow(&mut heap, bytes as u64)?;
        let mapping = map_range(&self.region.file, extent.offset, extent.len)?;
        heap.buffers.insert(mapping.as_ptr().addr(), extent);
        Ok(SharedBuffer { memory: self.clone(), mapping, len, element: PhantomData })
    }

    pub fn place_of(&self, data: &[u8]) -> Place {
        self.heap.lock().find(data).map(|(_, place)| place).unwrap_or_default()
    }

    /// Moves the buffer that holds `data` to new pages at the same address, so that a peer still
    /// at work on an abandoned call can no longer write to it. `data` itself becomes zeros.
    pub fn revoke(&self, data: &mut [u8]) -> io::Result<()> {
        let mut heap = self.heap.lock();
        let Some((address, Place { extent: old, start })) = heap.find(data) else { return Ok(()) };
        let new = self.grow(&mut heap, old.len)?;
        let file = &self.region.file;
        let mut block = vec![0; 1 << 20];
        for kept in [0..start, start + data.len() as u64..old.len] {
            for at in kept.clone().step_by(block.len()) {
                let block = &mut block[..(kept.end - at).min(1 << 20) as usize];
                file.read_exact_at(block, old.offset + at)?;
                file.write_all_at(block, new.offset + at)?;
            }
        }
        let (at, access) =
            (data.as_mut_ptr().with_addr(address), ProtFlags::READ | ProtFlags::WRITE);
        let flags = MapFlags::SHARED | MapFlags::FIXED;
        // SAFETY: this replaces exactly the mapping of a live buffer, which the lock keeps alive,
        // with equal bytes everywhere but in `data`, which the caller lent to be changed.
        unsafe { mmap(at.cast(), new.len as usize, access, flags, file, new.offset)? };
        heap.buffers.insert(address, new);
        self.release(old);
        Ok(())
    }

    fn grow(&self, heap: &mut Heap, len: u64) -> io::Result<Extent> {
        let offset = heap.end;
        let end = offset.checked_add(len).ok_or(io::ErrorKind::OutOfMemory)?;
        self.region.file.set_len(end)?;
        heap.end = end;
        Ok(Extent { offset, len })
    }

    fn release(&self, Extent { offset, len }: Extent) {
        let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        // If this fails, the pages are only held until the process ends.
        let _ = fallocate(&self.region.file, hole, offset, len);
    }
}

impl Heap {
    /// The address of the buffer that holds `data`, and the place of `data` within it.
    fn find(&self, data: &[u8]) -> Option<(usize, Place)> {
        let at = data.as_ptr().addr();
        let (&address, &extent) = self.buffers.range(..=at).next_back()?;
        let start = (at - address) as u64;
        (start + data.len() as u64 <= extent.len).then_some((address, Place { extent, start }))
    }
}

impl<T: Pod> Deref for SharedBuffer<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the mapping is page-aligned and holds `len` elements, valid whatever their bytes.
        // Peers write to it only within a call that borrows it mutably.
        unsafe { std::slice::from_raw_parts(self.mapping.as_ptr().cast(), self.len) }
    }
}

impl<T: Pod> DerefMut for SharedBuffer<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as for `deref`, and `&mut self` makes this the only borrow.
        unsafe { std::slice::from_raw_parts_mut(self.mapping.as_mut_ptr().cast(), self.len) }
    }
}

impl<T> SharedBuffer<T> {
    /// Lets go of the buffer, but keeps its contents for as long as any process has the memfd.
    pub(super) fn leave_to_peers(self) {
        self.memory.heap.lock().buffers.remove(&self.mapping.as_ptr().addr());
    }
}

impl<T> Drop for SharedBuffer<T> {
    fn drop(&mut self) {
        if let Some(extent) = self.memory.heap.lock().buffers.remove(&self.mapping.as_ptr().addr())
        {
            self.memory.release(extent);
        }
    }
}
