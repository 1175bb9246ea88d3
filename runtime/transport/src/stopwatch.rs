//! The time that the process spends in collective calls.
//!
//! The kernel's coarse clock costs a few nanoseconds. A short call sees it tick only now and then,
//! which comes out right on average.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

static TOTAL: AtomicU64 = AtomicU64::new(0);
/// When the call under way began, or 0.
static SINCE: AtomicU64 = AtomicU64::new(0);

/// Counts the time until it is dropped.
pub struct Stopwatch(u64);

impl Stopwatch {
    #[inline]
    pub fn start() -> Self {
        let now = nanoseconds();
        SINCE.store(now, Relaxed);
        Self(now)
    }

    /// It includes the call under way, so that ranks which wait for a hung one show as waiting.
    pub fn total() -> Duration {
        let (ended, since) = (TOTAL.load(Relaxed), SINCE.load(Relaxed));
        Duration::from_nanos(ended + if since > 0 { nanoseconds() - since } else { 0 })
    }
}

impl Drop for Stopwatch {
    #[inline]
    fn drop(&mut self) {
        SINCE.store(0, Relaxed);
        if let lasted @ 1.. = nanoseconds() - self.0 {
            TOTAL.fetch_add(lasted, Relaxed);
        }
    }
}

#[inline]
fn nanoseconds() -> u64 {
    let now = clock_gettime(ClockId::MonotonicCoarse);
    now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
}
