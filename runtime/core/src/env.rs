//! The environment contract: what an agent is started with, and what it gives its workers.

use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;
use std::time::Duration;

use crate::{Role, WorkerId};

/// The job's private key. The agent keeps it out of its workers' environment.
pub const KEY: &str = "SHOAL_KEY";
pub const POD: &str = "SHOAL_POD";
/// The pod's number among those of its role.
pub const INDEX: &str = "SHOAL_INDEX";
/// The address that peers reach this pod at.
pub const POD_IP: &str = "SHOAL_POD_IP";
/// The name of the agent's socket, in the abstract namespace.
pub const AGENT: &str = "SHOAL_AGENT";
/// The worker's id, which admits it to that socket.
pub const WORKER: &str = "SHOAL_WORKER";
/// A folder that the pod may write to.
pub const SCRATCH: &str = "SHOAL_SCRATCH";
/// The program's own folder, which is on the job's volume if it has one.
pub const OUTPUT_DIR: &str = "SHOAL_OUTPUT_DIR";
/// How many clients an FLInstance runs itself.
pub const CLIENTS: &str = "SHOAL_CLIENTS";
/// A federated client's credentials, as text.
pub const CREDENTIALS: &str = "SHOAL_CREDENTIALS";
/// Where a worker writes its threads' stacks when it gets [`STACK_SIGNAL`].
pub const STACK_FILE: &str = "SHOAL_STACK_FILE";
/// A real-time signal that neither the C library nor PyTorch uses. By default it kills.
pub const STACK_SIGNAL: i32 = 55;

pub const JOB_UID: &str = "SHOAL_JOB_UID";
/// Set in a pod of one of Kueue's groups, which keep a place only for a pod that has failed.
pub const KEEPS_PLACE: &str = "SHOAL_KEEPS_PLACE";
/// What the agent of such a pod exits with, to be replaced.
pub const REPLACE_ME: u8 = 143;

/// An elastic worker that exits with this code fails its job at once. It is `EX_CONFIG`.
pub const FATAL_EXIT: i32 = 78;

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
    pub role: Role,
    pub index: u32,
    pub processes: u32,
    pub max_restarts: u32,
    pub heartbeat_timeout: Duration,
    pub hang_timeout: Duration,
    pub encrypt: bool,
    pub control: ControlAddress,
    pub sharing: Sharing,
    pub scratch: String,
    pub output_dir: String,
    pub storage: Option<StorageSettings>,
    pub budget: Budget,
}

/// What one process may spend on embedding tables.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Budget {
    pub memory_mib: Option<u32>,
    pub disk_mib: Option<u32>,
}

impl Budget {
    const NAMES: [&str; 2] = ["SHOAL_TABLE_MEMORY_MIB", "SHOAL_TABLE_DISK_MIB"];

    fn to_env(self) -> impl Iterator<Item = (&'static str, String)> {
        let all = Self::NAMES.into_iter().zip([self.memory_mib, self.disk_mib]);
        all.filter_map(|(name, value)| Some((name, value?.to_string())))
    }

    pub fn from_env() -> Result<Self, BadVariable> {
        Ok(Self { memory_mib: optional(Self::NAMES[0])?, disk_mib: optional(Self::NAMES[1])? })
    }
}

/// Where and how often a job's workers write durable checkpoints.
#[derive(Clone, Debug, PartialEq)]
pub struct StorageSettings {
    /// The job's own folder: a path, or `s3://BUCKET/PREFIX`.
    pub uri: String,
    pub s3: S3Settings,
    pub every: Duration,
    pub keep: usize,
    /// Where to start from while the job has no checkpoint of its own.
    pub resume_from: Option<String>,
    /// It is known to have one. Otherwise a job that has never started need not look.
    pub is_used: bool,
}

/// The credentials come from the usual `AWS_*` variables.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct S3Settings {
    pub endpoint: Option<String>,
    pub region: Option<String>,
}

impl StorageSettings {
    fn to_env(&self) -> impl Iterator<Item = (&'static str, String)> {
        let all = [
            ("SHOAL_STORAGE", Some(self.uri.clone())),
            ("SHOAL_STORAGE_USED", Some(self.is_used.to_string())),
            ("SHOAL_S3_ENDPOINT", self.s3.endpoint.clone()),
            ("SHOAL_S3_REGION", self.s3.region.clone()),
            ("SHOAL_CHECKPOINT_SECONDS", Some(self.every.as_secs().to_string())),
            ("SHOAL_CHECKPOINT_KEEP", Some(self.keep.to_string())),
            ("SHOAL_RESUME_FROM", self.resume_from.clone()),
        ];
        all.into_iter().filter_map(|(name, value)| Some((name, value?)))
    }

    pub fn from_env() -> Result<Option<Self>, BadVariable> {
        let Some(uri) = optional("SHOAL_STORAGE")? else { return Ok(None) };
        Ok(Some(Self {
            uri,
            s3: S3Settings {
                endpoint: optional("SHOAL_S3_ENDPOINT")?,
                region: optional("SHOAL_S3_REGION")?,
            },
            every: Duration::from_secs(read("SHOAL_CHECKPOINT_SECONDS")?),
            keep: read("SHOAL_CHECKPOINT_KEEP")?,
            resume_from: optional("SHOAL_RESUME_FROM")?,
            is_used: read("SHOAL_STORAGE_USED")?,
        }))
    }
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
        let mut env = vec![
            ("SHOAL_JOB", self.job.clone()),
            (JOB_UID, self.uid.clone()),
            (POD, self.pod.clone()),
            ("SHOAL_ROLE", self.role.name().into()),
            (INDEX, self.index.to_string()),
            ("SHOAL_PROCESSES", self.processes.to_string()),
            ("SHOAL_MAX_RESTARTS", self.max_restarts.to_string()),
            ("SHOAL_HEARTBEAT_TIMEOUT", self.heartbeat_timeout.as_secs().to_string()),
            ("SHOAL_HANG_TIMEOUT", self.hang_timeout.as_secs().to_string()),
            ("SHOAL_ENCRYPT", self.encrypt.to_string()),
            ("SHOAL_CONTROL", self.control.address.clone()),
            ("SHOAL_CONTROL_KEY", self.control.public_key.clone()),
            ("SHOAL_ONE_HOST", (self.sharing == Sharing::Job).to_string()),
            (SCRATCH, self.scratch.clone()),
            (OUTPUT_DIR, self.output_dir.clone()),
        ];
        env.extend(self.storage.iter().flat_map(StorageSettings::to_env));
        env.extend(self.budget.to_env());
        env
    }

    pub fn from_env() -> Result<Self, BadVariable> {
        Ok(Self {
            job: read("SHOAL_JOB")?,
            uid: read(JOB_UID)?,
            pod: read(POD)?,
            role: Role::named(&read::<String>("SHOAL_ROLE")?),
            index: read(INDEX)?,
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
            scratch: read(SCRATCH)?,
            output_dir: read(OUTPUT_DIR)?,
            storage: StorageSettings::from_env()?,
            budget: Budget::from_env()?,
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
    pub stack_file: &'a str,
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
    set(&[STACK_FILE], &launch.stack_file);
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
