//! What pods tell the control plane.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use crate::{Contact, Epoch, WorkerId};

/// Numbers that a program reported, by name.
pub type Metrics = BTreeMap<String, f64>;

/// A pod's heartbeat.
#[derive(Clone, Debug, PartialEq)]
pub struct PodReport {
    /// The revision of the orders that the agent has acted on.
    pub revision: u64,
    /// A free port of the pod, for PyTorch's store.
    pub spare_address: SocketAddr,
    /// The pod was told to terminate.
    pub leaving: bool,
    /// Processes that run, or that ended by themselves. Those that the agent stopped are left out.
    pub workers: Vec<WorkerReport>,
}

impl PodReport {
    /// The part that decisions hang on.
    #[must_use]
    pub fn without_progress(&self) -> Self {
        let mut report = self.clone();
        for status in report.workers.iter_mut().filter_map(|worker| worker.status.as_mut()) {
            (status.step, status.metrics, status.busy) = (0, Metrics::new(), false);
        }
        report
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct WorkerReport {
    pub id: WorkerId,
    pub local_rank: u32,
    /// The attempt that it was started in.
    pub launched: u64,
    /// It is connected to its agent.
    pub joined: bool,
    /// Its last word, if it ever joined.
    pub status: Option<WorkerStatus>,
    pub exit: Option<Exit>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct WorkerStatus {
    pub contact: Contact,
    /// The last final step.
    pub step: u64,
    pub metrics: Metrics,
    pub synced: Synced,
    pub broken: Option<Broken>,
    /// The highest abort that it has heard of, which shows that it is alive.
    pub heard_abort: Epoch,
    /// Every rank reached the end of the program.
    pub finished: bool,
    /// It has spent the time since its last word in one stretch of the program's own code.
    pub busy: bool,
}

impl WorkerStatus {
    pub fn new(contact: Contact) -> Self {
        Self {
            contact,
            step: 0,
            metrics: Metrics::new(),
            synced: Synced::default(),
            broken: None,
            heard_abort: Epoch::NONE,
            finished: false,
            busy: false,
        }
    }
}

/// The worker holds the state that `epoch` begins from.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Synced {
    pub epoch: Epoch,
    pub step: u64,
    /// The highest step that any member had begun.
    pub begun: u64,
}

/// A call failed in `epoch`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Broken {
    pub epoch: Epoch,
    /// The far end of the link that failed.
    pub suspect: Option<WorkerId>,
}

/// How a process ended.
#[derive(Clone, Debug, PartialEq)]
pub struct Exit {
    /// The attempt that the agent knew of at the time.
    pub attempt: u64,
    pub success: bool,
    /// Starting it again cannot help.
    pub fatal: bool,
    /// Completes "The worker …".
    pub reason: String,
    pub log: Vec<String>,
}
