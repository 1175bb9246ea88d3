//! Moves the bytes of one epoch's collectives. Its errors name ranks.
//!
//! A call runs within each host first, then among the hosts' first ranks, who hand the result back:
//!
//! ```text
//! ranks 0 1 2 ─ shared memory ─▶ 0 ◀─ TCP ─▶ 3 ◀─ shared memory ─ 3 4 5
//! ```
//!
//! Only [`Engine::trade`] sends from any rank to any other.

use std::ops::Range;
use std::sync::Arc;

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use shoal_core::Membership;
use shoal_tensor::{Op, Reducer};
use shoal_transport::shm::Circle;
use shoal_transport::tcp::{Buffers, Exchange, Mesh, Post};
use shoal_transport::{Error, Signature};

use crate::algorithms::tcp::Hosts;
use crate::algorithms::{shm, tcp};
use crate::call::{self, Call};

/// The most scratch memory that a call uses, unless there are very many ranks.
const WINDOW_BYTES: usize = 1 << 20;

pub(crate) struct Engine {
    pub circle: Circle,
    mesh: Mesh,
    pub post: Arc<Post>,
    pub rank: usize,
    host: usize,
    /// Each host's first rank, and then the number of ranks.
    bounds: Vec<usize>,
    call: Signature,
    scratch: Vec<u128>,
}

impl Engine {
    pub fn new(circle: Circle, mesh: Mesh) -> Self {
        let post = mesh.open_post(0, 0..0, call::describe);
        Self {
            circle,
            mesh,
            post,
            rank: 0,
            host: 0,
            bounds: vec![0, 1],
            call: [0; 2],
            scratch: Vec::new(),
        }
    }

    pub fn regroup(&mut self, membership: &Membership, rank: usize) -> Result<(), Error> {
        let Membership { epoch, members, links_from, .. } = membership;
        let host_of = |rank: usize| members[rank].contact.memory.host;
        let starts_host = |&rank: &usize| rank == 0 || host_of(rank) != host_of(rank - 1);
        self.bounds = (0..members.len()).filter(starts_host).chain([members.len()]).collect();
        (self.rank, self.host) = (rank, self.host_of(rank));

        let (here, cores) =
            (self.mesh.address().ip(), std::thread::available_parallelism().map_or(1, usize::from));
        let crowded =
            members.iter().filter(|member| member.contact.address.ip() == here).count() > cores;
        let peers: Vec<_> =
            members.iter().map(|member| (member.id, member.contact.address)).collect();
        self.mesh.regroup(*epoch, *links_from, &peers, crowded);
        self.post = self.mesh.open_post(rank, self.local_ranks(), call::describe);
        let local: Vec<_> = members[self.local_ranks()]
            .iter()
            .map(|member| (member.id, member.contact.memory))
            .collect();
        let first = self.local_ranks().start;
        self.circle
            .regroup(*epoch, &local, rank - first, crowded)
            .map_err(|error| error.counting_from(first))
    }

    /// Shows the other ranks that this one will make no more calls. Its last one stays good.
    pub fn hang_up(&mut self) {
        self.circle.close();
        self.mesh.hang_up();
    }

    #[inline]
    pub fn begin(&mut self, call: Call) {
        self.call = call.0;
        self.mesh.begin(call.0);
        self.post.count_call();
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.bounds[self.bounds.len() - 1]
    }

    #[inline]
    pub fn local_ranks(&self) -> Range<usize> {
        self.bounds[self.host]..self.bounds[self.host + 1]
    }

    #[inline]
    pub fn allreduce(&mut self, data: &mut [u8], reducer: Reducer) -> Result<(), Error> {
        self.within_host(|circle, call| shm::allreduce(circle, call, data, reducer))?;
        self.across_hosts(data, data.len(), |hosts, data| tcp::allreduce(hosts, data, reducer))?;
        reducer.finish(data, self.size());
        Ok(())
    }

    /// A barrier that also sums a number from each rank.
    #[inline]
    pub fn total(&mut self, mut own: u64) -> Result<u64, Error> {
        let sum = Reducer::of_counts(Op::Sum);
        self.allreduce(bytemuck::bytes_of_mut(&mut own), sum).map(|()| own)
    }

