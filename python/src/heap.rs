use pyo3::prelude::*;

/// Has glibc keep up to `bytes` of freed memory. A step frees its gradients and activations, and the
/// next would otherwise fault every page of them in again.
#[pyfunction]
pub fn keep_freed_memory(bytes: u64) {
    #[cfg(target_env = "gnu")]
    {
        let is_tuned = |(name, value): (std::ffi::OsString, std::ffi::OsString)| {
            name.to_string_lossy().starts_with("MALLOC_")
                || value.to_string_lossy().contains("_threshold=")
        };
        if !std::env::vars_os().any(is_tuned) {
            // SAFETY: these only set thresholds. Setting one fixes both, so the second is set to the
            // most that it would have grown to.
            unsafe {
                libc::mallopt(
                    libc::M_TRIM_THRESHOLD,
                    bytes.clamp(64 << 20, i32::MAX as u64) as i32,
                );
                libc::mallopt(libc::M_MMAP_THRESHOLD, 32 << 20);
            }
        }
    }
}
