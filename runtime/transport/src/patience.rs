//! How long to wait awake. Sleeping and waking cost tens of microseconds, far more than a small
//! collective, but a rank that waits must not keep a core from one that works.

use std::time::{Duration, Instant};

/// After this long without progress, a waiter sleeps.
const AWAKE: Duration = Duration::from_micros(300);

pub(crate) struct Patience {
    spins: u32,
    since: Option<Instant>,
}

impl Patience {
    /// The waiter keeps its core for `spins` tries, and then offers it between tries.
    #[inline]
    pub fn new(spins: u32) -> Self {
        Self { spins, since: None }
    }

    /// Pauses before the next try. False means that it is time to sleep instead.
    #[inline]
    pub fn pause(&mut self) -> bool {
        if self.spins > 0 {
            self.spins -= 1;
            std::hint::spin_loop();
            return true;
        }
        std::thread::yield_now();
        self.since.get_or_insert_with(Instant::now).elapsed() < AWAKE
    }
}
