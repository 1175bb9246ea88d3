//! Collectives against a plain reference, with a thread for each rank and real sockets and memory.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::time::Duration;

use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};
use shoal_collective::{Element, Error, Group, Op};
use shoal_core::{Contact, Epoch, Member, Membership, WorkerId};
use shoal_transport::shm::{Circle, Memory};
use shoal_transport::tcp::Settings;
use shoal_transport::{Alarm, Key};

/// Element counts on both sides of every threshold, with odd ones among them.
const COUNTS: [usize; 10] = [0, 1, 3, 10, 11, 1025, 4097, 16_385, 70_001, 400_003];

struct Job {
    groups: Vec<(WorkerId, Group)>,
    membership: Membership,
}

fn open(id: u64, host: u64, key: &Key, encrypt: bool) -> (WorkerId, Group) {
    let (me, timeout) = (WorkerId(id), Duration::from_secs(60));
    let settings =
        Settings { me, ip: Ipv4Addr::LOCALHOST.into(), key: key.clone(), encrypt, timeout };
    (me, Group::open(settings, host).unwrap())
}

impl Job {
    /// `hosts` has each rank's host.
    fn new(hosts: &[u64], encrypt: bool) -> Self {
        let key = Key::generate();
        // Ids are out of rank order, so that links are dialled in both directions.
        let groups =
            hosts.iter().zip(0..).map(|(&host, rank)| open(1 + rank * 7 % 11, host, &key, encrypt));
        Self::of(groups.collect())
    }

    fn of(groups: Vec<(WorkerId, Group)>) -> Self {
        let mut job = Self { groups, membership: Membership::default() };
        job.next_epoch();
        job
    }

    fn next_epoch(&mut self) {
        let member = |(id, group): &(_, Group)| Member {
            id: *id,
            pod: String::new(),
            contact: group.contact(),
        };
        self.membership.epoch = self.membership.epoch.next();
        self.membership.members = self.groups.iter().map(member).collect();
        for (_, group) in &mut self.groups {
            group.alarm().set(false);
            group.regroup(&self.membership).unwrap();
        }
    }

    /// Runs `work` on every rank at once. As in a real job, one rank's failure aborts the epoch.
    fn each<T: Send>(
        &mut self,
        work: impl Fn(&mut Group) -> Result<T, Error> + Sync,
    ) -> Vec<Result<T, Error>> {
        let alarms: Vec<_> = self.groups.iter().map(|(_, group)| group.alarm().clone()).collect();
        let abort = |_: &Error| alarms.iter().for_each(|alarm| alarm.set(true));
        std::thread::scope(|scope| {
            let ranks = self
                .groups
                .iter_mut()
                .map(|(_, group)| scope.spawn(|| work(group).inspect_err(abort)));
            ranks.collect::<Vec<_>>().into_iter().map(|rank| rank.join().unwrap()).collect()
        })
    }

    fn all<T: Send>(&mut self, work: impl Fn(&mut Group) -> Result<T, Error> + Sync) -> Vec<T> {
        self.each(work).into_iter().map(Result::unwrap).collect()
    }

