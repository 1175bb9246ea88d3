//! A worker's view of its job, across epochs.

use std::sync::Arc;

use shoal_core::{Broken, Membership, limits};
use shoal_member::{Admission, Member, Next};
use shoal_tensor::{Element, Op};

use crate::call::Kind;
use crate::recovery::{self, Claim, Replica};
use crate::{Error, Group, SharedBuffer};

/// Runs `train` as one worker of a job, entering it again after each change of membership.
///
/// Returns what `train` returned, once every rank has and the job's end is recorded. `None` means
/// that this worker was let go first, and should exit.
pub fn run<T>(mut train: impl FnMut(&mut World) -> Result<T, Error>) -> Result<Option<T>, Error> {
    let Some(mut world) = World::init()? else { return Ok(None) };
    let mut result = None;
    loop {
        let attempt = train(&mut world).and_then(|value| {
            result = Some(value);
            world.finish()
        });
        match attempt {
            Ok(()) => return Ok(result),
            Err(Error::MembershipChanged(_)) if world.recover()? => {}
            // The others may have seen the last barrier through.
            Err(Error::MembershipChanged(_)) => {
                return Ok(result.filter(|_| world.member.membership().finished));
            }
            Err(error) => return Err(error),
        }
    }
}

/// All the workers of a job. Every rank makes the same calls in the same order.
pub struct World {
    group: Group,
    member: Member,
    replica: Replica,
    membership: Arc<Membership>,
    /// Why no more calls can be made in this epoch.
    over: Option<String>,
}

impl World {
    /// Joins the job and waits for its first epoch. A process that Shoal did not start gets a
    /// world of one. `None` means that the job no longer needs this worker.
    ///
    /// This is for programs that handle [`Error::MembershipChanged`] themselves, with
    /// [`Self::recover`], and end with [`Self::finish`]. [`run`] does both.
    pub fn init() -> Result<Option<Self>, Error> {
        let admission = Admission::obtain()?;
        let group = Group::open(admission.settings.clone(), admission.host)
            .map_err(Error::during("open this worker's port and shared memory"))?;
        let member = (admission.join(group.contact(), group.alarm().clone()))
            .map_err(Error::during("join the job"))?;
        let over = Some("no epoch has begun".into());
        let mut world =
            Self { group, member, replica: Replica::default(), membership: Arc::default(), over };
        Ok(world.recover()?.then_some(world))
    }

    #[inline]
    pub fn rank(&self) -> usize {
        self.group.rank()
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.group.size()
    }

    /// This worker's number among those that it shares memory with.
    pub fn local_rank(&self) -> usize {
        self.group.local_rank()
    }

    /// A zeroed buffer that the ranks of one pod reduce without copying, when all pass one.
    pub fn empty<T: Element>(&self, len: usize) -> Result<SharedBuffer<T>, Error> {
        self.group.empty(len)
    }

    /// Combines the ranks' `data` in place. Every rank gets the same bits.
    #[inline]
    pub fn allreduce<T: Element>(&mut self, data: &mut [T], op: Op) -> Result<(), Error> {
        self.within_step(|group| group.allreduce(data, op))
    }

    pub fn broadcast<T: Element>(&mut self, data: &mut [T], root: usize) -> Result<(), Error> {
        self.within_step(|group| group.broadcast(data, root))
    }

    /// Every rank's `data`, one after another in rank order.
    pub fn allgather<T: Element>(&mut self, data: &[T]) -> Result<Vec<T>, Error> {
        let mut all = bytemuck::zeroed_vec(data.len() * self.size());
        all[self.rank() * data.len()..][..data.len()].copy_from_slice(data);
        self.allgather_in_place(&mut all).map(|()| all)
    }

    /// `data` has an equal block for each rank. Each brings its own and gets the others.
    pub fn allgather_in_place<T: Element>(&mut self, data: &mut [T]) -> Result<(), Error> {
        self.within_step(|group| group.allgather(data))
    }

    pub fn barrier(&mut self) -> Result<(), Error> {
        self.within_step(Group::barrier)
    }

    /// The number of steps done, and the state after the last: `(0, None)` at first.
    pub fn load_checkpoint(&self) -> (u64, Option<&[u8]>) {
        (self.replica.version(), self.replica.state())
    }

    /// Ends a step, keeping `state` in memory. It must be the same on every rank, because any of
    /// them may hand it on. Workers join and leave here, so a planned change costs no step.
    pub fn checkpoint(&mut self, state: &[u8]) -> Result<(), Error> {
        self.ensure_open()?;
        self.replica.apply(state);
        let superseded = self.member.is_superseded();
        let superseded = self.call(|group| group.any(Kind::Checkpoint, superseded))?;
        self.member.made_final(self.replica.version());
        if superseded {
            self.over = Some("workers joined or left".into());
        }
        self.ensure_open()
    }

