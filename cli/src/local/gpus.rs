//! A local job's pods share this machine's GPUs. Each sees them all, starting with its own, so that
//! a local rank picks another in each pod, as it does on a cluster.

use shoal_collective::cuda::Device;

pub const VISIBLE: &str = "CUDA_VISIBLE_DEVICES";

/// For a pod that so many processes come before. Nothing if there is no choice to make.
pub fn visible(processes: u32) -> Option<String> {
    let count = Device::count().ok().filter(|&count| count > 1)?;
    let mut names: Vec<String> = match std::env::var(VISIBLE) {
        Ok(text) => text.split(',').take(count).map(Into::into).collect(),
        Err(_) => (0..count).map(|ordinal| ordinal.to_string()).collect(),
    };
    let first = processes as usize % names.len();
    names.rotate_left(first);
    Some(names.join(","))
}
