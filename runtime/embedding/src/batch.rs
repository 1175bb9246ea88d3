//! One call's ids: finding the distinct ones, spreading their rows, and summing their gradients.

use std::borrow::Cow;
use std::sync::OnceLock;

use multiversion::multiversion;
use shoal_core::mix;
use shoal_storage::Bytes;
use shoal_tensor::prefetch;

use crate::buffer::{Buffer, view};
use crate::shards::{SHARDS, shard_of};
use crate::threads;

/// Rows that one thread takes at a time.
const CHUNK: usize = 1024;
/// How many rows ahead memory is asked for.
const AHEAD: usize = 12;

pub struct Batch {
    pub ids: Bytes,
    /// In order of shard.
    pub distinct: Bytes,
    /// For each id, its place among the distinct.
    places: Bytes,
    groups: OnceLock<Groups>,
}

/// For each distinct id, the positions that have it, in order.
struct Groups {
    ends: Vec<u32>,
    positions: Bytes,
}

/// Pools the rows of neighbouring ids.
#[derive(Clone, Copy)]
pub struct Bags<'a> {
    /// Where each bag begins. It ends where the next does.
    pub offsets: &'a [u64],
    /// One for each id.
    pub weights: Option<&'a [f32]>,
    pub mean: bool,
}

impl Bags<'_> {
    pub(crate) fn check(&self, ids: usize) -> Result<(), &'static str> {
        let is_ordered = self.offsets.is_sorted() && self.offsets.last() <= Some(&(ids as u64));
        if !is_ordered || self.offsets.first().map_or(ids > 0, |&first| first > 0) {
            return Err("offsets must begin at 0, never fall, and not pass the number of ids");
        }
        let are_sound =
            |weights: &[f32]| weights.len() == ids && weights.iter().all(|it| it.is_finite());
        self.weights
            .is_none_or(are_sound)
            .then_some(())
            .ok_or("there must be one finite weight for each id")
    }

    /// Each position in `bag`, and what its row counts for.
    #[inline]
    fn members(&self, bag: usize, ids: usize) -> impl Iterator<Item = (usize, f32)> {
        let (start, end) = (
            self.offsets[bag] as usize,
            self.offsets.get(bag + 1).map_or(ids, |&end| end as usize),
        );
        let share = if self.mean { 1.0 / (end - start) as f32 } else { 1.0 };
        (start..end).map(move |at| (at, self.weights.map_or(share, |weights| share * weights[at])))
    }
}

impl Batch {
    /// There may be fewer than 2³¹ ids.
    pub fn new(ids: &[u64]) -> Self {
        let mut seen = Buffer::of::<u32>((ids.len() * 3 / 2 + 2).next_power_of_two());
        let (mut places, mut firsts) =
            (Buffer::of::<u32>(ids.len()), Buffer::of::<u64>(ids.len() + 1));
        let count = number(ids, seen.view_mut(), firsts.view_mut(), places.view_mut());
        let firsts = &firsts.view_mut::<u64>()[1..=count];

        let mut starts = [0; SHARDS];
        firsts.iter().for_each(|&id| starts[shard_of(id)] += 1);
        starts.iter_mut().fold(0, |start, count| start + std::mem::replace(count, start));
        let mut distinct = Buffer::of::<u64>(count);
        let (sorted, moved) = (distinct.view_mut::<u64>(), &mut seen.view_mut::<u32>()[..=count]);
        for (&id, moved) in firsts.iter().zip(&mut moved[1..]) {
            let start = &mut starts[shard_of(id)];
            (sorted[*start as usize], *moved) = (id, *start);
            *start += 1;
        }
        places.view_mut::<u32>().iter_mut().for_each(|place| *place = moved[*place as usize]);
        Self {
            ids: Buffer::copy_of(ids),
            distinct: distinct.freeze(),
            places: places.freeze(),
            groups: OnceLock::new(),
        }
    }

    pub fn is_of(&self, ids: &[u64]) -> bool {
        view::<u64>(&self.ids) == ids
    }

    pub fn distinct(&self) -> &[u64] {
        view(&self.distinct)
    }

