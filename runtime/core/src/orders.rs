//! What the control plane tells a job's pods.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use crate::{Epoch, Servers, WorkerId};

/// The same for every pod of a job, and sent only once the store holds it.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct Orders {
    /// Rises with every write to the store.
    pub revision: u64,
    /// Rises with every launch and every failure. A worker that failed under one number may start
    /// again under a higher one.
    pub attempt: u64,
    pub replicas: u32,
    /// How often the whole gang was launched.
    pub launches: u32,
    /// The pods whose programs start and stop together. Elastic jobs use only its address.
    pub gang: Option<Gang>,
    /// A worker has joined, so processes restart one by one.
    pub elastic: bool,
    pub membership: Membership,
    /// The members of the last started epoch, who alone may donate state, and their pods.
    pub holders: BTreeMap<WorkerId, String>,
    /// Pods that have no further part in the job.
    pub dismissed: BTreeSet<String>,
    /// The job is backing off after a failure, and starts no process until this is lifted.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub paused: bool,
    /// The job is about to fail, and starts no more processes.
    pub closing: bool,
    /// The job has succeeded or failed.
    pub ended: bool,
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Gang {
    pub pods: BTreeSet<String>,
    /// Where rank 0 hosts PyTorch's store.
    pub master: SocketAddr,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct Membership {
    /// The newest epoch.
    pub epoch: Epoch,
    /// Its workers, by rank. Empty while there are too few.
    pub members: Vec<Member>,
    /// They are to make no step: only to agree on their state, and write a durable checkpoint.
    pub resting: bool,
    /// The last epoch whose members all held its state.
    pub started: Epoch,
    /// No epoch up to this one may go on.
    pub aborted: Epoch,
    /// Links made before this epoch are not to be trusted.
    pub links_from: Epoch,
    /// The last step is final, and workers may exit.
    pub finished: bool,
    /// They come and go within an epoch.
    pub servers: Servers,
    /// An FLInstance's, as JSON. They change within an epoch too.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub settings: String,
}

impl Membership {
    /// Whether calls may still be made in `epoch`. The last started epoch outlives the
    /// announcement of its successor, so that a planned change costs no step.
    pub fn is_live(&self, epoch: Epoch) -> bool {
        !self.finished && epoch > self.aborted && (epoch == self.epoch || epoch == self.started)
    }

    /// Whether `worker`, which last entered the epoch `entered`, is to enter the newest.
    pub fn is_open_to(&self, worker: WorkerId, entered: Epoch) -> bool {
        self.epoch > entered && self.is_live(self.epoch) && self.rank_of(worker).is_some()
    }

    pub fn rank_of(&self, worker: WorkerId) -> Option<usize> {
        self.members.iter().position(|member| member.id == worker)
    }
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Member {
    pub id: WorkerId,
    pub pod: String,
    pub contact: Contact,
}

/// How to reach a worker.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub struct Contact {
    pub address: SocketAddr,
    pub memory: MemoryAddress,
}

/// A worker's shared memory, as a descriptor of its process.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub struct MemoryAddress {
    /// Workers with the same number can open each other's memory.
    pub host: u64,
    pub pid: u32,
    pub fd: u32,
}
