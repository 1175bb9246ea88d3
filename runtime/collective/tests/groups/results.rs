use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};
use shoal_collective::{Bool, DType, Element, Error, Group, Op, bf16, f16};

use crate::job::{COUNTS, Job, in_either_buffer, layouts, value};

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
fn a_weighted_sum_scales_each_ranks_part() {
    for (hosts, count) in [([0, 0, 0], 0), ([0, 0, 0], 400_003), ([0, 1, 1], 70_001)] {
        Job::new(&hosts, true).all(|group| {
            let mut halves = vec![shoal_collective::bf16::ONE; count];
            let mut data: Vec<_> = (0..count).map(|at| at as f32).collect();
            group.allreduce_weighted(&mut data, group.rank() as f64)?;
            group.allreduce_weighted(&mut halves, group.rank() as f64)?;
            group.allreduce_weighted(&mut halves, 0.5)?;
            assert!((0..count).all(|at| data[at] == 3.0 * at as f32 && halves[at].to_f32() == 4.5));
            Ok(())
        });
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
                in_either_buffer(group, turn % 2 == 1, data, Group::allgather_in_place)
            });
            assert!(results.iter().all(|result| *result == expected), "{hosts:?}, {count}");
        }
    }
}

#[test]
fn calls_large_enough_to_lend_their_pages_deliver_every_byte() {
    for hosts in [&[0, 1][..], &[0, 1, 2], &[0, 1, 1, 2, 3]] {
        let (mut job, share) = (Job::new(hosts, false), 270_001);
        job.check_sum::<i64>(share * hosts.len(), false);
        let expected = Vec::from_iter(0..(share * hosts.len()) as i64);
        let are_right = job.all(|group| {
            let (mut data, own) = (vec![0; expected.len()], group.rank() * share);
            data[own..own + share].copy_from_slice(&expected[own..own + share]);
            group.allgather_in_place(&mut data)?;
            let was_gathered = data == expected;
            if group.rank() != 1 {
                data.fill(0);
            }
            group.broadcast(&mut data, 1).map(|()| was_gathered && data == expected)
        });
        assert!(!are_right.contains(&false), "{hosts:?}");
    }
}

