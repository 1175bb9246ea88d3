use multiversion::multiversion;

/// Copies the start of `cell` to `out`, and `next` to the start of `cell`.
///
/// It is one pass, so that a cache line which another core wrote is fetched only once.
#[multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2"))]
pub fn refill(cell: &mut [u8], out: &mut [u8], next: &[u8]) {
    let both = out.len().min(next.len());
    for ((cell, out), next) in cell[..both].iter_mut().zip(&mut out[..both]).zip(&next[..both]) {
        *out = std::mem::replace(cell, *next);
    }
    let out = &mut out[both..];
    out.copy_from_slice(&cell[both..][..out.len()]);
    cell[both..next.len()].copy_from_slice(&next[both..]);
}
