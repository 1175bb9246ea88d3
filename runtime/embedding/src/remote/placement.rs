//! Which servers have each shard, and which ought to. There is no I/O here.

use std::cmp::Reverse;

use serde::{Deserialize, Serialize};
use shoal_core::{Member, Server, Servers, WorkerId, digest};

use crate::shards::{SHARDS, Shards};

/// Every worker has the same between ticks.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct Placement {
    /// Of the list that the servers are from.
    pub revision: u64,
    /// All of these take part in every tick, even with no shards.
    pub servers: Vec<Member>,
    /// For each shard, the servers that have it whole. Lookups go to the first.
    copies: Vec<Vec<WorkerId>>,
}

impl Placement {
    /// Each server in turn scores each shard by a hash of its index, and the best keep it. So a
    /// change of the servers moves only the shards that it must, and a replacement gets the old ones.
    pub fn target(servers: &Servers) -> Self {
        let keepers = |shard: usize| {
            let mut ranked: Vec<_> = servers.staying().collect();
            ranked.sort_by_cached_key(|server| Reverse(digest((shard as u64, server.index))));
            let mut chosen: Vec<&Server> = Vec::new();
            for apart in [true, false] {
                for &server in &ranked {
                    let clashes = |it: &&Server| {
                        it.member.id == server.member.id || (apart && it.node == server.node)
                    };
                    if chosen.len() < servers.copies as usize && !chosen.iter().any(clashes) {
                        chosen.push(server);
                    }
                }
            }
            chosen.iter().map(|server| server.member.id).collect()
        };
        Self { copies: (0..SHARDS).map(keepers).collect(), ..Self::empty(servers) }
    }

    pub fn empty(servers: &Servers) -> Self {
        let members = servers.list.iter().map(|server| server.member.clone());
        Self {
            revision: servers.revision,
            servers: members.collect(),
            copies: vec![Vec::new(); SHARDS],
        }
    }

    /// The same, less the servers that have gone and with those that have come.
    pub fn among(&self, servers: &Servers) -> Self {
        let mut next = Self { copies: self.copies.clone(), ..Self::empty(servers) };
        next.copies.iter_mut().for_each(|copies| copies.retain(|&id| servers.get(id).is_some()));
        next
    }

    pub fn of(&self, shard: usize) -> &[WorkerId] {
        self.copies.get(shard).map_or(&[], |copies| copies)
    }

    pub fn on(&self, server: WorkerId) -> Shards {
        (0..SHARDS).filter(|&shard| self.of(shard).contains(&server)).collect()
    }

    pub fn add(&mut self, server: WorkerId, shards: Shards) {
        (shards - self.on(server)).iter().for_each(|shard| self.copies[shard].push(server));
    }

    pub fn remove(&mut self, server: WorkerId) {
        self.servers.retain(|member| member.id != server);
        self.copies.iter_mut().for_each(|copies| copies.retain(|&id| id != server));
    }

    /// Of the shard that has the fewest.
    pub fn least_copies(&self) -> usize {
        (0..SHARDS).map(|shard| self.of(shard).len()).min().unwrap_or(0)
    }

    /// Whether each of the server's shards has another copy on the list.
    pub fn can_spare(&self, server: WorkerId, servers: &Servers) -> bool {
        let has_other =
            |shard| self.of(shard).iter().any(|&id| id != server && servers.get(id).is_some());
        self.on(server).iter().all(has_other)
    }

    /// Lets go of the copies that `target` has no use for, once all that it wants are there. While
    /// servers are missing, a copy that is leaving is better than none.
    pub fn trim(&mut self, target: &Self, servers: &Servers) {
        for (copies, wanted) in self.copies.iter_mut().zip(&target.copies) {
            let is_enough = servers.are_all_there() || wanted.len() >= servers.copies as usize;
            if is_enough && !wanted.is_empty() && wanted.iter().all(|id| copies.contains(id)) {
                copies.clone_from(wanted);
            }
        }
    }

    /// Each server that lacks shards of `target`'s, and which.
    pub fn missing<'a>(&self, target: &'a Self) -> Vec<(&'a Member, Shards)> {
        let lacks = |server: &'a Member| (server, target.on(server.id) - self.on(server.id));
        target.servers.iter().map(lacks).filter(|(_, shards)| !shards.is_empty()).collect()
    }
}

#[cfg(test)]
mod tests {
    use shoal_core::{Contact, MemoryAddress};

    use super::*;

    fn servers(nodes: &str) -> Servers {
        let contact = Contact {
            address: ([127, 0, 0, 1], 1).into(),
            memory: MemoryAddress { host: 0, pid: 0, fd: 0 },
        };
        let server = |(node, index): (char, u32)| Server {
            member: Member { id: WorkerId(index.into()), pod: String::new(), contact },
            index,
            node: node.into(),
            is_leaving: false,
        };
        Servers {
            revision: 1,
            wanted: nodes.len() as u32,
            copies: 2,
            list: nodes.chars().zip(0..).map(server).collect(),
        }
    }

    #[test]
    fn a_new_server_takes_its_share_and_nothing_else_moves() {
        let [old, new] = ["abcd", "abcde"].map(|nodes| Placement::target(&servers(nodes)));
        let [(server, shards)] = old.missing(&new)[..] else { panic!() };
        assert!(server.id == WorkerId(4) && (80..125).contains(&shards.len()));
    }

    #[test]
    fn copies_are_on_different_nodes_where_there_are_any() {
        let target = Placement::target(&servers("aabb"));
        assert!((0..SHARDS).all(|shard| target.of(shard)[0].0 / 2 != target.of(shard)[1].0 / 2));
        assert_eq!(
            ["a", "aaa"].map(|nodes| Placement::target(&servers(nodes)).least_copies()),
            [1, 2]
        );
    }

    #[test]
    fn a_leaving_server_keeps_its_copies_until_its_replacement_has_them() {
        let mut list = servers("ab");
        let mut placement = Placement::target(&list);
        list.list[1].is_leaving = true;
        placement.trim(&Placement::target(&list), &list);
        assert_eq!(placement.least_copies(), 2);
        list.wanted = 1;
        placement.trim(&Placement::target(&list), &list);
        assert!(placement.on(WorkerId(1)).is_empty() && !placement.can_spare(WorkerId(0), &list));
    }
}
