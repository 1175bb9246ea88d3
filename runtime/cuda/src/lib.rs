//! NVIDIA GPUs. The driver, NVRTC and NCCL are loaded when first asked for, so one build serves
//! machines with and without them.
//!
//! Work is put on a [`Stream`], and is done later, in order. Shoal works on streams of its own, and
//! [`Event`]s order them with the caller's.

mod device;
mod kernels;
mod lane;
mod libraries;
mod memory;
pub mod nccl;
mod stream;

pub use device::Device;
pub use kernels::{Argument, Kernels};
pub use lane::Lane;
pub use libraries::look_in;
pub use memory::{Memory, Span};
pub use stream::{Event, Stream};

/// Each completes "cannot …".
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error("use CUDA: {0}")]
    Missing(String),
    #[error("allocate {:.1} MiB {place}: out of memory", *bytes as f64 / 1048576.0)]
    Memory { bytes: usize, place: String },
    #[error("use {device}: {call} gave {code}")]
    Driver { device: String, call: &'static str, code: String },
    #[error("compile Shoal's kernels: {0}")]
    Compiler(String),
}
