use shoal_collective::Error;

use crate::job::Job;

#[test]
fn a_named_group_has_its_ranks_in_the_order_given() {
    let results = Job::new(&[0, 0, 1, 1], true).all(|world| {
        let group = world.create_group("some", &[3, 0, 1])?;
        assert_eq!(world.group("some").is_some(), group.is_some());
        let Some(group) = group else {
            return world.create_group("alone", &[2]).map(|alone| vec![alone.unwrap().size()]);
        };
        assert!(world.create_group("alone", &[2])?.is_none());
        let gathered = group.allgather(&[world.rank() as u8])?;
        assert_eq!(
            (group.world_rank(group.rank()), group.world_rank(3)),
            (Some(world.rank()), None)
        );
        group.destroy();
        group.destroy();
        assert!(matches!(group.barrier(), Err(Error::Invalid(_))) && world.group("some").is_none());
        Ok(gathered.into_iter().map(usize::from).chain([group.local_rank()]).collect())
    });
    assert_eq!(results, [vec![3, 0, 1, 0], vec![3, 0, 1, 1], vec![1], vec![3, 0, 1, 0]]);
}

#[test]
fn destroying_a_group_fails_the_ranks_that_wait_in_it() {
    for hosts in [[0, 0], [0, 1]] {
        let results = Job::new(&hosts, true).all(|world| {
            let pair = world.create_group("pair", &[0, 1])?.unwrap();
            let waited = if world.rank() == 0 { pair.barrier() } else { Ok(()) };
            pair.destroy();
            world.barrier().map(|()| waited)
        });
        assert!(results[0].clone().unwrap_err().to_string().contains("lost rank 1"));
    }
}

#[test]
fn ranks_that_ask_for_different_groups_all_get_an_error() {
    let mut job = Job::new(&[0, 1], false);
    let results = job.each(|world| world.create_group("own", &[world.rank()]).map(drop));
    assert!(results.iter().all(|result| matches!(result, Err(Error::Mismatch(_)))));
    for ranks in [&[][..], &[0, 0], &[2]] {
        assert!(matches!(job.groups[0].1.create_group("bad", ranks), Err(Error::Invalid(_))));
    }
}
