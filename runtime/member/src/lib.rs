//! Taking part in a job.
//!
//! ```text
//! control plane ◀─ gRPC over TLS ─▶ agent ◀─ Unix socket ─▶ worker
//!                      [uplink]              [local]       [Member]
//! ```
//!
//! A pod has one connection to the control plane, however many workers it runs. A worker needs no
//! async runtime: one plain thread hears its agent and raises its alarm.

mod admission;
pub mod local;
pub mod uplink;
mod worker;

pub use admission::{Admission, JoinError};
pub use worker::{Member, Next, Reporter};
