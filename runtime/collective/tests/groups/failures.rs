use std::time::Duration;

use shoal_collective::{Error, Group, Op, f16};
use shoal_core::{Contact, Epoch, Member, Membership, WorkerId};
use shoal_transport::shm::{Circle, Memory};
use shoal_transport::{Alarm, Key};

use crate::job::{Job, layouts, open};

#[test]
fn ranks_that_disagree_get_an_error_that_names_both_calls() {
    type Call = fn(&Group) -> Result<(), Error>;
    let calls: [(&str, Call); 9] = [
        ("allreduce(4 × float32, sum)", |group| group.allreduce(&mut [0f32; 4], Op::Sum)),
        ("allreduce(4 × int32, sum)", |group| group.allreduce(&mut [0i32; 4], Op::Sum)),
        ("allreduce(4 × float32, max)", |group| group.allreduce(&mut [0f32; 4], Op::Max)),
        ("allreduce(300000 × uint8, sum)", |group| {
            group.allreduce(&mut vec![0u8; 300_000], Op::Sum)
        }),
        ("broadcast(300000 × uint8, root 1)", |group| group.broadcast(&mut vec![0u8; 300_000], 1)),
        ("allgather(90000 × uint8)", |group| {
            group.allgather_in_place(&mut vec![0u8; 90_000 * group.size()])
        }),
        ("barrier()", Group::barrier),
        ("allreduce(9 × float16, sum)", |group| group.allreduce(&mut [f16::ZERO; 9], Op::Sum)),
        ("scatter(uint8, root 0)", |group| {
            group.scatter::<u8>(&vec![&[1][..]; group.size()], &mut [0], 0)
        }),
    ];
    for hosts in layouts().filter(|hosts| [2, 3, 6].contains(&hosts.len())) {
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
            assert!(errors.iter().all(names_both), "{hosts:?}: {errors:?}");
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
            assert!(results[1..].iter().all(|result| matches!(result, Err(Error::Failed(_)))));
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
    assert!(errors.iter().all(|error| error.contains("rank 1 lost rank 2")), "{errors:?}");
    job.next_epoch();
    job.check_sum::<u32>(100_000, false);
}

/// The slow rank comes to a call that the other has abandoned. Its own alarm has yet to be raised.
#[test]
fn a_straggler_cannot_complete_an_abandoned_call() {
    for count in [4, 400] {
        let mut job = Job::new(&[0, 0], false);
        let [(_, quick), (_, slow)] = &job.groups[..] else { unreachable!() };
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
    let (id, group) = open(1, 0, &Key::generate(), false);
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
        frozen.offer([0x01_01_00, COUNT as u64 + 1], &theirs).unwrap();
        frozen.borrow(0, COUNT).unwrap();
        alarm.set(true);
        assert!(call.join().unwrap().is_err());
    });
    ours[..COUNT].fill(5);
    frozen.borrowed(0, 0..COUNT).fill(9);
    assert!(ours[..COUNT].iter().all(|&value| value == 5) && ours[COUNT] == 42);
}

#[test]
fn parts_of_the_wrong_length_are_named_on_every_rank() {
    let results = Job::new(&[0, 0, 1], false).each(|group| {
        let mut parts = [vec![0u8; 1], vec![0; 1], vec![0; if group.rank() == 1 { 5 } else { 1 }]];
        group.all_to_all(&[&[1][..]; 3], &mut parts.each_mut().map(Vec::as_mut_slice))
    });
    for error in results.into_iter().map(|result| result.unwrap_err().to_string()) {
        assert!(error.contains("rank 2 has 1 elements for rank 1, which expects 5"), "{error}");
    }
}

#[test]
fn a_rank_that_never_arrives_is_named_on_every_rank() {
    for hosts in [[0; 4], [0, 1, 2, 3]] {
        let mut job = Job::new(&hosts, false);
        let arrived = std::sync::Barrier::new(4);
        let results = job.each(|group| {
            group.barrier()?;
            arrived.wait();
            group.set_timeout(Some(Duration::from_secs(1)));
            if group.rank() == 2 { Ok(()) } else { group.barrier() }
        });
        for error in results.into_iter().filter_map(Result::err).map(|error| error.to_string()) {
            assert!(error.ends_with("in barrier(); rank 2 never arrived"), "{error}");
        }
        assert!(job.groups[2].1.ready().is_err());
    }
}

#[test]
fn a_rank_that_leaves_cleanly_fails_its_waiters_but_not_the_call_before() {
    for hosts in [[0; 3], [0, 1, 2]] {
        let mut job = Job::new(&hosts, false);
        let (_, leaver) = job.groups.pop().unwrap();
        let sum = |group: &Group| group.allreduce(&mut vec![1u32; 99_999], Op::Sum);
        let leaver = std::thread::spawn(move || sum(&leaver).unwrap());
        job.all(sum);
        leaver.join().unwrap();
        let errors: Vec<_> = job
            .each(Group::barrier)
            .into_iter()
            .map(|result| result.unwrap_err().to_string())
            .collect();
        assert!(errors.iter().all(|error| error.contains("lost rank 2")), "{errors:?}");
    }
}

#[test]
fn prepare_is_skipped_when_the_call_cannot_run() {
    let job = Job::new(&[0], false);
    let (group, mut data) = (&job.groups[0].1, [0]);
    group.allreduce_prepared(&mut data, Op::Sum, |data| data[0] = 1).unwrap();
    group.alarm().set(true);
    assert!(
        group.allreduce_prepared(&mut data, Op::Sum, |data| data[0] = 2).is_err() && data == [1]
    );
}
