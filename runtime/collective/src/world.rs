//! A worker's view of its job, across epochs.

use std::ops::Deref;

use shoal_core::{Membership, limits};
use shoal_member::{Admission, Member, Next};
use shoal_transport::Error as Fault;

use crate::call::{Call, Kind};
use crate::group::zeroed;
use crate::recovery::{self, Claim, Replica};
use crate::{Error, Group};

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
                return Ok(result.filter(|_| world.has_finished()));
            }
            Err(error) => return Err(error),
        }
    }
}

/// All the workers of a job, as a [`Group`] that outlives its members.
pub struct World {
    group: Group,
    member: Member,
    replica: Replica,
    /// The epoch ended between steps, so none was lost.
    between_steps: bool,
    has_finished: bool,
}

impl Deref for World {
    type Target = Group;

    #[inline]
    fn deref(&self) -> &Group {
        &self.group
    }
}

impl World {
    /// Joins the job and waits for its first epoch. A process that Shoal did not start gets a
    /// world of one. `None` means that the job no longer needs this worker.
    ///
    /// This is for programs that handle [`Error::MembershipChanged`] themselves, with
    /// [`Self::recover`], and end with [`Self::finish`]. [`run`] does both.
    pub fn init() -> Result<Option<Self>, Error> {
        let admission = Admission::obtain().map_err(Error::during("join the job"))?;
        let group = Group::open(admission.settings.clone(), admission.host)?;
        let member = admission
            .join(group.contact(), group.alarm().clone())
            .map_err(Error::during("join the job"))?;
        group.report_to(member.reporter());
        let mut world = Self {
            group,
            member,
            replica: Replica::default(),
            between_steps: true,
            has_finished: false,
        };
        Ok(world.await_epoch()?.then_some(world))
    }

    /// The number of steps done, and the state after the last: `(0, None)` at first.
    pub fn load_checkpoint(&self) -> (u64, Option<&[u8]>) {
        (self.replica.version(), self.replica.state())
    }

    /// Ends a step, keeping `state` in memory. It must be the same on every rank, because any of
    /// them may hand it on. Workers join and leave here, so a planned change costs no step.
    pub fn checkpoint(&mut self, state: &[u8]) -> Result<(), Error> {
        self.group.drain().and_then(|()| self.group.check())?;
        self.replica.apply(state);
        self.between_steps = true;
        let superseded = self.member.is_superseded().into();
        let superseded =
            self.group.call(Call::bare(Kind::Checkpoint), |engine| engine.total(superseded))?;
        self.member.made_final(self.replica.version());
        if superseded > 0 {
            return Err(self
                .group
                .close(Error::MembershipChanged("workers joined or left".into())));
        }
        self.between_steps = false;
        Ok(())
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

    /// Waits until every rank has come here and the job's end is recorded. Calling it again does
    /// nothing.
    pub fn finish(&mut self) -> Result<(), Error> {
        if self.has_finished {
            return Ok(());
        }
        self.group.drain().and_then(|()| self.group.check())?;
        self.between_steps = true;
        self.group.call(Call::bare(Kind::Finish), |engine| {
            engine.post.finish();
            engine.total(0)
        })?;
        self.group.close(Error::Invalid("the job has finished".into()));
        self.has_finished = true;
        self.member.finish().map_err(waiting_failed)
    }

    /// Whether the job's end is recorded. Other ranks may have seen the last barrier through
    /// although this one's [`Self::finish`] failed.
    pub fn has_finished(&self) -> bool {
        self.has_finished || self.member.membership().finished
    }

    /// After [`Error::MembershipChanged`], waits for the next epoch and takes its checkpoint. False
    /// means that the job no longer needs this worker.
    pub fn recover(&mut self) -> Result<bool, Error> {
        // The failure may have been a named group's, and this group may know nothing of it.
        self.group.alarm().set(true);
        self.group.fail(Fault::Interrupted, &"recover()");
        if !self.between_steps {
            self.replica.interrupted();
        }
        self.await_epoch()
    }

    fn await_epoch(&mut self) -> Result<bool, Error> {
        while let Next::Enter(membership) = self.member.next_epoch().map_err(waiting_failed)? {
            match self.open_epoch(&membership) {
                Err(Error::MembershipChanged(_)) => {}
                opened => return opened.map(|()| true),
            }
        }
        Ok(false)
    }

    /// Agrees on the epoch's state, copies it to whoever lacks it, and waits for the start.
    fn open_epoch(&mut self, membership: &Membership) -> Result<(), Error> {
        let Membership { epoch, started, .. } = *membership;
        self.group.regroup(membership)?;
        let claim = self.replica.claim(started);
        let claims = self.group.allgather::<u64>(bytemuck::cast_slice(&[claim]))?;
        let resume = recovery::resume(bytemuck::cast_slice::<_, Claim>(&claims));
        let mut copied = None;
        match resume.copy {
            Some((donor, _)) if donor == self.rank() => {
                self.group.broadcast(self.replica.state_mut(), donor)?
            }
            // Into a new buffer, so that a failure halfway leaves the old state whole.
            Some((donor, bytes)) => self.group.broadcast(copied.insert(zeroed(bytes)?), donor)?,
            None => {}
        }
        let synced = self.replica.install(epoch, started, &resume, copied);
        if !self.member.start(synced).map_err(waiting_failed)? {
            return Err(self.group.fail(Fault::Interrupted, &"joining"));
        }
        self.replica.started();
        self.between_steps = false;
        Ok(())
    }
}

fn waiting_failed(error: std::io::Error) -> Error {
    match error.kind() {
        std::io::ErrorKind::Interrupted => Error::Cancelled,
        _ => Error::during("hear Shoal's agent")(error),
    }
}
