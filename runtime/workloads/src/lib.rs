//! Shoal's built-in programs. They use only the public API of [`shoal_collective`].

mod arguments;
pub mod bench;
pub mod classify;
pub mod data;
pub mod hierarchical;
pub mod recommend;
