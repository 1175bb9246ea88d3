//! A job's share of the control plane. Past it, the job's own requests wait, and no other's.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::Semaphore;

use crate::Roster;

/// A request counts once, and once more for each so many bytes. A process usually causes two a second.
const BYTES: usize = 4 << 10;
const REQUESTS_A_SECOND: Share = Share { job: 500, process: 20 };
/// A dead node's connections linger until they are found out.
const CONNECTIONS: Share = Share { job: 64, process: 4 };
const BURST: Duration = Duration::from_secs(5);

struct Share {
    job: u32,
    process: u32,
}

pub(crate) struct Allowance {
    processes: AtomicU32,
    /// When the requests so far will have been paid for.
    paid: Mutex<Instant>,
    connections: Arc<()>,
    /// Turns to send a long one, which bounds the memory that the job can take.
    pub long_messages: Semaphore,
}

impl Allowance {
    pub fn new() -> Self {
        Self {
            processes: 0.into(),
            paid: Instant::now().into(),
            connections: Arc::default(),
            long_messages: Semaphore::new(4),
        }
    }

    pub fn fit(&self, roster: &Roster) {
        self.processes.store(roster.pods.len() as u32 * roster.processes, Relaxed);
    }

    pub async fn spend(&self, bytes: usize) {
        let wait = self.charge(Instant::now(), bytes);
        if !wait.is_zero() {
            tokio::time::sleep(wait).await;
        }
    }

    fn charge(&self, now: Instant, bytes: usize) -> Duration {
        let mut paid = self.paid.lock();
        *paid = now.max(*paid)
            + Duration::from_secs((1 + bytes / BYTES) as u64) / self.of(&REQUESTS_A_SECOND);
        paid.saturating_duration_since(now + BURST)
    }

    /// To be kept for as long as the connection is.
    pub fn connect(&self) -> Option<Arc<()>> {
        let is_free = Arc::strong_count(&self.connections) <= self.of(&CONNECTIONS) as usize;
        is_free.then(|| self.connections.clone())
    }

    fn of(&self, share: &Share) -> u32 {
        share.job + share.process * self.processes.load(Relaxed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_waits_after_its_burst_and_large_requests_count_for_more() {
        let (allowance, now) = (Allowance::new(), Instant::now());
        assert!((0..2500).all(|_| allowance.charge(now, 100).is_zero()));
        assert_eq!(allowance.charge(now, 499 * BYTES), Duration::from_secs(1));
        assert!(allowance.charge(now + 2 * BURST, 100).is_zero());
    }

    #[test]
    fn a_connection_past_the_limit_is_refused_until_another_ends() {
        let allowance = Allowance::new();
        let mut held: Vec<_> = (0..99).map_while(|_| allowance.connect()).collect();
        assert_eq!(held.len(), 64);
        held.pop();
        assert!(allowance.connect().is_some());
    }
}
