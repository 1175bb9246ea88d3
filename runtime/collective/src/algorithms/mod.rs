//! The collectives of one level: among the workers of a host, or among the hosts.
//!
//! At each level, every call opens with the same pattern of messages whatever its kind and size.
//! So ranks that disagree always meet, and one of them sees the other's signature.

pub(crate) mod shm;
pub(crate) mod tcp;

use std::ops::Range;

/// Parts begin on cache lines, which also keeps every element whole.
const LINE: usize = 64;

/// The `index`th of `parts` nearly equal parts of `whole`. Late ones may be empty.
#[inline]
fn part(whole: &Range<usize>, parts: usize, index: usize) -> Range<usize> {
    let len = whole.len().div_ceil(parts).next_multiple_of(LINE);
    let at = |index: usize| whole.end.min(whole.start + index * len);
    at(index)..at(index + 1)
}

/// `whole`, cut into pieces of `len` and a shorter last one.
#[inline]
fn pieces(whole: Range<usize>, len: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    whole.clone().step_by(len).map(move |start| start..whole.end.min(start + len))
}
