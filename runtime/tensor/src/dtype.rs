use std::fmt;

use bytemuck::{Pod, Zeroable};
use half::{bf16, f16};

use crate::Op;

/// A number that collectives can reduce.
pub trait Element: Pod + Send + Sync + sealed::Widen {
    const DTYPE: DType;
}

/// A truth value in one byte, as NumPy and PyTorch store it. Rust's `bool` cannot hold the bytes
/// that a peer might send. Sum is "or", and product is "and".
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq, Pod, Zeroable)]
#[repr(transparent)]
pub struct Bool(u8);

impl From<bool> for Bool {
    fn from(value: bool) -> Self {
        Self(value.into())
    }
}

impl From<Bool> for bool {
    fn from(value: Bool) -> Self {
        value.0 != 0
    }
}

pub(crate) mod sealed {
    use crate::Op;

    pub trait Arithmetic: bytemuck::Pod {
        /// Gives the same bits with the operands swapped, so two ranks that each combine the other's
        /// data with their own agree exactly. A mean is a sum until it is divided.
        fn combine(self, other: Self, op: Op) -> Self;

        fn divide(self, _count: usize) -> Self {
            self
        }

        fn times(self, _factor: f64) -> Self {
            self
        }
    }

    /// The type that sums are kept in. It is the element's own, except for the halves.
    pub trait Widen: Sized {
        type Wide: Arithmetic;
        fn widen(from: &[Self], into: &mut [Self::Wide]);
        fn narrow(from: &[Self::Wide], into: &mut [Self]);
    }
}

macro_rules! own_width {
    ($type:ty) => {
        impl sealed::Widen for $type {
            type Wide = Self;
            fn widen(from: &[Self], into: &mut [Self]) {
                into.copy_from_slice(from);
            }
            fn narrow(from: &[Self], into: &mut [Self]) {
                into.copy_from_slice(from);
            }
        }
    };
}

macro_rules! integer {
    ($type:ty) => {
        own_width!($type);
        impl sealed::Arithmetic for $type {
            #[inline(always)]
            fn combine(self, other: Self, op: Op) -> Self {
                match op {
                    Op::Sum | Op::Mean => self.wrapping_add(other),
                    Op::Product => self.wrapping_mul(other),
                    Op::Min => self.min(other),
                    Op::Max => self.max(other),
                    Op::And => self & other,
                    Op::Or => self | other,
                    Op::Xor => self ^ other,
                }
            }
        }
    };
}

macro_rules! truth {
    ($type:ty) => {
        own_width!($type);
        impl sealed::Arithmetic for $type {
            #[inline(always)]
            fn combine(self, other: Self, op: Op) -> Self {
                let (a, b) = (self.0 != 0, other.0 != 0);
                Self::from(match op {
                    Op::Sum | Op::Mean | Op::Max | Op::Or => a | b,
                    Op::Product | Op::Min | Op::And => a & b,
                    Op::Xor => a ^ b,
                })
            }
        }
    };
}

// Hardware hands on the first operand's NaN and treats the two zeros as equal. So every NaN
// becomes the standard one, and ties are settled on the sign bit.
macro_rules! float {
    ($type:ty) => {
        own_width!($type);
        impl sealed::Arithmetic for $type {
            #[inline(always)]
            fn combine(self, other: Self, op: Op) -> Self {
                let pick = |first: bool, a: Self, b: Self| if first { a } else { b }.to_bits();
                let (result, unordered) = match op {
                    Op::Min => {
                        let bits =
                            pick(self < other, self, other) | pick(other < self, other, self);
                        (Self::from_bits(bits), self.is_nan() | other.is_nan())
                    }
                    Op::Max => {
                        let bits =
                            pick(self > other, self, other) & pick(other > self, other, self);
                        (Self::from_bits(bits), self.is_nan() | other.is_nan())
                    }
                    Op::Product => (self * other, (self * other).is_nan()),
                    _ => (self + other, (self + other).is_nan()),
                };
                if unordered { Self::NAN } else { result }
            }

            #[inline(always)]
            fn divide(self, count: usize) -> Self {
                self / count as Self
            }

            #[inline(always)]
            fn times(self, factor: f64) -> Self {
                self * factor as Self
            }
        }
    };
}

macro_rules! half {
    ($type:ident) => {
        impl sealed::Widen for $type {
            type Wide = f32;
            fn widen(from: &[Self], into: &mut [f32]) {
                crate::halves::$type::widen(from, into);
            }
            fn narrow(from: &[f32], into: &mut [Self]) {
                crate::halves::$type::narrow(from, into);
            }
        }
    };
}

macro_rules! dtypes {
    ($($variant:ident $type:ident $name:literal $kind:ident),*) => {
        /// An element type. The numbers travel between workers, so new ones go last.
        #[derive(Clone, Copy, Debug, Eq, PartialEq)]
        pub enum DType { $($variant),* }

        impl DType {
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// As NumPy and PyTorch spell it.
            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $name),* }
            }

            pub fn bytes(self) -> usize {
                match self { $(Self::$variant => size_of::<$type>()),* }
            }
        }

        $(
            impl Element for $type { const DTYPE: DType = DType::$variant; }
            $kind!($type);
        )*
    };
}

dtypes!(
    U8 u8 "uint8" integer, U16 u16 "uint16" integer, U32 u32 "uint32" integer, U64 u64 "uint64" integer,
    I8 i8 "int8" integer, I16 i16 "int16" integer, I32 i32 "int32" integer, I64 i64 "int64" integer,
    F32 f32 "float32" float, F64 f64 "float64" float,
    F16 f16 "float16" half, BF16 bf16 "bfloat16" half,
    Bool Bool "bool" truth
);

/// Evaluates `$body` with `$type` standing for the Rust type of `$dtype`.
#[macro_export]
macro_rules! with_dtype {
    ($dtype:expr, $type:ident => $body:expr) => {
        $crate::with_dtype!($dtype, $type, $body,
            U8 u8, U16 u16, U32 u32, U64 u64, I8 i8, I16 i16, I32 i32, I64 i64, F32 f32, F64 f64,
            F16 $crate::f16, BF16 $crate::bf16, Bool $crate::Bool)
    };
    ($dtype:expr, $type:ident, $body:expr, $($variant:ident $real:ty),*) => {
        match $dtype { $($crate::DType::$variant => { type $type = $real; $body })* }
    };
}

impl DType {
    /// Only floats have a mean, and only the others have bits.
    #[inline]
    pub fn supports(self, op: Op) -> bool {
        let is_float = matches!(self, Self::F16 | Self::BF16 | Self::F32 | Self::F64);
        match op {
            Op::Mean => is_float,
            Op::And | Op::Or | Op::Xor => !is_float,
            _ => true,
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
