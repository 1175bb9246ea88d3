//! How bytes travel between workers: [`shm`] within a pod, and [`tcp`] between pods.
//!
//! Both are driven by the calling thread, which spins briefly and then sleeps. Another thread can
//! end any wait through the worker's [`Alarm`]. [`tls`] holds all of Shoal's TLS, the control
//! plane's included.

mod alarm;
mod key;
pub mod shm;
mod stopwatch;
pub mod tcp;
pub mod tls;
pub mod waiting;

pub use alarm::{Alarm, Notice};
pub use key::{BadKey, Key, PublicKey};
pub use stopwatch::Stopwatch;

/// What a call is, in 16 bytes that every rank must agree on.
pub type Signature = [u64; 2];

/// Why a transfer stopped. Peers are numbered as the caller listed them.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the epoch is over")]
    Interrupted,
    #[error("the wait was cancelled")]
    Cancelled,
    #[error("nothing happened for {0:?}")]
    TimedOut(std::time::Duration),
    #[error("the link to peer {peer} failed: {source}")]
    Link { peer: usize, source: std::io::Error },
    #[error("peer {peer} is making another call")]
    Mismatch { peer: usize, theirs: Signature },
    #[error("peer {peer} has {sent} elements where {expected} are expected")]
    Lengths { peer: usize, sent: usize, expected: usize },
    /// A transfer between GPUs failed.
    #[error("{0}")]
    Device(String),
}

impl Error {
    /// The same error, with peers numbered from `first`.
    #[must_use]
    pub fn counting_from(mut self, first: usize) -> Self {
        if let Self::Link { peer, .. } | Self::Mismatch { peer, .. } | Self::Lengths { peer, .. } =
            &mut self
        {
            *peer += first;
        }
        self
    }
}

/// A number that nobody can guess.
pub fn random_u64() -> u64 {
    u64::from_ne_bytes(key::random())
}
