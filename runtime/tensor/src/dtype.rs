use std::fmt;

/// A number that collectives can reduce.
pub trait Element: bytemuck::Pod + sealed::Arithmetic {
    const DTYPE: DType;
}

pub(crate) mod sealed {
    /// Every operation gives the same bits with its operands swapped, so two ranks that each
    /// combine the other's data with their own agree exactly.
    pub trait Arithmetic {
        fn sum(self, other: Self) -> Self;
        fn product(self, other: Self) -> Self;
        fn least(self, other: Self) -> Self;
        fn greatest(self, other: Self) -> Self;
    }
}

macro_rules! integer {
    ($type:ty) => {
        #[inline(always)]
        fn sum(self, other: Self) -> Self {
            self.wrapping_add(other)
        }
        #[inline(always)]
        fn product(self, other: Self) -> Self {
            self.wrapping_mul(other)
        }
        #[inline(always)]
        fn least(self, other: Self) -> Self {
            self.min(other)
        }
        #[inline(always)]
        fn greatest(self, other: Self) -> Self {
            self.max(other)
        }
    };
}

// Hardware hands on the first operand's NaN and treats the two zeros as equal. So every NaN
// becomes the standard one, and ties are settled on the sign bit.
macro_rules! float {
    ($type:ty) => {
        #[inline(always)]
        fn sum(self, other: Self) -> Self {
            let sum = self + other;
            if sum.is_nan() { Self::NAN } else { sum }
        }
        #[inline(always)]
        fn product(self, other: Self) -> Self {
            let product = self * other;
            if product.is_nan() { Self::NAN } else { product }
        }
        #[inline(always)]
        fn least(self, other: Self) -> Self {
            let one = if self < other { self } else { other };
            let two = if other < self { other } else { self };
            let least = Self::from_bits(one.to_bits() | two.to_bits());
            if self.is_nan() | other.is_nan() { Self::NAN } else { least }
        }
        #[inline(always)]
        fn greatest(self, other: Self) -> Self {
            let one = if self > other { self } else { other };
            let two = if other > self { other } else { self };
            let greatest = Self::from_bits(one.to_bits() & two.to_bits());
            if self.is_nan() | other.is_nan() { Self::NAN } else { greatest }
        }
    };
}

macro_rules! dtypes {
    ($($name:ident $type:ident $kind:ident),*) => {
        /// An element type. The numbers travel between workers, so new ones go last.
        #[derive(Clone, Copy, Debug, Eq, PartialEq)]
        pub enum DType { $($name),* }

        impl DType {
            pub const ALL: &[Self] = &[$(Self::$name),*];
        }

        impl fmt::Display for DType {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(match self { $(Self::$name => stringify!($type)),* })
            }
        }

        $(
            impl Element for $type { const DTYPE: DType = DType::$name; }
            impl sealed::Arithmetic for $type { $kind!($type); }
        )*
    };
}

dtypes!(
    U8 u8 integer, U16 u16 integer, U32 u32 integer, U64 u64 integer,
    I8 i8 integer, I16 i16 integer, I32 i32 integer, I64 i64 integer,
    F32 f32 float, F64 f64 float
);
