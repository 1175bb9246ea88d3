//! Element types, and the vector kernels that reduce them.

mod dtype;
mod reduce;

pub use dtype::{DType, Element};
pub use reduce::{Op, Reducer};
