//! Element types, the vector kernels that reduce them, and the optimisers.

mod copy;
mod dtype;
pub mod halves;
mod optimizer;
mod reduce;

pub use copy::{claim, prefetch, refill};
pub use dtype::{Bool, DType, Element};
pub use half::{bf16, f16};
pub use optimizer::{Optimizer, Squares, Update};
pub use reduce::{Op, Reducer, reduce, scale};
