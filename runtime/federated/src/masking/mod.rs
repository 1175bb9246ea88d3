//! Secure aggregation, after Bonawitz et al. (2017) and, for large cohorts, Bell et al. (2020).
//! There is no I/O here.
//!
//! A client adds a mask of its own to its update, and one for each neighbour, which that neighbour
//! subtracts. Its *holders*, who are its neighbours and itself, keep shares of the secrets of both.
//! Each holder reveals one kind of share, and a secret takes a majority, so no client loses both.

mod graph;
mod masks;
mod member;
mod unmask;

use serde::Serialize;

pub use self::graph::Graph;
pub use self::masks::{Mask, apply, apply_at};
pub use self::member::Member;
pub use self::unmask::leftover_masks;
use crate::messages::{Digest, Terms, digest, encode};

/// A share's number, and then a byte for each of the secret's.
pub const SHARE_BYTES: usize = 33;
/// Two shares and a tag.
pub const SEALED_BYTES: usize = 2 * SHARE_BYTES + 16;

/// Names one attempt, on one model, with one cohort. Every key and signature after the cards' has it.
pub fn context(terms: &Terms, cards: &[Digest]) -> Digest {
    digest(&("context", terms, cards))
}

/// HKDF-SHA-256.
fn derive(secret: &[u8], context: &Digest, purpose: &impl Serialize) -> Digest {
    let (mut key, purpose) = ([0; 32], encode(purpose));
    let extracted = ring::hkdf::Salt::new(ring::hkdf::HKDF_SHA256, context).extract(secret);
    let filled =
        extracted.expand(&[&purpose], ring::hkdf::HKDF_SHA256).and_then(|it| it.fill(&mut key));
    filled.map(|()| key).expect("it is as long as the hash")
}

fn commitment(seed: &[u8]) -> Digest {
    digest(&("seed", seed))
}
