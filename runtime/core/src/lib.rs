//! The words that every part of Shoal shares.
//!
//! ```text
//! control plane ── Orders ──▶ agent ── Membership ───▶ worker
//!               ◀─ PodReport ─      ◀─ WorkerStatus ──
//! ```
//!
//! Each message is its sender's whole state, never a change to it. Only the newest one matters,
//! so a lost message or a new connection needs no repair.

mod cause;
pub mod env;
mod ids;
mod orders;
mod report;
mod tables;
pub mod torchrun;

pub use cause::{Cause, Reason};
pub use ids::{Epoch, WorkerId, digest, mix};
pub use orders::{Contact, Gang, Member, Membership, MemoryAddress, Orders};
pub use report::{
    Broken, Exit, Metrics, PodReport, Saved, Saving, Synced, WorkerReport, WorkerStatus,
};
pub use tables::{Awaited, Figure, Figures, Role, Server, Servers, TableReport};

/// The federated client that retrains each aggregate, and is in no cohort.
pub const OWNER: &str = "owner";

/// Limits on what a job may hold or send. Past them, Shoal refuses or cuts at once.
pub mod limits {
    pub const PROCESSES_PER_POD: u32 = 256;
    /// Processes in all of a job's pods. Their record has to fit in one request to etcd.
    pub const WORKERS: u32 = 20_000;
    /// Distinct names that one job may report.
    pub const METRICS: usize = 64;
    pub const METRIC_NAME_BYTES: usize = 128;
    /// Lines of a failed worker's output that reach the status.
    pub const LOG_LINES: usize = 20;
    pub const LOG_LINE_BYTES: usize = 500;
    /// A place in storage, or what went wrong there.
    pub const STORAGE_TEXT_BYTES: usize = 4096;
    pub const NOTE_BYTES: usize = 16 << 10;
    /// One message between a worker, its agent and the control plane.
    pub const MESSAGE_BYTES: usize = 16 << 20;
}
