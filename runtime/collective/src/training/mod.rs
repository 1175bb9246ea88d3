//! Data-parallel training as a plain loop, which is never entered again: a [`Session`] recovers
//! within its own calls, and has a step redone if it must. `shoal.torch.Trainer` is built on it.
//!
//! ```text
//! next_step ─▶ the program's collectives ─▶ its update ─▶ commit ─▶ begin_call … end_call
//!     ▲                │ MembershipChanged
//!     └── abandon ◀────┘
//! ```

mod course;
#[doc(hidden)]
pub mod fuzzing;
mod plan;
mod replay;
mod roll;

use std::sync::Arc;

use parking_lot::Mutex;
use shoal_core::digest;
use shoal_storage::{Bundle, Bytes};

use self::course::{Course, Loop, OUTER};
pub use self::plan::Plan;
use self::replay::Arrival;
use self::roll::{CALL, Card, Decision, NOWHERE, STEP};
use crate::call::{Call, Kind};
use crate::world::{Held, Wishes};
use crate::{Error, Lazy, Op, World};

/// The most that is kept of a call's result, for workers that start later.
const RECORD_BYTES: usize = 1 << 20;

/// Everything that training changes. It is the same on every rank between steps.
pub trait Model: Send + Sync {
    /// The tensors may be views of live memory.
    fn save(&self) -> Result<Bundle, Error>;
    fn load(&self, state: Bundle) -> Result<(), Error>;
}

pub struct Session {
    model: Arc<dyn Model>,
    course: Arc<Mutex<Course>>,
    /// This rank has run all of the program's code so far.
    is_seasoned: bool,
    /// A state that it has been sent, and takes up once its program has come that far.
    arrival: Option<Arrival>,
}

pub struct Step {
    /// The job's steps before this loop.
    pub first: u64,
    /// The loop's steps before this one.
    pub done: u64,
    /// The number of ranks at the job's first step.
    pub first_size: u64,
}

pub enum Turn {
    /// This rank is one of `count` that share the work, and must go on to [`Session::end_call`].
    Share { index: usize, count: usize },
    /// The others made this call long ago. It has what they recorded, which may be nothing.
    Missed(Bytes),
}

impl Session {
    pub fn new(world: &mut World, model: Arc<dyn Model>) -> Result<Self, Error> {
        let mut session = Self { model, course: Arc::default(), is_seasoned: false, arrival: None };
        session.take_stock(world).map(|()| session)
    }

    /// The steps that were final at this point of the program.
    pub fn steps(&self) -> u64 {
        self.course.lock().steps
    }

    /// Waits for all ranks to be ready for the loop's next step. Nothing once the loop is over.
    pub fn next_step(&mut self, world: &mut World, plan: &Plan) -> Result<Option<Step>, Error> {
        loop {
            if self.replay(Some(plan))?.is_some() {
                return Ok(None);
            }
            let mut step = None;
            if self.is_seasoned {
                let course = &mut *self.course.lock();
                let Loop { first, plan: theirs } =
                    *course.open.get_or_insert(Loop { plan: plan.identity(), first: course.steps });
                replay::check_plan(theirs, plan)?;
                if course.steps - first >= plan.total_steps() {
                    course.end_stage(true, Bytes::new());
                    return Ok(None);
                }
                let first_size = *course.first_size.get_or_insert(world.size() as u64);
                step = Some(Step { first, done: course.steps - first, first_size });
            }
            if self.roll_call(world, STEP | digest(plan.identity()) >> 2)?.is_some() {
                world.between_steps = false;
                return Ok(step);
            }
        }
    }

    /// The program has left its loop before the end.
    pub fn leave_loop(&mut self) {
        let mut course = self.course.lock();
        if course.open.is_some() {
            course.end_stage(false, Bytes::new());
        }
    }

    /// Ends a step whose collectives all succeeded and whose update has been made. True once it is
    /// final. A rank that had no samples passes `is_seen` as false: its program skips the step.
    pub fn commit(&mut self, world: &mut World, is_seen: bool) -> Result<bool, Error> {
        let steps = {
            let course = &mut *self.course.lock();
            (course.steps, course.calls, course.waiting_at) = (course.steps + 1, 0, None);
            course.steps
        };
        let is_final = match world.end_step(|_| {}, Wishes::default()) {
            Err(Error::MembershipChanged(_)) => self.recover_at(world, steps)?,
            ended => ended.map(|_| true)?,
        };
        world.between_steps = true;
        self.is_seasoned &= is_seen;
        Ok(is_final)
    }

