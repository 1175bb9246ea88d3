//! Collectives for programs that keep going while workers die, join and leave.
//!
//! ```
//! use shoal_collective::{Op, run};
//!
//! let total = run(|world| {
//!     // Entered again after each change of membership.
//!     let (version, state) = world.load_checkpoint();
//!     let mut total: f32 = state.map_or(0.0, bytemuck::pod_read_unaligned);
//!     for _step in version..100 {
//!         let mut share = [1.0 / world.size() as f32];
//!         world.allreduce(&mut share, Op::Sum)?;
//!         total += share[0];
//!         world.checkpoint(bytemuck::bytes_of(&total))?;
//!     }
//!     Ok(total)
//! })?;
//! assert_eq!(total, Some(100.0));
//! # Ok::<(), shoal_collective::Error>(())
//! ```
//!
//! A [`Group`] has the collectives. A [`World`] is the group of a whole job, with the recovery that
//! carries a checkpoint from each epoch to the next. [`training`] and [`map`] build on it.

mod algorithms;
mod call;
mod engine;
mod error;
mod faults;
mod group;
pub mod map;
pub mod recovery;
pub mod training;
mod world;

pub use error::Error;
pub use faults::Faults;
pub use group::{Group, Invitation, Pattern, Pending};
pub use shoal_cuda as cuda;
pub use shoal_storage::export::ALIASES;
pub use shoal_storage::{Bundle, Bytes, Dtype as StoredType, Tensor};
pub use shoal_tensor::{Bool, DType, Element, Op, bf16, f16, with_dtype};
pub use shoal_transport::shm::SharedBuffer;
pub use shoal_transport::waiting::{cancel_when, note_activity};
pub use world::{COMPANION_FILE, Companion, Lazy, Stored, World, Writing, run};

/// For the crates' `fuzzing` modules. Takes a valid piece, and gives what arrives in its place.
#[doc(hidden)]
pub type Damage<'a> = &'a mut (dyn FnMut(&[u8]) -> Vec<u8> + Send);
