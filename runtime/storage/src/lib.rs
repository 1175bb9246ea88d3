//! Atomic, checksummed snapshots on a volume or S3.
//!
//! ```text
//! JOB/checkpoints/000007-step-1200/state.safetensors
//!                                  manifest.json       written last, which commits it
//!     tables/NAME/                                      an annex: files that snapshots share
//! ```
//!
//! A snapshot is whole or absent. Nothing in one is ever run.

mod annex;
mod archive;
mod bundle;
pub mod export;
mod manifest;
mod memory;
mod place;
mod s3;

use std::iter::successors;

pub use archive::{Archive, Snapshot, read_file};
pub use bundle::{Bundle, Tensor};
pub use bytes::Bytes;
pub use manifest::Entry;
pub use memory::{Pages, bytes_of, joined, share_one_heap};
pub use safetensors::Dtype;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// Trying again may help.
    #[error("{0}")]
    Unreachable(String),
    #[error("{0}")]
    Damaged(String),
    /// The request or the data is not for this release.
    #[error("{0}")]
    Invalid(String),
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Self::Unreachable(error.to_string())
    }
}

impl From<object_store::Error> for Error {
    fn from(error: object_store::Error) -> Self {
        let causes = || successors(Some(&error as &dyn std::error::Error), |e| e.source());
        let refusal = causes().find_map(|cause| s3::refusal(cause.downcast_ref()?));
        // The other causes tell of each retry, and would make every failure look new.
        Self::Unreachable(refusal.unwrap_or_else(|| causes().last().unwrap_or(&error).to_string()))
    }
}
