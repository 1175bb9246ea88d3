//! The collectives. Where a call takes a list of slices, it has one for each rank, of any length.

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use shoal_core::digest;
use shoal_tensor::{DType, Element, Op, Reducer};
use shoal_transport::Error as Fault;

use super::Group;
use crate::Error;
use crate::call::{Call, Kind};
use crate::engine::{Engine, split};

/// For each rank.
const WEIGHTED_BYTES: usize = 128 << 10;

impl Group {
    /// Combines the ranks' `data` in place. Every rank gets the same bits.
    #[inline]
    pub fn allreduce<T: Element>(&self, data: &mut [T], op: Op) -> Result<(), Error> {
        let call = reduction::<T>(Kind::Allreduce, op)?.count(data.len());
        self.call(call, |engine| allreduce(engine, data, op))
            .or_else(|error| self.take_back(data).and(Err(error)))
    }

    /// Sums the ranks' floats, each times its own `factor`, at little more than a plain sum's cost.
    pub fn allreduce_weighted<T: Element>(&self, data: &mut [T], factor: f64) -> Result<(), Error> {
        reduction::<T>(Kind::Allreduce, Op::Mean)?;
        let call = Call::on::<T>(Kind::AllreduceWeighted).count(data.len());
        let summed = self.call(call, |engine| {
            let mut most = [factor.to_bits(), !factor.to_bits()];
            engine.allreduce(cast_slice_mut(&mut most), Reducer::of_counts(Op::Max))?;
            // A factor that all have is best applied last, when the sums are sure to be in cache.
            let (before, after) = if most[0] == !most[1] { (1.0, factor) } else { (factor, 1.0) };
            let is_one_pod = engine.local_ranks().len() == engine.size();
            let window = if is_one_pod {
                WEIGHTED_BYTES * engine.size() / size_of::<T>()
            } else {
                usize::MAX
            };
            data.chunks_mut(window).try_for_each(|window| {
                shoal_tensor::scale(window, before);
                allreduce(engine, window, Op::Sum).map(|()| shoal_tensor::scale(window, after))
            })
        });
        summed.or_else(|error| self.take_back(data).and(Err(error)))
    }

    /// Like [`Self::allreduce`], after `prepare` has filled `data`. If the group has already failed,
    /// `prepare` is not called.
    pub fn allreduce_prepared<T: Element>(
        &self,
        data: &mut [T],
        op: Op,
        prepare: impl FnOnce(&mut [T]),
    ) -> Result<(), Error> {
        self.ready()?;
        prepare(data);
        self.allreduce(data, op)
    }

    /// Combines the ranks' `data`, element by element and in rank order, with `combine`.
    pub fn allreduce_with<T: Pod>(
        &self,
        data: &mut [T],
        combine: impl Fn(&mut T, &T),
    ) -> Result<(), Error> {
        const { assert!(size_of::<T>() > 0 && align_of::<T>() <= 16) };
        let fold = |into: &mut [T], operands: &[&[T]]| {
            into.copy_from_slice(operands[0]);
            for operand in &operands[1..] {
                into.iter_mut().zip(*operand).for_each(|(into, from)| combine(into, from));
            }
        };
        let call = Call::on::<u8>(Kind::AllreduceWith).count(size_of_val(data));
        self.call(call, |engine| engine.allreduce_by_parts(data, fold))
    }

    /// Combines serialised objects of any length, in rank order. Every rank does the combining.
    pub fn allreduce_bytes(
        &self,
        own: &[u8],
        combine: impl Fn(Vec<u8>, Vec<u8>) -> Vec<u8>,
    ) -> Result<Vec<u8>, Error> {
        Ok(self.allgather_uneven(own)?.into_iter().reduce(combine).unwrap_or_default())
    }

    /// Combines the ranks' `data` into the root's. The others' is left as it was.
    pub fn reduce<T: Element>(&self, data: &mut [T], op: Op, root: usize) -> Result<(), Error> {
        self.check_rank("root", root)?;
        let call = reduction::<T>(Kind::Reduce, op)?.count(data.len()).root(root);
        self.call(call, |engine| {
            engine.total(0)?;
            let is_root = engine.rank == root;
            if let (2, Some(reducer)) = (engine.size(), Reducer::new::<T>(op, 2)) {
                return engine.reduce_pair(cast_slice_mut(data), reducer, root);
            }
            data.chunks_mut(engine.window::<T>() * engine.size()).try_for_each(|window| {
                if is_root {
                    return allreduce(engine, window, op);
                }
                engine.with_scratch(window.len(), |engine, copy| {
                    copy.copy_from_slice(window);
                    allreduce(engine, copy, op)
                })
            })
        })
    }

