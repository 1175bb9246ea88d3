//! Moving bytes that another core wrote last. Fetching a cache line only to read it leaves a second
//! round trip for whoever writes it next, so these fetch each line once, to own.

use multiversion::multiversion;

/// Beyond this the processor's own prefetcher has caught on.
const CLAIMED_BYTES: usize = 4096;

/// Starts fetching the first of `bytes`, all at once.
#[inline]
pub fn claim(bytes: &[u8]) {
    for line in bytes[..bytes.len().min(CLAIMED_BYTES)].chunks(64).map(<[u8]>::as_ptr) {
        // SAFETY: a prefetch is a hint, which changes no memory and cannot fault.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            std::arch::asm!("prefetchw [{}]", in(reg) line, options(nostack, readonly, preserves_flags));
            #[cfg(target_arch = "aarch64")]
            std::arch::asm!("prfm pstl1keep, [{}]", in(reg) line, options(nostack, readonly, preserves_flags));
        }
    }
}

/// Starts fetching the first of `values`, to read.
#[inline(always)]
pub fn prefetch<T>(values: &[T]) {
    let bytes = size_of_val(values).min(512);
    for line in (0..bytes).step_by(64).map(|at| values.as_ptr().cast::<u8>().wrapping_add(at)) {
        // SAFETY: a prefetch is a hint, which changes no memory and cannot fault.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            std::arch::asm!("prefetcht0 [{}]", in(reg) line, options(nostack, readonly, preserves_flags));
            #[cfg(target_arch = "aarch64")]
            std::arch::asm!("prfm pldl1keep, [{}]", in(reg) line, options(nostack, readonly, preserves_flags));
        }
    }
}

/// Copies the start of `cell` to `out`, and `next` to the start of `cell`. The rest of `cell` is
/// left undefined.
#[multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2"))]
pub fn refill(cell: &mut [u8], out: &mut [u8], next: &[u8]) {
    let both = out.len().min(next.len());
    claim(&cell[..out.len()]);
    for ((cell, out), next) in cell[..both].iter_mut().zip(&mut out[..both]).zip(&next[..both]) {
        *out = std::mem::replace(cell, *next);
    }
    for (cell, out) in cell[both..].iter_mut().zip(&mut out[both..]) {
        *out = *cell;
        *cell = !*cell;
    }
    cell[both..next.len()].copy_from_slice(&next[both..]);
}