    /// Recovers from a failed collective, once the program has undone what the step did to its
    /// state. True if the other ranks completed the step: this one then has their result.
    pub fn abandon(&mut self, world: &mut World, is_seen: bool) -> Result<bool, Error> {
        let is_final = self.recover_at(world, self.steps() + 1)?;
        self.is_seasoned &= is_seen;
        Ok(is_final)
    }

    /// Begins work that makes no step, such as an evaluation. `name` tells one kind from another.
    /// With `needs_model`, a rank that has missed the call gets a model with which to make up for it.
    pub fn begin_call(
        &mut self,
        world: &mut World,
        name: &str,
        needs_model: bool,
    ) -> Result<Turn, Error> {
        loop {
            let missed = if self.is_within_loop() && !self.is_seasoned {
                Some(Bytes::new())
            } else {
                self.replay(None)?
            };
            if let Some(record) = missed {
                if needs_model && record.is_empty() {
                    self.preview()?;
                }
                return Ok(Turn::Missed(record));
            }
            if let Some((index, count)) = self.roll_call(world, CALL | digest(name) >> 2)? {
                return Ok(Turn::Share { index, count });
            }
        }
    }

    /// Every rank's share of the result, with those of ranks that had none empty. The program must
    /// then call [`Self::close_call`]. Nothing if it must begin again.
    pub fn end_call(
        &mut self,
        world: &mut World,
        share: &[u8],
    ) -> Result<Option<Vec<Vec<u8>>>, Error> {
        match world.allgather_uneven(share) {
            Err(Error::MembershipChanged(_)) => self.recover(world).map(|()| None),
            shares => shares.map(Some),
        }
    }

    /// `record` is what a worker that starts later is to get. It is kept only outside a loop.
    pub fn close_call(&mut self, record: &[u8]) {
        let course = &mut *self.course.lock();
        if course.open.is_some() {
            (course.calls, course.waiting_at) = (course.calls + 1, None);
        } else {
            let record = if record.len() <= RECORD_BYTES { record } else { &[] };
            course.end_stage(false, Bytes::copy_from_slice(record));
        }
    }

    fn is_within_loop(&self) -> bool {
        self.course.lock().open.is_some()
    }

    /// Like [`World::finish`].
    pub fn finish(&mut self, world: &mut World) -> Result<(), Error> {
        while !world.has_finished() {
            if self.is_seasoned {
                self.leave_loop();
            }
            self.skip_the_rest();
            if self.roll_call(world, 0)?.is_some() {
                match world.finish() {
                    Err(Error::MembershipChanged(_)) => self.recover(world)?,
                    finished => return finished,
                }
            }
        }
        Ok(())
    }

    /// This rank's place among those that go ahead with `action`, and their number. Nothing means
    /// that things have moved on, and the caller must look again.
    fn roll_call(
        &mut self,
        world: &mut World,
        action: u64,
    ) -> Result<Option<(usize, usize)>, Error> {
        match self.try_roll_call(world, action) {
            Err(Error::MembershipChanged(_)) => self.recover(world).map(|()| None),
            turn => turn,
        }
    }

    fn try_roll_call(
        &mut self,
        world: &mut World,
        action: u64,
    ) -> Result<Option<(usize, usize)>, Error> {
        let position = if self.is_seasoned {
            let course = &mut *self.course.lock();
            *course.waiting_at.insert(course.position(action & CALL != 0))
        } else {
            self.arrival.as_ref().and_then(|it| it.course.waiting_at).unwrap_or(NOWHERE)
        };
        let card = Card { is_seasoned: self.is_seasoned.into(), position, action };
        // The most of a number and the most of its complement show whether all are the same.
        let (own, Wishes { regroup, save }) = (digest((position, action)), world.wishes());
        let mut most = [own, !own, 1 - card.is_seasoned, regroup.into(), save.into()];
        world.call(Call::bare(Kind::RollCall), |engine| {
            engine.allreduce(
                bytemuck::cast_slice_mut(&mut most),
                shoal_tensor::Reducer::of_counts(Op::Max),
            )
        })?;
        if most[0] != !most[1] || most[2] > 0 {
            return self.sort_out(world, card);
        }
        if position[2] == OUTER {
            world.grant(Wishes { regroup: most[3] > 0, save: most[4] > 0 && action != 0 })?;
        }
        Ok(Some((world.rank(), world.size())))
    }

