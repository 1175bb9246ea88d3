//! A `shoal run` in a folder of its own.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::path::Path;
use std::process::{Child, Command, ExitStatus};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{eventually, program, until};

/// Marks every process that a run starts, however far it strays.
const MARK: &str = "SHOAL_E2E_RUN";

pub struct Run {
    pub folder: TempDir,
    child: Child,
}

/// A process of a run.
pub struct Process {
    pub pid: Pid,
    pub env: HashMap<String, String>,
}

/// A line of the probe's.
#[derive(Debug)]
pub struct Step {
    pub number: u64,
    pub size: u32,
    pub pid: i32,
    pub lost: bool,
}

impl Run {
    /// `arguments` follow `shoal run`.
    pub fn start<S: AsRef<OsStr>>(arguments: impl IntoIterator<Item = S>) -> Self {
        Self::start_in(tempfile::tempdir().unwrap(), arguments)
    }

    pub fn start_in<S: AsRef<OsStr>>(
        folder: TempDir,
        arguments: impl IntoIterator<Item = S>,
    ) -> Self {
        let log =
            File::options().create(true).append(true).open(folder.path().join("log")).unwrap();
        let mut shoal = Command::new(program("shoal"));
        shoal.args(["run", "--report", "report.json"]).args(arguments).current_dir(&folder);
        shoal
            .env(MARK, folder.path())
            .env("RUST_BACKTRACE", "0")
            .stdout(log.try_clone().unwrap())
            .stderr(log);
        Self { child: shoal.spawn().unwrap(), folder }
    }

    /// Runs the probe. `spec` has `env` in place of the template, and `words` are flags for `shoal run`, then `--`,
    /// then flags for the probe.
    pub fn probe(spec: Value, words: &str) -> Self {
        Self::program("shoal-probe", spec, words)
    }

    /// Like [`Self::probe`], for another of the programs here. Servers get `env` too.
    pub fn program(name: &str, mut spec: Value, words: &str) -> Self {
        let (ours, its) = words.split_once("-- ").unwrap_or((words, ""));
        let args: Vec<_> = its.split_whitespace().collect();
        let env = spec.as_object_mut().unwrap().remove("env").unwrap_or(json!({}));
        let env = env
            .as_object()
            .unwrap()
            .iter()
            .map(|(name, value)| json!({"name": name, "value": value}));
        let container = json!({"name": "main", "command": [program(name)], "args": args, "env": env.collect::<Vec<_>>()});
        if spec["embedding"].is_object() {
            spec["embedding"]["template"] =
                json!({"spec": {"containers": [{"name": "main", "env": container["env"]}]}});
            spec["storage"] = json!({"claimName": "local"});
        }
        spec["workers"]["template"] = json!({"spec": {"containers": [container]}});
        let folder = tempfile::tempdir().unwrap();
        fs::write(
            folder.path().join("job.json"),
            crate::cluster::manifest("probe", spec).to_string(),
        )
        .unwrap();
        Self::start_in(folder, ours.split_whitespace().chain(["job.json"]))
    }

    /// A new run in the same folder, once this one has ended.
    pub fn again(mut self, words: &str) -> Self {
        self.wait();
        let folder = std::mem::replace(&mut self.folder, tempfile::tempdir().unwrap());
        fs::remove_file(folder.path().join("log")).unwrap();
        Self::start_in(folder, words.split_whitespace())
    }

    /// Another `shoal` command, in the run's folder.
    pub fn shoal(&self, words: &str) -> Result<String, String> {
        crate::cluster::output(
            Command::new(program("shoal")).args(words.split(' ')).current_dir(self.path()),
            "",
        )
    }

    #[track_caller]
    pub fn await_status(&self, what: &str, holds: impl Fn(&Value) -> bool) -> Value {
        eventually(what, || {
            let all: Value =
                serde_json::from_str(&self.shoal("status --local -o json").ok()?).ok()?;
            all.as_object()?.values().find(|status| holds(status)).cloned()
        })
    }

