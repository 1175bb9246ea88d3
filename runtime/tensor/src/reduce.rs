//! Element-wise reduction, compiled for each instruction set and chosen at run time.
//!
//! On Arm the baseline already has NEON.

use std::fmt;

use bytemuck::{Pod, Zeroable, cast_slice, cast_slice_mut};
use multiversion::multiversion;

use crate::Element;
use crate::dtype::sealed::Arithmetic;

/// Elements that are widened at a time.
const BLOCK: usize = 1024;

/// How two elements combine. Integers wrap, and NaN propagates.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Op {
    Sum,
    Product,
    Min,
    Max,
    Mean,
    And,
    Or,
    Xor,
}

impl Op {
    pub const ALL: &[Self] = &[
        Self::Sum,
        Self::Product,
        Self::Min,
        Self::Max,
        Self::Mean,
        Self::And,
        Self::Or,
        Self::Xor,
    ];

    pub fn name(self) -> &'static str {
        ["sum", "product", "min", "max", "mean", "and", "or", "xor"][self as usize]
    }
}

impl fmt::Display for Op {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// One operation on one element type, applied to bytes at any alignment.
#[derive(Clone, Copy)]
pub struct Reducer {
    fold: fn(&mut [u8], &[u8]),
    merge: fn(&mut [u8], &mut [u8]),
    divide: Option<fn(&mut [u8], usize)>,
}

impl Reducer {
    /// For a result of `operands` elements. Nothing if partial results of a half type would be
    /// rounded on the way, which [`reduce`] avoids.
    #[inline]
    pub fn new<T: Element>(op: Op, operands: usize) -> Option<Self> {
        if size_of::<T>() == size_of::<T::Wide>() {
            return Some(Self::of::<T::Wide>(op));
        }
        fn with<T: Element, const OP: usize>() -> Option<Reducer> {
            let merge = |one: &mut [u8], other: &mut [u8]| {
                for (one, other) in one.chunks_mut(4 * BLOCK).zip(other.chunks_mut(4 * BLOCK)) {
                    fold_halves::<T, OP>(one, other);
                    other.copy_from_slice(one);
                }
            };
            Some(Reducer { fold: fold_halves::<T, OP>, merge, divide: None })
        }
        match (op, operands) {
            (Op::Min, _) => with::<T, { Op::Min as usize }>(),
            (Op::Max, _) => with::<T, { Op::Max as usize }>(),
            (Op::Sum, ..=2) => with::<T, { Op::Sum as usize }>(),
            (Op::Product, ..=2) => with::<T, { Op::Product as usize }>(),
            (Op::Mean, ..=2) => with::<T, { Op::Mean as usize }>(),
            _ => None,
        }
    }

    /// An operation on 64-bit counts.
    #[inline]
    pub fn of_counts(op: Op) -> Self {
        Self::of::<u64>(op)
    }