    #[cold]
    fn sort_out(&mut self, world: &mut World, own: Card) -> Result<Option<(usize, usize)>, Error> {
        let cards = world.allgather::<u64>(bytemuck::cast_slice(&[own]))?;
        let (cards, rank): (&[Card], _) = (bytemuck::cast_slice(&cards), world.rank());
        match roll::decide(cards) {
            Decision::Promote(leader) if leader == rank => self.install(world)?,
            Decision::Settle if !self.is_seasoned => self.install(world)?,
            Decision::Promote(_) | Decision::Settle => {}
            Decision::Copy(leader) => {
                let want = !self.is_seasoned && own.position != cards[leader].position;
                if want {
                    self.make_room(world)?;
                }
                if let Some(state) = world.held.hand_over(world, leader, want)? {
                    self.receive(&state, true)?;
                    world.held = Held::Bytes(state);
                }
            }
            Decision::Follow(leader) if own == cards[leader] => {
                let alike = |cards: &[Card]| cards.iter().filter(|&&card| card == own).count();
                return Ok(Some((alike(&cards[..rank]), alike(cards))));
            }
            Decision::Follow(leader) => {
                let theirs = cards[leader];
                if theirs.action & CALL == 0
                    || (self.is_seasoned && own.position == theirs.position)
                {
                    let steps = theirs.position[1];
                    let [own, theirs] = [own, theirs].map(|card| describe(card.action));
                    return Err(Error::Mismatch(format!(
                        "rank {rank} came to {own}, and rank {leader} to {theirs} that does not \
                         match, after step {steps}. Every worker must use its trainer alike, with the \
                         same data, and must not end a loop by counting its batches"
                    )));
                }
                world.allgather_uneven::<u8>(&[])?;
            }
        }
        Ok(None)
    }

    fn recover(&mut self, world: &mut World) -> Result<(), Error> {
        world.recover()?.then_some(()).ok_or(Error::Dismissed)?;
        self.take_stock(world)
    }

    /// Recovers, and says whether this rank is then at the end of step `steps`.
    fn recover_at(&mut self, world: &mut World, steps: u64) -> Result<bool, Error> {
        self.recover(world)?;
        let stage = self.course.lock().stages.len();
        let is_step_end = |theirs: &Course| {
            (theirs.stages.len(), theirs.steps, theirs.calls, theirs.waiting_at)
                == (stage, steps, 0, None)
        };
        if self.arrival.as_ref().is_some_and(|arrival| is_step_end(&arrival.course)) {
            self.install(world)?;
        }
        Ok(self.is_seasoned && self.steps() == steps)
    }

    fn take_stock(&mut self, world: &mut World) -> Result<(), Error> {
        world.between_steps = true;
        match world.state().cloned().filter(|_| std::mem::take(&mut world.has_arrived)) {
            Some(state) => self.receive(&state, false),
            None if world.version() == 0 && self.steps() > 0 => Err(replay::gone_back()),
            None => {
                self.arrival.take_if(|arrival| world.version() == 0 && arrival.course.steps > 0);
                Ok(())
            }
        }
    }

    /// Takes up the state that has arrived, if one has.
    fn install(&mut self, world: &mut World) -> Result<(), Error> {
        if let Some(Arrival { course, state, .. }) = self.arrival.take() {
            self.model.load(state)?;
            *self.course.lock() = course;
        }
        (self.is_seasoned, world.held) = (true, Held::Lazy(self.lazy()));
        Ok(())
    }

    fn lazy(&self) -> Lazy {
        let (model, course) = (self.model.clone(), self.course.clone());
        Arc::new(move || {
            let mut state = model.save()?;
            course.lock().add_to(&mut state);
            Ok(state.into_parts()?)
        })
    }
}

fn describe(action: u64) -> &'static str {
    match action {
        STEP.. => "a step",
        CALL.. => "a call of evaluate or once",
        _ => "an end of the program",
    }
}
