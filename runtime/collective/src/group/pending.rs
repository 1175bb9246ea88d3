//! Calls that go on in the background.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use shoal_transport::Error as Fault;
use shoal_transport::tcp::Silence;
use shoal_transport::waiting::{self, NAP, Patience};

use super::Group;
use crate::Error;
use crate::call::{Call, Kind};

pub(super) type Job = Box<dyn FnOnce() + Send>;

/// How often a wait for a message checks that the other rank still lives.
const PROBE_EVERY: Duration = Duration::from_millis(250);

/// A call that has been started. Dropping this does not stop it.
pub struct Pending<T> {
    slot: Arc<Slot<T>>,
    group: Group,
    awaited: Awaited,
}

#[derive(Clone, Copy)]
pub(super) enum Awaited {
    /// It keeps its own time, on the background thread.
    Collective,
    /// With the rank at the other end, unless any will do.
    Message(Option<usize>),
}

struct Slot<T> {
    state: Mutex<State<T>>,
    changed: Condvar,
}

struct State<T> {
    is_over: bool,
    /// Absent if the call was dropped unfinished.
    result: Option<Result<T, Error>>,
}

/// The other end of a [`Pending`]. Dropping it says that the call has let go of its buffers.
pub(super) struct Promise<T>(Arc<Slot<T>>);

impl<T> Promise<T> {
    pub fn keep(self, result: Result<T, Error>) {
        self.0.state.lock().result = Some(result);
    }
}

impl<T> Drop for Promise<T> {
    fn drop(&mut self) {
        self.0.state.lock().is_over = true;
        self.0.changed.notify_all();
    }
}

impl<T> Pending<T> {
    pub(super) fn new(group: &Group, awaited: Awaited) -> (Self, Promise<T>) {
        let state = Mutex::new(State { is_over: false, result: None });
        let slot = Arc::new(Slot { state, changed: Condvar::new() });
        (Self { slot: slot.clone(), group: group.clone(), awaited }, Promise(slot))
    }

    /// Whether [`Self::wait`] would return at once.
    pub fn is_done(&self) -> bool {
        if let (Awaited::Message(_), Err(fault)) = (self.awaited, self.group.alarm().check()) {
            self.group.fail(fault, &self.awaited);
        }
        self.slot.state.lock().is_over
    }

    pub fn wait(self) -> Result<T, Error> {
        self.settle(None);
        self.take()
    }

    /// Waits until the call is over, or for `limit`. True if it is over.
    pub fn settle(&self, limit: Option<Duration>) -> bool {
        let (start, mut probed) = (Instant::now(), Duration::ZERO);
        let mut patience = Patience::new(0);
        while limit.is_none() && !self.slot.state.lock().is_over && patience.pause() {}
        let mut state = self.slot.state.lock();
        while !state.is_over {
            let left = limit.map_or(NAP, |limit| limit.saturating_sub(start.elapsed()));
            if left.is_zero() {
                return false;
            }
            if self.slot.changed.wait_for(&mut state, left.min(NAP)).timed_out() {
                parking_lot::MutexGuard::unlocked(&mut state, || {
                    // Failing the group makes the call let go, which ends this loop.
                    let fault = self.watch(start.elapsed(), &mut probed).err();
                    // The message may have come while its sender was being asked about.
                    let is_void = |fault: &Fault| {
                        !matches!(fault, Fault::Cancelled) && self.slot.state.lock().is_over
                    };
                    if let Some(fault) = fault.filter(|fault| !is_void(fault)) {
                        self.group.fail(fault, &self.awaited);
                    }
                });
            }
        }
        true
    }

    /// The result of a call that is over. A value is there to take only once.
    pub fn take(&self) -> Result<T, Error> {
        let result = self.slot.state.lock().result.take();
        result.unwrap_or_else(|| Err(self.group.fail(Fault::Interrupted, &self.awaited)))
    }

    fn watch(&self, waited: Duration, probed: &mut Duration) -> Result<(), Fault> {
        let Awaited::Message(peer) = self.awaited else {
            return if waiting::may_go_on() { Ok(()) } else { Err(Fault::Cancelled) };
        };
        self.group.alarm().check_wait(waited)?;
        if waited < *probed + PROBE_EVERY.max(waited / 8) {
            return Ok(());
        }
        *probed = waited;
        let (rank, post) = (self.group.rank(), self.group.post());
        let senders = peer.map_or(0..self.group.size(), |peer| peer..peer + 1);
        let silences =
            senders.filter(|&peer| peer != rank).map(|peer| Some((peer, post.silence(peer)?)));
        match silences.collect::<Option<Vec<_>>>().and_then(|mut all| all.pop()) {
            Some((peer, Silence::Gone)) => {
                Err(Fault::Link { peer, source: std::io::Error::other("it has left") })
            }
            Some((peer, Silence::Finished)) => {
                Err(Fault::Mismatch { peer, theirs: Call::bare(Kind::Finish).0 })
            }
            None => Ok(()),
        }
    }
}

impl std::fmt::Display for Awaited {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Collective => f.write_str("a non-blocking call"),
            Self::Message(Some(peer)) => write!(f, "send or recv with rank {peer}"),
            Self::Message(None) => f.write_str("recv from any rank"),
        }
    }
}

impl Group {
    /// The non-blocking form of every collective: runs `calls` on the group's background thread.
    /// Calls keep the order in which they were started or made.
    ///
    /// ```
    /// # use shoal_collective::{Op, World};
    /// # let world = World::init()?.unwrap();
    /// let mut gradient = vec![1f32; 1000];
    /// let pending = world.start(move |group| group.allreduce(&mut gradient, Op::Sum).map(|()| gradient));
    /// // Compute here.
    /// let gradient = pending.wait()?;
    /// # Ok::<(), shoal_collective::Error>(())
    /// ```
    pub fn start<T: Send + 'static>(
        &self,
        calls: impl FnOnce(&Self) -> Result<T, Error> + Send + 'static,
    ) -> Pending<T> {
        let (pending, promise) = Pending::new(self, Awaited::Collective);
        let group = Self { in_background: true, ..self.clone() };
        let mut background = self.shared.background.lock();
        if background.is_none() {
            let (sender, jobs) = mpsc::channel::<Job>();
            let thread = std::thread::Builder::new().name("shoal-calls".into());
            if let Err(error) = thread.spawn(move || jobs.into_iter().for_each(|job| job())) {
                promise.keep(Err(Error::during("start a thread")(error)));
                return pending;
            }
            *background = Some(sender);
        }
        self.shared.queued.fetch_add(1, Ordering::AcqRel);
        let job = Box::new(move || {
            let result = catch_unwind(AssertUnwindSafe(|| calls(&group)));
            group.shared.queued.fetch_sub(1, Ordering::AcqRel);
            promise
                .keep(result.unwrap_or_else(|_| {
                    Err(Error::Invalid("a non-blocking call panicked".into()))
                }));
        });
        let _ = background.as_ref().map(|background| background.send(job));
        pending
    }

    /// Waits for the calls that have been started.
    #[inline]
    pub(crate) fn drain(&self) -> Result<(), Error> {
        match self.in_background || self.shared.queued.load(Ordering::Acquire) == 0 {
            true => Ok(()),
            false => self.start(|_| Ok(())).wait(),
        }
    }
}
