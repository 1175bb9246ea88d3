//! One call's ids: finding the distinct ones, spreading their rows, and summing their gradients.

use multiversion::multiversion;
use shoal_core::mix;
use shoal_storage::Bytes;
use shoal_tensor::prefetch;

use crate::buffer::{Buffer, view};
use crate::shards::{SHARDS, shard_of};
use crate::threads;

/// Positions that a sum sorts out at a time.
const CHUNK: usize = 1024;
/// How many rows ahead memory is asked for.
const AHEAD: usize = 12;

pub struct Batch {
    pub ids: Bytes,
    /// In order of shard.
    pub distinct: Bytes,
    /// For each id, its place among the distinct.
    places: Bytes,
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
        Self { ids: Buffer::copy_of(ids), distinct: distinct.freeze(), places: places.freeze() }
    }

    pub fn is_of(&self, ids: &[u64]) -> bool {
        view::<u64>(&self.ids) == ids
    }

    pub fn distinct(&self) -> &[u64] {
        view(&self.distinct)
    }

    /// A row for each id or, with `bags`, for each bag. `rows` has the distinct ids'.
    pub fn spread(&self, rows: &[f32], dim: usize, bags: Option<Bags<'_>>) -> Buffer {
        let places = view::<u32>(&self.places);
        let count = bags.map_or(places.len(), |bags| bags.offsets.len());
        let (mut out, each) =
            (Buffer::of::<f32>(count * dim), threads::chunk(places.len() * dim / count.max(1)));
        let chunks = out.view_mut::<f32>().chunks_mut(each * dim).zip((0..).step_by(each));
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
        let (places, count) = (view::<u32>(&self.places), self.distinct().len());
        let (mut sums, work) = (Buffer::of::<f32>(count * dim), places.len() * dim);
        let each = count.div_ceil(threads::count(work)).max(1);
        let parts = sums.view_mut::<f32>().chunks_mut(each * dim).zip((0..).step_by(each));
        let are_finite = threads::map(work, parts, |(sums, first)| {
            sum(sums, dim, first, places, first_only, &term)
        });
        (!are_finite.contains(&false)).then(|| sums.freeze())
    }
}

/// Numbers the distinct ids from 1, as they first come, and returns how many there are.
fn number(ids: &[u64], seen: &mut [u32], firsts: &mut [u64], numbers: &mut [u32]) -> usize {
    seen.fill(0);
    let (mask, mut count) = (seen.len() - 1, 0);
    for (position, (&id, number)) in ids.iter().zip(numbers).enumerate() {
        ids.get(position + AHEAD).inspect(|&&id| prefetch(&seen[mix(id) as usize & mask..][..1]));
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
    rows: &[f32],
    dim: usize,
    bags: Option<Bags<'_>>,
) {
    let row = |place: u32| &rows[place as usize * dim..][..dim];
    for (out, index) in out.chunks_exact_mut(dim).zip(first..) {
        let Some(bags) = bags else {
            places.get(index + AHEAD).inspect(|&&place| prefetch(row(place)));
            combine(out, row(places[index]), |_, value| value);
            continue;
        };
        out.fill(0.0);
        for (at, share) in bags.members(index, places.len()) {
            places.get(at + AHEAD).inspect(|&&place| prefetch(row(place)));
            combine(out, row(places[at]), |sum, value| sum + share * value);
        }
    }
}

/// `sums` are those of the distinct ids from `first` on. True if all of them are finite.
#[multiversion(targets("x86_64+avx2"))]
fn sum<'a, F: Fn(usize) -> (&'a [f32], f32)>(
    sums: &mut [f32],
    dim: usize,
    first: u32,
    places: &[u32],
    first_only: bool,
    term: &F,
) -> bool {
    let (count, mut own) = ((sums.len() / dim) as u32, [(0, 0); CHUNK]);
    let mut is_set = vec![false; if first_only { count as usize } else { 0 }];
    sums.fill(0.0);
    for (places, start) in places.chunks(CHUNK).zip((0..).step_by(CHUNK)) {
        let mut len = 0;
        for (place, position) in places.iter().zip(start..) {
            // Whose an id is cannot be predicted, so it takes no branch.
            own[len] = (place.wrapping_sub(first) as usize, position);
            len += usize::from(place.wrapping_sub(first) < count);
        }
        for (at, &(place, position)) in own[..len].iter().enumerate() {
            if let Some(&(place, position)) = own[..len].get(at + AHEAD) {
                prefetch(&sums[place * dim..][..dim]);
                prefetch(term(position).0);
            }
            let ((row, factor), sum) = (term(position), &mut sums[place * dim..][..dim]);
            if !(first_only && std::mem::replace(&mut is_set[place], true)) {
                combine(sum, row, |sum, value| sum + factor * value);
            }
        }
    }
    sums.iter().fold(true, |all, sum| all & sum.is_finite())
}

#[inline(always)]
pub fn combine(into: &mut [f32], from: &[f32], rule: impl Fn(f32, f32) -> f32) {
    let (theirs, their_rest) = from[..into.len()].as_chunks::<8>();
    let (blocks, rest) = into.as_chunks_mut::<8>();
    for (block, theirs) in blocks.iter_mut().zip(theirs) {
        *block = std::array::from_fn(|lane| rule(block[lane], theirs[lane]));
    }
    rest.iter_mut().zip(their_rest).for_each(|(own, &theirs)| *own = rule(*own, theirs));
}
