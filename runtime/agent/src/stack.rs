//! Where a worker is. Python's `faulthandler` writes that to a file when it is signalled.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};
use shoal_core::env::{JOB_UID, POD, STACK_FILE, STACK_SIGNAL};
use shoal_core::limits::{LOG_LINE_BYTES, LOG_LINES};

/// Ends each entry of [`of_job`], whose first line names the process.
pub const SEPARATOR: char = '\x1e';
/// A process has so many pauses to answer in.
const PATIENCE: (u32, Duration) = (50, Duration::from_millis(20));

/// What each process that this machine's agents have started for a job is doing. None is harmed.
pub fn of_job(uid: &str) -> String {
    let entry = |folder: PathBuf| {
        let pid = Pid::from_raw(folder.file_name()?.to_str()?.parse().ok()?)?;
        let environment = read(folder.join("environ"));
        let env: BTreeMap<_, _> =
            environment.split('\0').filter_map(|it| it.split_once('=')).collect();
        let file = env.get(STACK_FILE).filter(|_| env.get(JOB_UID) == Some(&uid))?;
        let stack = python(pid, &folder, file).unwrap_or_else(|| threads(&folder));
        Some(format!("{}[{}] pid {pid}\n{stack}{SEPARATOR}", env.get(POD)?, env.get("LOCAL_RANK")?))
    };
    fs::read_dir("/proc")
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(|it| entry(it.path()))
        .collect()
}

fn python(pid: Pid, folder: &Path, file: &str) -> Option<String> {
    // The signal would kill a process that has no handler.
    let status = read(folder.join("status"));
    let caught = status.lines().find_map(|line| line.strip_prefix("SigCgt:"))?;
    let is_caught = u64::from_str_radix(caught.trim(), 16).ok()? >> (STACK_SIGNAL - 1) & 1 == 1;
    let mut open =
        fs::read_dir(folder.join("fd")).ok()?.flatten().flat_map(|it| it.path().read_link());
    let whole = fs::canonicalize(file).ok()?;
    (is_caught && open.any(|path| path == whole)).then(|| ask_for(pid, file))?;
    let mut last = String::new();
    let is_whole = (0..PATIENCE.0).any(|_| {
        std::thread::sleep(PATIENCE.1);
        std::mem::replace(&mut last, read(file)) == last && !last.is_empty()
    });
    // Without the threads' addresses, processes that are at the same place read the same.
    let plain = |line| {
        if str::ends_with(line, "first):") { "A thread, innermost call first:" } else { line }
    };
    is_whole.then(|| {
        last.lines().filter(|line| !line.is_empty()).flat_map(|line| [plain(line), "\n"]).collect()
    })
}

/// The kernel's view, which any process has.
fn threads(folder: &Path) -> String {
    let thread = |task: fs::DirEntry| {
        let (name, status) = (read(task.path().join("comm")), read(task.path().join("status")));
        let state =
            status.lines().find_map(|line| line.strip_prefix("State:")?.split(['(', ')']).nth(1));
        let place = Some(read(task.path().join("wchan")))
            .filter(|it| it.len() > 1)
            .map(|it| format!(" in {it}"));
        format!("  {}: {}{}\n", name.trim(), state.unwrap_or("gone"), place.unwrap_or_default())
    };
    let all: BTreeSet<_> =
        fs::read_dir(folder.join("task")).into_iter().flatten().flatten().map(thread).collect();
    format!("No Python stack. Its threads:\n{}", String::from_iter(all))
}

fn read(file: impl AsRef<Path>) -> String {
    String::from_utf8_lossy(&fs::read(file).unwrap_or_default()).into()
}

pub(crate) fn ask_for(pid: Pid, file: &str) {
    let _ = fs::File::options().write(true).truncate(true).open(file);
    // SAFETY: the C library keeps only the first few real-time signals for itself.
    let _ = kill_process(pid, unsafe { Signal::from_raw_unchecked(STACK_SIGNAL) });
}

/// Ends `log` with the main thread's frames, the innermost last, and shows all threads' in the
/// pod's own log.
pub(crate) fn add_to(log: &mut Vec<String>, file: &str) {
    let dump = read(file);
    // The main thread comes last, and each thread's innermost frame first.
    let main = dump.trim_end().rsplit("\n\n").next().unwrap_or_default();
    let frames = main.lines().skip(1).collect::<Vec<_>>().into_iter().rev();
    log.extend(frames.map(|frame| frame[..frame.floor_char_boundary(LOG_LINE_BYTES)].into()));
    log.drain(..log.len().saturating_sub(LOG_LINES));
    if !dump.is_empty() {
        tokio::task::spawn_blocking(move || eprint!("shoal: the hung process was here:\n{dump}"));
    }
}
