//! How much a process may keep.

use std::path::PathBuf;

use shoal_core::env::{self, Budget};

use super::disk::Disk;
use crate::buffer::Buffer;

const MIB: u64 = 1 << 20;

#[derive(Clone, Copy)]
pub struct Room {
    /// For rows. The rest of the budget is for the program, its buffers and the disk's cache.
    pub memory: u64,
    /// As rows count it. The file may be twice as large.
    pub disk: u64,
    /// What is handled at a time, as a file of a checkpoint.
    pub part: usize,
}

impl Room {
    /// A server always has a budget. A worker has one only if it is given one.
    pub fn open(budget: Budget, is_server: bool) -> (Self, Disk) {
        let folder = env::read::<PathBuf>(env::SCRATCH).unwrap_or_else(|_| std::env::temp_dir());
        let bytes = |mib: u32| u64::from(mib) * MIB;
        let total = budget
            .memory_mib
            .map(bytes)
            .or_else(|| is_server.then(default_memory))
            .unwrap_or(u64::MAX / 4);
        let free = || rustix::fs::statvfs(&folder).map_or(0, |it| it.f_bavail * it.f_frsize / 2);
        let (rest, slice) = ((44 * MIB + total / 5).min(total * 3 / 4), total / 32);
        Buffer::spare_at_most((2 * slice).min(512 * MIB) as usize);
        let disk = budget.disk_mib.map_or_else(free, bytes) / 2;
        let room = Self {
            memory: total - rest,
            disk,
            part: (slice / 3).clamp(MIB / 2, 64 * MIB) as usize,
        };
        (room, Disk::new(folder, (2 * slice).min(4096 * MIB) as usize))
    }

    pub fn capacity(&self) -> u64 {
        self.memory + self.disk
    }
}

fn default_memory() -> u64 {
    let system = rustix::system::sysinfo();
    let machine = system.totalram * u64::from(system.mem_unit);
    let files = ["/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"];
    let limit = files
        .iter()
        .find_map(|file| std::fs::read_to_string(file).ok()?.trim().parse::<u64>().ok());
    limit.filter(|&limit| limit < machine).map_or(machine / 2, |limit| limit / 5 * 4)
}
