//! The collectives of one epoch.
//!
//! A call runs within each host first, then among the hosts' first ranks, who hand the result back:
//!
//! ```text
//! ranks 0 1 2 ─ shared memory ─▶ 0 ◀─ TCP ─▶ 3 ◀─ shared memory ─ 3 4 5
//! ```

use std::io;
use std::ops::Range;
use std::sync::Arc;

use bytemuck::cast_slice_mut;
use shoal_core::{Contact, Membership, WorkerId};
use shoal_tensor::{Element, Op, Reducer};
use shoal_transport::shm::{Circle, Memory, SharedBuffer};
use shoal_transport::tcp::{Mesh, Settings};
use shoal_transport::{Alarm, Error as Fault};

use crate::Error;
use crate::algorithms::{shm, tcp};
use crate::call::{Call, Kind};

/// Ranks that call collectives together. Most programs want a [`World`](crate::World).
///
/// After a call fails, no other may be made before [`Self::regroup`].
pub struct Group {
    id: WorkerId,
    contact: Contact,
    alarm: Arc<Alarm>,
    circle: Circle,
    mesh: Mesh,
    cores: usize,
    rank: usize,
    host: usize,
    /// Each host's first rank, and then the number of ranks.
    bounds: Vec<usize>,
    suspect: Option<usize>,
}

impl Group {
    /// Opens a worker's port and shared memory. Workers with the same `host` use the latter.
    pub fn open(settings: Settings, host: u64) -> io::Result<Self> {
        let id = settings.me;
        let memory = Memory::new(id)?;
        let alarm = Arc::new(Alarm::new(memory.clone())?);
        let mesh = Mesh::listen(settings, alarm.clone())?;
        Ok(Self {
            contact: Contact { address: mesh.address(), memory: memory.address(host) },
            circle: Circle::new(memory, alarm.clone()),
            cores: std::thread::available_parallelism().map_or(1, usize::from),
            rank: 0,
            host: 0,
            bounds: vec![0, 1],
            suspect: None,
            id,
            alarm,
            mesh,
        })
    }

    pub fn contact(&self) -> Contact {
        self.contact
    }

    /// Ends this group's waits from another thread.
    pub fn alarm(&self) -> &Arc<Alarm> {
        &self.alarm
    }

    /// Begins the membership's newest epoch.
    pub fn regroup(&mut self, membership: &Membership) -> Result<(), Error> {
        let Membership { epoch, members, links_from, .. } = membership;
        let rank = membership.rank_of(self.id);
        self.rank =
            rank.ok_or_else(|| Error::Invalid(format!("epoch {epoch} lacks this worker")))?;
        let host_of = |rank: usize| members[rank].contact.memory.host;
        let starts_host = |&rank: &usize| rank == 0 || host_of(rank) != host_of(rank - 1);
        self.bounds = (0..members.len()).filter(starts_host).chain([members.len()]).collect();
        self.host = self.host_of(self.rank);
        self.suspect = None;

        let here = self.contact.address.ip();
        let crowded =
            members.iter().filter(|m| m.contact.address.ip() == here).count() > self.cores;
        // Only first ranks keep links, since the others' peers would drop their ends.
        let linked = if self.local_rank() == 0 { self.hosts() } else { 0 };
        let leaders = self.bounds[..linked].iter().map(|&rank| &members[rank]);
        let leaders: Vec<_> = leaders.map(|member| (member.id, member.contact.address)).collect();
        self.mesh.regroup(*epoch, *links_from, &leaders, self.host, crowded);
        let local = members[self.local_ranks()].iter();
        let local: Vec<_> = local.map(|member| (member.id, member.contact.memory)).collect();
        let joined = self.circle.regroup(*epoch, &local, self.local_rank(), crowded);
        joined.map_err(|fault| self.fail(fault, Level::Host, Call::bare(Kind::Barrier)))
    }

    #[inline]
    pub fn rank(&self) -> usize {
        self.rank
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.bounds[self.hosts()]
    }

    /// This worker's number among those that it shares memory with.
    #[inline]
    pub fn local_rank(&self) -> usize {
        self.rank - self.bounds[self.host]
    }

    /// The rank whose link made the last call fail.
    pub fn suspect(&self) -> Option<usize> {
        self.suspect
    }

    pub fn empty<T: Element>(&self, len: usize) -> Result<SharedBuffer<T>, Error> {
        self.circle.memory().allocate(len).map_err(Error::during("allocate shared memory"))
    }

    #[inline]
    pub fn allreduce<T: Element>(&mut self, data: &mut [T], op: Op) -> Result<(), Error> {
        let call = Call::on::<T>(Kind::Allreduce, data.len()).with_op(op);
        let data = cast_slice_mut(data);
        self.reduce(call, data, Reducer::new::<T>(op)).or_else(|error| {
            let revoked = self.circle.memory().revoke(data);
            revoked.map_err(Error::during("take a shared buffer back")).and(Err(error))
        })
    }

