//! A step's large buffers. They are used again, since new pages cost more than the work on them.

use std::collections::VecDeque;
use std::io;

use bytemuck::{Pod, Zeroable};
use memmap2::{Advice, MmapMut};
use parking_lot::Mutex;
use shoal_storage::Bytes;

const LARGE_BYTES: usize = 128 << 10;

/// Those that are free, the oldest first, and the most that they may come to.
static SPARE: Mutex<(VecDeque<MmapMut>, usize)> = Mutex::new((VecDeque::new(), 512 << 20));

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct Line([u8; 64]);

/// Memory that starts on a cache line, and holds anything at first.
pub struct Buffer {
    small: Vec<Line>,
    large: Option<MmapMut>,
    len: usize,
}

impl Buffer {
    /// Fails if a peer's bytes ask for more than there is.
    pub(crate) fn try_new(len: usize) -> io::Result<Self> {
        if len < LARGE_BYTES {
            return Ok(Self { small: vec![Line::zeroed(); len.div_ceil(64)], large: None, len });
        }
        let spare = &mut SPARE.lock().0;
        let fits = spare.iter().rposition(|pages| (len..len + len / 2).contains(&pages.len()));
        let large =
            fits.and_then(|at| spare.remove(at)).map_or_else(|| pages(len + len / 8), Ok)?;
        Ok(Self { small: Vec::new(), large: Some(large), len })
    }

    pub(crate) fn of<T>(count: usize) -> Self {
        let layout = std::alloc::Layout::array::<T>(count).expect("it fits in memory");
        Self::try_new(layout.size()).unwrap_or_else(|_| std::alloc::handle_alloc_error(layout))
    }

    pub(crate) fn spare_at_most(bytes: usize) {
        SPARE.lock().1 = bytes;
    }

    pub fn floats(&self) -> &[f32] {
        view(self.as_ref())
    }

    pub fn view_mut<T: Pod>(&mut self) -> &mut [T] {
        let all = self.large.as_deref_mut().unwrap_or(bytemuck::cast_slice_mut(&mut self.small));
        bytemuck::cast_slice_mut(&mut all[..self.len])
    }

    pub(crate) fn freeze(self) -> Bytes {
        Bytes::from_owner(self)
    }

    pub(crate) fn copy_of<T: Pod>(values: &[T]) -> Bytes {
        let mut copy = Self::of::<T>(values.len());
        copy.view_mut().copy_from_slice(values);
        copy.freeze()
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        &self.large.as_deref().unwrap_or(bytemuck::cast_slice(&self.small))[..self.len]
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        let Some(pages) = self.large.take() else { return };
        let (spare, most) = &mut *SPARE.lock();
        spare.push_back(pages);
        while spare.iter().map(|pages| pages.len()).sum::<usize>() > *most {
            spare.pop_front();
        }
    }
}

/// Rows are read at random, so huge pages save a miss for each.
pub(crate) fn pages(len: usize) -> io::Result<MmapMut> {
    let pages = MmapMut::map_anon(len)?;
    let _ = pages.advise(Advice::HugePage);
    Ok(pages)
}

/// Empty if the bytes are not whole, aligned `T`s.
pub(crate) fn view<T: Pod>(bytes: &[u8]) -> &[T] {
    bytemuck::try_cast_slice(bytes).unwrap_or_default()
}
