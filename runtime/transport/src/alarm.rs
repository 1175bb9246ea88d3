use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};

use crate::Error;
use crate::shm::Memory;
use crate::waiting::{self, NAP};

const EPOCH_OVER: u8 = 1;
const FAULT: u8 = 2;

/// Ends a group's waits from another thread, whether they sleep on sockets or on shared memory.
/// While it is raised, every wait fails with [`Error::Interrupted`].
pub struct Alarm {
    raised: AtomicU8,
    notice: Mutex<Option<Notice>>,
    timeout: Mutex<Option<Duration>>,
    event: OwnedFd,
    memory: Arc<Memory>,
}

/// Why a group cannot go on, in the words of the rank that found out.
#[derive(Clone, Debug)]
pub struct Notice {
    /// The ranks made different calls. Otherwise one was lost.
    pub is_mismatch: bool,
    pub text: String,
    /// It arose in this process, and the other ranks have yet to hear it.
    pub is_news: bool,
}

impl Alarm {
    pub fn new(memory: Arc<Memory>) -> io::Result<Self> {
        let event = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        Ok(Self {
            raised: AtomicU8::new(0),
            notice: Mutex::default(),
            timeout: Mutex::default(),
            event,
            memory,
        })
    }

    pub fn memory(&self) -> &Memory {
        &self.memory
    }

    /// The control plane's word on whether the epoch is over.
    pub fn set(&self, is_over: bool) {
        self.switch(EPOCH_OVER, is_over);
    }

    /// A rank's word that the group has failed. The first stands until [`Self::forget_notice`].
    pub fn give_notice(&self, notice: Notice) {
        self.notice.lock().get_or_insert(notice);
        self.switch(FAULT, true);
    }

    pub fn notice(&self) -> Option<Notice> {
        self.notice.lock().clone()
    }

    pub fn forget_notice(&self) {
        *self.notice.lock() = None;
        self.switch(FAULT, false);
    }

    /// How long a wait may last with no progress. Returns the limit that it replaces.
    pub fn set_timeout(&self, timeout: Option<Duration>) -> Option<Duration> {
        std::mem::replace(&mut self.timeout.lock(), timeout)
    }

    fn switch(&self, bit: u8, on: bool) {
        if !on {
            self.raised.fetch_and(!bit, Ordering::SeqCst);
        } else if self.raised.fetch_or(bit, Ordering::SeqCst) == 0 {
            self.memory.ring();
            self.nudge();
        }
    }

    #[inline]
    pub fn check(&self) -> Result<(), Error> {
        if self.raised.load(Ordering::Acquire) == 0 { Ok(()) } else { Err(Error::Interrupted) }
    }

    pub fn await_raising(&self, limit: Duration) {
        let start = Instant::now();
        while self.check().is_ok() && start.elapsed() < limit {
            std::thread::sleep(Duration::from_micros(200));
        }
    }

    /// To be called before each nap of a wait that has lasted for `waited`.
    pub fn check_wait(&self, waited: Duration) -> Result<(), Error> {
        self.check()?;
        if waited >= NAP && !waiting::may_go_on() {
            return Err(Error::Cancelled);
        }
        self.timeout
            .lock()
            .filter(|&timeout| waited >= timeout)
            .map_or(Ok(()), |limit| Err(Error::TimedOut(limit)))
    }

    /// Makes the current or next [`Self::nap`] return.
    pub(crate) fn nudge(&self) {
        // The write fails only if the counter is full, and then the sleeper wakes anyway.
        let _ = rustix::io::write(&self.event, &1u64.to_ne_bytes());
    }

    /// Sleeps until a socket is ready, a nudge comes or a nap has passed.
    pub(crate) fn nap<'a>(&'a self, mut sockets: Vec<PollFd<'a>>) {
        sockets.push(PollFd::from_borrowed_fd(self.event.as_fd(), PollFlags::IN));
        let _ = poll(&mut sockets, Timespec::try_from(NAP).ok().as_ref());
        if sockets.last().is_some_and(|event| !event.revents().is_empty()) {
            let _ = rustix::io::read(&self.event, &mut [0; 8]);
        }
    }
}
