//! Element types, and the vector kernels that reduce them.

mod copy;
mod dtype;
mod reduce;

pub use copy::{claim, refill};
pub use dtype::{DType, Element};
pub use reduce::{Op, Reducer};
