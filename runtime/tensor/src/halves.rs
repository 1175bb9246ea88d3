//! Converting slices of half types to and from f32, with vector instructions.

pub mod f16 {
    use half::f16;
    use half::slice::HalfFloatSliceExt;

    #[multiversion::multiversion(targets("x86_64+avx2+f16c"))]
    pub fn widen(from: &[f16], into: &mut [f32]) {
        from.convert_to_f32_slice(into);
    }

    #[multiversion::multiversion(targets("x86_64+avx2+f16c"))]
    pub fn narrow(from: &[f32], into: &mut [f16]) {
        into.convert_from_f32_slice(from);
    }
}

pub mod bf16 {
    use half::bf16;

    #[multiversion::multiversion(targets("x86_64+avx512f+avx512bw+avx512vl", "x86_64+avx2"))]
    pub fn widen(from: &[bf16], into: &mut [f32]) {
        for (from, into) in from.iter().zip(into) {
            *into = f32::from_bits(u32::from(from.to_bits()) << 16);
        }
    }

    /// Rounds to the nearest, and a tie to the even one, without a branch.
    #[multiversion::multiversion(targets("x86_64+avx512f+avx512bw+avx512vl", "x86_64+avx2"))]
    pub fn narrow(from: &[f32], into: &mut [bf16]) {
        for (from, into) in from.iter().zip(into) {
            let bits = from.to_bits();
            let rounded = bits.wrapping_add(0x7fff + (bits >> 16 & 1));
            let bits = if from.is_nan() { bits | 0x40_0000 } else { rounded };
            *into = bf16::from_bits((bits >> 16) as u16);
        }
    }

    #[test]
    fn narrowing_matches_the_scalar_conversion() {
        let edges = |high: u32| [0, 1, 0x7fff, 0x8000, 0x8001, 0xffff].map(|low| high << 16 | low);
        let from: Vec<_> = (0..=0xffff).flat_map(edges).map(f32::from_bits).collect();
        let mut into = vec![bf16::ZERO; from.len()];
        narrow(&from, &mut into);
        assert!(from.iter().zip(into).all(|(&a, b)| bf16::from_f32(a).to_bits() == b.to_bits()));
    }
}
