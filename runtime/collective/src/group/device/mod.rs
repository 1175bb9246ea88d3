//! Collectives on device memory: over NCCL where it works, and otherwise through the host.
//!
//! A call returns once its result is whole, so any stream may then read it, and a step can count on
//! it as its vote. The ranks meet on the host before NCCL starts, which shows mismatched calls, and
//! after it ends: a rank that aborts lets its kernel run on, which gives the others nonsense.

mod link;
mod plan;

use shoal_cuda::{Event, Lane, Span};
use shoal_tensor::{DType, Element, with_dtype};

use self::link::Link;
use self::plan::Plan;
use super::{Group, Pattern, zeroed};
use crate::Error;

/// A group's part on its GPU.
#[derive(Default)]
pub(super) struct Side {
    /// It is dropped first, so that the lane has nothing left to wait for.
    link: Link,
    lane: Option<Lane>,
}

impl Side {
    pub fn hang_up(&mut self) {
        self.link.hang_up();
    }
}

impl Group {
    /// Like [`Self::perform`], on the memory of one GPU, which holds its values once `ready` is over.
    /// Every rank's must be on a GPU.
    pub fn perform_on_device(
        &self,
        pattern: Pattern,
        dtype: DType,
        (inputs, outputs): (&[Span<'_>], &[Span<'_>]),
        ready: &Event,
    ) -> Result<(), Error> {
        let plan = Plan::new(self, pattern, dtype, inputs, outputs)?;
        self.drain().and_then(|()| self.check())?;
        let Side { link, lane } = &mut *self.shared.device.lock();
        let lane = match lane {
            Some(lane) => lane,
            None => lane.insert(Lane::new(ready.device())?),
        };
        if lane.device() != ready.device() {
            let (own, theirs) = (lane.device(), ready.device());
            return Err(Error::Invalid(format!(
                "this rank's group works on {own}, and the array is on {theirs}"
            )));
        }
        link.open(self, lane)?;
        let mut perform = || {
            lane.follow(ready)?;
            if plan.agree_and_run(self, link, lane)? {
                return Ok(());
            }
            with_dtype!(dtype, T => self.through_host::<T>(lane, pattern, inputs, outputs))
        };
        let outcome = perform();
        if outcome.is_err() && self.check().is_err() {
            link.hang_up();
        }
        // The caller may free its memory next.
        match outcome.and(lane.synchronize().map_err(Error::from)) {
            Err(error @ Error::System(_)) => {
                self.abort_epoch(format!("rank {} failed: {error}", self.rank()));
                Err(error)
            }
            outcome => outcome,
        }
    }

    fn through_host<T: Element>(
        &self,
        lane: &mut Lane,
        pattern: Pattern,
        inputs: &[Span<'_>],
        outputs: &[Span<'_>],
    ) -> Result<(), Error> {
        let is_written = match pattern {
            Pattern::Allreduce(_) => Some(true),
            Pattern::Reduce(_, root) => Some(self.rank() == root),
            Pattern::Broadcast(root) => Some(self.rank() != root),
            _ => None,
        };
        match (is_written, inputs, outputs) {
            (Some(_), ..) if self.size() == 1 => return Ok(()),
            (Some(is_written), ..) => {
                return lane.visit(outputs[0], |window| {
                    let window = bytemuck::cast_slice_mut::<_, T>(window);
                    self.perform(pattern, &[], &mut [window]).map(|()| is_written)
                });
            }
            (None, &[from], &[to]) if self.size() == 1 && !from.overlaps(to) => {
                return Ok(lane.copy(from, to)?);
            }
            _ => {}
        }
        let sources =
            inputs.iter().map(|&span| lane.to_vec(span)).collect::<Result<Vec<Vec<T>>, _>>()?;
        let results = outputs.iter().map(|span| zeroed((span.len() / size_of::<T>()) as u64));
        let mut results = results.collect::<Result<Vec<Vec<T>>, _>>()?;
        self.perform(
            pattern,
            &sources.iter().map(Vec::as_slice).collect::<Vec<_>>(),
            &mut results.iter_mut().map(Vec::as_mut_slice).collect::<Vec<_>>(),
        )?;
        let is_wanted = !matches!(pattern, Pattern::Gather(root) if root != self.rank());
        Ok(results
            .iter()
            .zip(outputs)
            .filter(|_| is_wanted)
            .try_for_each(|(values, &span)| lane.upload(values, span))?)
    }
}
