//! Orders as a change to earlier ones. Sent whole, they would cost a job the square of its size.

use std::collections::HashMap;

use prost::Message;
use shoal_core::{self as core, WorkerId};

use crate::{Change, Malformed, Orders, ensure};

/// The header in which an agent names the orders that it holds.
pub const KNOWN: &str = "shoal-known";

impl Orders {
    pub fn whole(orders: &core::Orders) -> Self {
        let message = Self::from(orders);
        Self { digest: core::digest(message.encode_to_vec()), ..message }
    }

    /// These whole orders, as a change to the whole `base`.
    #[must_use]
    pub fn change_from(&self, base: &Self) -> Self {
        let mut message = self.clone();
        let keeps_gang = self.gang == base.gang;
        let mut change = Change { base_digest: base.digest, keeps_gang, ..Change::default() };
        message.gang.take_if(|_| keeps_gang);
        message.holders.retain(|id, pod| base.holders.get(id) != Some(pod));
        change
            .dropped_holders
            .extend(base.holders.keys().filter(|id| !self.holders.contains_key(id)));
        if let Some((new, old)) = message.membership.as_mut().zip(base.membership.as_ref()) {
            let ranks: HashMap<_, _> = old.members.iter().map(|it| it.id).zip(0..).collect();
            let (mut passed, mut rank) = (0, 0);
            new.members.retain(|member| {
                let is_kept = |&was: &u32| was >= passed && old.members[was as usize] == *member;
                let was = ranks.get(&member.id).copied().filter(is_kept);
                match was {
                    Some(was) => {
                        change.dropped_ranks.extend(std::mem::replace(&mut passed, was + 1)..was)
                    }
                    None => change.added_ranks.push(rank),
                }
                rank += 1;
                was.is_none()
            });
            change.dropped_ranks.extend(passed..old.members.len() as u32);
        }
        Self { change: Some(change), ..message }
    }

    /// Makes `orders` these. If they are a change, `orders` must be its base. An error changes nothing.
    pub fn apply_to(mut self, orders: &mut core::Orders) -> Result<(), Malformed> {
        let change = self.change.take();
        let mut new = core::Orders::try_from(self)?;
        if let Some(Change { dropped_ranks, added_ranks, dropped_holders, keeps_gang, .. }) = change
        {
            let fit = |ranks: &[u32], count: usize| {
                ranks.is_sorted_by(|a, b| a < b)
                    && ranks.last().is_none_or(|&last| (last as usize) < count)
            };
            let (old, added) = (&mut orders.membership.members, &mut new.membership.members);
            ensure(fit(&dropped_ranks, old.len()) && added_ranks.len() == added.len(), "change")?;
            let count = old.len() - dropped_ranks.len() + added.len();
            ensure(fit(&added_ranks, count), "change")?;
            if !(dropped_ranks.is_empty() && added.is_empty()) {
                let is_in = |ranks: &[u32], rank: u32| ranks.binary_search(&rank).is_ok();
                let mut kept = std::mem::take(old)
                    .into_iter()
                    .zip(0..)
                    .filter(|it| !is_in(&dropped_ranks, it.1))
                    .map(|it| it.0);
                let mut added = added.drain(..);
                let next =
                    |rank| if is_in(&added_ranks, rank) { added.next() } else { kept.next() };
                old.reserve(count);
                old.extend((0..count as u32).filter_map(next));
            }
            std::mem::swap(old, added);
            dropped_holders.into_iter().for_each(|id| drop(orders.holders.remove(&WorkerId(id))));
            orders.holders.extend(new.holders);
            new.holders = std::mem::take(&mut orders.holders);
            new.gang = orders.gang.take().filter(|_| keeps_gang).or(new.gang);
        }
        *orders = new;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn orders(ids: impl Iterator<Item = u64>) -> core::Orders {
        let (address, memory) =
            (([10, 0, 0, 1], 7).into(), core::MemoryAddress { host: 1, pid: 2, fd: 3 });
        let member = |id| core::Member {
            id: WorkerId(id),
            pod: format!("p{id}"),
            contact: core::Contact { address, memory },
        };
        let members: Vec<_> = ids.map(member).collect();
        core::Orders {
            holders: members.iter().skip(1).map(|it| (it.id, it.pod.clone())).collect(),
            gang: (members.len() > 3)
                .then(|| core::Gang { pods: ["a".into()].into(), master: address }),
            membership: core::Membership { members, ..<_>::default() },
            ..<_>::default()
        }
    }

    #[test]
    fn any_orders_are_a_change_to_any_others() {
        let draw = |seed: u64| {
            let mut ids: Vec<_> = (0..8).filter(|id| core::mix(seed) >> id & 1 == 1).collect();
            ids.sort_by_key(|id| core::mix(id * (seed % 3)));
            orders(ids.into_iter())
        };
        for seed in 0..2000 {
            let (mut old, new) = (draw(seed), draw(seed * 7));
            Orders::whole(&new).change_from(&Orders::whole(&old)).apply_to(&mut old).unwrap();
            assert_eq!(old, new);
        }
    }

    #[test]
    fn one_death_in_a_thousand_takes_few_bytes_and_does_not_fit_other_orders() {
        let [old, new] = [orders(0..1000), orders((0..1000).filter(|&id| id != 500))];
        let change = Orders::whole(&new).change_from(&Orders::whole(&old));
        assert!(change.encoded_len() < 64);
        let mut other = orders(0..9);
        assert_eq!((change.apply_to(&mut other), other), (Err(Malformed("change")), orders(0..9)));
    }
}
