//! Which rank runs which job. A move costs sending the job's data, so it must be worth it.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

/// A new assignment must shorten a call to this share of its time, and by this many seconds.
const WORTHWHILE: (f64, f64) = (0.93, 100e-6);

/// Each job's rank, or nothing if `current` is nearly as good. Jobs with no rank are given one.
pub(super) fn assign(
    seconds: &[f64],
    current: &[Option<usize>],
    ranks: usize,
) -> Option<Vec<usize>> {
    let share = seconds.iter().sum::<f64>() / ranks as f64;
    let mut jobs: Vec<_> = (0..seconds.len()).collect();
    jobs.sort_by(|&a, &b| seconds[b].total_cmp(&seconds[a]));
    // Longest first, a job stays where it is while its rank has room, and else goes to the idlest.
    let (mut loads, mut before, mut next) =
        (vec![0.0; ranks], vec![0.0; ranks], vec![0; jobs.len()]);
    jobs.retain(|&job| {
        let Some(rank) = current[job] else { return true };
        before[rank] += seconds[job];
        let stays = loads[rank] == 0.0 || loads[rank] + seconds[job] <= share;
        if stays {
            (next[job], loads[rank]) = (rank, loads[rank] + seconds[job]);
        }
        !stays
    });
    // Numbers that are not negative sort as their bits do.
    let mut idlest: BinaryHeap<_> =
        (0..ranks).map(|rank| Reverse((f64::to_bits(loads[rank]), rank))).collect();
    for job in jobs {
        let Reverse((load, rank)) = &mut *idlest.peek_mut().expect("there is a rank");
        loads[*rank] += seconds[job];
        (next[job], *load) = (*rank, loads[*rank].to_bits());
    }
    let [before, after] = [before, loads].map(|loads| loads.into_iter().fold(0.0, f64::max));
    let is_better = after < before * WORTHWHILE.0 && before - after > WORTHWHILE.1;
    (is_better || current.contains(&None)).then_some(next)
}

#[test]
fn jobs_move_only_when_that_pays_and_then_few_do() {
    let at = |ranks: &[usize]| ranks.iter().copied().map(Some).collect::<Vec<_>>();
    assert_eq!(assign(&[1.0; 4], &[None; 4], 2), Some(vec![0, 1, 0, 1]));
    assert_eq!(assign(&[1.0, 1.0, 1.0, 1.05], &at(&[0, 0, 1, 1]), 2), None);
    assert_eq!(assign(&[3.0, 1.0, 1.0, 1.0], &at(&[0, 0, 1, 1]), 2), Some(vec![0, 1, 1, 1]));
    assert_eq!(assign(&[1.0; 6], &at(&[0, 0, 0, 1, 1, 1]), 3), Some(vec![0, 0, 2, 1, 1, 2]));
    assert_eq!(assign(&[3e-6, 1e-6, 1e-6, 1e-6], &at(&[0, 0, 1, 1]), 2), None);
}
