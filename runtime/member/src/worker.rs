//! A worker's side of membership.

use std::collections::HashSet;
use std::io::{self, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use shoal_core::{
    Broken, Contact, Epoch, Membership, Saving, Synced, TableReport, WorkerId, WorkerStatus, limits,
};
use shoal_proto::{Notice, required};
use shoal_transport::waiting::{self, NAP};
use shoal_transport::{Alarm, Stopwatch};

use crate::{Admission, local};

const BEATS_AVERAGED: f32 = 10.0;

impl Admission {
    /// Offers the worker for the next epoch. `alarm` is raised whenever its epoch is over.
    pub fn join(self, contact: Contact, alarm: Arc<Alarm>) -> io::Result<Member> {
        let id = self.settings.me;
        let mut state = State {
            status: WorkerStatus::new(contact),
            membership: Arc::default(),
            dismissed: false,
            orphaned: false,
            entered: Arc::default(),
            alarms: Vec::new(),
            agent: self.agent.as_ref().map(|(socket, _)| socket.try_clone()).transpose()?,
        };
        if state.agent.is_none() {
            let members = vec![shoal_core::Member { id, pod: self.name.clone(), contact }];
            state.membership = Arc::new(Membership { epoch: Epoch(1), members, ..<_>::default() });
        }
        let shared = Arc::new(Shared {
            state: Mutex::new(state),
            changed: Condvar::new(),
            superseded: AtomicBool::new(false),
            step: AtomicU64::new(0),
            useful_us: AtomicU64::new(0),
            alarm,
        });
        if let Some((socket, interval)) = self.agent {
            let shared = shared.clone();
            std::thread::Builder::new().name("shoal-member".into()).spawn(move || {
                let _ = shared.alarm.memory().while_watched(|| shared.listen(&socket, interval));
                shared.hear(|state| state.orphaned = true);
            })?;
        }
        Ok(Member { id, shared, announce_step: true, started: Instant::now() })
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
    started: Instant,
}

struct Shared {
    state: Mutex<State>,
    changed: Condvar,
    alarm: Arc<Alarm>,
    // A healthy step touches only these, and takes no lock.
    superseded: AtomicBool,
    step: AtomicU64,
    useful_us: AtomicU64,
}

struct State {
    status: WorkerStatus,
    membership: Arc<Membership>,
    dismissed: bool,
    /// The agent is gone.
    orphaned: bool,
    /// The epoch that the worker last entered.
    entered: Arc<Membership>,
    /// Those of the named groups of that epoch.
    alarms: Vec<Weak<Alarm>>,
    agent: Option<UnixStream>,
}

impl Member {
    /// Waits for a newer epoch that has this worker in it, however long that takes. It calls
    /// `meanwhile` now and then.
    pub fn next_epoch(&mut self, meanwhile: impl FnMut()) -> io::Result<Next> {
        self.announce_step = true;
        let next = self.shared.wait(meanwhile, |state| {
            let membership = &state.membership;
            if state.dismissed || membership.finished {
                return Some(Next::Leave);
            }
            let is_open = membership.is_open_to(self.id, state.entered.epoch);
            is_open.then(|| Next::Enter(membership.clone()))
        })?;
        if let Next::Enter(membership) = &next {
            self.shared.hear(|state| {
                state.raise_alarms();
                state.entered = membership.clone();
            });
        }
        Ok(next)
    }

    /// Says that the worker holds its epoch's state, and waits until all do. False if the epoch
    /// ends first.
    pub fn start(&mut self, synced: Synced) -> io::Result<bool> {
        self.shared.tell(|status| {
            self.shared.step.store(synced.step, Relaxed);
            self.shared.useful_us.store(0, Relaxed);
            status.synced = synced;
        });
        let started = self.shared.wait(
            || {},
            |state| match state.membership.is_live(synced.epoch) {
                true => (state.agent.is_none() || state.membership.started == synced.epoch)
                    .then_some(true),
                false => Some(false),
            },
        );
        self.started = Instant::now();
        started
    }

    /// Whether Shoal started this process.
    pub fn is_supervised(&self) -> bool {
        self.shared.state.lock().agent.is_some()
    }

    /// Says that every rank has reached the end, and waits until the store records that.
    pub fn finish(&self) -> io::Result<()> {
        self.shared.tell(|status| status.finished = true);
        self.shared
            .wait(|| {}, |state| (state.agent.is_none() || state.membership.finished).then_some(()))
    }

    pub fn reporter(&self) -> Reporter {
        Reporter(self.shared.clone())
    }

    /// The newest membership that the worker has heard of.
    pub fn membership(&self) -> Arc<Membership> {
        self.shared.state.lock().membership.clone()
    }

    /// For fuzzing, where no agent lists the servers.
    #[doc(hidden)]
    pub fn assume(&self, servers: shoal_core::Servers) {
        Arc::make_mut(&mut self.shared.state.lock().membership).servers = servers;
    }

    /// A newer epoch waits for the end of this step.
    #[inline]
    pub fn is_superseded(&self) -> bool {
        self.shared.superseded.load(Relaxed)
    }

    /// It has heard of a newer epoch, and is not left out of the job by that.
    pub fn is_known_to_stay(&self) -> bool {
        let State { membership, dismissed, .. } = &*self.shared.state.lock();
        let is_listed = membership.members.is_empty() || membership.rank_of(self.id).is_some();
        self.is_superseded() && !dismissed && is_listed
    }

    pub fn leave(&mut self) {
        self.shared.tell(|_| {});
        if let Some(agent) = &self.shared.state.lock().agent {
            let _ = agent.shutdown(Shutdown::Both);
        }
    }

    /// True for an epoch's first step.
    #[inline]
    pub fn made_final(&mut self, step: u64) -> bool {
        self.shared.step.store(step, Relaxed);
        self.shared.useful_us.store(self.started.elapsed().as_micros() as u64, Relaxed);
        // An epoch's first step clears the job's count of failures, so it cannot wait.
        let is_first = std::mem::take(&mut self.announce_step);
        if is_first {
            self.shared.tell(|_| {});
        }
        is_first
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

/// Lets a worker's groups tell the control plane of a failure, and hear of one.
#[derive(Clone)]
pub struct Reporter(Arc<Shared>);

impl Reporter {
    /// Says that the epoch cannot go on. Returns words for the ranks that are known to be gone.
    pub fn broke(&self, suspect: Option<WorkerId>) -> String {
        let (entered, newest) = {
            let state = self.0.state.lock();
            (state.entered.clone(), state.membership.clone())
        };
        self.0.tell(|status| {
            status.broken.take_if(|broken| broken.epoch != entered.epoch);
            status.broken.get_or_insert(Broken { epoch: entered.epoch, suspect });
        });
        let staying: HashSet<_> = newest.members.iter().map(|member| member.id).collect();
        let gone = entered
            .members
            .iter()
            .zip(0..)
            .filter(|(member, _)| !staying.is_empty() && !staying.contains(&member.id));
        gone.map(|(member, rank)| format!("; rank {rank} in pod {} is gone", member.pod)).collect()
    }

    pub fn saving(&self, change: impl FnOnce(&mut Saving)) {
        self.0.tell(|status| change(&mut status.saving));
    }

    /// The next heartbeat carries the change.
    pub fn tables(&self, change: impl FnOnce(&mut TableReport)) {
        change(&mut self.0.state.lock().status.tables);
    }

    /// Likewise.
    pub fn note(&self, note: String) {
        if note.len() <= limits::NOTE_BYTES {
            self.0.state.lock().status.note = note;
        }
    }

    /// The newest membership that the process has heard of.
    pub fn membership(&self) -> Arc<Membership> {
        self.0.state.lock().membership.clone()
    }

    /// The job has let the process go, or its agent is gone.
    pub fn is_released(&self) -> bool {
        let state = self.0.state.lock();
        state.dismissed || state.orphaned
    }

    /// Returns after a nap, or sooner if there is news.
    pub fn await_news(&self) {
        self.0.changed.wait_for(&mut self.0.state.lock(), NAP);
    }

    /// Lowers the alarm until then.
    pub fn raise_at_end_of_epoch(&self, alarm: &Arc<Alarm>) {
        self.0.hear(|state| {
            alarm.set(false);
            state.alarms.retain(|alarm| alarm.strong_count() > 0);
            state.alarms.push(Arc::downgrade(alarm));
        });
    }
}

impl State {
    fn raise_alarms(&mut self) {
        self.alarms.drain(..).filter_map(|alarm| alarm.upgrade()).for_each(|alarm| alarm.set(true));
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        self.leave();
    }
}

impl Shared {
    /// Hears notices and sends heartbeats until the agent's socket closes.
    fn listen(&self, socket: &UnixStream, interval: Duration) -> io::Result<()> {
        let (mut due, mut activity) = (Instant::now(), 0);
        let mut in_calls = Stopwatch::total();
        loop {
            if Instant::now() >= due {
                let before = std::mem::replace(&mut activity, waiting::activity());
                let added = Stopwatch::total().saturating_sub(in_calls);
                in_calls += added;
                let share = added.div_duration_f32(interval + due.elapsed()).min(1.0);
                self.tell(|status| {
                    status.busy = activity == before;
                    status.in_collectives += (share - status.in_collectives) / BEATS_AVERAGED;
                });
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
        let is_over = state.orphaned || !state.membership.is_live(state.entered.epoch);
        self.alarm.set(is_over);
        if is_over {
            state.raise_alarms();
        }
        self.superseded.store(state.membership.epoch > state.entered.epoch, Relaxed);
        self.changed.notify_all();
    }

    fn tell(&self, change: impl FnOnce(&mut WorkerStatus)) {
        let State { status, agent, .. } = &mut *self.state.lock();
        change(status);
        status.step = self.step.load(Relaxed);
        status.useful = Duration::from_micros(self.useful_us.load(Relaxed));
        if let Some(agent) = agent {
            // If the agent is gone, the listening thread finds out.
            let _ = agent.write_all(&local::encode(&shoal_proto::WorkerStatus::from(&*status)));
        }
    }

    fn wait<T>(
        &self,
        mut meanwhile: impl FnMut(),
        ready: impl Fn(&State) -> Option<T>,
    ) -> io::Result<T> {
        let mut state = self.state.lock();
        loop {
            if let Some(value) = ready(&state) {
                return Ok(value);
            }
            if state.orphaned {
                return Err(io::Error::new(io::ErrorKind::ConnectionAborted, "it is gone"));
            }
            let napped = self.changed.wait_for(&mut state, NAP).timed_out();
            let between_naps = || {
                meanwhile();
                waiting::may_go_on()
            };
            if napped && !MutexGuard::unlocked(&mut state, between_naps) {
                return Err(io::ErrorKind::Interrupted.into());
            }
        }
    }
}
