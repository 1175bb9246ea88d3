//! Where a program is in its training. It travels with the model.
//!
//! A program goes through stages: loops over data, and calls outside them, such as an evaluation.
//! A worker that starts late runs the same program, and skips the stages that are over.

use serde::{Deserialize, Serialize};
use shoal_storage::{Bundle, Bytes, Tensor};

use crate::Error;

const KEY: &str = "shoal.course";
const FORMAT: u32 = 1;

#[derive(Clone, Default, Deserialize, Serialize)]
pub(super) struct Course {
    pub steps: u64,
    /// The number of ranks at the first step.
    pub first_size: Option<u64>,
    pub stages: Vec<Stage>,
    pub open: Option<Loop>,
    /// Calls made within the loop since its last step.
    pub calls: u64,
    /// The action that the state is at the start of. Nothing just after a step or a call, when the
    /// program may yet change the state.
    pub waiting_at: Option<Position>,
}

#[derive(Clone, Deserialize, Serialize)]
pub(super) struct Stage {
    /// Nothing for a call.
    pub of_loop: Option<Loop>,
    /// The loop ran to its end, and was not left.
    pub was_exhausted: bool,
    /// The job's, at its end.
    pub steps: u64,
    /// What the call returned, if that was kept.
    #[serde(skip)]
    pub record: Bytes,
}

#[derive(Clone, Copy, Deserialize, Serialize)]
pub(super) struct Loop {
    pub plan: [u64; 4],
    /// The job's steps before it.
    pub first: u64,
}

/// The stage, the steps done, and the number of a call within a loop or else [`OUTER`].
pub(super) type Position = [u64; 3];
pub(super) const OUTER: u64 = u64::MAX;

impl Course {
    pub fn position(&self, is_call: bool) -> Position {
        let call = if is_call && self.open.is_some() { self.calls } else { OUTER };
        [self.stages.len() as u64, self.steps, call]
    }

    /// Ends the open loop or, with none, a call.
    pub fn end_stage(&mut self, was_exhausted: bool, record: Bytes) {
        let (of_loop, steps) = (self.open.take(), self.steps);
        self.stages.push(Stage { of_loop, was_exhausted, steps, record });
        (self.calls, self.waiting_at) = (0, None);
    }

    pub fn add_to(&self, bundle: &mut Bundle) {
        let text = serde_json::to_string(&(FORMAT, self)).expect("it is plain data");
        bundle.text.insert(KEY.into(), text);
        for (index, stage) in self.stages.iter().enumerate().filter(|(_, it)| !it.record.is_empty())
        {
            bundle.tensors.insert(format!("{KEY}.{index}"), Tensor::of_bytes(stage.record.clone()));
        }
    }

    pub fn within(bundle: &Bundle) -> Result<Self, Error> {
        let read = bundle.text.get(KEY).and_then(|text| serde_json::from_str(text).ok());
        let Some((FORMAT, mut course)): Option<(u32, Self)> = read else {
            return Err(Error::Invalid(
                "the job's state is not from a Trainer of this release".into(),
            ));
        };
        if !course.adds_up() {
            return Err(Error::Invalid("the steps in the Trainer's state do not add up".into()));
        }
        for (index, stage) in course.stages.iter_mut().enumerate() {
            // A copy, so that the whole state need not stay in memory for its sake.
            let record = bundle.tensors.get(&format!("{KEY}.{index}"));
            stage.record = record.map(|it| Bytes::copy_from_slice(&it.data)).unwrap_or_default();
        }
        Ok(course)
    }

    /// No loop ends before it began, and every count has room to grow.
    fn adds_up(&self) -> bool {
        let has_room = |count: u64| count < u64::MAX / 2;
        let ends = self.stages.iter().map(|it| (it.of_loop, it.steps));
        let is_sound = |(of_loop, steps): (Option<Loop>, u64)| {
            has_room(steps) && of_loop.is_none_or(|it| it.first <= steps)
        };
        ends.chain([(self.open, self.steps)]).all(is_sound)
            && has_room(self.calls)
            && self.first_size != Some(0)
    }
}
