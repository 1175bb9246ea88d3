//! A worker's view of its job, across epochs.

mod companion;
mod durable;
mod locals;
mod opening;
mod state;

use std::io::Write;
use std::ops::Deref;
use std::sync::Arc;

use shoal_core::env::StorageSettings;
use shoal_core::limits;
use shoal_member::{Admission, Member, Reporter};
use shoal_storage::Bytes;
use shoal_transport::Error as Fault;
use shoal_transport::tcp::Settings;
use shoal_transport::waiting::NAP;

pub use self::companion::{COMPANION_FILE, Companion, Stored, Writing};
use self::durable::Durable;
use self::locals::Slots;
pub(crate) use self::state::Held;
pub use self::state::Lazy;
use crate::call::{Call, Kind};
use crate::faults::{Faults, Phase};
use crate::recovery::Replica;
use crate::{Error, Group};

/// Runs `train` as one worker of a job, entering it again after each change of membership.
///
/// Returns what `train` returned, once every rank has and the job's end is recorded. `None` means
/// that this worker was let go first, and should exit.
pub fn run<T>(train: impl FnMut(&mut World) -> Result<T, Error>) -> Result<Option<T>, Error> {
    World::init()?.map_or(Ok(None), |mut world| world.run(train))
}

/// All the workers of a job, as a [`Group`] that outlives its members.
pub struct World {
    group: Group,
    member: Member,
    settings: Settings,
    replica: Replica,
    pub(crate) held: Held,
    /// That state came from another worker or from storage, and the program has yet to take it.
    pub(crate) has_arrived: bool,
    /// The per-rank checkpoints of the last step applied, and of the one that is about to be.
    locals: [Slots; 2],
    durable: Option<Durable>,
    companion: Option<Arc<dyn Companion>>,
    /// No step is in flight, so a failure now loses none.
    pub(crate) between_steps: bool,
    has_finished: bool,
}

