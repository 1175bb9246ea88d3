//! Shared memory between the workers of one pod.
//!
//! Each worker owns one memfd, its [`Memory`]: a mailbox, then its [`SharedBuffer`]s. Peers open it
//! through `/proc`, so the kernel decides who may, and no file can be left behind. A [`Circle`]
//! is the mailboxes of one epoch's workers.

mod buffer;
mod circle;
mod life;
mod memory;

pub use buffer::{Place, SharedBuffer};
pub use circle::{CELL_BYTES, Circle};
pub use life::await_death;
pub use memory::{Memory, STAGE_BYTES};
