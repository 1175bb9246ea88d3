//! Shoal's parsers, fed with damaged input.
//!
//! A *target* plays both ends of a format. It encodes valid pieces, passes each through a [`Damage`],
//! and reads the outcome as the product would. `tests/mutation.rs` runs them all under a memory cap,
//! and `tests/findings.rs` has the damage that once got through.

pub mod mutate;
pub mod targets;

/// Takes a valid piece, and gives what arrives in its place.
pub type Damage<'a> = &'a mut (dyn FnMut(&[u8]) -> Vec<u8> + Send);

/// True if all of the input was accepted.
pub type Target = Box<dyn FnMut(Damage<'_>) -> bool>;
