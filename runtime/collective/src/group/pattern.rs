//! The collectives as data, for callers that treat them all alike.

use shoal_tensor::{Element, Op};

use super::Group;
use crate::Error;

/// The numbers are roots. The first three take one output, in place. The rest take one input or one
/// output where their method does, and otherwise a part for each rank.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pattern {
    Allreduce(Op),
    Reduce(Op, usize),
    Broadcast(usize),
    Allgather,
    Gather(usize),
    Scatter(usize),
    ReduceScatter(Op),
    AllToAll,
}

impl Pattern {
    pub(super) fn check(self, inputs: usize, outputs: usize) -> Result<(), Error> {
        let fits = match self {
            Self::Allreduce(_) | Self::Reduce(..) | Self::Broadcast(_) => {
                (inputs, outputs) == (0, 1)
            }
            Self::Allgather | Self::Gather(_) => inputs == 1,
            Self::Scatter(_) | Self::ReduceScatter(_) => outputs == 1,
            Self::AllToAll => true,
        };
        fits.then_some(()).ok_or_else(|| {
            Error::Invalid(format!("{self:?} cannot take {inputs} inputs and {outputs} outputs"))
        })
    }
}

impl Group {
    pub fn perform<T: Element>(
        &self,
        pattern: Pattern,
        inputs: &[&[T]],
        outputs: &mut [&mut [T]],
    ) -> Result<(), Error> {
        pattern.check(inputs.len(), outputs.len())?;
        match pattern {
            Pattern::Allreduce(op) => self.allreduce(outputs[0], op),
            Pattern::Reduce(op, root) => self.reduce(outputs[0], op, root),
            Pattern::Broadcast(root) => self.broadcast(outputs[0], root),
            Pattern::Allgather => self.allgather_into(inputs[0], outputs),
            Pattern::Gather(root) => self.gather(inputs[0], outputs, root),
            Pattern::Scatter(root) => self.scatter(inputs, outputs[0], root),
            Pattern::ReduceScatter(op) => self.reduce_scatter(inputs, outputs[0], op),
            Pattern::AllToAll => self.all_to_all(inputs, outputs),
        }
    }
}
