use std::net::Ipv4Addr;
use std::time::Duration;

use shoal_collective::{Element, Error, Group, Op};
use shoal_core::{Member, Membership, WorkerId};
use shoal_transport::Key;
use shoal_transport::tcp::Settings;

/// Element counts on both sides of every threshold, with odd ones among them.
pub const COUNTS: [usize; 10] = [0, 1, 3, 10, 11, 1025, 4097, 16_385, 70_001, 400_003];

pub struct Job {
    pub groups: Vec<(WorkerId, Group)>,
    pub membership: Membership,
}

pub fn open(id: u64, host: u64, key: &Key, encrypt: bool) -> (WorkerId, Group) {
    let (me, timeout) = (WorkerId(id), Duration::from_secs(60));
    let settings =
        Settings { me, ip: Ipv4Addr::LOCALHOST.into(), key: key.clone(), encrypt, timeout };
    (me, Group::open(settings, host).unwrap())
}

impl Job {
    /// `hosts` has each rank's host.
    pub fn new(hosts: &[u64], encrypt: bool) -> Self {
        let key = Key::generate();
        // Ids are out of rank order, so that links are dialled in both directions.
        let groups =
            hosts.iter().zip(0..).map(|(&host, rank)| open(1 + rank * 7 % 11, host, &key, encrypt));
        Self::of(groups.collect())
    }

    pub fn of(groups: Vec<(WorkerId, Group)>) -> Self {
        let mut job = Self { groups, membership: Membership::default() };
        job.next_epoch();
        job
    }

    pub fn next_epoch(&mut self) {
        let member = |(id, group): &(_, Group)| Member {
            id: *id,
            pod: String::new(),
            contact: group.contact(),
        };
        self.membership.epoch = self.membership.epoch.next();
        self.membership.members = self.groups.iter().map(member).collect();
        for (_, group) in &self.groups {
            group.alarm().set(false);
            group.regroup(&self.membership).unwrap();
        }
    }

    /// Runs `work` on every rank at once.
    pub fn each<T: Send>(
        &mut self,
        work: impl Fn(&Group) -> Result<T, Error> + Sync,
    ) -> Vec<Result<T, Error>> {
        std::thread::scope(|scope| {
            let ranks = self.groups.iter_mut().map(|(_, group)| scope.spawn(|| work(group)));
            ranks.collect::<Vec<_>>().into_iter().map(|rank| rank.join().unwrap()).collect()
        })
    }

    pub fn all<T: Send>(&mut self, work: impl Fn(&Group) -> Result<T, Error> + Sync) -> Vec<T> {
        self.each(work).into_iter().map(Result::unwrap).collect()
    }

    pub fn check_sum<T: Element + From<u16> + PartialEq + Send>(
        &mut self,
        count: usize,
        shared: bool,
    ) {
        let size = self.groups.len();
        let expected: Vec<T> = (0..count)
            .map(|at| (0..size).map(|rank| value(rank, at)).sum::<u16>().into())
            .collect();
        let results = self.all(|group| {
            let own: Vec<T> = (0..count).map(|at| value(group.rank(), at).into()).collect();
            in_either_buffer(group, shared, own, |group, data| group.allreduce(data, Op::Sum))
        });
        assert!(
            results.iter().all(|result| *result == expected),
            "{count} elements, shared: {shared}"
        );
    }
}

pub fn in_either_buffer<T: Element>(
    group: &Group,
    shared: bool,
    mut private: Vec<T>,
    call: impl FnOnce(&Group, &mut [T]) -> Result<(), Error>,
) -> Result<Vec<T>, Error> {
    // Starting one element in puts the slice off every alignment.
    let mut buffer = group.empty::<T>(private.len() + 1)?;
    buffer[1..].copy_from_slice(&private);
    let data = if shared { &mut buffer[1..] } else { &mut private[..] };
    call(group, data).map(|()| data.to_vec())
}

pub fn value(rank: usize, at: usize) -> u16 {
    ((at * 31 + at / 997 + rank * 131) % 1009) as u16
}

/// One host, a host each, and a mixture, for 1 to 9 ranks.
pub fn layouts() -> impl Iterator<Item = Vec<u64>> {
    let mixed =
        [vec![0, 0, 1], vec![0, 1, 1, 1], vec![0, 0, 1, 1, 2, 2], vec![0, 1, 1, 2, 3, 3, 3, 4]];
    (1..=9).flat_map(|size| [vec![0; size], (0..size as u64).collect()]).chain(mixed)
}
