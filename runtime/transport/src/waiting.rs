//! How a thread waits. Sleeping and waking cost tens of microseconds, far more than a small
//! collective, but a rank that waits must not keep a core from one that works. So it spins briefly,
//! then offers its core, and then sleeps in naps, between which it can be cancelled.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// After this long without progress, a waiter sleeps.
const AWAKE: Duration = Duration::from_micros(300);
pub const NAP: Duration = Duration::from_millis(50);

static IS_CANCELLED: OnceLock<fn() -> bool> = OnceLock::new();
static ACTIVITY: AtomicU64 = AtomicU64::new(0);

/// Has every waiting thread of the process call `is_cancelled` between naps. Python answers Ctrl-C
/// this way.
pub fn cancel_when(is_cancelled: fn() -> bool) {
    let _ = IS_CANCELLED.set(is_cancelled);
}

/// To be called between naps. False if the wait is to be given up.
#[must_use]
pub fn may_go_on() -> bool {
    note_activity();
    !IS_CANCELLED.get().is_some_and(|is_cancelled| is_cancelled())
}

/// Changes whenever the process makes one of Shoal's calls, or waits in one.
pub fn activity() -> u64 {
    ACTIVITY.load(Relaxed)
}

#[inline]
pub fn note_activity() {
    // Two threads may count as one, which still shows as a change.
    ACTIVITY.store(activity() + 1, Relaxed);
}

pub struct Patience {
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
        self.waited() < AWAKE
    }

    pub fn waited(&mut self) -> Duration {
        self.since.get_or_insert_with(Instant::now).elapsed()
    }
}