    pub fn broadcast<T: Element>(&mut self, data: &mut [T], root: usize) -> Result<(), Error> {
        if root >= self.size() {
            return Err(Error::Invalid(format!("root {root} is not among {} ranks", self.size())));
        }
        let call = Call::on::<T>(Kind::Broadcast, data.len()).with_root(root);
        let (data, root_host) = (cast_slice_mut(data), self.host_of(root));
        let local_root = (root_host == self.host).then(|| root - self.bounds[root_host]);
        self.within_host(call, |circle| match local_root {
            Some(root) => shm::broadcast(circle, call.0, data, root),
            None => circle.meet(call.0),
        })?;
        let handed_back = if local_root.is_some() { 0 } else { data.len() };
        self.across_hosts(call, data, handed_back, |mesh, data| {
            tcp::broadcast(mesh, data, root_host)
        })
    }

    /// `data` has an equal block for each rank. Each brings its own and gets the others.
    pub fn allgather<T: Element>(&mut self, data: &mut [T]) -> Result<(), Error> {
        let (count, size) = (data.len(), self.size());
        if count % size != 0 {
            return Err(Error::Invalid(format!(
                "{count} elements do not divide among {size} ranks"
            )));
        }
        let call = Call::on::<T>(Kind::Allgather, count / size);
        let data: &mut [u8] = cast_slice_mut(data);
        let (block, first) = (data.len() / size, self.bounds[self.host]);
        let owns = |worker| (first + worker) * block..(first + worker + 1) * block;
        self.within_host(call, |circle| shm::share(circle, call.0, data, owns))?;
        let bounds = self.bounds.clone();
        let owned = |hosts: Range<usize>| bounds[hosts.start] * block..bounds[hosts.end] * block;
        self.across_hosts(call, data, data.len(), |mesh, data| tcp::allgather(mesh, data, owned))
    }

    pub fn barrier(&mut self) -> Result<(), Error> {
        self.any(Kind::Barrier, false).map(drop)
    }

    /// A barrier that also tells whether any rank's `flag` was set.
    #[inline]
    pub(crate) fn any(&mut self, kind: Kind, flag: bool) -> Result<bool, Error> {
        let mut flag = [u8::from(flag)];
        self.reduce(Call::bare(kind), &mut flag, Reducer::new::<u8>(Op::Max))?;
        Ok(flag != [0])
    }

    #[inline]
    fn reduce(&mut self, call: Call, data: &mut [u8], reducer: Reducer) -> Result<(), Error> {
        self.within_host(call, |circle| shm::allreduce(circle, call.0, data, reducer))?;
        self.across_hosts(call, data, data.len(), |mesh, data| tcp::allreduce(mesh, data, reducer))
    }

    #[inline]
    fn within_host(
        &mut self,
        call: Call,
        work: impl FnOnce(&mut Circle) -> Result<(), Fault>,
    ) -> Result<(), Error> {
        if self.circle.size() == 1 {
            return Ok(());
        }
        work(&mut self.circle).map_err(|fault| self.fail(fault, Level::Host, call))
    }

    /// Each host's first rank does `work`, and gives the first `handed_back` bytes to the others.
    #[inline]
    fn across_hosts(
        &mut self,
        call: Call,
        data: &mut [u8],
        handed_back: usize,
        work: impl FnOnce(&mut Mesh, &mut [u8]) -> Result<(), Fault>,
    ) -> Result<(), Error> {
        if self.hosts() == 1 {
            return Ok(());
        }
        if self.local_rank() == 0 {
            self.mesh.begin(call.0);
            work(&mut self.mesh, data).map_err(|fault| self.fail(fault, Level::Job, call))?;
        }
        self.within_host(call, |circle| shm::broadcast(circle, call.0, &mut data[..handed_back], 0))
    }

    #[cold]
    fn fail(&mut self, fault: Fault, level: Level, call: Call) -> Error {
        self.circle.leave();
        let rank_of = |peer: usize| match level {
            Level::Host => self.bounds[self.host] + peer,
            Level::Job => self.bounds[peer],
        };
        match fault {
            Fault::Interrupted => Error::MembershipChanged("the epoch was aborted".into()),
            Fault::Link { peer, source } => {
                let rank = *self.suspect.insert(rank_of(peer));
                Error::MembershipChanged(format!("rank {} lost rank {rank}: {source}", self.rank))
            }
            Fault::Mismatch { peer, theirs } => Error::Mismatch(format!(
                "rank {} called {call}, but rank {} called {}",
                self.rank,
                rank_of(peer),
                Call(theirs)
            )),
        }
    }

    #[inline]
    fn hosts(&self) -> usize {
        self.bounds.len() - 1
    }

    fn host_of(&self, rank: usize) -> usize {
        self.bounds.partition_point(|&first| first <= rank) - 1
    }

    fn local_ranks(&self) -> Range<usize> {
        self.bounds[self.host]..self.bounds[self.host + 1]
    }
}

/// Whose numbering a transport's error uses.
#[derive(Clone, Copy)]
enum Level {
    Host,
    Job,
}