    #[inline]
    fn of<T: Arithmetic>(op: Op) -> Self {
        fn with<T: Arithmetic, const OP: usize>() -> Reducer {
            Reducer { fold: fold::<T, OP>, merge: merge::<T, OP>, divide: None }
        }
        match op {
            Op::Sum => with::<T, { Op::Sum as usize }>(),
            Op::Product => with::<T, { Op::Product as usize }>(),
            Op::Min => with::<T, { Op::Min as usize }>(),
            Op::Max => with::<T, { Op::Max as usize }>(),
            Op::Mean => Self { divide: Some(divide::<T>), ..with::<T, { Op::Sum as usize }>() },
            Op::And => with::<T, { Op::And as usize }>(),
            Op::Or => with::<T, { Op::Or as usize }>(),
            Op::Xor => with::<T, { Op::Xor as usize }>(),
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

    /// Turns the combination of `count` operands into the result.
    #[inline]
    pub fn finish(self, data: &mut [u8], count: usize) {
        if let Some(divide) = self.divide {
            divide(data, count);
        }
    }
}

/// Reduces `operands`, in order, into `into`. Half types are rounded once, at the end.
pub fn reduce<T: Element>(into: &mut [T], operands: &[&[T]], op: Op) {
    let [first, rest @ ..] = operands else { return };
    let (reducer, mut blocks) = (Reducer::of::<T::Wide>(op), None);
    for (into, start) in into.chunks_mut(BLOCK).zip((0..).step_by(BLOCK)) {
        let range = start..start + into.len();
        if size_of::<T>() == size_of::<T::Wide>() {
            into.copy_from_slice(&first[range.clone()]);
            let into = cast_slice_mut(into);
            rest.iter().for_each(|operand| reducer.fold(into, cast_slice(&operand[range.clone()])));
            reducer.finish(into, operands.len());
            continue;
        }
        let [total, next] = blocks.get_or_insert([[T::Wide::zeroed(); BLOCK]; 2]);
        let (total, next) = (&mut total[..into.len()], &mut next[..into.len()]);
        T::widen(&first[range.clone()], total);
        for operand in rest {
            T::widen(&operand[range.clone()], next);
            reducer.fold(cast_slice_mut(total), cast_slice(next));
        }
        reducer.finish(cast_slice_mut(total), operands.len());
        T::narrow(total, into);
    }
}

/// Multiplies floats by `factor`, and leaves other types alone.
#[multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2"))]
pub fn scale<T: Element>(data: &mut [T], factor: f64) {
    if factor == 1.0 {
        return;
    }
    let times = |wide: &mut [T::Wide]| wide.iter_mut().for_each(|it| *it = it.times(factor));
    if size_of::<T>() == size_of::<T::Wide>() {
        return times(cast_slice_mut(data));
    }
    let mut wide = [T::Wide::zeroed(); BLOCK];
    for block in data.chunks_mut(BLOCK) {
        let wide = &mut wide[..block.len()];
        T::widen(block, wide);
        times(wide);
        T::narrow(wide, block);
    }
}

/// Gives the whole result for two operands, a mean included.
fn fold_halves<T: Element, const OP: usize>(into: &mut [u8], from: &[u8]) {
    // Smaller blocks than usual, because even the shortest call has to clear them.
    const SHORT: usize = BLOCK / 4;
    let (reducer, bytes) = (Reducer::of::<T::Wide>(Op::ALL[OP]), SHORT * size_of::<T>());
    let (mut aligned, [mut a, mut b]) = ([T::zeroed(); SHORT], [[T::Wide::zeroed(); SHORT]; 2]);
    for (into, from) in into.chunks_mut(bytes).zip(from.chunks(bytes)) {
        let len = into.len() / size_of::<T>();
        let (aligned, a, b) = (&mut aligned[..len], &mut a[..len], &mut b[..len]);
        for (operand, wide) in [(&*into, &mut *a), (from, &mut *b)] {
            cast_slice_mut(aligned).copy_from_slice(operand);
            T::widen(aligned, wide);
        }
        reducer.fold(cast_slice_mut(a), cast_slice(b));
        reducer.finish(cast_slice_mut(a), 2);
        T::narrow(a, aligned);
        into.copy_from_slice(cast_slice(aligned));
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, packed)]
struct Unaligned<T>(T);

#[multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2"))]
fn fold<T: Arithmetic, const OP: usize>(into: &mut [u8], from: &[u8]) {
    for (a, b) in
        cast_slice_mut::<_, Unaligned<T>>(into).iter_mut().zip(cast_slice::<_, Unaligned<T>>(from))
    {
        a.0 = T::combine(a.0, b.0, Op::ALL[OP]);
    }
}

#[multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2"))]
fn merge<T: Arithmetic, const OP: usize>(one: &mut [u8], other: &mut [u8]) {
    for (a, b) in cast_slice_mut::<_, Unaligned<T>>(one)
        .iter_mut()
        .zip(cast_slice_mut::<_, Unaligned<T>>(other))
    {
        a.0 = T::combine(a.0, b.0, Op::ALL[OP]);
        *b = *a;
    }
}

#[multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2"))]
fn divide<T: Arithmetic>(data: &mut [u8], count: usize) {
    for value in cast_slice_mut::<_, Unaligned<T>>(data) {
        value.0 = T::divide(value.0, count);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fold<T: Element>(op: Op, into: &[T], from: &[T]) -> Vec<T> {
        let mut into = into.to_vec();
        Reducer::new::<T>(op, 2).unwrap().fold(cast_slice_mut(&mut into), cast_slice(from));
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
        for &op in Op::ALL.iter().filter(|&&op| crate::DType::F32.supports(op)) {
            let (ab, ba) = (fold(op, &a, &b), fold(op, &b, &a));
            assert_eq!(cast_slice::<_, u32>(&ab), cast_slice::<_, u32>(&ba), "{op}");
            assert!((0..64).all(|i| ab[i].is_nan() || !(a[i].is_nan() || b[i].is_nan())), "{op}");
        }
        assert_eq!(fold(Op::Min, &[1.5f32, -2.0], &[-2.0, 1.5]), [-2.0, -2.0]);
        assert_eq!(fold(Op::Max, &[1.5f32, -2.0], &[-2.0, 1.5]), [1.5, 1.5]);
    }
}
