//! The environment contract: what an agent is started with, and what it gives its workers.

use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;
use std::time::Duration;

use crate::WorkerId;

/// The job's private key. The agent keeps it out of its workers' environment.
pub const KEY: &str = "SHOAL_KEY";
pub const POD: &str = "SHOAL_POD";
/// The address that peers reach this pod at.
pub const POD_IP: &str = "SHOAL_POD_IP";
/// The name of the agent's socket, in the abstract namespace.
pub const AGENT: &str = "SHOAL_AGENT";
/// The worker's id, which admits it to that socket.
pub const WORKER: &str = "SHOAL_WORKER";

/// A variable that is missing or malformed.
#[derive(Debug, thiserror::Error)]
#[error("the environment variable {0} is missing or malformed")]
pub struct BadVariable(pub &'static str);

pub fn read<T: FromStr>(name: &'static str) -> Result<T, BadVariable> {
    std::env::var(name).ok().and_then(|text| text.parse().ok()).ok_or(BadVariable(name))
}

pub fn optional<T: FromStr>(name: &'static str) -> Result<Option<T>, BadVariable> {
    std::env::var_os(name).map(|_| read(name)).transpose()
}

/// What the planner tells an agent. [`KEY`] and [`POD_IP`] come beside it.
#[derive(Clone, Debug, PartialEq)]
pub struct PodSettings {
    pub job: String,
    pub uid: String,
    pub pod: String,
    pub index: u32,
    pub processes: u32,
    pub max_restarts: u32,
    pub heartbeat_timeout: Duration,
    pub hang_timeout: Duration,
    pub encrypt: bool,
    pub control: ControlAddress,
    pub sharing: Sharing,
    /// A folder that the pod may write to.
    pub scratch: String,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ControlAddress {
    /// `host:port`, resolved afresh for each connection.
    pub address: String,
    pub public_key: String,
}

/// Which workers use shared memory between them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Sharing {
    Pod,
    /// Every pod is on one machine and sees the others' processes.
    Job,
}

impl PodSettings {
    pub fn to_env(&self) -> Vec<(&'static str, String)> {
        vec![
            ("SHOAL_JOB", self.job.clone()),
            ("SHOAL_JOB_UID", self.uid.clone()),
            (POD, self.pod.clone()),
            ("SHOAL_INDEX", self.index.to_string()),
            ("SHOAL_PROCESSES", self.processes.to_string()),
            ("SHOAL_MAX_RESTARTS", self.max_restarts.to_string()),
            ("SHOAL_HEARTBEAT_TIMEOUT", self.heartbeat_timeout.as_secs().to_string()),
            ("SHOAL_HANG_TIMEOUT", self.hang_timeout.as_secs().to_string()),
            ("SHOAL_ENCRYPT", self.encrypt.to_string()),
            ("SHOAL_CONTROL", self.control.address.clone()),
            ("SHOAL_CONTROL_KEY", self.control.public_key.clone()),
            ("SHOAL_ONE_HOST", (self.sharing == Sharing::Job).to_string()),
            ("SHOAL_SCRATCH", self.scratch.clone()),
        ]
    }

    pub fn from_env() -> Result<Self, BadVariable> {
        Ok(Self {
            job: read("SHOAL_JOB")?,
            uid: read("SHOAL_JOB_UID")?,
            pod: read(POD)?,
            index: read("SHOAL_INDEX")?,
            processes: read("SHOAL_PROCESSES")?,
            max_restarts: read("SHOAL_MAX_RESTARTS")?,
            heartbeat_timeout: Duration::from_secs(read("SHOAL_HEARTBEAT_TIMEOUT")?),
            hang_timeout: Duration::from_secs(read("SHOAL_HANG_TIMEOUT")?),
            encrypt: read("SHOAL_ENCRYPT")?,
            control: ControlAddress {
                address: read("SHOAL_CONTROL")?,
                public_key: read("SHOAL_CONTROL_KEY")?,
            },
            sharing: if read("SHOAL_ONE_HOST")? { Sharing::Job } else { Sharing::Pod },
            scratch: read("SHOAL_SCRATCH")?,
        })
    }
}

/// The time between heartbeats, for a given timeout.
pub fn heartbeat_interval(timeout: Duration) -> Duration {
    (timeout / 10).min(Duration::from_millis(500))
}

/// One launch of one process.
#[derive(Clone, Copy, Debug)]
pub struct Launch<'a> {
    pub id: WorkerId,
    pub local_rank: u32,
    pub replicas: u32,
    pub restart_count: u32,
    pub master: SocketAddr,
    pub agent_socket: &'a str,
    pub error_file: &'a str,
}

/// The variables that torchrun gives a worker, those that configure torchrun itself, and Shoal's.
pub fn worker_env(pod: &PodSettings, launch: &Launch<'_>) -> Vec<(&'static str, String)> {
    let rank = u64::from(pod.index) * u64::from(pod.processes) + u64::from(launch.local_rank);
    let world_size = u64::from(launch.replicas) * u64::from(pod.processes);
    let mut env = Vec::new();
    let mut set = |names: &[&'static str], value: &dyn ToString| {
        env.extend(names.iter().map(|&name| (name, value.to_string())));
    };
    set(&["RANK", "ROLE_RANK"], &rank);
    set(&["WORLD_SIZE", "ROLE_WORLD_SIZE"], &world_size);
    set(&["LOCAL_RANK"], &launch.local_rank);
    set(&["LOCAL_WORLD_SIZE", "PET_NPROC_PER_NODE"], &pod.processes);
    set(&["GROUP_RANK", "PET_NODE_RANK"], &pod.index);
    set(&["GROUP_WORLD_SIZE", "PET_NNODES"], &launch.replicas);
    set(&["ROLE_NAME"], &"default");
    set(&["MASTER_ADDR", "PET_MASTER_ADDR"], &launch.master.ip());
    set(&["MASTER_PORT", "PET_MASTER_PORT"], &launch.master.port());
    set(&["TORCHELASTIC_RESTART_COUNT"], &launch.restart_count);
    set(&["TORCHELASTIC_MAX_RESTARTS"], &pod.max_restarts);
    set(&["TORCHELASTIC_RUN_ID"], &pod.uid);
    set(&["TORCHELASTIC_USE_AGENT_STORE"], &"False");
    set(&["TORCHELASTIC_ERROR_FILE"], &launch.error_file);
    set(&["TORCHELASTIC_SIGNALS_TO_HANDLE"], &"SIGTERM,SIGINT,SIGHUP,SIGQUIT");
    set(&[AGENT], &launch.agent_socket);
    set(&[WORKER], &launch.id.0);
    env
}

/// Variables that a worker gets unless the user set them.
pub fn worker_defaults(threads: usize, pod_ip: IpAddr) -> Vec<(&'static str, String)> {
    let mut env = vec![
        ("OMP_NUM_THREADS", threads.to_string()),
        ("PYTHONUNBUFFERED", "1".into()),
        ("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1".into()),
    ];
    if pod_ip.is_loopback() {
        env.extend([("GLOO_SOCKET_IFNAME", "lo".into()), ("NCCL_SOCKET_IFNAME", "lo".into())]);
    }
    env
}