    /// A row for each id or, with `bags`, for each bag. `rows` has the distinct ids'.
    pub fn spread(&self, rows: &[Cow<'_, [f32]>], dim: usize, bags: Option<Bags<'_>>) -> Buffer {
        let places = view::<u32>(&self.places);
        let mut out = Buffer::of::<f32>(bags.map_or(places.len(), |bags| bags.offsets.len()) * dim);
        let chunks = out.view_mut::<f32>().chunks_mut(CHUNK * dim).zip((0..).step_by(CHUNK));
        threads::map(places.len() * dim, chunks, |(out, first)| {
            spread(out, first, places, rows, dim, bags)
        });
        out
    }

    /// For each distinct id, the sum of its gradients times `factor`. Nothing if one is not finite.
    pub fn sum(
        &self,
        gradients: &[f32],
        dim: usize,
        bags: Option<Bags<'_>>,
        factor: f32,
    ) -> Option<Bytes> {
        let row = |at: usize| &gradients[at * dim..][..dim];
        let Some(bags) = bags else { return self.sum_of(dim, false, |at| (row(at), factor)) };
        let count = view::<u32>(&self.places).len();
        let shares =
            |bag| bags.members(bag, count).map(move |(_, share)| (bag as u32, factor * share));
        let shares: Vec<_> = (0..bags.offsets.len()).flat_map(shares).collect();
        self.sum_of(dim, false, |at| (row(shares[at].0 as usize), shares[at].1))
    }

    /// Like [`Self::sum`], of the row and the factor that `term` gives for each position. They are
    /// added in order of position or, with `first_only`, not at all.
    pub fn sum_of<'a>(
        &self,
        dim: usize,
        first_only: bool,
        term: impl Fn(usize) -> (&'a [f32], f32) + Sync,
    ) -> Option<Bytes> {
        let Groups { ends, positions } = self.groups.get_or_init(|| self.group());
        let mut sums = Buffer::of::<f32>(ends.len() * dim);
        let chunks = sums.view_mut::<f32>().chunks_mut(CHUNK * dim).zip((0..).step_by(CHUNK));
        let positions = view::<u32>(positions);
        let are_finite =
            threads::map(positions.len() * dim, chunks, |(sums, first): (_, usize)| {
                let start = first.checked_sub(1).map_or(0, |last| ends[last] as usize);
                sum(sums, dim, start, &ends[first..], positions, first_only, &term)
            });
        (!are_finite.contains(&false)).then(|| sums.freeze())
    }

    fn group(&self) -> Groups {
        let places = view::<u32>(&self.places);
        let (mut ends, mut positions) =
            (vec![0; self.distinct().len()], Buffer::of::<u32>(places.len()));
        places.iter().for_each(|&place| ends[place as usize] += 1);
        ends.iter_mut().fold(0, |start, count| start + std::mem::replace(count, start));
        let sorted = positions.view_mut::<u32>();
        for (&place, position) in places.iter().zip(0..) {
            let end = &mut ends[place as usize];
            sorted[*end as usize] = position;
            *end += 1;
        }
        Groups { ends, positions: positions.freeze() }
    }
}

/// Numbers the distinct ids from 1, as they first come, and returns how many there are.
fn number(ids: &[u64], seen: &mut [u32], firsts: &mut [u64], numbers: &mut [u32]) -> usize {
    seen.fill(0);
    let (mask, mut count) = (seen.len() - 1, 0);
    for (&id, number) in ids.iter().zip(numbers) {
        // Whether an id is new cannot be predicted, so only a collision takes a branch.
        firsts[count + 1] = id;
        let mut at = mix(id) as usize & mask;
        let found = loop {
            let found =
                std::hint::select_unpredictable(seen[at] == 0, count + 1, seen[at] as usize);
            if firsts[found] == id {
                break found;
            }
            at = (at + 1) & mask;
        };
        (seen[at], *number, count) = (found as u32, found as u32, count.max(found));
    }
    count
}

#[multiversion(targets("x86_64+avx2"))]
fn spread(
    out: &mut [f32],
    first: usize,
    places: &[u32],
    rows: &[Cow<'_, [f32]>],
    dim: usize,
    bags: Option<Bags<'_>>,
) {
    for (out, index) in out.chunks_exact_mut(dim).zip(first..) {
        let Some(bags) = bags else {
            places.get(index + AHEAD).inspect(|&&place| prefetch(&rows[place as usize][..dim]));
            combine(out, &rows[places[index] as usize], |_, value| value);
            continue;
        };
        out.fill(0.0);
        for (at, share) in bags.members(index, places.len()) {
            places.get(at + AHEAD).inspect(|&&place| prefetch(&rows[place as usize][..dim]));
            combine(out, &rows[places[at] as usize], |sum, value| sum + share * value);
        }
    }
}

/// True if all the sums are finite.
#[multiversion(targets("x86_64+avx2"))]
fn sum<'a, F: Fn(usize) -> (&'a [f32], f32)>(
    sums: &mut [f32],
    dim: usize,
    mut start: usize,
    ends: &[u32],
    positions: &[u32],
    first_only: bool,
    term: &F,
) -> bool {
    for (sum, &end) in sums.chunks_exact_mut(dim).zip(ends) {
        for at in start..if first_only { start + 1 } else { end as usize } {
            positions.get(at + AHEAD).inspect(|&&position| prefetch(term(position as usize).0));
            let (row, factor) = term(positions[at] as usize);
            // What was there before is masked out, since which term is first cannot be predicted.
            let keep = u32::from(at > start).wrapping_neg();
            combine(sum, row, |sum, value| f32::from_bits(sum.to_bits() & keep) + factor * value);
        }
        start = end as usize;
    }
    sums.iter().fold(true, |all, sum| all & sum.is_finite())
}

#[inline(always)]
fn combine(into: &mut [f32], from: &[f32], rule: impl Fn(f32, f32) -> f32) {
    let (theirs, their_rest) = from[..into.len()].as_chunks::<8>();
    let (blocks, rest) = into.as_chunks_mut::<8>();
    for (block, theirs) in blocks.iter_mut().zip(theirs) {
        *block = std::array::from_fn(|lane| rule(block[lane], theirs[lane]));
    }
    rest.iter_mut().zip(their_rest).for_each(|(own, &theirs)| *own = rule(*own, theirs));
}
