//! Element-wise reduction, compiled for each instruction set and chosen at run time.
//!
//! On Arm the baseline already has NEON.

use std::fmt;

use bytemuck::{Pod, Zeroable, cast_slice, cast_slice_mut};
use multiversion::multiversion;

use crate::Element;

/// How two elements combine. Integers wrap, and NaN propagates.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Op {
    Sum,
    Product,
    Min,
    Max,
}

impl Op {
    pub const ALL: &[Self] = &[Self::Sum, Self::Product, Self::Min, Self::Max];
}

impl fmt::Display for Op {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["sum", "product", "min", "max"][*self as usize])
    }
}

/// One operation on one element type, applied to bytes at any alignment.
#[derive(Clone, Copy)]
pub struct Reducer {
    fold: fn(&mut [u8], &[u8]),
    merge: fn(&mut [u8], &mut [u8]),
}

impl Reducer {
    #[inline]
    pub fn new<T: Element>(op: Op) -> Self {
        fn of<T: Element, const OP: usize>() -> Reducer {
            Reducer { fold: fold::<T, OP>, merge: merge::<T, OP> }
        }
        match op {
            Op::Sum => of::<T, { Op::Sum as usize }>(),
            Op::Product => of::<T, { Op::Product as usize }>(),
            Op::Min => of::<T, { Op::Min as usize }>(),
            Op::Max => of::<T, { Op::Max as usize }>(),
        }
    }

    /// Combines `from` into `into`. Both hold the same whole number of elements.
    #[inline]
    pub fn fold(self, into: &mut [u8], from: &[u8]) {
        assert_eq!(into.len(), from.len());
        (self.fold)(into, from);
    }

    /// Like [`Self::fold`], but leaves the result in both.
    #[inline]
    pub fn merge(self, one: &mut [u8], other: &mut [u8]) {
        assert_eq!(one.len(), other.len());
        (self.merge)(one, other);
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, packed)]
struct Unaligned<T>(T);

impl<T: Element> Unaligned<T> {
    #[inline(always)]
    fn combine(self, other: Self, op: Op) -> Self {
        let (a, b) = (self.0, other.0);
        Self(match op {
            Op::Sum => a.sum(b),
            Op::Product => a.product(b),
            Op::Min => a.least(b),
            Op::Max => a.greatest(b),
        })
    }
}

#[multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2"))]
fn fold<T: Element, const OP: usize>(into: &mut [u8], from: &[u8]) {
    for (a, b) in cast_slice_mut::<_, Unaligned<T>>(into).iter_mut().zip(cast_slice(from)) {
        *a = a.combine(*b, Op::ALL[OP]);
    }
}

#[multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2"))]
fn merge<T: Element, const OP: usize>(one: &mut [u8], other: &mut [u8]) {
    for (a, b) in cast_slice_mut::<_, Unaligned<T>>(one).iter_mut().zip(cast_slice_mut(other)) {
        *a = a.combine(*b, Op::ALL[OP]);
        *b = *a;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fold<T: Element>(op: Op, into: &[T], from: &[T]) -> Vec<T> {
        let mut into = into.to_vec();
        Reducer::new::<T>(op).fold(cast_slice_mut(&mut into), cast_slice(from));
        into
    }

    #[test]
    fn every_length_matches_a_plain_loop() {
        for len in 0..200 {
            let a: Vec<i16> = (0..len).map(|i| i * 150 - 9000).collect();
            let b: Vec<i16> = (0..len).map(|i| 20_000 - i * 7).collect();
            let plain = |f: fn(i16, i16) -> i16| -> Vec<i16> {
                a.iter().zip(&b).map(|(&a, &b)| f(a, b)).collect()
            };
            assert_eq!(fold(Op::Sum, &a, &b), plain(i16::wrapping_add));
            assert_eq!(fold(Op::Product, &a, &b), plain(i16::wrapping_mul));
            assert_eq!(fold(Op::Min, &a, &b), plain(i16::min));
            assert_eq!(fold(Op::Max, &a, &b), plain(i16::max));
        }
    }

    #[test]
    fn swapping_operands_changes_no_bit_and_nan_propagates() {
        let odd_nan = f32::from_bits(0xffc0_1234);
        let values = [0.0, -0.0, 1.5, -2.0, f32::INFINITY, f32::NEG_INFINITY, f32::NAN, odd_nan];
        let a: Vec<f32> = values.iter().flat_map(|&v| [v; 8]).collect();
        let b = values.repeat(8);
        for &op in Op::ALL {
            let (ab, ba) = (fold(op, &a, &b), fold(op, &b, &a));
            assert_eq!(cast_slice::<_, u32>(&ab), cast_slice::<_, u32>(&ba), "{op}");
            assert!((0..64).all(|i| ab[i].is_nan() || !(a[i].is_nan() || b[i].is_nan())), "{op}");
        }
        assert_eq!(fold(Op::Min, &[1.5f32, -2.0], &[-2.0, 1.5]), [-2.0, -2.0]);
        assert_eq!(fold(Op::Max, &[1.5f32, -2.0], &[-2.0, 1.5]), [1.5, 1.5]);
    }
}
