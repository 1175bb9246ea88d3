//! Where a hung worker was. Python's `faulthandler` writes that to a file when it is signalled.

use rustix::process::{Pid, Signal, kill_process};
use shoal_core::env::STACK_SIGNAL;
use shoal_core::limits::{LOG_LINE_BYTES, LOG_LINES};

pub fn ask_for(pid: Pid) {
    // SAFETY: the C library keeps only the first few real-time signals for itself.
    let _ = kill_process(pid, unsafe { Signal::from_raw_unchecked(STACK_SIGNAL) });
}

/// Ends `log` with the main thread's frames, the innermost last, and shows all threads' in the
/// pod's own log.
pub fn add_to(log: &mut Vec<String>, file: &str) {
    let dump = std::fs::read_to_string(file).unwrap_or_default();
    // The main thread comes last, and each thread's innermost frame first.
    let main = dump.trim_end().rsplit("\n\n").next().unwrap_or_default();
    let frames = main.lines().skip(1).collect::<Vec<_>>().into_iter().rev();
    log.extend(frames.map(|frame| frame[..frame.floor_char_boundary(LOG_LINE_BYTES)].into()));
    log.drain(..log.len().saturating_sub(LOG_LINES));
    if !dump.is_empty() {
        tokio::task::spawn_blocking(move || eprint!("shoal: the hung process was here:\n{dump}"));
    }
}
