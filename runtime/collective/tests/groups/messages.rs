use shoal_collective::Error;

use crate::job::Job;

#[test]
fn messages_match_by_tag_and_keep_their_order() {
    for (hosts, len) in [([0, 0], 0), ([0, 1], 3), ([0, 0], 300_001), ([0, 1], 300_001)] {
        Job::new(&hosts, true).all(|group| {
            let peer = 1 - group.rank();
            // Both send first, which would hang if a started send waited for its receive.
            let sends = [(1, 10u32), (2, 20), (1, 11)]
                .map(|(tag, value)| group.start_send(vec![value; len], peer, tag));
            group.barrier()?;
            for (tag, value) in [(2, 20u32), (1, 10), (1, 11)] {
                let mut data = vec![0; len];
                assert_eq!(group.recv(&mut data, Some(peer), tag)?, peer);
                assert!(data == vec![value; len]);
            }
            sends.into_iter().try_for_each(|send| send?.wait().map(drop))
        });
    }
}

#[test]
fn a_receive_from_any_rank_names_its_sender() {
    let senders = Job::new(&[0, 0, 1], false).all(|group| {
        let receives: Vec<_> = (0..3)
            .filter(|_| group.rank() == 0)
            .map(|_| group.start_recv(vec![0u8], None, 0))
            .collect();
        group.send(&[group.rank() as u8], 0, 0)?;
        receives
            .into_iter()
            .map(|receive| receive?.wait())
            .collect::<Result<std::collections::BTreeSet<_>, _>>()
    });
    assert_eq!(senders[0], [(vec![0], 0), (vec![1], 1), (vec![2], 2)].into());
}

#[test]
fn a_message_of_another_size_or_type_is_refused_at_both_ends() {
    let results = Job::new(&[0, 1], false).each(|group| match group.rank() {
        0 => group.send(&vec![0f32; 99_999], 1, 7),
        _ => group.recv(&mut vec![0i32; 99_999], Some(0), 7).map(drop),
    });
    let expected =
        "rank 0 called send(99999 × float32, tag 7), but rank 1 called recv(99999 × int32, tag 7)";
    assert!(
        results
            .iter()
            .all(|result| matches!(result, Err(Error::Mismatch(text)) if text == expected)),
        "{results:?}"
    );
}

#[test]
fn what_a_rank_sent_before_it_left_arrives_and_a_wait_for_more_fails() {
    let mut job = Job::new(&[0, 1], false);
    job.groups.pop().unwrap().1.send(&[5u8], 0, 0).unwrap();
    let (group, mut data) = (&job.groups[0].1, [0u8]);
    assert_eq!((group.recv(&mut data, Some(1), 0).unwrap(), data), (1, [5]));
    assert!(group.recv(&mut data, Some(1), 0).unwrap_err().to_string().contains("lost rank 1"));
}