    pub fn broadcast(&mut self, data: &mut [u8], root: usize) -> Result<(), Error> {
        let root_host = self.host_of(root);
        let local_root = (root_host == self.host).then(|| root - self.bounds[root_host]);
        self.within_host(|circle, call| match local_root {
            Some(root) => shm::broadcast(circle, call, data, root),
            None => circle.meet(call),
        })?;
        let handed_back = if local_root.is_some() { 0 } else { data.len() };
        self.across_hosts(data, handed_back, |hosts, data| tcp::broadcast(hosts, data, root_host))
    }

    /// Each rank brings the bytes of `data` from `start(rank)` to `start(rank + 1)`.
    pub fn allgather(
        &mut self,
        data: &mut [u8],
        start: impl Fn(usize) -> usize,
    ) -> Result<(), Error> {
        let first = self.local_ranks().start;
        let owns = |worker| start(first + worker)..start(first + worker + 1);
        self.within_host(|circle, call| shm::share(circle, call, data, owns))?;
        self.across_hosts(data, data.len(), |hosts, data| {
            let bounds = hosts.bounds;
            tcp::allgather(hosts, data, |hosts| {
                start(bounds[hosts.start])..start(bounds[hosts.end])
            })
        })
    }

    /// Gives `send[r]` to each rank `r`, and fills `receive[r]` from it. The call must have opened
    /// with something that all ranks do alike, and each pair must agree on its lengths.
    pub fn trade(&mut self, send: &[&[u8]], receive: &mut [&mut [u8]]) -> Result<(), Error> {
        let (rank, size, local) = (self.rank, self.size(), self.local_ranks());
        receive[rank].copy_from_slice(send[rank]);
        self.within_host(|circle, call| {
            shm::trade(circle, call, &send[local.clone()], &mut receive[local.clone()])
        })?;
        for distance in (1..size).filter(|_| local.len() < size) {
            let (to, from) = ((rank + distance) % size, (rank + size - distance) % size);
            let leg = |peer: usize, len: usize| {
                (len > 0 && !local.contains(&peer)).then_some((peer, 0..len))
            };
            let exchange = Exchange {
                send: leg(to, send[to].len()),
                receive: leg(from, receive[from].len()),
                fold: None,
            };
            self.mesh.exchange(Buffers::Two(send[to], receive[from]), &exchange)?;
        }
        Ok(())
    }

    /// Brings every rank's `send[self.rank]` here, and has `combine` reduce them, in rank order, a
    /// window at a time. Its first argument is the window's place.
    pub fn reduce_parts<T: Pod>(
        &mut self,
        send: &[&[T]],
        mut combine: impl FnMut(Range<usize>, &[&[T]]),
    ) -> Result<(), Error> {
        let (rank, window) = (self.rank, self.window::<T>());
        for start in (0..send.iter().map(|part| part.len()).max().unwrap_or(0)).step_by(window) {
            let cut = |len: usize| len.min(start)..len.min(start + window);
            let mut pieces: Vec<&[T]> = send.iter().map(|part| &part[cut(part.len())]).collect();
            let own = std::mem::take(&mut pieces[rank]);
            self.with_scratch(own.len() * send.len(), |engine, scratch: &mut [T]| {
                let mut receive = split(
                    scratch,
                    (0..send.len()).map(|peer| if peer == rank { 0 } else { own.len() }),
                );
                let pieces: Vec<_> = pieces.iter().map(|piece| cast_slice(piece)).collect();
                engine.trade(
                    &pieces,
                    &mut receive.iter_mut().map(|part| cast_slice_mut(part)).collect::<Vec<_>>(),
                )?;
                let mut operands: Vec<&[T]> = receive.into_iter().map(|part| &*part).collect();
                operands[rank] = own;
                combine(cut(send[rank].len()), &operands);
                Ok(())
            })?;
        }
        Ok(())
    }

