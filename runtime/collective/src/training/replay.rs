//! How a worker that starts late catches up with the job's place in the program.

use shoal_storage::{Bundle, Bytes};

use super::course::Course;
use super::{Plan, Session};
use crate::{Error, World};

pub(super) struct Arrival {
    pub course: Course,
    pub state: Bundle,
    /// It is from a worker that runs this program now. A stored state may be from an earlier one.
    is_live: bool,
    is_loaded: bool,
}

impl Session {
    pub(super) fn receive(&mut self, state: &Bytes, is_live: bool) -> Result<(), Error> {
        let state = Bundle::parse(state)?;
        let course = Course::within(&state)?;
        if course.stages.len() < self.course.lock().stages.len() {
            return Err(gone_back());
        }
        (self.arrival, self.is_seasoned) =
            (Some(Arrival { course, state, is_live, is_loaded: false }), false);
        Ok(())
    }

    /// If the stage that this rank has come to is over, skips it and returns its record. The stage
    /// is a loop with this `plan`, or else a call.
    pub(super) fn replay(&mut self, plan: Option<&Plan>) -> Result<Option<Bytes>, Error> {
        let Some(Arrival { course: theirs, is_live, .. }) = &mut self.arrival else {
            return Ok(None);
        };
        let mut own = self.course.lock();
        let index = own.stages.len();
        let Some(stage) = theirs.stages.get(index).cloned() else { return Ok(None) };
        let is_same = stage.of_loop.map(|it| it.plan) == plan.map(Plan::identity);
        let is_last = stage.steps == theirs.steps;
        let longer = (stage.of_loop.zip(plan)).filter(|(it, plan)| {
            is_same && is_last && stage.was_exhausted && stage.steps - it.first < plan.total_steps()
        });
        if !is_same || longer.is_some() {
            if *is_live {
                let text = format!(
                    "this worker's loop or call number {} is not like the others'",
                    index + 1
                );
                return Err(Error::Mismatch(text));
            }
            // The program has changed since the checkpoint, and goes its own way from here.
            theirs.stages.truncate(index);
            (theirs.open, theirs.calls, theirs.waiting_at) = (longer.map(|(it, _)| it), 0, None);
            return Ok(None);
        }
        (own.steps, own.open) = (stage.steps, None);
        own.stages.push(stage.clone());
        drop(own);
        // The code after the last loop may use the model with no further word to the trainer.
        if is_last && plan.is_some() {
            self.preview()?;
        }
        Ok(Some(stage.record))
    }

    pub(super) fn skip_the_rest(&mut self) {
        if let Some(Arrival { course: theirs, .. }) = &self.arrival {
            self.course.lock().stages.clone_from(&theirs.stages);
        }
    }

    /// Loads the state that has arrived. It is loaded again when this rank catches up, which undoes
    /// whatever the program has done to it by then.
    pub(super) fn preview(&mut self) -> Result<(), Error> {
        match self.arrival.as_mut().filter(|arrival| !arrival.is_loaded) {
            Some(arrival) => {
                self.model.load(arrival.state.clone()).map(|()| arrival.is_loaded = true)
            }
            None => Ok(()),
        }
    }

    /// Moves a copy that is about to be replaced into the model, so that there are never two.
    pub(super) fn make_room(&mut self, world: &mut World) -> Result<(), Error> {
        if self.arrival.is_some() {
            self.install(world)?;
            self.is_seasoned = false;
        }
        Ok(())
    }
}

pub(super) fn check_plan(theirs: [u64; 4], plan: &Plan) -> Result<(), Error> {
    let spelled = |[rows, batch, seed, shuffle]: [u64; 4]| {
        let data = if rows == 0 { "a stream".into() } else { format!("{rows} samples") };
        format!("{data} with batch size {batch}, seed {seed} and shuffle {}", shuffle == 1)
    };
    (theirs == plan.identity()).then_some(()).ok_or_else(|| {
        let [theirs, own] = [theirs, plan.identity()].map(spelled);
        Error::Mismatch(format!("the job is in a loop over {theirs}, but this worker has {own}"))
    })
}

pub(super) fn gone_back() -> Error {
    Error::Failed("the job has gone back to before this worker's place in the program".into())
}
