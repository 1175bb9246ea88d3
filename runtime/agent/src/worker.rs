//! One life of one worker process.

use std::io;
use std::process::{Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process_group};
use shoal_core::env::{FATAL_EXIT, KEY, PodSettings};
use shoal_core::{Cause, Exit, Reason, Role, WorkerReport, WorkerStatus, limits};

use crate::output::{Stream, Tail, prefixed};
use crate::{memory, process, stack};

/// How long a process that was asked to stop has before it is killed. It is torchrun's figure.
const GRACE: Duration = Duration::from_secs(30);
/// How long a hung process has to write its stack.
const STACK_WITHIN: Duration = Duration::from_millis(300);

/// The variables that Shoal fills from Secrets.
const SECRETS: [&str; 3] = [KEY, "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"];
const HIDDEN: &str = "[hidden]";

pub struct Worker {
    pub report: WorkerReport,
    /// Until the process is collected. It is also the id of its process group.
    pub pid: Option<Pid>,
    pub tail: Tail,
    /// It has been through the door, which it may do once.
    pub admitted: bool,
    /// Since when the agent has wanted it gone. Its exit is then nobody's failure.
    retired: Option<Instant>,
    terminated: bool,
    has_left: bool,
    /// Why the agent killed it, and when it decided to.
    verdict: Option<(Reason, String, Instant)>,
    /// The container's count when it started.
    memory_kills: u64,
    stack_file: String,
    heard: Instant,
    /// When it was last seen inside one of Shoal's calls.
    active: Instant,
}

impl Worker {
    /// A program that cannot be started gives a worker that has already failed.
    pub fn start(
        report: WorkerReport,
        mut command: Command,
        prefix: &str,
        stack_file: String,
    ) -> Self {
        let now = Instant::now();
        let mut worker = Self {
            report,
            pid: None,
            tail: Tail::default(),
            admitted: false,
            retired: None,
            terminated: false,
            has_left: false,
            verdict: None,
            memory_kills: memory::kills(),
            stack_file,
            heard: now,
            active: now,
        };
        if let Err(error) = worker.spawn(&mut command, prefix) {
            let program = command.get_program().display();
            let mut reason = format!("could not start \"{program}\": {error}");
            reason.truncate(reason.floor_char_boundary(limits::LOG_LINE_BYTES));
            let fatal =
                matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::PermissionDenied);
            let (attempt, cause) = (worker.report.launched, Cause::of_code(127));
            worker.report.exit =
                Some(Exit { attempt, success: false, fatal, cause, reason, log: Vec::new() });
        }
        worker
    }

    fn spawn(&mut self, command: &mut Command, prefix: &str) -> io::Result<()> {
        process::tie_to_this_thread(command, Signal::KILL);
        let mut child =
            command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
        let (stdout, stderr) =
            child.stdout.take().zip(child.stderr.take()).expect("both are piped");
        self.tail.forward(Stream::Output, stdout, prefixed(prefix.into(), io::stdout()))?;
        self.tail.forward(Stream::Error, stderr, prefixed(prefix.into(), io::stderr()))?;
        self.pid = Some(Pid::from_child(&child));
        Ok(())
    }

    pub fn signal(&self, signal: Signal) {
        if let Some(pid) = self.pid {
            let _ = kill_process_group(pid, signal);
        }
    }

    /// Lets it go by itself, at the end of its step.
    pub fn retire(&mut self) {
        self.retired.get_or_insert_with(Instant::now);
    }

    pub fn terminate(&mut self) {
        self.retire();
        if !std::mem::replace(&mut self.terminated, true) {
            self.signal(Signal::TERM);
            self.signal(Signal::CONT);
        }
    }

    pub fn is_retired(&self) -> bool {
        self.retired.is_some()
    }

    /// True at an epoch's first step, which the control plane should hear of at once.
    pub fn hear(&mut self, status: WorkerStatus) -> bool {
        self.heard = Instant::now();
        if !status.busy {
            self.active = self.heard;
        }
        let is_first_step = status.step > status.synced.step
            && self.report.status.as_ref().is_none_or(|old| old.step <= status.synced.step);
        (self.report.status, self.report.joined) = (Some(status), !self.has_left);
        is_first_step
    }

    /// Its last words may still be on their way, and do not bring it back.
    pub fn has_left(&mut self) {
        (self.has_left, self.report.joined) = (true, false);
    }

    /// Forgives a silence that the agent was in no state to hear.
    pub fn excuse(&mut self, now: Instant) {
        (self.heard, self.active) = (now, now);
    }

    /// Kills it if it is frozen, hung or slow to stop. A pod that is `leaving` has Kubernetes'
    /// grace period instead of the agent's.
    pub fn police(&mut self, now: Instant, pod: &PodSettings, leaving: bool) {
        if self.retired.is_some_and(|since| now > since + GRACE && !leaving) {
            self.signal(Signal::KILL);
        }
        if let Some((.., since)) = self.verdict {
            return if now > since + STACK_WITHIN {
                self.signal(Signal::KILL)
            };
        }
        let Some(status) = self.report.status.as_ref().filter(|status| !status.finished) else {
            return;
        };
        let (heartbeat, hang) = (pod.heartbeat_timeout, pod.hang_timeout);
        let (is_frozen, joined) = (now > self.heard + heartbeat, status.contact.memory.pid);
        // A server may have the last copy of a shard, so its fate is the control plane's to decide.
        self.report.is_frozen = is_frozen && pod.role == Role::Server;
        let (reason, verdict) = match self.report.joined {
            true if pod.role == Role::Server => return,
            true if is_frozen => {
                (Reason::Frozen, format!("was frozen for {} s", heartbeat.as_secs()))
            }
            true if now > self.active + hang && status.step > 0 => {
                (Reason::Hung, format!("made no progress for {} s", hang.as_secs()))
            }
            false if now > self.heard + GRACE && !self.is_retired() => {
                (Reason::Hung, "left the job but went on running".into())
            }
            _ => return,
        };
        self.verdict = Some((reason, verdict, now));
        self.has_left();
        // The process that joined may be a child of the one that was started.
        match Pid::from_raw(joined as i32).filter(|_| !is_frozen) {
            Some(pid) => stack::ask_for(pid, &self.stack_file),
            None => self.signal(Signal::KILL),
        }
    }

    pub fn collected(&mut self) {
        // Its group lives on for as long as it has members, so the id cannot have been reused.
        self.signal(Signal::KILL);
        self.pid = None;
        self.has_left();
    }

    /// Records how it ended, once its last output has been read.
    pub fn ended(&mut self, status: ExitStatus, attempt: u64) {
        let (success, mut log) = (status.success(), self.tail.lines());
        let mut cause = process::cause(status);
        let reason = match self.verdict.take() {
            Some((reason, verdict, _)) => {
                stack::add_to(&mut log, &self.stack_file);
                cause.reason = reason;
                verdict
            }
            // The victim may have been one of its children, such as a data loader.
            None if !success && memory::kills() > self.memory_kills => {
                cause.reason = Reason::OutOfMemory;
                format!("ran out of memory and {}", process::describe(status))
            }
            None => process::describe(status),
        };
        // More people may read a status than a log or a Secret.
        for secret in
            SECRETS.iter().flat_map(std::env::var).filter(|text| text.len() >= HIDDEN.len())
        {
            log.iter_mut().for_each(|line| *line = line.replace(&secret, HIDDEN));
        }
        let fatal = self.admitted && status.code() == Some(FATAL_EXIT);
        self.report.exit = Some(Exit { attempt, success, fatal, cause, reason, log });
    }
}