/// What can be done only between steps, and only if all ranks hear of it at the same step.
#[derive(Clone, Copy, Default)]
pub(crate) struct Wishes {
    pub regroup: bool,
    pub save: bool,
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
        Self::init_with(None)
    }

    pub fn init_with(companion: Option<Arc<dyn Companion>>) -> Result<Option<Self>, Error> {
        let storage = StorageSettings::from_env().map_err(Error::during("join the job"))?;
        let admission = Admission::obtain().map_err(Error::during("join the job"))?;
        let settings = admission.settings.clone();
        let group = Group::open(settings.clone(), admission.host)?;
        Faults::from_env()?.map(|faults| group.faults().set(faults));
        let member = admission.join(group.contact(), group.alarm().clone());
        let member = member.map_err(Error::during("join the job"))?;
        group.report_to(member.reporter());
        companion.as_ref().inspect(|companion| companion.join(&group, member.reporter()));
        let mut world = Self {
            durable: storage
                .map(|settings| Durable::new(settings, member.reporter(), companion.clone())),
            companion,
            group,
            member,
            settings,
            replica: Replica::default(),
            held: Held::default(),
            has_arrived: false,
            locals: Default::default(),
            between_steps: true,
            has_finished: false,
        };
        Ok(world.await_epoch()?.then_some(world))
    }

    /// Like [`run`], on a world that has been joined.
    pub fn run<T>(
        &mut self,
        mut train: impl FnMut(&mut Self) -> Result<T, Error>,
    ) -> Result<Option<T>, Error> {
        let mut result = None;
        loop {
            let attempt = train(self).and_then(|value| {
                result = Some(value);
                self.finish()
            });
            match attempt {
                Ok(()) => return Ok(result),
                Err(Error::MembershipChanged(_)) if self.recover()? => {}
                // The others may have seen the last barrier through.
                Err(Error::MembershipChanged(_) | Error::Dismissed) => {
                    return Ok(result.filter(|_| self.has_finished()));
                }
                Err(error) => return Err(error),
            }
        }
    }

    /// The number of steps done.
    pub fn version(&self) -> u64 {
        self.replica.version()
    }

    /// The number of steps done, and the state after the last: `(0, None)` at first. After a lazy
    /// checkpoint, no state means that the program's own is still the right one.
    pub fn load_checkpoint(&self) -> (u64, Option<&[u8]>) {
        (self.version(), self.state().map(|state| &state[..]))
    }

    /// That state, to keep.
    pub fn state(&self) -> Option<&Bytes> {
        self.held.bytes().filter(|_| self.version() > 0)
    }

    /// The damaged checkpoints that the job has gone back past since the last call. Only the rank
    /// that read storage knows of them.
    pub fn take_passed_over(&mut self) -> u64 {
        self.durable.as_mut().map_or(0, |durable| std::mem::take(durable.passed_over.get_mut()))
    }

    /// The per-rank checkpoint of this rank's number, whichever worker made it.
    pub fn load_local(&self) -> Option<&Bytes> {
        self.locals[0].get(self.rank())
    }

    /// The per-rank checkpoints, by number, that have come to this rank because the job no longer
    /// has theirs. Those that nobody takes are kept for when it has again.
    pub fn take_orphans(&mut self) -> Vec<(usize, Bytes)> {
        self.locals[0].take_orphans(&self.group)
    }

    /// Ends a step, keeping `state` in memory. It must be the same on every rank, because any of
    /// them may hand it on. Workers join and leave here, so a planned change costs no step.
    pub fn checkpoint(&mut self, state: &[u8]) -> Result<(), Error> {
        self.checkpoint_parts(&[state], None)
    }

    /// Like [`Self::checkpoint`], for a state in several parts, and with a state of this rank's
    /// own, which is copied to two other pods. Every rank passes a `local`, or none does.
    pub fn checkpoint_parts(&mut self, state: &[&[u8]], local: Option<&[u8]>) -> Result<(), Error> {
        self.companion.iter().try_for_each(|companion| companion.check())?;
        if let Some(local) = local {
            self.locals[1] = self.locals[0].succeeded_by(local, &self.group, self.version() + 1)?;
            // No rank may apply the step before all have their copies.
            self.group.barrier()?;
        }
        let wishes = self.end_step(|held| held.copy(state), self.wishes())?;
        self.grant(wishes)
    }

    /// Like [`Self::checkpoint`], but copies nothing: `state` is called only when another worker or
    /// storage needs it. The program may change its state only between a step's last collective
    /// and this call.
    pub fn checkpoint_lazy(&mut self, state: Lazy) -> Result<(), Error> {
        self.companion.iter().try_for_each(|companion| companion.check())?;
        let wishes = self.end_step(|held| *held = Held::Lazy(state), self.wishes())?;
        self.grant(wishes)
    }

    /// Like [`Self::checkpoint_parts`], but it returns only once storage has the state, and no worker
    /// joins or leaves here. They do at [`Self::regroup_if_due`].
    pub fn checkpoint_durably(&mut self, state: &[&[u8]]) -> Result<(), Error> {
        self.end_step(|held| held.copy(state), Wishes::default())?;
        self.await_storage()
    }

    /// Waits until storage has the last step. Every rank calls it.
    pub fn await_storage(&mut self) -> Result<(), Error> {
        if self.version() > 0 {
            self.save_for_good()?;
        }
        self.group.barrier()
    }

    /// Lets workers join and leave, at a point where the last checkpoint holds all that matters.
    pub fn regroup_if_due(&mut self) -> Result<(), Error> {
        let wishes = self.pool_wishes(Wishes { save: false, ..self.wishes() })?;
        self.grant(wishes)
    }

    pub fn reporter(&self) -> Reporter {
        self.member.reporter()
    }

    /// This worker's address, and the job's key.
    pub fn settings(&self) -> &Settings {
        &self.settings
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

    /// Writes a line to the job's log, at once and in one piece. Nobody need be reading it.
    pub fn print(&self, line: impl std::fmt::Display) {
        let _ = std::io::stdout().write_all(format!("{line}\n").as_bytes());
    }

    /// Waits until every rank has come here, storage has the last step, and the job's end is
    /// recorded. Calling it again does nothing.
    pub fn finish(&mut self) -> Result<(), Error> {
        if self.has_finished {
            return Ok(());
        }
        self.between_steps = true;
        self.last_barrier()?;
        if self.durable.is_some() && (self.version() > 0 || self.is_companion_ahead()) {
            self.save_for_good()?;
            self.last_barrier()?;
        }
        self.group.close(Error::Invalid("the job has finished".into()));
        self.has_finished = true;
        self.member.finish().map_err(waiting_failed)
    }

    /// Whether the job's end is recorded. Other ranks may have seen the last barrier through
    /// although this one's [`Self::finish`] failed.
    pub fn has_finished(&self) -> bool {
        self.has_finished || self.member.membership().finished
    }

    /// Whether Shoal started this process.
    pub fn is_supervised(&self) -> bool {
        self.member.is_supervised()
    }

    /// Lets the others go on without waiting for this process to exit.
    pub fn leave(&mut self) {
        self.group.close(Error::Dismissed);
        self.member.leave();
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

    /// Applies a step, whose state `hold` sets, and makes it final. Returns all the ranks' wishes.
    pub(crate) fn end_step(
        &mut self,
        hold: impl FnOnce(&mut Held),
        wishes: Wishes,
    ) -> Result<Wishes, Error> {
        self.group.drain().and_then(|()| self.group.check())?;
        hold(&mut self.held);
        self.replica.apply();
        self.companion.as_ref().inspect(|companion| companion.apply());
        self.locals = [std::mem::take(&mut self.locals[1]), Slots::default()];
        (self.between_steps, self.has_arrived) = (true, false);
        let wishes = self.pool_wishes(wishes)?;
        self.companion.as_ref().inspect(|companion| companion.make_final());
        if self.member.made_final(self.replica.version()) {
            self.group.settle_groups();
        }
        self.enter(Phase::Step(self.version() + 1));
        self.between_steps = false;
        Ok(wishes)
    }

    #[inline]
    pub(crate) fn wishes(&self) -> Wishes {
        let save = self.rank() == 0 && self.durable.as_ref().is_some_and(Durable::is_due);
        Wishes { regroup: self.member.is_superseded(), save }
    }

    /// A barrier, after which every rank has all the ranks' wishes.
    #[inline]
    pub(crate) fn pool_wishes(&self, Wishes { regroup, save }: Wishes) -> Result<Wishes, Error> {
        let own = u64::from(regroup) | u64::from(save) << 32;
        let all = self.group.call(Call::bare(Kind::Checkpoint), |engine| engine.total(own))?;
        Ok(Wishes { regroup: all as u32 > 0, save: all >> 32 > 0 })
    }

    #[inline]
    pub(crate) fn grant(&mut self, wishes: Wishes) -> Result<(), Error> {
        let was_between_steps = std::mem::replace(&mut self.between_steps, true);
        if wishes.save && self.version() > 0 {
            let (version, locals) = (self.version(), self.locals[0].gathered(&self.group)?);
            let durable = self.durable.as_mut().expect("only a job with storage wishes for it");
            durable.restart_the_clock();
            if self.group.rank() == 0 {
                durable.start_gently(version, &self.held, &locals)?;
            }
        }
        if wishes.regroup {
            self.locals[0].leave_with_stayers(&self.group, self.member.is_known_to_stay())?;
            return Err(self
                .group
                .close(Error::MembershipChanged("workers joined or left".into())));
        }
        self.between_steps = was_between_steps;
        Ok(())
    }

    /// Rank 0 tries for as long as it takes, and the status says what holds it up.
    fn save_for_good(&mut self) -> Result<(), Error> {
        let (version, locals) = (self.version(), self.locals[0].gathered(&self.group)?);
        // A lazy state may have more to it than at this step's last checkpoint.
        let mut is_stale = self.held.bytes().is_none() || self.is_companion_ahead();
        let Some(durable) = self.durable.as_mut().filter(|_| self.group.rank() == 0) else {
            return Ok(());
        };
        while !durable.insist(version, &self.held, &locals, &mut is_stale)? {
            durable.await_writer(NAP);
            if durable.has_failed() {
                durable.set_blocking(true);
            }
            let alarm = self.group.alarm();
            alarm
                .check_wait(NAP)
                .map_err(|fault| self.group.fail(fault, &"the last checkpoint"))?;
        }
        Ok(())
    }

    fn is_companion_ahead(&self) -> bool {
        self.companion.as_ref().is_some_and(|companion| companion.is_ahead())
    }

    fn last_barrier(&self) -> Result<u64, Error> {
        self.group.call(Call::bare(Kind::Finish), |engine| {
            engine.post.finish();
            engine.total(0)
        })
    }

    #[inline]
    fn enter(&self, phase: Phase) {
        self.group.faults().get().inspect(|faults| faults.enter(phase));
    }
}

fn waiting_failed(error: std::io::Error) -> Error {
    match error.kind() {
        std::io::ErrorKind::Interrupted => Error::Cancelled,
        _ => Error::during("hear Shoal's agent")(error),
    }
}
