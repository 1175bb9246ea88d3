//! What pods tell the control plane.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Cause, Contact, Epoch, Figures, TableReport, WorkerId};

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
            (status.note, status.in_collectives) = Default::default();
            (status.useful, status.tables.figures) = (Duration::ZERO, Figures::default());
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
    /// It is a server, and has been silent for a heartbeat timeout.
    pub is_frozen: bool,
    /// Its last word, if it ever joined.
    pub status: Option<WorkerStatus>,
    pub exit: Option<Exit>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct WorkerStatus {
    pub contact: Contact,
    /// The last final step.
    pub step: u64,
    /// From the start of the synced epoch to that step.
    pub useful: Duration,
    /// The share of the last few seconds that it has spent in collective calls.
    pub in_collectives: f32,
    pub metrics: Metrics,
    /// How an FLInstance's rounds stand, as JSON.
    pub note: String,
    pub saving: Saving,
    pub tables: TableReport,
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
            useful: Duration::ZERO,
            in_collectives: 0.0,
            metrics: Metrics::new(),
            note: String::new(),
            saving: Saving::default(),
            tables: TableReport::default(),
            synced: Synced::default(),
            broken: None,
            heard_abort: Epoch::NONE,
            finished: false,
            busy: false,
        }
    }
}

/// How a worker fares with durable checkpoints. Rank 0 writes and reads them.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Saving {
    /// The newest that it wrote, or resumed from in the job's own folder.
    pub last: Option<Saved>,
    /// What has gone wrong since.
    pub trouble: Option<String>,
    /// The job cannot go on or finish until that has passed.
    pub is_blocking: bool,
    /// The last resting epoch in which it has tried to save the state.
    pub tried: Epoch,
    /// The last in which it has succeeded.
    pub rested: Epoch,
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Saved {
    /// Counts a job's checkpoints. The step may fall, after a return to an older one.
    pub number: u64,
    pub step: u64,
    pub uri: String,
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
    pub cause: Cause,
    /// Completes "The worker …".
    pub reason: String,
    pub log: Vec<String>,
}