#[test]
fn all_ranks_get_the_same_bits_from_any_floats() {
    for hosts in layouts() {
        let mut job = Job::new(&hosts, false);
        for (&op, count) in Op::ALL
            .iter()
            .filter(|&&op| DType::F32.supports(op))
            .flat_map(|op| [(op, 300), (op, 20_001)])
        {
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

/// Checks allreduce, reduce and reduce-scatter of small whole numbers against a plain fold.
fn check_ops<T: Element + PartialEq + std::fmt::Debug>(
    job: &mut Job,
    count: usize,
    from: fn(f64) -> T,
) {
    let size = job.groups.len();
    let number =
        |rank: usize, at: usize| match T::DTYPE {
            DType::Bool => u64::from(!(at + rank * rank).is_multiple_of(5)),
            _ => [1, 2, 1, 1, 3, 1, 1, 1, 0, 1, 1][(at * 3 + rank * (at % 7)) % 11]
                .min(if rank > 3 { 1 } else { 3 }),
        };
    for &op in Op::ALL.iter().filter(|&&op| T::DTYPE.supports(op)) {
        let plain = |at: usize| {
            let all = (0..size).map(|rank| number(rank, at));
            let result = match op {
                Op::Sum | Op::Mean => all.sum(),
                Op::Product => all.product(),
                Op::Min => all.min().unwrap(),
                Op::Max => all.max().unwrap(),
                Op::And => all.fold(!0, |a, b| a & b),
                Op::Or => all.fold(0, |a, b| a | b),
                Op::Xor => all.fold(0, |a, b| a ^ b),
            };
            from(result as f64 / if op == Op::Mean { size as f64 } else { 1.0 })
        };
        let expected: Vec<T> = (0..count).map(plain).collect();
        job.all(|group| {
            let (rank, context) =
                (group.rank(), format!("{count} × {}, {op}, {size} ranks", T::DTYPE));
            let own: Vec<T> = (0..count).map(|at| from(number(rank, at) as f64)).collect();
            let (mut all, mut one) = (own.clone(), own.clone());
            group.allreduce(&mut all, op)?;
            group.reduce(&mut one, op, size - 1)?;
            // Squares make the parts uneven, and the first of them empty.
            let part = |rank: usize| {
                count * rank * rank / (size * size)..count * (rank + 1) * (rank + 1) / (size * size)
            };
            let mut share = own[part(rank)].to_vec();
            group.reduce_scatter(
                &(0..size).map(|rank| &own[part(rank)]).collect::<Vec<_>>(),
                &mut share,
                op,
            )?;
            let right = all == expected
                && share == expected[part(rank)]
                && one == *if rank + 1 == size { &expected } else { &own };
            Ok(right.then_some(()).ok_or(context))
        })
        .into_iter()
        .for_each(Result::unwrap);
    }
}

#[test]
fn every_operation_on_every_type_matches_a_plain_fold() {
    for hosts in layouts() {
        let job = &mut Job::new(&hosts, false);
        for count in [0, 77] {
            macro_rules! check {
                ($($type:ty),*) => { $(check_ops(job, count, |value| value as $type);)* };
            }
            check!(u8, u16, u32, u64, i8, i16, i32, i64, f32);
            check_ops(job, count, |value| value);
            check_ops(job, count, f16::from_f64);
            check_ops(job, count, bf16::from_f64);
            check_ops(job, count, |value| Bool::from(value != 0.0));
        }
    }
    for hosts in [vec![0; 3], vec![0, 1, 2], vec![0, 0, 1]] {
        check_ops(&mut Job::new(&hosts, false), 600_011, bf16::from_f64);
    }
}

#[test]
fn half_types_accumulate_in_f32() {
    // In float16, 2048 + 1 is 2048, and 60000 + 60000 is infinite.
    let results = Job::new(&[0, 0, 1, 1, 2], false).all(|group| {
        let (mut sum, mut mean) = (
            [f16::from_f32(if group.rank() == 0 { 2048.0 } else { 1.0 })],
            [f16::from_f32(60_000.0), f16::NAN],
        );
        group.allreduce(&mut sum, Op::Sum)?;
        group
            .allreduce(&mut mean, Op::Mean)
            .map(|()| (sum[0].to_f32(), mean[0].to_f32(), mean[1].is_nan()))
    });
    assert_eq!(results, [(2052.0, 60_000.0, true); 5]);
}

#[test]
fn an_operation_that_a_type_lacks_is_refused_and_the_group_goes_on() {
    Job::new(&[0, 1], false).all(|group| {
        assert!(matches!(group.allreduce(&mut [1i32], Op::Mean), Err(Error::Invalid(_))));
        assert!(matches!(group.allreduce(&mut [1f32], Op::Xor), Err(Error::Invalid(_))));
        assert!(matches!(group.broadcast(&mut [1f32], 2), Err(Error::Invalid(_))));
        group.barrier()
    });
}

type Fill<'a> = &'a dyn Fn(&mut [&mut [u16]]) -> Result<(), Error>;

#[test]
fn uneven_parts_reach_their_ranks() {
    for (hosts, scale) in layouts().flat_map(|hosts| [(hosts.clone(), 3), (hosts, 40_001)]) {
        let size = hosts.len();
        let part = |from: usize, to: usize| -> Vec<u16> {
            (0..(from + 2 * to) % 3 * scale).map(|at| value(from * 9 + to, at)).collect()
        };
        let right = Job::new(&hosts, size == 3).all(|group| {
            let (rank, root) = (group.rank(), size / 2);
            let outgoing: Vec<_> = (0..size).map(|to| part(rank, to)).collect();
            let outgoing: Vec<_> = outgoing.iter().map(Vec::as_slice).collect();
            let fills = |to: usize, call: Fill<'_>| {
                let expected: Vec<_> = (0..size).map(|from| part(from, to)).collect();
                let mut parts: Vec<_> = expected.iter().map(|part| vec![0; part.len()]).collect();
                call(&mut parts.iter_mut().map(Vec::as_mut_slice).collect::<Vec<_>>())
                    .map(|()| parts == expected)
            };
            let mut scattered = vec![0; part(root, rank).len()];
            let mut bytes = bytemuck::cast_slice(outgoing[0]).to_vec();
            Ok([
                fills(rank, &|parts| group.all_to_all(&outgoing, parts))?,
                fills(0, &|parts| group.allgather_into(outgoing[0], parts))?,
                fills(root, &|parts| group.gather(outgoing[root], parts, root))? || rank != root,
                group
                    .scatter(&outgoing, &mut scattered, root)
                    .map(|()| scattered == part(root, rank))?,
                group
                    .allgather_uneven(outgoing[0])?
                    .into_iter()
                    .eq((0..size).map(|from| part(from, 0))),
                group
                    .broadcast_bytes(&mut bytes, root)
                    .map(|()| bytes == bytemuck::cast_slice::<_, u8>(&part(root, 0)))?,
            ])
        });
        assert!(right.iter().all(|checks| *checks == [true; 6]), "{hosts:?}, {scale}: {right:?}");
    }
}

#[test]
fn custom_reducers_go_in_rank_order() {
    let results = Job::new(&[0, 0, 1], false).all(|group| {
        let mut digits = vec![[group.rank() as u32 + 1; 3]; 100_001];
        group.allreduce_with(&mut digits, |into, from| {
            *into = [0, 1, 2].map(|at| into[at] * 10 + from[at])
        })?;
        let text = group
            .allreduce_bytes("x".repeat(group.rank()).replace("xx", "y").as_bytes(), |a, b| {
                [a, b].concat()
            })?;
        Ok(digits.iter().all(|element| *element == [123; 3]) && text == b"xy")
    });
    assert_eq!(results, [true; 3]);
}

#[test]
fn started_calls_go_on_while_the_caller_does_something_else_and_keep_their_order() {
    let started = std::sync::Barrier::new(3);
    let results = Job::new(&[0, 0, 1], false).all(|group| {
        let sum = |value: u32| {
            move |group: &Group| group.allgather(&[value]).map(|all| all.iter().sum::<u32>())
        };
        // The last rank starts only once the others have come back from starting.
        let early = (group.rank() < 2).then(|| group.start(sum(1)));
        assert!(!early.as_ref().is_some_and(|pending| pending.is_done()));
        started.wait();
        let (first, second) = (early.unwrap_or_else(|| group.start(sum(1))), group.start(sum(2)));
        let third = sum(3)(group)?;
        assert!(first.is_done() && second.is_done());
        Ok([first.wait()?, second.wait()?, third])
    });
    assert_eq!(results, [[3, 6, 9]; 3]);
}

#[test]
#[ignore = "needs 9 GiB of memory; `cargo xtask test` runs it"]
fn a_buffer_over_4_gib_works() {
    const COUNT: usize = (4 << 30) / 8 + 1001;
    for hosts in [[0, 0], [0, 1]] {
        let ends = Job::new(&hosts, false).all(|group| {
            let mut data = vec![0u64; COUNT];
            (data[0], data[COUNT - 1]) = (1, 2 + group.rank() as u64);
            group.allreduce(&mut data, Op::Sum).map(|()| (data[0], data[1000], data[COUNT - 1]))
        });
        assert_eq!(ends, [(2, 0, 5); 2]);
    }
}
