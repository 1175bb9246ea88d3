//! Children that cannot outlive their parent. Local mode uses this for its agents too.

use std::collections::HashMap;
use std::io;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};

use rustix::process::{self as sys, Pid, Signal, WaitOptions};
use shoal_core::Cause;

/// Makes this process the parent of any descendant that loses its own.
pub fn adopt_orphans() -> io::Result<()> {
    Ok(sys::set_child_subreaper(Some(sys::getpid()))?)
}

/// Gives the child a process group of its own, and `signal` when the calling thread ends.
pub fn tie_to_this_thread(command: &mut Command, signal: Signal) -> &mut Command {
    let parent = sys::getpid();
    let tie = move || {
        sys::set_parent_process_death_signal(Some(signal))?;
        if sys::getppid() == Some(parent) { Ok(()) } else { Err(io::ErrorKind::BrokenPipe.into()) }
    };
    // SAFETY: the closure makes two system calls and allocates nothing.
    unsafe { command.process_group(0).pre_exec(tie) }
}

/// Collects a child that has ended, if there is one.
pub fn reap() -> Option<(Pid, ExitStatus)> {
    let (pid, status) = sys::wait(WaitOptions::NOHANG).ok()??;
    Some((pid, ExitStatus::from_raw(status.as_raw())))
}

/// Kills every descendant, apart from those in `spared` and their own.
pub fn kill_descendants(spared: &[Pid]) {
    let mut children = HashMap::<_, Vec<_>>::new();
    for (pid, parent) in
        std::fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(parentage)
    {
        children.entry(parent).or_default().push(pid);
    }
    let mut doomed = children.remove(&sys::getpid()).unwrap_or_default();
    while let Some(pid) = doomed.pop() {
        if !spared.contains(&pid) {
            let _ = sys::kill_process(pid, Signal::KILL);
            doomed.extend(children.remove(&pid).unwrap_or_default());
        }
    }
}

/// Kills and collects every descendant.
pub fn end_descendants() {
    loop {
        kill_descendants(&[]);
        if sys::wait(WaitOptions::empty()).is_err_and(|error| error == rustix::io::Errno::CHILD) {
            return;
        }
        while reap().is_some() {}
    }
}

/// Completes "The process …".
pub fn describe(status: ExitStatus) -> String {
    match status.code() {
        Some(code) => format!("exited with code {code}"),
        None => format!("was killed by {}", status.to_string().replace(':', "")),
    }
}

pub fn cause(status: ExitStatus) -> Cause {
    Cause::of_code(status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or_default())
}

fn parentage(entry: std::fs::DirEntry) -> Option<(Pid, Pid)> {
    let pid = |text: &str| Pid::from_raw(text.parse().ok()?);
    let own = pid(entry.file_name().to_str()?)?;
    // The line is "pid (name) state parent …", and the name may hold anything.
    let stat = std::fs::read(entry.path().join("stat")).ok()?;
    let stat = String::from_utf8_lossy(&stat);
    Some((own, pid(stat.rsplit_once(") ")?.1.split(' ').nth(1)?)?))
}
