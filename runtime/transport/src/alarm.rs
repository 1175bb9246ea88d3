use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};

use crate::Error;
use crate::shm::Memory;

/// Ends a worker's wait from another thread, whether it sleeps on sockets or on shared memory.
pub struct Alarm {
    raised: AtomicBool,
    event: OwnedFd,
    memory: Arc<Memory>,
}

impl Alarm {
    pub fn new(memory: Arc<Memory>) -> io::Result<Self> {
        let event = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        Ok(Self { raised: AtomicBool::new(false), event, memory })
    }

    /// While it is raised, every wait fails with [`Error::Interrupted`].
    pub fn set(&self, raised: bool) {
        if self.raised.swap(raised, Ordering::SeqCst) != raised && raised {
            self.memory.ring();
            self.nudge();
        }
    }

    #[inline]
    pub(crate) fn check(&self) -> Result<(), Error> {
        if self.raised.load(Ordering::Acquire) { Err(Error::Interrupted) } else { Ok(()) }
    }

    /// Makes the current or next [`Self::sleep`] return.
    pub(crate) fn nudge(&self) {
        // The write fails only if the counter is full, and then the sleeper wakes anyway.
        let _ = rustix::io::write(&self.event, &1u64.to_ne_bytes());
    }

    /// Sleeps until a socket is ready, a nudge comes or `limit` passes. It may wake early.
    pub(crate) fn sleep<'a>(&'a self, mut sockets: Vec<PollFd<'a>>, limit: Duration) {
        sockets.push(PollFd::from_borrowed_fd(self.event.as_fd(), PollFlags::IN));
        let _ = poll(&mut sockets, Timespec::try_from(limit).ok().as_ref());
        if sockets.last().is_some_and(|event| !event.revents().is_empty()) {
            let _ = rustix::io::read(&self.event, &mut [0; 8]);
        }
    }
}
