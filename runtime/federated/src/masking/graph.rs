//! Who holds whose shares. Members stand on a ring, in an order that the context fixes.

use crate::messages::{Digest, digest};

/// Shares are numbered by a byte.
const MOST_NEIGHBOURS: usize = 254;
/// The shares of a cohort that are taken to collude with the servers, and to drop out.
const CORRUPT: f64 = 0.05;
const DROPOUTS: f64 = 0.1;

#[derive(Clone, Default)]
pub struct Graph {
    ring: Vec<u32>,
    places: Vec<usize>,
    neighbours: usize,
}

impl Graph {
    pub fn new(context: &Digest, members: usize, neighbours: Option<usize>) -> Self {
        let mut ring = Vec::from_iter(0..members as u32);
        ring.sort_by_cached_key(|member| digest(&("ring", context, member)));
        let mut places = vec![0; members];
        ring.iter().enumerate().for_each(|(place, &member)| places[member as usize] = place);
        let neighbours = neighbours.unwrap_or_else(|| enough(members)).next_multiple_of(2);
        Self {
            ring,
            places,
            neighbours: neighbours.min(MOST_NEIGHBOURS).min(members.saturating_sub(1)),
        }
    }

    /// In rising order, with `member` among them.
    pub fn holders(&self, member: u32) -> Vec<u32> {
        let first = self.places[member as usize] + self.ring.len() - self.neighbours / 2;
        let mut holders: Vec<_> =
            (first..=first + self.neighbours).map(|at| self.ring[at % self.ring.len()]).collect();
        holders.sort_unstable();
        holders
    }

    /// The shares that give a secret: a majority of the holders'.
    pub fn threshold(&self) -> usize {
        self.neighbours.div_ceil(2) + 1
    }
}

/// The fewest neighbours with which the chance of exposing anyone is under 2⁻⁴⁰, and that of failing
/// under 2⁻³⁰.
fn enough(members: usize) -> usize {
    let is_enough = |&neighbours: &usize| {
        let half = neighbours / 2;
        let exposure = tail(neighbours, half + 1, CORRUPT) + (CORRUPT + DROPOUTS).powi(half as i32);
        let failure = tail(neighbours, half, DROPOUTS);
        exposure * (members as f64) < 0.5f64.powi(40)
            && failure * (members as f64) < 0.5f64.powi(30)
    };
    (2..=MOST_NEIGHBOURS).step_by(2).find(is_enough).unwrap_or(MOST_NEIGHBOURS)
}

/// The chance of at least `least` of `count`, when each has the chance `each`.
fn tail(count: usize, least: usize, each: f64) -> f64 {
    let first = (1.0 - each).powi(count as i32);
    let chances = (0..=count).scan(first, |chance, hits| {
        let next = *chance * (count - hits) as f64 / (hits + 1) as f64 * each / (1.0 - each);
        Some(std::mem::replace(chance, next))
    });
    chances.skip(least).sum()
}

#[test]
fn holding_is_mutual_and_small_cohorts_are_complete() {
    for (members, holders, threshold) in
        [(3, 3, 2), (4, 4, 3), (20, 20, 11), (100, 47, 24), (1000, 53, 27)]
    {
        let graph = Graph::new(&[7; 32], members, None);
        assert_eq!((graph.holders(1).len(), graph.threshold()), (holders, threshold));
        assert!(graph.holders(1).iter().all(|&other| graph.holders(other).contains(&1)));
    }
}