    pub fn path(&self) -> &Path {
        self.folder.path()
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.path().join("log")).unwrap_or_default()).into()
    }

    #[track_caller]
    pub fn await_log(&self, text: &str) {
        until(text, || self.log().contains(text));
    }

    pub fn steps(&self) -> Vec<Step> {
        let step = |line: &str| match line
            .split(' ')
            .skip_while(|word| *word != "step")
            .collect::<Vec<_>>()[..]
        {
            [_, number, "of", size, "by", pid, "from", _, "to", _, ref lost @ ..] => Some(Step {
                number: number.parse().ok()?,
                size: size.parse().ok()?,
                pid: pid.parse().ok()?,
                lost: !lost.is_empty(),
            }),
            _ => None,
        };
        self.log().lines().filter_map(step).collect()
    }

    /// Waits for several more steps at `size`, by processes that are all still there.
    #[track_caller]
    pub fn await_steps(&self, size: u32) {
        let seen = self.steps().len();
        until(&format!("steps on {size} workers"), || {
            let steps = self.steps();
            let recent =
                steps[seen..].iter().rev().take_while(|step| step.size == size && !step.lost);
            recent.count() >= 5 * size as usize
        });
    }

    pub fn processes(&self) -> Vec<Process> {
        processes_with(MARK, self.path().to_str().unwrap())
    }

    pub fn worker(&self, index: u32) -> Pid {
        self.in_pod("worker", index, "SHOAL_WORKER")
    }

    pub fn agent(&self, index: u32) -> Pid {
        self.in_pod("worker", index, "SHOAL_KEY")
    }

    pub fn server(&self, index: u32) -> Pid {
        self.in_pod("server", index, "SHOAL_WORKER")
    }

    fn in_pod(&self, role: &str, index: u32, variable: &str) -> Pid {
        let is_it = |p: &Process| {
            p.env.contains_key(variable)
                && p.env["SHOAL_ROLE"] == role
                && p.env["SHOAL_INDEX"] == index.to_string()
        };
        eventually("a process", || self.processes().into_iter().find(is_it)).pid
    }

    pub fn pid(&self) -> Pid {
        Pid::from_child(&self.child)
    }

    /// The exit status and the report.
    #[track_caller]
    pub fn wait(&mut self) -> (ExitStatus, Value) {
        let exit = eventually("shoal run to end", || self.child.try_wait().unwrap());
        let report = fs::read(self.path().join("report.json")).unwrap_or_default();
        (exit, serde_json::from_slice(&report).unwrap_or_default())
    }

    #[track_caller]
    pub fn succeeds(&mut self) -> Value {
        let (exit, report) = self.wait();
        assert!(exit.success() && report["phase"] == "Succeeded", "{report:#}");
        assert_eq!(self.processes().len(), 0);
        report
    }

    /// Tells the probe to finish, and expects success.
    #[track_caller]
    pub fn finish(&mut self) -> Value {
        fs::write(self.path().join("finish"), "").unwrap();
        self.succeeds()
    }

    #[track_caller]
    pub fn fails_with(&mut self, message: &str) -> Value {
        let (exit, report) = self.wait();
        assert!(exit.code() == Some(1) && report["phase"] == "Failed", "{report:#}");
        assert!(report["message"].as_str().unwrap().contains(message), "{report:#}");
        assert_eq!(self.processes().len(), 0);
        report
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let log = self.log();
            let last: Vec<_> = log.lines().rev().take(40).collect();
            last.iter().rev().for_each(|line| eprintln!("{line}"));
        }
        self.processes().iter().for_each(|process| send(process.pid, Signal::KILL));
        let _ = self.child.wait();
    }
}

pub fn processes_with(variable: &str, value: &str) -> Vec<Process> {
    let process = |entry: fs::DirEntry| {
        let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?;
        let env = String::from_utf8(fs::read(entry.path().join("environ")).ok()?).ok()?;
        let env = env.split('\0').filter_map(|pair| pair.split_once('='));
        let env: HashMap<String, String> =
            env.map(|(name, value)| (name.into(), value.into())).collect();
        (env.get(variable)? == value).then_some(Process { pid, env })
    };
    fs::read_dir("/proc").unwrap().flatten().filter_map(process).collect()
}

pub fn send(pid: Pid, signal: Signal) {
    let _ = kill_process(pid, signal);
}