    fn check_sum<T: Element + From<u16> + PartialEq + Send>(&mut self, count: usize, shared: bool) {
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

fn in_either_buffer<T: Element>(
    group: &mut Group,
    shared: bool,
    mut private: Vec<T>,
    call: impl FnOnce(&mut Group, &mut [T]) -> Result<(), Error>,
) -> Result<Vec<T>, Error> {
    // Starting one element in puts the slice off every alignment.
    let mut buffer = group.empty::<T>(private.len() + 1)?;
    buffer[1..].copy_from_slice(&private);
    let data = if shared { &mut buffer[1..] } else { &mut private[..] };
    call(group, data).map(|()| data.to_vec())
}

fn value(rank: usize, at: usize) -> u16 {
    ((at * 31 + at / 997 + rank * 131) % 1009) as u16
}

/// One host, a host each, and a mixture, for 1 to 9 ranks.
fn layouts() -> impl Iterator<Item = Vec<u64>> {
    let mixed =
        [vec![0, 0, 1], vec![0, 1, 1, 1], vec![0, 0, 1, 1, 2, 2], vec![0, 1, 1, 2, 3, 3, 3, 4]];
    (1..=9).flat_map(|size| [vec![0; size], (0..size as u64).collect()]).chain(mixed)
}

#[test]
fn allreduce_matches_a_plain_sum() {
    for (hosts, number) in layouts().zip(0..) {
        let mut job = Job::new(&hosts, number % 3 == 0);
        for count in COUNTS {
            job.check_sum::<f32>(count, false);
            job.check_sum::<u16>(count, true);
        }
        job.check_sum::<i64>(COUNTS[9], false);
    }
}

#[test]
fn only_some_ranks_may_bring_shared_buffers() {
    let sums = Job::new(&[0, 0, 0], false).all(|group| {
        in_either_buffer(group, group.rank() == 1, vec![2u32; 99_999], |group, data| {
            group.allreduce(data, Op::Sum)
        })
    });
    assert!(sums.concat().iter().all(|&sum| sum == 6));
}

#[test]
fn broadcast_and_allgather_deliver_every_byte() {
    for (hosts, number) in layouts().zip(0..) {
        let (mut job, size) = (Job::new(&hosts, number % 3 == 1), hosts.len());
        for (count, turn) in COUNTS.into_iter().zip(0..) {
            let block = |rank, count| (0..count).map(move |at| value(rank, at));
            let (root, expected) = (turn % size, block(turn % size, count).collect::<Vec<_>>());
            let results = job.all(|group| {
                let data = if group.rank() == root { expected.clone() } else { vec![0; count] };
                in_either_buffer(group, turn % 2 == 0, data, |group, data| {
                    group.broadcast(data, root)
                })
            });
            assert!(results.iter().all(|result| *result == expected), "{hosts:?}, {count}");

            let count = count.min(140_001);
            let expected: Vec<_> = (0..size).flat_map(|rank| block(rank, count)).collect();
            let results = job.all(|group| {
                let (mut data, own) =
                    (vec![0; count * size], group.rank() * count..(group.rank() + 1) * count);
                data[own.clone()].copy_from_slice(&expected[own]);
                in_either_buffer(group, turn % 2 == 1, data, Group::allgather)
            });
            assert!(results.iter().all(|result| *result == expected), "{hosts:?}, {count}");
        }
    }
}

#[test]
fn all_ranks_get_the_same_bits_from_any_floats() {
    for hosts in layouts() {
        let mut job = Job::new(&hosts, false);
        for (&op, count) in Op::ALL.iter().flat_map(|op| [(op, 300), (op, 20_001)]) {
            let results = job.all(|group| {
                let mut random = ChaCha8Rng::seed_from_u64(group.rank() as u64);
                let mut data: Vec<_> =
                    (0..count).map(|_| f32::from_bits(random.random())).collect();
                group.allreduce(&mut data, op).map(|()| bytemuck::cast_vec::<_, u32>(data))
            });
            assert!(results.iter().all(|result| *result == results[0]), "{hosts:?}, {op}");
        }
    }
}

#[test]
fn nobody_passes_a_barrier_before_all_have_come() {
    use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
    for hosts in layouts() {
        let arrived = AtomicUsize::new(0);
        let early = Job::new(&hosts, false).all(|group| {
            (1..=50).try_fold(false, |early, round| {
                arrived.fetch_add(1, SeqCst);
                group.barrier().map(|()| early || arrived.load(SeqCst) < round * hosts.len())
            })
        });
        assert!(!early.contains(&true), "{hosts:?}");
    }
}

#[test]
fn ranks_that_disagree_get_an_error_that_names_both_calls() {
    type Call = fn(&mut Group) -> Result<(), Error>;
    let calls: [(&str, Call); 7] = [
        ("allreduce(4 × f32, sum)", |group| group.allreduce(&mut [0f32; 4], Op::Sum)),
        ("allreduce(4 × i32, sum)", |group| group.allreduce(&mut [0i32; 4], Op::Sum)),
        ("allreduce(4 × f32, max)", |group| group.allreduce(&mut [0f32; 4], Op::Max)),
        ("allreduce(300000 × u8, sum)", |group| group.allreduce(&mut vec![0u8; 300_000], Op::Sum)),
        ("broadcast(300000 × u8, root 1)", |group| group.broadcast(&mut vec![0u8; 300_000], 1)),
        ("allgather(90000 × u8)", |group| group.allgather(&mut vec![0u8; 90_000 * group.size()])),
        ("barrier()", Group::barrier),
    ];
    for hosts in layouts().filter(|hosts| (2..=6).contains(&hosts.len())) {
        let mut job = Job::new(&hosts, false);
        let pairs = calls.iter().flat_map(|one| calls.iter().map(move |other| (one, other)));
        for ((usual, odd), turn) in pairs.filter(|(one, other)| one.0 != other.0).zip(0..) {
            let odd_rank = turn % hosts.len();
            let results = job
                .each(|group| if group.rank() == odd_rank { odd.1(group) } else { usual.1(group) });
            let errors: Vec<_> =
                results.into_iter().map(|result| result.unwrap_err().to_string()).collect();
            let names_both = |error: &String| {
                error.contains(usual.0) && error.contains(odd.0) && error.contains("rank ")
            };
            assert!(errors.iter().any(names_both), "{hosts:?}: {errors:?}");
            job.next_epoch();
        }
        job.check_sum::<u32>(1000, false);
    }
}

/// Rank 0 stays away, so the others are stopped with frames half sent.
#[test]
fn links_cut_short_by_an_abort_work_in_the_next_epoch() {
    for (hosts, encrypt) in [(vec![0, 1], false), (vec![0, 1], true), (vec![0, 1, 2, 3], false)] {
        let mut job = Job::new(&hosts, encrypt);
        for count in [100, 3_000_001, 200_000] {
            job.check_sum::<u32>(count.min(300_000), false);
            job.groups.iter().for_each(|(_, group)| group.alarm().set(true));
            let results = job.each(|group| match group.rank() {
                0 => Ok(()),
                _ => group.allreduce(&mut vec![7u32; count], Op::Sum),
            });
            assert!(
                results[1..]
                    .iter()
                    .all(|result| matches!(result, Err(Error::MembershipChanged(_))))
            );
            job.next_epoch();
        }
        job.check_sum::<u32>(300_000, false);
    }
}

#[test]
fn a_closed_link_names_its_rank_and_the_rest_go_on() {
    let mut job = Job::new(&[0, 1, 2], true);
    job.check_sum::<u32>(5, false);
    job.groups.pop();
    let errors: Vec<_> = job
        .each(Group::barrier)
        .into_iter()
        .map(|result| result.unwrap_err().to_string())
        .collect();
    assert!(errors[1].contains("rank 1 lost rank 2"), "{errors:?}");
    assert_eq!(job.groups[1].1.suspect(), Some(2));
    job.next_epoch();
    job.check_sum::<u32>(100_000, false);
}

/// The slow rank comes to a call that the other has abandoned. Its own alarm has yet to be raised.
#[test]
fn a_straggler_cannot_complete_an_abandoned_call() {
    for count in [4, 400] {
        let mut job = Job::new(&[0, 0], false);
        let [(_, quick), (_, slow)] = &mut job.groups[..] else { unreachable!() };
        quick.alarm().set(true);
        assert!(quick.allreduce(&mut vec![1u32; count], Op::Sum).is_err());
        assert!(slow.allreduce(&mut vec![1u32; count], Op::Sum).is_err());
        job.next_epoch();
        job.check_sum::<u32>(count, false);
    }
}

/// A frozen peer is played by a bare circle, which keeps hold of the buffer that it was lent.
#[test]
fn a_straggler_cannot_write_to_a_buffer_whose_call_was_abandoned() {
    const COUNT: usize = 100_000;
    let (id, mut group) = open(1, 0, &Key::generate(), false);
    let memory = Memory::new(WorkerId(2)).unwrap();
    let mut frozen = Circle::new(memory.clone(), Alarm::new(memory.clone()).unwrap().into());
    let contacts = [
        (id, group.contact()),
        (WorkerId(2), Contact { memory: memory.address(0), ..group.contact() }),
    ];
    let members = contacts.map(|(id, contact)| Member { id, pod: String::new(), contact }).into();
    group.regroup(&Membership { epoch: Epoch(1), members, ..Membership::default() }).unwrap();
    frozen.regroup(Epoch(1), &contacts.map(|(id, contact)| (id, contact.memory)), 1, true).unwrap();
    let (mut ours, theirs) =
        (group.empty::<u8>(COUNT + 1).unwrap(), memory.allocate::<u8>(COUNT).unwrap());
    ours[COUNT] = 42;
    let alarm = group.alarm().clone();
    std::thread::scope(|scope| {
        let call = scope.spawn(|| group.allreduce(&mut ours[..COUNT], Op::Sum));
        frozen.offer([0, COUNT as u64], &theirs).unwrap();
        frozen.borrow(0, COUNT).unwrap();
        alarm.set(true);
        assert!(call.join().unwrap().is_err());
    });
    ours[..COUNT].fill(5);
    frozen.borrowed(0, 0..COUNT).fill(9);
    assert!(ours[..COUNT].iter().all(|&value| value == 5) && ours[COUNT] == 42);
}

#[test]
fn a_wrong_key_makes_no_link() {
    for encrypt in [true, false] {
        let groups = [1, 2].map(|id| open(id, id, &Key::generate(), encrypt));
        let mut job = Job::of(groups.into());
        assert!(job.each(Group::barrier).iter().all(Result::is_err));
        assert_eq!(job.groups[0].1.suspect(), Some(1));
    }
}

#[test]
fn a_call_meant_for_an_earlier_process_is_refused() {
    let key = Key::generate();
    let mut job = Job::of(vec![open(1, 1, &key, true), open(2, 2, &key, true)]);
    job.membership.members[1].id = WorkerId(3);
    job.membership.epoch = Epoch(2);
    let caller = &mut job.groups[0].1;
    caller.regroup(&job.membership).unwrap();
    assert!(caller.barrier().unwrap_err().to_string().contains("lost rank 1"));
}

#[test]
fn garbage_and_idle_callers_do_no_harm() {
    let mut job = Job::new(&[0, 1], true);
    let mut random = ChaCha8Rng::seed_from_u64(1);
    let mut idle = Vec::new();
    for address in job.groups.iter().map(|(_, group)| group.contact().address) {
        idle.extend((0..150).map(|_| TcpStream::connect(address).unwrap()));
        for len in [5, 100, 70_000] {
            let mut socket = TcpStream::connect(address).unwrap();
            let _ = socket.write_all(&(0..len).map(|_| random.random()).collect::<Vec<u8>>());
            let _ = socket.shutdown(std::net::Shutdown::Write);
            let _ = socket.read_to_end(&mut Vec::new());
        }
    }
    job.check_sum::<u32>(1000, false);
}

/// The first rank dials through a relay, which keeps what it sends.
#[test]
fn data_is_unreadable_on_the_wire_unless_encryption_is_off() {
    const SECRET: &[u8; 16] = b"a gradient here!";
    for encrypt in [true, false] {
        let key = Key::generate();
        let mut job = Job::of(vec![open(1, 1, &key, encrypt), open(2, 2, &key, encrypt)]);
        let relay = std::net::TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let real = std::mem::replace(
            &mut job.membership.members[1].contact.address,
            relay.local_addr().unwrap(),
        );
        (job.membership.epoch, job.membership.links_from) = (Epoch(2), Epoch(2));
        job.groups.iter_mut().for_each(|(_, group)| group.regroup(&job.membership).unwrap());
        let recorder = std::thread::spawn(move || {
            let (mut near, mut far) =
                (relay.accept().unwrap().0, TcpStream::connect(real).unwrap());
            let (mut back_from, mut back_to) =
                (far.try_clone().unwrap(), near.try_clone().unwrap());
            std::thread::spawn(move || std::io::copy(&mut back_from, &mut back_to));
            let (mut seen, mut block) = (Vec::new(), [0; 4096]);
            while let Ok(count @ 1..) = near.read(&mut block) {
                seen.extend_from_slice(&block[..count]);
                far.write_all(&block[..count]).unwrap();
            }
            seen
        });
        job.all(|group| group.broadcast(&mut SECRET.clone(), 0));
        drop(job);
        assert_eq!(recorder.join().unwrap().windows(16).any(|window| window == SECRET), !encrypt);
    }
}
