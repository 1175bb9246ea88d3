//! One call on device memory, as the ranks check it and as NCCL carries it out.

use shoal_cuda::nccl::{Reduction, Transfer};
use shoal_cuda::{Lane, Span};
use shoal_tensor::DType;
use shoal_transport::Error as Fault;

use super::link::Link;
use crate::call::{Call, Kind};
use crate::engine::Engine;
use crate::group::collectives::reduction_of;
use crate::{Error, Group, Pattern};

pub struct Plan<'a> {
    pattern: Pattern,
    dtype: DType,
    call: Call,
    rank: usize,
    /// What goes to each rank, and comes from each. Both are the one span of a call that works in place.
    send: Vec<Span<'a>>,
    receive: Vec<Span<'a>>,
    is_in_place: bool,
}

impl<'a> Plan<'a> {
    pub fn new(
        group: &Group,
        pattern: Pattern,
        dtype: DType,
        inputs: &[Span<'a>],
        outputs: &[Span<'a>],
    ) -> Result<Self, Error> {
        pattern.check(inputs.len(), outputs.len())?;
        let (rank, size) = (group.rank(), group.size());
        let rooted = |call: Call, root| group.check_rank("root", root).map(|()| call.root(root));
        let only = |span, root| {
            Vec::from_iter((0..size).map(|at| if at == root { span } else { Span::default() }))
        };
        let roots = |parts: &[Span<'a>], root| {
            if rank == root { parts.to_vec() } else { vec![Span::default(); size] }
        };
        let (call, sides) = match pattern {
            Pattern::Allreduce(op) => (reduction_of(Kind::Allreduce, dtype, op)?, None),
            Pattern::Reduce(op, root) => {
                (rooted(reduction_of(Kind::Reduce, dtype, op)?, root)?, None)
            }
            Pattern::Broadcast(root) => (rooted(Call::of(Kind::Broadcast, dtype), root)?, None),
            Pattern::Allgather => {
                (Call::of(Kind::Allgather, dtype), Some((vec![inputs[0]; size], outputs.to_vec())))
            }
            Pattern::Gather(root) => (
                rooted(Call::of(Kind::Gather, dtype), root)?,
                Some((only(inputs[0], root), roots(outputs, root))),
            ),
            Pattern::Scatter(root) => (
                rooted(Call::of(Kind::Scatter, dtype), root)?,
                Some((roots(inputs, root), only(outputs[0], root))),
            ),
            Pattern::ReduceScatter(op) => (
                reduction_of(Kind::ReduceScatter, dtype, op)?,
                Some((inputs.to_vec(), vec![outputs[0]; size])),
            ),
            Pattern::AllToAll => {
                (Call::of(Kind::AllToAll, dtype), Some((inputs.to_vec(), outputs.to_vec())))
            }
        };
        let is_in_place = sides.is_none();
        let call = if is_in_place { call.count(outputs[0].len() / dtype.bytes()) } else { call }
            .on_device();
        let (send, receive) = sides.unwrap_or_else(|| (outputs.to_vec(), outputs.to_vec()));
        Ok(Self { pattern, dtype, call, rank, send, receive, is_in_place })
    }

    /// False if the ranks agree on the call, and it is to go through the host.
    pub fn agree_and_run(
        &self,
        group: &Group,
        link: &mut Link,
        lane: &Lane,
    ) -> Result<bool, Error> {
        let mut has_run = false;
        let mut work = |engine: &mut Engine| -> Result<(), Fault> {
            let odd = engine
                .total(u64::from(self.has_overlaps()) << 32 | u64::from(self.whole().is_none()))?;
            let Some(transfers) = self.transfers(odd as u32 == 0).filter(|_| odd >> 32 == 0) else {
                return Ok(());
            };
            has_run = link.run(group.alarm(), lane, &transfers)?;
            if has_run { engine.total(0).map(drop) } else { Ok(()) }
        };
        let counts = |spans: &[Span<'_>]| {
            Vec::from_iter(spans.iter().map(|it| it.len() / self.dtype.bytes()))
        };
        match self.is_in_place {
            true => group.call(self.call, &mut work),
            false => {
                group.after_agreeing(self.call, &counts(&self.send), &counts(&self.receive), work)
            }
        }?;
        Ok(has_run)
    }

    /// NCCL allows none but that of a rank's own part with itself.
    fn has_overlaps(&self) -> bool {
        if self.is_in_place {
            return false;
        }
        let (own, result) = (self.send[self.rank], self.receive[self.rank]);
        let is_own = |span: &Span<'_>| {
            own.address() == result.address()
                && (span.address(), span.len()) == (own.address(), own.len())
        };
        let is_allowed = |from, to| self.pattern != Pattern::AllToAll && is_own(from) && is_own(to);
        self.send
            .iter()
            .any(|from| self.receive.iter().any(|to| from.overlaps(*to) && !is_allowed(from, to)))
    }

    /// The parts as one array, for the calls that NCCL has in that form.
    fn whole(&self) -> Option<Span<'a>> {
        Span::joined(if self.pattern == Pattern::Allgather { &self.receive } else { &self.send })
    }

    /// Nothing if NCCL lacks the type or the operation. Every rank comes to the same calls.
    fn transfers(&self, are_all_whole: bool) -> Option<Vec<Transfer<'a>>> {
        let (own, result, whole) =
            (self.send[0], self.receive[0], self.whole().filter(|_| are_all_whole));
        let reduction = |op| Reduction::of(self.dtype, op);
        let filled = |spans: &[Span<'a>]| {
            Vec::from_iter(spans.iter().copied().zip(0..).filter(|(it, _)| !it.is_empty()))
        };
        Some(match (self.pattern, whole) {
            (Pattern::Allreduce(op), _) => vec![Transfer::Allreduce(own, reduction(op)?)],
            (Pattern::Reduce(op, root), _) => {
                vec![Transfer::Reduce(own, own, reduction(op)?, root)]
            }
            (Pattern::Broadcast(root), _) => vec![Transfer::Broadcast(own, root)],
            (Pattern::Allgather, Some(whole)) => vec![Transfer::Allgather(own, whole)],
            (Pattern::ReduceScatter(op), Some(whole)) => {
                vec![Transfer::ReduceScatter(whole, result, reduction(op)?)]
            }
            (Pattern::ReduceScatter(op), None) => {
                let reduction = reduction(op)?;
                filled(&self.send)
                    .into_iter()
                    .map(|(part, root)| Transfer::Reduce(part, result, reduction, root))
                    .collect()
            }
            _ => {
                let sends =
                    filled(&self.send).into_iter().map(|(part, to)| Transfer::Send(part, to));
                sends
                    .chain(
                        filled(&self.receive)
                            .into_iter()
                            .map(|(part, from)| Transfer::Receive(part, from)),
                    )
                    .collect()
            }
        })
    }
}
