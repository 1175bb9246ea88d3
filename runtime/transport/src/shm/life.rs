//! Word of a worker's death, straight from the kernel.
//!
//! A killed process frees its memory before its sockets close, which takes PyTorch up to 100 ms.
//! The kernel marks a dying thread's robust futexes before any of that, and wakes their waiters.

use std::io;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use rustix::thread::futex::{self, OWNER_DIED, WAITERS};
use shoal_core::{MemoryAddress, WorkerId};

use super::memory::{Memory, Region};
use crate::waiting::NAP;

/// The kernel's `robust_list_head`, and then its one entry.
#[repr(C)]
struct RobustList {
    first: AtomicUsize,
    futex_offset: AtomicUsize,
    pending: usize,
    entry: AtomicUsize,
}

impl Memory {
    /// Runs `work`, and has [`await_death`] return if the process dies meanwhile. The thread must
    /// end afterwards, and use no robust mutex: this replaces the C library's list for it.
    pub fn while_watched<T>(&self, work: impl FnOnce() -> T) -> T {
        let word = &self.region.mailbox().life;
        let zero = || AtomicUsize::new(0);
        let list = RobustList { first: zero(), futex_offset: zero(), pending: 0, entry: zero() };
        // The kernel reads it as the thread exits.
        let list: &RobustList = Box::leak(Box::new(list));
        let (head, entry) = (list.first.as_ptr().addr(), list.entry.as_ptr().addr());
        list.entry.store(head, SeqCst);
        list.futex_offset.store(word.as_ptr().addr().wrapping_sub(entry), SeqCst);
        list.first.store(entry, SeqCst);
        word.store(rustix::thread::gettid().as_raw_pid() as u32 | WAITERS, SeqCst);
        // SAFETY: the list lives for ever, and leads to the word only while `self` is borrowed. If
        // the call is forbidden, the death is found when the sockets close.
        unsafe { libc::syscall(libc::SYS_set_robust_list, list, 3 * size_of::<usize>()) };
        let result = work();
        list.first.store(head, SeqCst);
        result
    }
}

/// Blocks until the worker dies, which gives true, or until `is_wanted` no longer holds.
pub fn await_death(
    worker: WorkerId,
    address: MemoryAddress,
    is_wanted: impl Fn() -> bool,
) -> io::Result<bool> {
    let region = Region::open(worker, address)?;
    let word = &region.mailbox().life;
    while is_wanted() {
        let seen = word.load(SeqCst);
        if seen & OWNER_DIED != 0 {
            return Ok(true);
        }
        let _ = futex::wait(word, futex::Flags::empty(), seen, (20 * NAP).try_into().ok().as_ref());
    }
    Ok(false)
}
