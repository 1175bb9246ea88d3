//! Large buffers. Most of the time to fill one goes into page faults, so these use huge pages.

use std::io;

use bytes::Bytes;
use memmap2::{Advice, MmapMut};

/// Less than this is not worth a thread.
const BYTES_PER_THREAD: usize = 16 << 20;
const THREADS: usize = 8;

/// Zeroed memory, which goes back to the system when it is dropped.
pub struct Pages(MmapMut);

impl Pages {
    pub fn new(len: u64) -> io::Result<Self> {
        let pages = MmapMut::map_anon(len.try_into().map_err(io::Error::other)?)?;
        let _ = pages.advise(Advice::HugePage);
        Ok(Self(pages))
    }

    /// Takes the page faults now, so that whoever fills the pages does not.
    pub fn populate(&mut self) {
        self.0.iter_mut().step_by(4096).for_each(|byte| *byte = std::hint::black_box(0));
    }

    pub fn bytes(&mut self) -> &mut [u8] {
        &mut self.0
    }

    /// Shares the first `len` bytes out among threads. `each` gets a share's offset, and the share.
    pub(crate) fn fill(
        &mut self,
        len: usize,
        each: impl Fn(usize, &mut [u8]) -> io::Result<()> + Sync,
    ) -> io::Result<()> {
        let cores = std::thread::available_parallelism().map_or(1, usize::from).min(THREADS);
        let share = len.div_ceil(cores).max(BYTES_PER_THREAD);
        let fill = |(index, into)| each(index * share, into);
        std::thread::scope(|scope| {
            let mut shares = self.0[..len].chunks_mut(share).enumerate();
            let own = shares.next();
            let others = Vec::from_iter(shares.map(|share| scope.spawn(move || fill(share))));
            own.map_or(Ok(()), fill)?;
            others.into_iter().try_for_each(|other| other.join().expect("it does not panic"))
        })
    }

    pub fn freeze(self) -> Bytes {
        Bytes::from_owner(self.0)
    }
}

/// The same memory, as bytes.
pub fn bytes_of<T: bytemuck::Pod + Send>(values: Vec<T>) -> Bytes {
    struct Owner<T>(Vec<T>);
    impl<T: bytemuck::Pod> AsRef<[u8]> for Owner<T> {
        fn as_ref(&self) -> &[u8] {
            bytemuck::cast_slice(&self.0)
        }
    }
    Bytes::from_owner(Owner(values))
}

/// For a server. With a heap for each thread, what one has freed is of no use to the next.
pub fn share_one_heap() {
    // SAFETY: it takes two integers, and may be called at any time.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1)
    };
}

/// A copy of `parts`, one after another, in `room` if that is large enough.
pub fn joined(parts: &[Bytes], room: Option<Pages>) -> io::Result<Bytes> {
    let len: usize = parts.iter().map(Bytes::len).sum();
    let mut pages =
        room.filter(|room| room.0.len() >= len).map_or_else(|| Pages::new(len as u64), Ok)?;
    pages.fill(len, |mut skip, mut into| {
        for part in parts {
            let skipped = part.len().min(skip);
            let part = &part[skipped..];
            let count = part.len().min(into.len());
            into.split_off_mut(..count).expect("it fits").copy_from_slice(&part[..count]);
            skip -= skipped;
        }
        Ok(())
    })?;
    Ok(pages.freeze().slice(..len))
}

#[test]
fn parts_are_joined_across_the_threads_shares() {
    let part = |len: usize| (0..len).map(|at| (at % 251) as u8).collect::<Bytes>();
    let parts = [5, 0, BYTES_PER_THREAD - 9, 7, BYTES_PER_THREAD, 3].map(part);
    assert!(joined(&parts, Pages::new(50 << 20).ok()).unwrap() == parts.concat());
    assert!(joined(&[], None).unwrap().is_empty());
}
