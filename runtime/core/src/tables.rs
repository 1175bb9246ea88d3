//! What the control plane knows of embedding tables: which servers live, and how the tables fare.
//! Where the rows are is the workers' affair.

use std::ops::{Index, IndexMut};

use serde::{Deserialize, Serialize};

use crate::{Member, WorkerId};

/// What a pod is for.
#[derive(Clone, Copy, Debug, Default, Eq, Ord, PartialEq, PartialOrd)]
pub enum Role {
    #[default]
    Worker,
    Server,
    /// These two are an FLInstance's. They have no agent, and the control plane knows nothing of them.
    Client,
    Owner,
}

impl Role {
    /// In the order in which their pods are made.
    pub const ALL: [Self; 4] = [Self::Server, Self::Worker, Self::Owner, Self::Client];

    pub fn is_client(self) -> bool {
        self >= Self::Client
    }

    pub fn name(self) -> &'static str {
        ["worker", "server", "client", "owner"][self as usize]
    }

    pub fn named(name: &str) -> Self {
        Self::ALL.into_iter().find(|role| role.name() == name).unwrap_or_default()
    }
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct Servers {
    /// Rises with every change. A server that has left the list never comes back.
    pub revision: u64,
    /// With none, tables live inside the workers.
    pub wanted: u32,
    pub copies: u32,
    pub list: Vec<Server>,
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Server {
    pub member: Member,
    pub index: u32,
    pub node: String,
    /// It is to hand its shards on, and then exits.
    pub is_leaving: bool,
}

impl Servers {
    pub fn get(&self, id: WorkerId) -> Option<&Server> {
        self.list.iter().find(|server| server.member.id == id)
    }

    pub fn staying(&self) -> impl Iterator<Item = &Server> {
        self.list.iter().filter(|server| !server.is_leaving)
    }

    pub fn are_all_there(&self) -> bool {
        self.staying().count() >= self.wanted as usize
    }
}

/// A worker's word on the tables.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct TableReport {
    pub figures: Figures,
    /// Why shards cannot move.
    pub trouble: Option<String>,
    pub awaited: Option<Awaited>,
}

/// A server that keeps a worker waiting.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Awaited {
    pub server: WorkerId,
    /// The revision of the list in which all its shards have other copies, if they do.
    pub is_spare_in: Option<u64>,
}

/// A job's figure is the sum of its workers'. Rank 0 alone gives those up to [`Self::Fullest`].
#[derive(Clone, Copy)]
pub enum Figure {
    Rows,
    MemoryBytes,
    DiskBytes,
    /// Those that hold shards.
    Servers,
    /// Of the shard that has the fewest.
    Copies,
    MovingShards,
    MovedShards,
    /// The most that any server uses of its memory for rows, in thousandths. Rows on disk count.
    Fullest,
    DeviceHits,
    HostHits,
    Misses,
    Swaps,
    Lookups,
    /// Of lookups' time, what went into waiting for servers.
    WaitMicros,
    LookupMicros,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Figures(pub [u64; Figure::LookupMicros as usize + 1]);

impl Figures {
    pub fn add(&mut self, other: &Self) {
        self.0.iter_mut().zip(other.0).for_each(|(own, other)| *own = own.saturating_add(other));
    }
}

impl Index<Figure> for Figures {
    type Output = u64;

    fn index(&self, figure: Figure) -> &u64 {
        &self.0[figure as usize]
    }
}

impl IndexMut<Figure> for Figures {
    fn index_mut(&mut self, figure: Figure) -> &mut u64 {
        &mut self.0[figure as usize]
    }
}
