//! A group of ranks, and the order of its calls.

mod collectives;
mod device;
mod failure;
mod forming;
mod messages;
mod named;
mod pattern;
mod pending;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock, mpsc};
use std::time::Duration;

use parking_lot::Mutex;
use shoal_core::{Contact, Epoch, Membership};
use shoal_member::Reporter;
use shoal_tensor::Element;
use shoal_transport::shm::{Circle, Memory, SharedBuffer};
use shoal_transport::tcp::{Caller, Mesh, Post, Settings};
use shoal_transport::{Alarm, Error as Fault, waiting};

pub(crate) use self::collectives::zeroed;
pub use self::forming::Invitation;
pub use self::pattern::Pattern;
pub use self::pending::Pending;
use crate::Error;
use crate::call::Call;
use crate::engine::Engine;
use crate::faults::Faults;

/// Ranks that make the same collective calls in the same order. Clones are handles to one group.
#[derive(Clone)]
pub struct Group {
    shared: Arc<Shared>,
    /// This handle belongs to the thread that runs the non-blocking calls.
    in_background: bool,
}

struct Shared {
    settings: Settings,
    contact: Contact,
    memory: Arc<Memory>,
    alarm: Arc<Alarm>,
    engine: Mutex<Engine>,
    rank: AtomicUsize,
    size: AtomicUsize,
    /// What is needed while a call has the engine.
    layout: Mutex<Layout>,
    has_failed: AtomicBool,
    failure: Mutex<Option<Error>>,
    /// Present in an elastic job, whose control plane spreads the word of a loss.
    reporter: OnceLock<Reporter>,
    faults: OnceLock<Faults>,
    background: Mutex<Option<mpsc::Sender<pending::Job>>>,
    queued: AtomicUsize,
    device: Mutex<device::Side>,
}

struct Layout {
    membership: Membership,
    post: Arc<Post>,
    local_ranks: Range<usize>,
    /// Empty for the group of a whole job.
    world_ranks: Vec<usize>,
    children: BTreeMap<String, named::Named>,
    is_destroyed: bool,
}

impl Group {
    /// Opens a rank's port and shared memory. Ranks with the same `host` use the latter. Programs
    /// get their groups from a [`World`](crate::World) or an [`Invitation`] instead.
    pub fn open(settings: Settings, host: u64) -> Result<Self, Error> {
        let open = || -> std::io::Result<_> {
            let memory = Memory::new(settings.me)?;
            let alarm = Arc::new(Alarm::new(memory.clone())?);
            Ok((Mesh::listen(settings.clone(), alarm.clone())?, memory, alarm))
        };
        let (mesh, memory, alarm) =
            open().map_err(Error::during("open a port and shared memory"))?;
        let contact = Contact { address: mesh.address(), memory: memory.address(host) };
        let engine = Engine::new(Circle::new(memory.clone(), alarm.clone()), mesh);
        let layout = Layout {
            membership: Membership::default(),
            post: engine.post.clone(),
            local_ranks: 0..1,
            world_ranks: Vec::new(),
            children: BTreeMap::new(),
            is_destroyed: false,
        };
        let shared = Shared {
            engine: Mutex::new(engine),
            rank: AtomicUsize::new(0),
            size: AtomicUsize::new(1),
            layout: Mutex::new(layout),
            has_failed: AtomicBool::new(false),
            failure: Mutex::default(),
            reporter: OnceLock::new(),
            faults: OnceLock::new(),
            background: Mutex::default(),
            queued: AtomicUsize::new(0),
            device: Mutex::default(),
            settings,
            contact,
            memory,
            alarm,
        };
        Ok(Self { shared: Arc::new(shared), in_background: false })
    }

    pub fn contact(&self) -> Contact {
        self.shared.contact
    }

    /// Makes lines to the job's servers.
    pub fn caller(&self) -> Caller {
        let Shared { settings, contact, alarm, .. } = &*self.shared;
        Caller::new(settings.clone(), contact.memory.host, alarm.clone())
    }

    /// The epoch that the group is in.
    pub fn epoch(&self) -> Epoch {
        self.shared.layout.lock().membership.epoch
    }