    /// Between two ranks, a reduction needs to move bytes only one way.
    pub fn reduce_pair(
        &mut self,
        data: &mut [u8],
        reducer: Reducer,
        root: usize,
    ) -> Result<(), Error> {
        data.chunks_mut(WINDOW_BYTES / 4).try_for_each(|window| {
            if self.rank != root {
                let mut send = [&[][..]; 2];
                send[root] = window;
                return self.trade(&send, &mut [&mut [], &mut []]);
            }
            self.with_scratch(window.len(), |engine, theirs| {
                let mut receive = [&mut [][..], &mut []];
                receive[1 - root] = theirs;
                engine.trade(&[&[], &[]], &mut receive)?;
                reducer.fold(window, theirs);
                reducer.finish(window, 2);
                Ok(())
            })
        })
    }

    /// An allreduce in which one rank sees all the operands of each element at once.
    pub fn allreduce_by_parts<T: Pod>(
        &mut self,
        data: &mut [T],
        combine: impl Fn(&mut [T], &[&[T]]),
    ) -> Result<(), Error> {
        let (rank, size) = (self.rank, self.size());
        self.total(0)?;
        let mut result = Vec::new();
        for window in data.chunks_mut(self.window::<T>() * size) {
            let (len, share) = (window.len(), window.len().div_ceil(size));
            let start = |rank: usize| len.min(rank * share);
            let parts: Vec<_> =
                (0..size).map(|rank| &window[start(rank)..start(rank + 1)]).collect();
            result.resize(parts[rank].len(), T::zeroed());
            self.reduce_parts(&parts, |place, operands| combine(&mut result[place], operands))?;
            window[start(rank)..start(rank + 1)].copy_from_slice(&result);
            self.allgather(cast_slice_mut(window), |rank| start(rank) * size_of::<T>())?;
        }
        Ok(())
    }

    /// How many elements to take from each rank at a time.
    pub fn window<T>(&self) -> usize {
        ((WINDOW_BYTES / self.size()).max(16 << 10) / size_of::<T>()).max(1)
    }

    /// `T` may be aligned to at most 16 bytes.
    pub fn with_scratch<T: Pod, R>(
        &mut self,
        len: usize,
        work: impl FnOnce(&mut Self, &mut [T]) -> R,
    ) -> R {
        let (mut scratch, bytes) = (std::mem::take(&mut self.scratch), len * size_of::<T>());
        scratch.resize(scratch.len().max(bytes.div_ceil(16)).max(1), 0);
        let result =
            work(self, cast_slice_mut(&mut cast_slice_mut::<_, u8>(&mut scratch)[..bytes]));
        self.scratch = scratch;
        result
    }

    #[inline]
    fn within_host(
        &mut self,
        work: impl FnOnce(&mut Circle, Signature) -> Result<(), Error>,
    ) -> Result<(), Error> {
        if self.circle.size() == 1 {
            return Ok(());
        }
        work(&mut self.circle, self.call)
            .map_err(|error| error.counting_from(self.bounds[self.host]))
    }

    /// Each host's first rank does `work`, and gives the first `handed_back` bytes to the others.
    #[inline]
    fn across_hosts(
        &mut self,
        data: &mut [u8],
        handed_back: usize,
        work: impl FnOnce(&mut Hosts<'_>, &mut [u8]) -> Result<(), Error>,
    ) -> Result<(), Error> {
        if self.bounds.len() == 2 {
            return Ok(());
        }
        if self.rank == self.bounds[self.host] {
            work(&mut Hosts { mesh: &mut self.mesh, bounds: &self.bounds, me: self.host }, data)?;
        }
        self.within_host(|circle, call| shm::broadcast(circle, call, &mut data[..handed_back], 0))
    }

    fn host_of(&self, rank: usize) -> usize {
        self.bounds.partition_point(|&first| first <= rank) - 1
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.post.close();
    }
}

/// Cuts the start of `data` into parts of these lengths.
pub(crate) fn split<T>(mut data: &mut [T], lengths: impl Iterator<Item = usize>) -> Vec<&mut [T]> {
    lengths.map(|len| data.split_off_mut(..len).expect("the lengths fit")).collect()
}
