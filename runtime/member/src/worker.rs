//! A worker's side of membership.

use std::io::{self, Write};
use std::net::{IpAddr, Ipv4Addr, Shutdown};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use shoal_core::env::{self, heartbeat_interval};
use shoal_core::{Broken, Contact, Epoch, Membership, Synced, WorkerId, WorkerStatus, limits};
use shoal_proto::{Hello, Notice, Welcome, required};
use shoal_transport::tcp::Settings;
use shoal_transport::{Alarm, Key};

use crate::local;

#[derive(Debug, thiserror::Error)]
pub enum JoinError {
    #[error(transparent)]
    Environment(#[from] env::BadVariable),
    #[error("cannot talk to Shoal's agent: {0}")]
    Agent(#[from] io::Error),
    #[error("Shoal's agent refused this process: {0}")]
    Refused(String),
}

/// Leave to join a job, and what is needed to reach its other workers.
pub struct Admission {
    pub settings: Settings,
    pub host: u64,
    agent: Option<(UnixStream, Duration)>,
}

impl Admission {
    /// Asks this process's agent. A process that has none forms a job of its own.
    pub fn obtain() -> Result<Self, JoinError> {
        let Ok(name) = env::read::<String>(env::AGENT) else {
            let (me, ip) = (WorkerId(shoal_transport::random_u64()), Ipv4Addr::LOCALHOST.into());
            let timeout = Duration::from_secs(1);
            let settings = Settings { me, ip, key: Key::generate(), encrypt: true, timeout };
            return Ok(Self { settings, host: 0, agent: None });
        };
        let me = WorkerId(env::read(env::WORKER)?);
        let mut socket = UnixStream::connect_addr(&local::address(&name)?)?;
        socket.write_all(&local::encode(&Hello { worker: me.0 }))?;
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
        Ok(Self { settings, host: welcome.host, agent })
    }

    /// Offers the worker for the next epoch. `alarm` is raised whenever its epoch is over.
    pub fn join(self, contact: Contact, alarm: Arc<Alarm>) -> io::Result<Member> {
        let id = self.settings.me;
        let mut state = State {
            status: WorkerStatus::new(contact),
            membership: Arc::default(),
            dismissed: false,
            orphaned: false,
            epoch: Epoch::NONE,
            agent: self.agent.as_ref().map(|(socket, _)| socket.try_clone()).transpose()?,
        };
        if state.agent.is_none() {
            let members = vec![shoal_core::Member { id, pod: String::new(), contact }];
            state.membership = Arc::new(Membership { epoch: Epoch(1), members, ..<_>::default() });
        }
        let shared = Arc::new(Shared {
            state: Mutex::new(state),
            changed: Condvar::new(),
            superseded: AtomicBool::new(false),
            step: AtomicU64::new(0),
            activity: AtomicU64::new(0),
            alarm,
        });
        if let Some((socket, interval)) = self.agent {
            let shared = shared.clone();
            std::thread::Builder::new().name("shoal-member".into()).spawn(move || {
                let _ = shared.listen(&socket, interval);
                shared.hear(|state| state.orphaned = true);
            })?;
        }
        Ok(Member { id, shared, announce_step: true })
    }
}

/// What a worker is to do next.
pub enum Next {
    Enter(Arc<Membership>),
    /// The job has finished, or goes on without this worker.
    Leave,
}

pub struct Member {
    id: WorkerId,
    shared: Arc<Shared>,
    announce_step: bool,
}

struct Shared {
    state: Mutex<State>,
    changed: Condvar,
    alarm: Arc<Alarm>,
    // A healthy step touches only these three, and takes no lock.
    superseded: AtomicBool,
    step: AtomicU64,
    /// Counts entries to and exits from Shoal's calls, so it is odd within one.
    activity: AtomicU64,
}

struct State {
    status: WorkerStatus,
    membership: Arc<Membership>,
    dismissed: bool,
    /// The agent is gone.
    orphaned: bool,
    /// The epoch that the worker last entered.
    epoch: Epoch,
    agent: Option<UnixStream>,
}

impl Member {
    /// Waits for a newer epoch that has this worker in it, however long that takes.
    pub fn next_epoch(&mut self) -> io::Result<Next> {
        self.announce_step = true;
        let next = self.shared.wait(|state| {
            let membership = &state.membership;
            if state.dismissed || membership.finished {
                return Some(Next::Leave);
            }
            let open = membership.epoch > state.epoch && membership.is_live(membership.epoch);
            (open && membership.rank_of(self.id).is_some()).then(|| Next::Enter(membership.clone()))
        })?;
        if let Next::Enter(membership) = &next {
            self.shared.hear(|state| state.epoch = membership.epoch);
        }
        Ok(next)
    }

    /// Says that the worker holds its epoch's state, and waits until all do. False if the epoch
    /// ends first.
    pub fn start(&self, synced: Synced) -> io::Result<bool> {
        self.shared.step.store(synced.step, Relaxed);
        self.shared.tell(|status| status.synced = synced);
        self.shared.wait(|state| match state.membership.is_live(synced.epoch) {
            true => {
                (state.agent.is_none() || state.membership.started == synced.epoch).then_some(true)
            }
            false => Some(false),
        })
    }

    /// Says that every rank has reached the end, and waits until the store records that.
    pub fn finish(&self) -> io::Result<()> {
        self.shared.tell(|status| status.finished = true);
        self.shared.wait(|state| (state.agent.is_none() || state.membership.finished).then_some(()))
    }

    pub fn broke(&self, broken: Broken) {
        self.shared.tell(|status| status.broken = Some(broken));
    }

    /// The newest membership that the worker has heard of.
    pub fn membership(&self) -> Arc<Membership> {
        self.shared.state.lock().membership.clone()
    }

    /// A newer epoch waits for the end of this step.
    #[inline]
    pub fn is_superseded(&self) -> bool {
        self.shared.superseded.load(Relaxed)
    }

    #[inline]
    pub fn made_final(&mut self, step: u64) {
        self.shared.step.store(step, Relaxed);
        // An epoch's first step clears the job's count of failures, so it cannot wait.
        if std::mem::take(&mut self.announce_step) {
            self.shared.tell(|_| {});
        }
    }

    /// Marks an entry to or an exit from one of Shoal's calls. Time within one is never a hang.
    #[inline]
    pub fn cross(&self) {
        self.shared.activity.store(self.shared.activity.load(Relaxed) + 1, Relaxed);
    }

    /// Sets a metric for the next heartbeat. False if that would pass the limits.
    #[must_use]
    pub fn report(&self, name: &str, value: f64) -> bool {
        let metrics = &mut self.shared.state.lock().status.metrics;
        if let Some(old) = metrics.get_mut(name) {
            *old = value;
            return true;
        }
        let fits = metrics.len() < limits::METRICS && name.len() <= limits::METRIC_NAME_BYTES;
        fits && metrics.insert(name.into(), value).is_none()
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        self.shared.tell(|_| {});
        if let Some(agent) = &self.shared.state.lock().agent {
            let _ = agent.shutdown(Shutdown::Both);
        }
    }
}

impl Shared {
    /// Hears notices and sends heartbeats until the agent's socket closes.
    fn listen(&self, socket: &UnixStream, interval: Duration) -> io::Result<()> {
        let (mut due, mut activity) = (Instant::now(), 0);
        loop {
            if Instant::now() >= due {
                let before = std::mem::replace(&mut activity, self.activity.load(Relaxed));
                self.tell(|status| status.busy = activity == before && activity % 2 == 0);
                due = Instant::now() + interval;
            }
            let limit = Timespec::try_from(due.saturating_duration_since(Instant::now())).ok();
            if poll(&mut [PollFd::new(socket, PollFlags::IN)], limit.as_ref()) != Ok(1) {
                continue;
            }
            let Notice { membership, dismissed } = local::read(socket)?;
            let membership: Membership =
                required(membership, "notice").map_err(io::Error::other)?;
            let aborted = membership.aborted;
            self.hear(|state| (state.membership, state.dismissed) = (membership.into(), dismissed));
            self.tell(|status| status.heard_abort = aborted);
        }
    }

    fn hear(&self, change: impl FnOnce(&mut State)) {
        let mut state = self.state.lock();
        change(&mut state);
        self.alarm.set(state.orphaned || !state.membership.is_live(state.epoch));
        self.superseded.store(state.membership.epoch > state.epoch, Relaxed);
        self.changed.notify_all();
    }

    fn tell(&self, change: impl FnOnce(&mut WorkerStatus)) {
        let State { status, agent, .. } = &mut *self.state.lock();
        change(status);
        status.step = self.step.load(Relaxed);
        if let Some(agent) = agent {
            // If the agent is gone, the listening thread finds out.
            let _ = agent.write_all(&local::encode(&shoal_proto::WorkerStatus::from(&*status)));
        }
    }

    fn wait<T>(&self, ready: impl Fn(&State) -> Option<T>) -> io::Result<T> {
        let mut state = self.state.lock();
        loop {
            if let Some(value) = ready(&state) {
                return Ok(value);
            }
            if state.orphaned {
                return Err(io::Error::new(io::ErrorKind::ConnectionAborted, "it is gone"));
            }
            self.changed.wait(&mut state);
        }
    }
}
