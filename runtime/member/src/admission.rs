//! What a process needs in order to reach the other workers, from its agent or from its machine.

use std::io::{self, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, ToSocketAddrs, UdpSocket};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use shoal_core::env::{self, heartbeat_interval};
use shoal_core::{WorkerId, digest};
use shoal_proto::{Hello, Welcome};
use shoal_transport::tcp::Settings;
use shoal_transport::{Key, random_u64};

use crate::local;

/// With no control plane, this is how a dead machine is found.
const SILENCE: Duration = Duration::from_secs(60);

#[derive(Debug, thiserror::Error)]
pub enum JoinError {
    #[error(transparent)]
    Environment(#[from] env::BadVariable),
    #[error("no answer from Shoal's agent: {0}")]
    Agent(#[from] io::Error),
    #[error("Shoal's agent refused this process: {0}")]
    Refused(String),
    #[error("no address of this machine leads to MASTER_ADDR ({0}); set SHOAL_ADDRESS")]
    Address(io::Error),
    #[error("WORLD_SIZE is above 1, but Shoal did not start this process; use `shoal run`")]
    OtherLauncher,
}

pub struct Admission {
    pub settings: Settings,
    /// Processes with the same number can open each other's memory.
    pub host: u64,
    /// The pod's, or the machine's.
    pub name: String,
    pub(crate) agent: Option<(UnixStream, Duration)>,
}

impl Admission {
    /// Leave to join the job as a worker. A process with no agent forms a job of its own.
    pub fn obtain() -> Result<Self, JoinError> {
        match env::read::<String>(env::AGENT) {
            Ok(agent) => Self::from_agent(&agent, false),
            Err(_) if env::read::<u32>("WORLD_SIZE").is_ok_and(|size| size > 1) => {
                Err(JoinError::OtherLauncher)
            }
            Err(_) => Ok(Self::without_agent(Key::generate(), Ipv4Addr::LOCALHOST.into())),
        }
    }

    /// For a group that the control plane knows nothing of. With no agent the key is no secret, and
    /// the caller must derive its own from it.
    pub fn for_fixed_group() -> Result<Self, JoinError> {
        if let Ok(agent) = env::read::<String>(env::AGENT) {
            let mut admission = Self::from_agent(&agent, true)?;
            (admission.settings.me, admission.settings.timeout) = (WorkerId(random_u64()), SILENCE);
            return Ok(Self { agent: None, ..admission });
        }
        let ip = match env::optional("SHOAL_ADDRESS")? {
            Some(ip) => ip,
            None => own_address().map_err(JoinError::Address)?,
        };
        let mut admission = Self::without_agent(Key::PUBLIC, ip);
        admission.settings.encrypt = env::optional("SHOAL_ENCRYPT")?.unwrap_or(true);
        if env::optional("SHOAL_SHARED_MEMORY")? == Some(false) {
            admission.host = random_u64();
        }
        Ok(admission)
    }

    fn from_agent(agent: &str, as_guest: bool) -> Result<Self, JoinError> {
        let me = WorkerId(env::read(env::WORKER)?);
        let mut socket = UnixStream::connect_addr(&local::address(agent)?)?;
        socket.write_all(&local::encode(&Hello { worker: me.0, as_guest }))?;
        let welcome: Welcome = local::read(&socket)?;
        if !welcome.refusal.is_empty() {
            return Err(JoinError::Refused(welcome.refusal));
        }
        let heartbeat_timeout = Duration::from_millis(welcome.heartbeat_timeout_ms);
        let settings = Settings {
            me,
            ip: welcome.ip.parse::<IpAddr>().map_err(io::Error::other)?,
            key: welcome.key.parse().map_err(io::Error::other)?,
            encrypt: welcome.encrypt,
            // A dead machine should be found by its heartbeats, which blame no link.
            timeout: heartbeat_timeout.saturating_mul(2),
        };
        let agent = Some((socket, heartbeat_interval(heartbeat_timeout)));
        Ok(Self { settings, host: welcome.host, name: env::read(env::POD)?, agent })
    }

    fn without_agent(key: Key, ip: IpAddr) -> Self {
        let settings =
            Settings { me: WorkerId(random_u64()), ip, key, encrypt: true, timeout: SILENCE };
        // One user's processes can reach each other under /proc if they share a kernel and its ids.
        let kernel = std::fs::read("/proc/sys/kernel/random/boot_id")
            .ok()
            .zip(std::fs::read_link("/proc/self/ns/pid").ok());
        let hash = |kernel| digest((kernel, rustix::process::geteuid().as_raw()));
        let name = rustix::system::uname().nodename().to_string_lossy().into_owned();
        Self { settings, host: kernel.map_or_else(random_u64, hash), name, agent: None }
    }
}

/// The address that this machine would use to reach rank 0's. Finding it sends nothing.
fn own_address() -> io::Result<IpAddr> {
    let Ok(master) = std::env::var("MASTER_ADDR") else { return Ok(Ipv4Addr::LOCALHOST.into()) };
    let masters = (master.trim_matches(['[', ']']), 1).to_socket_addrs()?;
    let master = masters.min_by_key(|address| address.is_ipv6()).ok_or(io::ErrorKind::NotFound)?;
    let any: IpAddr =
        if master.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let probe = UdpSocket::bind((any, 0))?;
    probe.connect(master)?;
    Ok(probe.local_addr()?.ip())
}
