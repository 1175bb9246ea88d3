//! The agent: each pod's first process.
//!
//! It starts the pod's workers when the control plane says so, reports their deaths at once,
//! restarts them in place, forwards signals and reaps orphans. It also carries messages between
//! the control plane and those workers that join.

mod door;
mod memory;
pub mod output;
pub mod process;
pub mod stack;
mod supervisor;
mod worker;

use anyhow::Context;

/// The signal that tells an agent to kill everything at once. In local mode the kernel sends it
/// when `shoal run` dies.
pub const POWER_CUT: rustix::process::Signal = rustix::process::Signal::POWER;

/// Supervises `command` until the pod has no further part in its job. Returns the exit code.
pub fn run(command: Vec<String>) -> anyhow::Result<u8> {
    process::adopt_orphans().context("cannot become the reaper of this pod")?;
    // One thread, which is also the one whose death takes the workers with it.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(supervisor::run(command));
    process::end_descendants();
    runtime.shutdown_background();
    outcome
}
