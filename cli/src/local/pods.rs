//! Pods as processes: each is an agent or a federated client, and ends as a container would.

use std::collections::HashMap;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::Context;
use k8s_openapi::jiff::Timestamp;
use rustix::process::{Pid, Signal, kill_process};
use shoal_agent::output::{Stream, Tail};
use shoal_agent::process;
use shoal_control::Crash;
use shoal_core::Role;
use shoal_core::env::{self, ControlAddress, Sharing};
use shoal_crds::{Federation, TrainingJob};
use shoal_federated::Issuer;
use shoal_plan::render::{self, Folders};
use shoal_plan::{NewPod, Pod, PodState};
use shoal_transport::Key;

use super::container::Container;
use super::display::Sinks;
use super::folder::BIN;

/// How long an ended pod's last lines are waited for, to go in the status.
const LAST_OUTPUT: Duration = Duration::from_millis(100);

pub struct Launcher {
    pub control: ControlAddress,
    pub key: Key,
    pub sharing: Sharing,
    pub folders: Folders,
    /// An earlier run may have left checkpoints.
    pub is_resumed: bool,
    pub issuer: Issuer,
    pub sinks: Sinks,
}

pub struct Pods {
    launcher: Launcher,
    agents: Vec<Agent>,
}

struct Agent {
    pod: Pod,
    /// Until it is collected.
    pid: Option<Pid>,
    tail: Tail,
    grace: Duration,
    kill_at: Option<Instant>,
}

impl Pods {
    pub fn new(launcher: Launcher) -> Self {
        Self { launcher, agents: Vec::new() }
    }

    pub fn create(&mut self, job: &TrainingJob, new: &NewPod) -> anyhow::Result<()> {
        let Launcher { control, key, sharing, folders, is_resumed, issuer, sinks } = &self.launcher;
        let container = Container::of(&shoal_plan::template(job, new.seat.0));
        let mut settings = render::pod_settings(job, new, control, *sharing, folders);
        settings.storage.iter_mut().for_each(|storage| storage.is_used |= is_resumed);
        let (folder, federation) = (
            Path::new(&folders.scratch),
            job.spec.federation.as_ref().filter(|_| new.seat.0.is_client()),
        );
        let (settings, secret) = match federation {
            Some(it) => {
                let (name, is_masked) =
                    (Federation::client_name(new.seat), it.spec.secure_aggregation.enabled);
                let credentials =
                    issuer.enroll_inside(&name, &super::url(it.port), is_masked, it.neighbours());
                std::fs::create_dir_all(&settings.output_dir)?;
                (
                    render::client_env(job, new, &settings.output_dir),
                    (env::CREDENTIALS, credentials.expose()),
                )
            }
            None => (settings.to_env(), (env::KEY, key.expose())),
        };
        let mut env: HashMap<_, _> =
            settings.into_iter().map(|(name, value)| (name.into(), value)).collect();
        env.insert(env::POD_IP.into(), "127.0.0.1".into());
        if new.seat.0 != Role::Server {
            env.extend(
                super::gpus::visible(new.seat.1 * job.spec.workers.processes())
                    .map(|it| (super::gpus::VISIBLE.into(), it)),
            );
        }
        let program = container.expand(&mut env);
        let path = env
            .get("PATH")
            .map(Into::into)
            .or_else(|| std::env::var_os("PATH"))
            .unwrap_or_default();
        let path = std::env::join_paths(
            [folder.join(BIN)].into_iter().chain(std::env::split_paths(&path)),
        )?;

        let (mut command, ending) = match federation {
            Some(_) => (Command::new(&program[0]), Signal::KILL),
            None => {
                (Command::new(folder.join(BIN).join("shoal").read_link()?), shoal_agent::POWER_CUT)
            }
        };
        match federation {
            Some(_) => command
                .args(&program[1..])
                .env("OMP_NUM_THREADS", std::env::var_os("OMP_NUM_THREADS").unwrap_or("1".into())),
            None => command.args(["agent", "--"]).args(&program),
        };
        command.envs(env).env("PATH", path).env(secret.0, secret.1);
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let child = process::tie_to_this_thread(&mut command, ending).spawn();
        let mut child =
            child.with_context(|| format!("cannot start {}", command.get_program().display()))?;
        let (stdout, stderr) =
            child.stdout.take().zip(child.stderr.take()).expect("both are piped");
        let tail = Tail::default();
        tail.forward(Stream::Output, stdout, sinks.for_pod(new, folder, std::io::stdout()))?;
        tail.forward(Stream::Error, stderr, sinks.for_pod(new, folder, std::io::stderr()))?;
        let pod = Pod {
            state: PodState::Running,
            ..Pod::new(new.name.clone(), new.seat, Timestamp::now())
        };
        self.agents.push(Agent {
            pod,
            pid: Some(Pid::from_child(&child)),
            tail,
            grace: container.grace,
            kill_at: None,
        });
        Ok(())
    }

    /// A pod that is `lost` has stopped answering, so it gets no grace.
    pub fn delete(&mut self, name: &str, lost: bool) {
        self.agents
            .iter_mut()
            .filter(|agent| agent.pod.name == name)
            .for_each(|agent| agent.delete(lost));
    }

    pub fn delete_all(&mut self, is_spared: impl Fn(Role) -> bool) {
        self.agents
            .iter_mut()
            .filter(|agent| !is_spared(agent.pod.role))
            .for_each(|agent| agent.delete(false));
    }

    /// Some pod still runs, or its output is still on its way to a slow reader.
    pub fn any_left(&self) -> bool {
        self.agents.iter().any(Agent::is_left)
    }

    pub async fn observe(&mut self) -> Vec<Pod> {
        let overdue = |agent: &&Agent| agent.kill_at.is_some_and(|time| time <= Instant::now());
        self.agents.iter().filter(overdue).for_each(|agent| agent.signal(Signal::KILL));
        while let Some((pid, status)) = process::reap() {
            let Some(at) = self.agents.iter().position(|agent| agent.pid == Some(pid)) else {
                continue;
            };
            self.agents[at].pid = None;
            if !status.success() {
                // As in a container, nothing outlives the first process.
                process::kill_descendants(
                    &self.agents.iter().filter_map(|agent| agent.pid).collect::<Vec<_>>(),
                );
            }
            let Agent { pod, tail, .. } = &mut self.agents[at];
            tail.drain(LAST_OUTPUT).await;
            pod.state = match status.success() {
                true => PodState::Ended(None),
                false => PodState::Crashed(Crash {
                    cause: process::cause(status),
                    reason: process::describe(status),
                    log: tail.lines(),
                }),
            };
        }
        self.agents.retain(|agent| agent.is_left() || !agent.pod.deleting);
        self.agents.iter().map(|agent| agent.pod.clone()).collect()
    }
}

impl Agent {
    fn is_left(&self) -> bool {
        self.pid.is_some() || self.tail.is_open()
    }

    fn delete(&mut self, lost: bool) {
        if !std::mem::replace(&mut self.pod.deleting, true) {
            self.kill_at = Some(Instant::now() + if lost { Duration::ZERO } else { self.grace });
            self.signal(Signal::TERM);
            self.signal(Signal::CONT);
        }
    }

    fn signal(&self, signal: Signal) {
        if let Some(pid) = self.pid {
            let _ = kill_process(pid, signal);
        }
    }
}