    /// Shows a number in the job's status and metrics. If ranks differ, the lowest one's counts.
    pub fn report(&self, name: &str, value: f64) -> Result<(), Error> {
        self.member.report(name, value).then_some(()).ok_or_else(|| {
            let (names, bytes) = (limits::METRICS, limits::METRIC_NAME_BYTES);
            Error::Invalid(format!(
                "cannot report {name:?}: a job has {names} names of {bytes} bytes"
            ))
        })
    }

    /// Waits until every rank has come here and the job's end is recorded.
    pub fn finish(&mut self) -> Result<(), Error> {
        self.call(|group| group.any(Kind::Finish, false))?;
        self.over = Some("the job has finished".into());
        self.member.cross(); // For good: what the program does from here on is never a hang.
        self.member.finish().map_err(Error::during("hear Shoal's agent"))
    }

    /// After [`Error::MembershipChanged`], waits for the next epoch and takes its checkpoint. False
    /// means that the job no longer needs this worker.
    pub fn recover(&mut self) -> Result<bool, Error> {
        self.member.cross();
        let recovered = self.await_epoch();
        self.member.cross();
        recovered
    }

    fn await_epoch(&mut self) -> Result<bool, Error> {
        while self.over.is_some() {
            match self.member.next_epoch().map_err(Error::during("hear Shoal's agent"))? {
                Next::Enter(membership) => self.membership = membership,
                Next::Leave => return Ok(false),
            }
            match self.open_epoch().map_err(|error| self.end_epoch(error)) {
                Ok(()) => self.over = None,
                Err(Error::MembershipChanged(_)) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(true)
    }

    /// Agrees on the epoch's state, copies it to whoever lacks it, and waits for the start.
    fn open_epoch(&mut self) -> Result<(), Error> {
        let Membership { epoch, started, .. } = *self.membership;
        self.group.regroup(&self.membership)?;
        let mut claims = vec![Claim::default(); self.size()];
        claims[self.rank()] = self.replica.claim(started);
        self.group.allgather::<u64>(bytemuck::cast_slice_mut(&mut claims))?;
        let resume = recovery::resume(&claims);
        let mut copied = None;
        match resume.copy {
            Some((donor, _)) if donor == self.rank() => {
                self.group.broadcast(self.replica.state_mut(), donor)?;
            }
            Some((donor, bytes)) => {
                // Into a new buffer, so that a failure halfway leaves the old state whole.
                let state = bytemuck::allocation::try_zeroed_vec(bytes as usize).map_err(|()| {
                    Error::Invalid(format!("no memory for {bytes} bytes of state"))
                })?;
                self.group.broadcast(copied.insert(state), donor)?;
            }
            None => {}
        }
        let synced = self.replica.install(epoch, started, &resume, copied);
        if !self.member.start(synced).map_err(Error::during("hear Shoal's agent"))? {
            return Err(Error::MembershipChanged("the epoch never started".into()));
        }
        self.replica.started();
        Ok(())
    }

    #[inline]
    fn within_step(
        &mut self,
        collective: impl FnOnce(&mut Group) -> Result<(), Error>,
    ) -> Result<(), Error> {
        self.ensure_open()?;
        self.call(collective).inspect_err(|_| {
            if self.over.is_some() {
                self.replica.interrupted();
            }
        })
    }

    #[inline]
    fn call<T>(&mut self, call: impl FnOnce(&mut Group) -> Result<T, Error>) -> Result<T, Error> {
        self.ensure_open()?;
        self.member.cross();
        let result = call(&mut self.group);
        self.member.cross();
        match result {
            Err(error) if !matches!(error, Error::Invalid(_)) => Err(self.end_epoch(error)),
            result => result,
        }
    }

    #[inline]
    fn ensure_open(&self) -> Result<(), Error> {
        self.over.as_ref().map_or(Ok(()), |why| Err(Error::MembershipChanged(why.clone())))
    }

    /// Tells the control plane that the epoch cannot go on, and names the ranks that it has lost.
    #[cold]
    fn end_epoch(&mut self, error: Error) -> Error {
        let Membership { epoch, members, .. } = &*self.membership;
        let suspect = self.group.suspect().map(|rank| members[rank].id);
        self.member.broke(Broken { epoch: *epoch, suspect });
        let Error::MembershipChanged(mut why) = error else {
            self.over = Some(error.to_string());
            return error;
        };
        let newest = self.member.membership();
        let lost = (members.iter().enumerate())
            .filter(|(_, member)| newest.rank_of(member.id).is_none())
            .map(|(rank, member)| format!("rank {rank} in pod {}", member.pod));
        if suspect.is_none() && !newest.members.is_empty() {
            why = lost.fold(why, |why, lost| format!("{why}; {lost} is gone"));
        }
        Error::MembershipChanged(self.over.insert(why).clone())
    }
}
