//! Element types, and the vector kernels that reduce them.

mod copy;
mod dtype;
mod halves;
mod reduce;

pub use copy::{claim, refill};
pub use dtype::{Bool, DType, Element};
pub use half::{bf16, f16};
pub use reduce::{Op, Reducer, reduce, scale};
