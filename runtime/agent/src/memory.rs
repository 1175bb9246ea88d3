//! Whether the kernel has killed a process for want of memory. The process itself sees only SIGKILL.

/// Those of the container's own cgroup, under v2 and v1.
const EVENTS: [&str; 2] =
    ["/sys/fs/cgroup/memory.events", "/sys/fs/cgroup/memory/memory.oom_control"];

pub fn kills() -> u64 {
    let count = |file| {
        let text = std::fs::read_to_string(file).ok()?;
        text.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok())
    };
    EVENTS.into_iter().find_map(count).unwrap_or(0)
}