    /// Combines every rank's `parts[r]` into the `result` of rank `r`.
    pub fn reduce_scatter<T: Element>(
        &self,
        parts: &[&[T]],
        result: &mut [T],
        op: Op,
    ) -> Result<(), Error> {
        let call = reduction::<T>(Kind::ReduceScatter, op)?;
        let expected = vec![result.len(); self.size()];
        self.after_agreeing(call, &lengths(parts), &expected, |engine| {
            engine.reduce_parts(parts, |place, operands| {
                shoal_tensor::reduce(&mut result[place], operands, op)
            })
        })
    }

    pub fn broadcast<T: Element>(&self, data: &mut [T], root: usize) -> Result<(), Error> {
        self.check_rank("root", root)?;
        let call = Call::on::<T>(Kind::Broadcast).count(data.len()).root(root);
        self.call(call, |engine| engine.broadcast(cast_slice_mut(data), root))
    }

    /// Replaces `bytes` with the root's, whose length the others need not know.
    pub fn broadcast_bytes(&self, bytes: &mut Vec<u8>, root: usize) -> Result<(), Error> {
        let mut len = [bytes.len() as u64];
        self.broadcast(&mut len, root)?;
        if self.rank() != root {
            *bytes = zeroed(len[0])?;
        }
        self.broadcast(bytes, root)
    }

    /// Every rank's `data`, all of one length, one after another in rank order.
    pub fn allgather<T: Element>(&self, data: &[T]) -> Result<Vec<T>, Error> {
        let mut all = zeroed((data.len() * self.size()) as u64)?;
        all[self.rank() * data.len()..][..data.len()].copy_from_slice(data);
        self.allgather_in_place(&mut all).map(|()| all)
    }

    /// `data` has an equal block for each rank. Each brings its own and gets the others.
    pub fn allgather_in_place<T: Element>(&self, data: &mut [T]) -> Result<(), Error> {
        let (count, size) = (data.len(), self.size());
        if count % size != 0 {
            return Err(Error::Invalid(format!(
                "{count} elements do not divide among {size} ranks"
            )));
        }
        let (call, block) =
            (Call::on::<T>(Kind::Allgather).count(count / size), size_of_val(data) / size);
        self.call(call, |engine| engine.allgather(cast_slice_mut(data), |rank| rank * block))
    }

    /// Every rank's `data`, whatever their lengths.
    pub fn allgather_uneven<T: Element>(&self, data: &[T]) -> Result<Vec<Vec<T>>, Error> {
        let counts = self.allgather(&[data.len() as u64])?;
        let mut all =
            zeroed::<T>(counts.iter().fold(0, |total, &count| count.saturating_add(total)))?;
        let counts = || counts.iter().map(|&count| count as usize);
        split(&mut all, counts())[self.rank()].copy_from_slice(data);
        let ends = counts()
            .scan(0, |end, count| Some(*end + count * size_of::<T>()).inspect(|next| *end = *next));
        let starts: Vec<_> = std::iter::once(0).chain(ends).collect();
        self.call(Call::on::<T>(Kind::Allgather), |engine| {
            engine.allgather(cast_slice_mut(&mut all), |rank| starts[rank])
        })?;
        Ok(split(&mut all, counts()).into_iter().map(|part| part.to_vec()).collect())
    }

    /// Like [`Self::allgather_uneven`], into `parts`.
    pub fn allgather_into<T: Element>(
        &self,
        data: &[T],
        parts: &mut [&mut [T]],
    ) -> Result<(), Error> {
        self.trade(Call::on::<T>(Kind::Allgather), &vec![data; self.size()], parts)
    }

    /// Fills the root's `parts` with each rank's `data`. The others' `parts` are not looked at.
    pub fn gather<T: Element>(
        &self,
        data: &[T],
        parts: &mut [&mut [T]],
        root: usize,
    ) -> Result<(), Error> {
        self.check_rank("root", root)?;
        let (mut send, mut nothing) = (vec![&[][..]; self.size()], self.no_parts());
        send[root] = data;
        let call = Call::on::<T>(Kind::Gather).root(root);
        if self.rank() == root {
            self.trade(call, &send, parts)
        } else {
            self.trade(call, &send, &mut nothing)
        }
    }

    /// Fills each rank's `data` with its one of the root's `parts`. The others' are not looked at.
    pub fn scatter<T: Element>(
        &self,
        parts: &[&[T]],
        data: &mut [T],
        root: usize,
    ) -> Result<(), Error> {
        self.check_rank("root", root)?;
        let (nothing, mut receive) = (vec![&[][..]; self.size()], self.no_parts());
        receive[root] = data;
        self.trade(
            Call::on::<T>(Kind::Scatter).root(root),
            if self.rank() == root { parts } else { &nothing },
            &mut receive,
        )
    }