    /// Ends this group's waits from another thread.
    pub fn alarm(&self) -> &Arc<Alarm> {
        &self.shared.alarm
    }

    /// Begins the membership's newest epoch, and forgets any failure in the last.
    pub fn regroup(&self, membership: &Membership) -> Result<(), Error> {
        let shared = &self.shared;
        let rank = membership.rank_of(shared.settings.me);
        let rank = rank.ok_or_else(|| {
            Error::Invalid(format!("epoch {} lacks this worker", membership.epoch))
        })?;
        self.close(Error::MembershipChanged("a new epoch has begun".into()));
        self.drain()?;
        shared.device.lock().hang_up();
        let mut engine = shared.engine.lock();
        *shared.failure.lock() = None;
        shared.has_failed.store(false, Ordering::Release);
        shared.alarm.forget_notice();
        let joined = engine.regroup(membership, rank);
        shared.rank.store(rank, Ordering::Relaxed);
        shared.size.store(membership.members.len(), Ordering::Relaxed);
        let mut layout = shared.layout.lock();
        (layout.membership, layout.post) = (membership.clone(), engine.post.clone());
        layout.local_ranks = engine.local_ranks();
        drop(layout);
        joined.map_err(|fault| self.fail(fault, &"joining"))
    }

    #[inline]
    pub fn rank(&self) -> usize {
        self.shared.rank.load(Ordering::Relaxed)
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.shared.size.load(Ordering::Relaxed)
    }

    /// This rank's number among the neighbouring ranks that it shares memory with.
    pub fn local_rank(&self) -> usize {
        self.rank() - self.shared.layout.lock().local_ranks.start
    }

    /// How many ranks those are, with this one.
    pub fn local_size(&self) -> usize {
        self.shared.layout.lock().local_ranks.len()
    }

    /// The name of the pod that `rank` runs in or, outside Shoal, of its machine.
    pub fn host(&self, rank: usize) -> Option<String> {
        self.shared.layout.lock().membership.members.get(rank).map(|member| member.pod.clone())
    }

    /// A zeroed buffer that this group's ranks in one pod work on without copying, when all pass one.
    pub fn empty<T: Element>(&self, len: usize) -> Result<SharedBuffer<T>, Error> {
        self.shared.memory.allocate(len).map_err(Error::during("allocate shared memory"))
    }

    /// How long a call may wait with no progress before it fails, naming the ranks that it lacks.
    /// Returns the limit that it replaces.
    pub fn set_timeout(&self, timeout: Option<Duration>) -> Option<Duration> {
        self.shared.alarm.set_timeout(timeout)
    }

    /// Runs one collective, after those that were started before it.
    #[inline]
    pub(crate) fn call<T>(
        &self,
        call: Call,
        work: impl FnOnce(&mut Engine) -> Result<T, Fault>,
    ) -> Result<T, Error> {
        self.drain()?;
        let mut engine = self.shared.engine.lock();
        self.check()?;
        waiting::note_activity();
        self.shared.faults.get().inspect(|faults| faults.before_call(self.rank()));
        let _stopwatch = shoal_transport::Stopwatch::start();
        engine.begin(call);
        work(&mut engine).map_err(|fault| {
            // The others hear why before they can see that this rank has left.
            let error = self.fail(fault, &call);
            engine.circle.leave();
            error
        })
    }

    pub(crate) fn report_to(&self, reporter: Reporter) {
        let _ = self.shared.reporter.set(reporter);
    }

    pub(crate) fn workers(&self) -> Vec<shoal_core::WorkerId> {
        self.shared.layout.lock().membership.members.iter().map(|member| member.id).collect()
    }

    pub(crate) fn faults(&self) -> &OnceLock<Faults> {
        &self.shared.faults
    }

    fn post(&self) -> Arc<Post> {
        self.shared.layout.lock().post.clone()
    }

    fn check_rank(&self, role: &str, rank: usize) -> Result<(), Error> {
        let size = self.size();
        (rank < size)
            .then_some(())
            .ok_or_else(|| Error::Invalid(format!("{role} {rank} is not among {size} ranks")))
    }
}
