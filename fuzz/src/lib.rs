//! Shoal's parsers, fed with damaged input.
//!
//! A *target* plays both ends of a format. It encodes valid pieces, passes each through a [`Damage`],
//! and reads the outcome as the product would. `tests/mutation.rs` runs them all under a memory cap,
//! and `tests/findings.rs` has the damage that once got through.

pub mod mutate;
pub mod targets;

pub use shoal_collective::Damage;

/// True if all of the input was accepted.
pub type Target = Box<dyn FnMut(Damage<'_>) -> bool>;