    /// Gives `send[r]` to each rank `r`, and fills `receive[r]` from it.
    pub fn all_to_all<T: Element>(
        &self,
        send: &[&[T]],
        receive: &mut [&mut [T]],
    ) -> Result<(), Error> {
        self.trade(Call::on::<T>(Kind::AllToAll), send, receive)
    }

    pub fn barrier(&self) -> Result<(), Error> {
        self.call(Call::bare(Kind::Barrier), |engine| engine.total(0)).map(drop)
    }

    fn trade<T: Element>(
        &self,
        call: Call,
        send: &[&[T]],
        receive: &mut [&mut [T]],
    ) -> Result<(), Error> {
        self.after_agreeing(call, &lengths(send), &lengths(receive), |engine| {
            let send: Vec<_> = send.iter().map(|part| cast_slice(part)).collect();
            engine.trade(
                &send,
                &mut receive.iter_mut().map(|part| cast_slice_mut(part)).collect::<Vec<_>>(),
            )
        })
    }

    /// Does `work` if each rank sends each other what that one expects. One sum checks all the pairs:
    /// a sender adds a pair's hash, and its receiver takes it away.
    pub(super) fn after_agreeing(
        &self,
        call: Call,
        sent: &[usize],
        expected: &[usize],
        work: impl FnOnce(&mut Engine) -> Result<(), Fault>,
    ) -> Result<(), Error> {
        let (rank, size) = (self.rank(), self.size());
        if let Some(list) = [sent, expected].into_iter().find(|list| list.len() != size) {
            return Err(Error::Invalid(format!(
                "{call} takes a part for each of {size} ranks, not {}",
                list.len()
            )));
        }
        let pair = |peer: usize| {
            digest((rank, peer, sent[peer])).wrapping_sub(digest((peer, rank, expected[peer])))
        };
        self.call(call, |engine| {
            if engine.total((0..size).map(pair).fold(0, u64::wrapping_add))? == 0 {
                return work(engine);
            }
            let mut offered = vec![0usize; size];
            let send: Vec<_> = sent.iter().map(bytemuck::bytes_of).collect();
            engine.trade(
                &send,
                &mut offered.iter_mut().map(bytemuck::bytes_of_mut).collect::<Vec<_>>(),
            )?;
            match (0..size).find(|&peer| offered[peer] != expected[peer]) {
                Some(peer) => {
                    Err(Fault::Lengths { peer, sent: offered[peer], expected: expected[peer] })
                }
                // The rank that finds the fault ends this wait with its notice.
                None => engine.total(0).and(Err(Fault::Interrupted)),
            }
        })
    }

    fn no_parts<'a, T>(&self) -> Vec<&'a mut [T]> {
        std::iter::repeat_with(Default::default).take(self.size()).collect()
    }

    /// After a failed allreduce, a peer may still be writing to a shared buffer.
    #[cold]
    fn take_back<T: Element>(&self, data: &mut [T]) -> Result<(), Error> {
        self.shared
            .memory
            .revoke(cast_slice_mut(data))
            .map_err(Error::during("take a shared buffer back"))
    }
}

#[inline]
fn allreduce<T: Element>(engine: &mut Engine, data: &mut [T], op: Op) -> Result<(), Fault> {
    match Reducer::new::<T>(op, engine.size()) {
        Some(reducer) => engine.allreduce(cast_slice_mut(data), reducer),
        None => engine
            .allreduce_by_parts(data, |into, operands| shoal_tensor::reduce(into, operands, op)),
    }
}

#[inline]
fn reduction<T: Element>(kind: Kind, op: Op) -> Result<Call, Error> {
    reduction_of(kind, T::DTYPE, op)
}

#[inline]
pub(super) fn reduction_of(kind: Kind, dtype: DType, op: Op) -> Result<Call, Error> {
    let supported = dtype.supports(op).then(|| Call::of(kind, dtype).op(op));
    supported.ok_or_else(|| Error::Invalid(format!("{dtype} cannot be reduced with {op}")))
}

fn lengths<T>(parts: &[impl AsRef<[T]>]) -> Vec<usize> {
    parts.iter().map(|part| part.as_ref().len()).collect()
}

/// A peer chose `len`, so a lack of memory is an error like any other.
pub(crate) fn zeroed<T: Pod>(len: u64) -> Result<Vec<T>, Error> {
    let zeroed =
        usize::try_from(len).ok().and_then(|len| bytemuck::allocation::try_zeroed_vec(len).ok());
    zeroed.ok_or_else(|| Error::System(format!("allocate {len} elements")))
}
