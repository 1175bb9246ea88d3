//! Per-rank checkpoints. Each lies in the slot of a rank's number, and belongs to whichever worker
//! has that number. Two ranks in other pods keep copies.

use std::collections::BTreeMap;

use shoal_storage::Bytes;

use crate::group::zeroed;
use crate::{Error, Group};

const COPIES: usize = 2;

/// The slots of one step that this rank has.
#[derive(Clone, Default)]
pub(super) struct Slots {
    pub version: u64,
    /// How many there are on all the ranks together.
    pub count: usize,
    pub held: BTreeMap<usize, Bytes>,
    /// The program has taken this rank's orphans, so the next step goes without them.
    pub are_orphans_taken: bool,
}

impl Slots {
    pub fn of(version: u64, held: BTreeMap<usize, Bytes>) -> Self {
        Self { version, count: held.len(), held, are_orphans_taken: false }
    }

    pub fn get(&self, slot: usize) -> Option<&Bytes> {
        self.held.get(&slot)
    }

    pub fn take_orphans(&mut self, group: &Group) -> Vec<(usize, Bytes)> {
        let orphans = self.orphans(group).collect();
        self.are_orphans_taken = true;
        orphans
    }

    /// The slots of the next step, with their copies made.
    pub fn succeeded_by(&self, own: &[u8], group: &Group, version: u64) -> Result<Self, Error> {
        let own = (group.rank(), Bytes::copy_from_slice(own));
        let next = Self::of(version, self.orphans(group).chain([own]).collect());
        next.placed(group)?.ok_or_else(|| Error::Failed("a rank withheld its checkpoint".into()))
    }

    /// Brings each slot to its owner and its keepers. Nothing if one is lost.
    pub fn placed(&self, group: &Group) -> Result<Option<Self>, Error> {
        let pods: Vec<_> = (0..group.size()).filter_map(|rank| group.host(rank)).collect();
        let everyone: Vec<_> = (0..pods.len()).collect();
        self.spread(group, |slot| keepers(slot, &everyone, &pods))
    }

    /// Every slot on rank 0, and none elsewhere.
    pub fn gathered(&self, group: &Group) -> Result<Self, Error> {
        if self.count == 0 {
            return Ok(Self::default());
        }
        self.spread(group, |_| vec![0]).map(Option::unwrap_or_default)
    }

    /// Before a planned change, in which a slot's owner and keepers may all leave at once.
    pub fn leave_with_stayers(&mut self, group: &Group, stays: bool) -> Result<(), Error> {
        if self.count == 0 {
            return Ok(());
        }
        let flags = group.allgather(&[u8::from(stays)])?;
        let is_known = flags.contains(&1);
        let stayers: Vec<_> =
            (0..group.size()).filter(|&rank| flags[rank] == 1 || !is_known).collect();
        let pods: Vec<_> = (0..group.size()).filter_map(|rank| group.host(rank)).collect();
        let wanted_by =
            |slot| if is_known { keepers(slot, &stayers, &pods) } else { stayers.clone() };
        self.held.extend(self.spread(group, wanted_by)?.unwrap_or_default().held);
        // Nobody leaves before all that it sent has arrived.
        group.barrier()
    }

    fn orphans(&self, group: &Group) -> impl Iterator<Item = (usize, Bytes)> {
        let (rank, size) = (group.rank(), group.size());
        let orphans = self.held.range(size..).filter(move |(slot, _)| *slot % size == rank);
        orphans.filter(|_| !self.are_orphans_taken).map(|(&slot, bytes)| (slot, bytes.clone()))
    }

    /// Returns the slots that are `wanted_by` this rank, or nothing if no rank has one of them.
    fn spread(
        &self,
        group: &Group,
        wanted_by: impl Fn(usize) -> Vec<usize>,
    ) -> Result<Option<Self>, Error> {
        let (rank, size) = (group.rank(), group.size());
        let list = self.held.iter().flat_map(|(&slot, bytes)| [slot, bytes.len()]);
        let list: Vec<_> = [self.count].into_iter().chain(list).map(|word| word as u64).collect();
        let (mut count, mut directory) = (0, BTreeMap::<usize, (u64, Vec<usize>)>::new());
        for (holder, list) in group.allgather_uneven(&list)?.iter().enumerate() {
            let Some((&theirs, list)) = list.split_first() else { continue };
            count = count.max(theirs as usize);
            for &[slot, len] in list.as_chunks().0 {
                directory.entry(slot as usize).or_insert((len, Vec::new())).1.push(holder);
            }
        }
        if directory.len() < count {
            return Ok(None);
        }
        let (mut send, mut expected) = (vec![Vec::new(); size], vec![Vec::new(); size]);
        let mut held = BTreeMap::new();
        for (&slot, (len, holders)) in &directory {
            for to in wanted_by(slot) {
                let from = if holders.contains(&to) { to } else { holders[to % holders.len()] };
                match (from == rank, to == rank) {
                    (true, true) => drop(held.insert(slot, self.held[&slot].clone())),
                    (true, false) => send[to].extend_from_slice(&self.held[&slot]),
                    (false, true) => expected[from].push((slot, *len)),
                    (false, false) => {}
                }
            }
        }
        let room = |slots: &Vec<(usize, u64)>| {
            zeroed::<u8>(slots.iter().fold(0, |all, (_, len)| len.saturating_add(all)))
        };
        let mut received = expected.iter().map(room).collect::<Result<Vec<_>, _>>()?;
        let send: Vec<_> = send.iter().map(Vec::as_slice).collect();
        group.all_to_all(
            &send,
            &mut received.iter_mut().map(Vec::as_mut_slice).collect::<Vec<_>>(),
        )?;
        for (slots, bytes) in expected.into_iter().zip(received) {
            let mut bytes = Bytes::from(bytes);
            held.extend(slots.into_iter().map(|(slot, len)| (slot, bytes.split_to(len as usize))));
        }
        Ok(Some(Self { count: directory.len(), ..Self::of(self.version, held) }))
    }
}

/// The slot's owner among `ranks`, and the next ones in other pods or, failing that, in any.
fn keepers(slot: usize, ranks: &[usize], pods: &[String]) -> Vec<usize> {
    let in_turn = || ranks.iter().copied().cycle().skip(slot % ranks.len()).take(ranks.len());
    let mut keepers: Vec<usize> = Vec::new();
    for apart in [true, false] {
        for rank in in_turn() {
            if keepers.len() > COPIES {
                return keepers;
            }
            if !keepers.iter().any(|&kept| kept == rank || (apart && pods[kept] == pods[rank])) {
                keepers.push(rank);
            }
        }
    }
    keepers
}

#[test]
fn copies_go_to_other_pods_first() {
    let pods = ["a", "a", "b", "b", "c"].map(String::from);
    assert_eq!(keepers(0, &[0, 1, 2, 3, 4], &pods), [0, 2, 4]);
    assert_eq!(keepers(7, &[0, 1, 2, 3], &pods), [3, 0, 1]);
    assert_eq!(keepers(1, &[4], &pods), [4]);
}
