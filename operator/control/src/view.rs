use std::collections::BTreeSet;
use std::fmt;

use shoal_core::{Epoch, Figures, Metrics};

use crate::Ledger;

/// How a job stands, for its status and metrics.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct View {
    pub ledger: Ledger,
    /// Its programs have been started at least once.
    pub launched: bool,
    /// The control plane has just started, and has yet to hear from all the pods.
    pub listening: bool,
    pub epoch: Epoch,
    pub waiting: Option<Waiting>,
    /// Pods whose workers are at work.
    pub ready: u32,
    /// Pods whose workers have joined, and are not needed yet.
    pub standing_by: u32,
    pub step: u64,
    pub goodput: Option<f64>,
    pub storage_trouble: Option<String>,
    pub metrics: Metrics,
    pub note: String,
    pub tables: TableView,
    /// Pods that are on their way out, to be deleted and replaced.
    pub retired: BTreeSet<String>,
    /// Pods whose agents are connected.
    pub connected: BTreeSet<String>,
    /// Those of them that are to stay, and whose workers have the state.
    pub holding: BTreeSet<String>,
    /// No process may start yet, after a failure.
    pub is_paused: bool,
    pub pace: Option<Pace>,
}

/// Shares of the time that go into collective calls.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Pace {
    pub mean: f64,
    /// The rank that spends least in them is the one that the others wait for.
    pub slowest_rank: usize,
    pub least: f64,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct TableView {
    /// Those that are up, and are to stay.
    pub servers: u32,
    pub figures: Figures,
    pub trouble: Option<String>,
}

/// Why a job is not making progress.
#[derive(Clone, Debug, PartialEq)]
pub enum Waiting {
    Workers {
        have: u32,
        need: u32,
    },
    Servers {
        have: u32,
        need: u32,
    },
    /// The server in this pod does not answer.
    Server(String),
    /// The last attempt's processes have yet to stop.
    Stopping,
    /// Failures have come one after another, and the next start is put off for so many seconds.
    Backoff(u32),
    /// The only workers that hold the state cannot be reached.
    Donor,
    /// A new epoch's members are agreeing on its state.
    State,
    /// Pods have fallen silent, and the fault may be the control plane's own.
    Heartbeats,
    /// The last step is final.
    Exit,
    /// The job is being suspended, or is about to fail, and its state is being saved.
    Checkpoint,
    /// A checkpoint to go on from cannot be read, or the last one cannot be written.
    Storage,
    /// The job is suspended, and has nowhere but its pods to keep its state.
    Resume,
    Store(String),
}

impl Waiting {
    /// One word, for `status.waitingFor`.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Workers { .. } => "Workers",
            Self::Servers { .. } | Self::Server(_) => "Servers",
            Self::Stopping => "Restart",
            Self::Backoff(_) => "Backoff",
            Self::Donor => "Donor",
            Self::State => "State",
            Self::Heartbeats => "Heartbeats",
            Self::Exit => "Exit",
            Self::Checkpoint => "Checkpoint",
            Self::Storage => "Storage",
            Self::Resume => "Resume",
            Self::Store(_) => "Store",
        }
    }
}

impl fmt::Display for Waiting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Workers { have, need } => {
                write!(f, "Waiting for workers: {have} of {need} joined")
            }
            Self::Servers { have, need } => {
                write!(f, "Waiting for servers: {have} of {need} are up")
            }
            Self::Server(pod) => write!(f, "Waiting for the server in pod {pod} to answer"),
            Self::Stopping => f.write_str("Restarting: waiting for the old processes to stop"),
            Self::Backoff(seconds) => {
                write!(f, "Backing off for {seconds} s after another failure")
            }
            Self::Donor => f.write_str("Waiting to hear from a worker that holds the state"),
            Self::State => f.write_str("Workers are agreeing on the state to go on from"),
            Self::Heartbeats => f.write_str("Waiting for the pods' heartbeats"),
            Self::Exit => f.write_str("The last step is done; waiting for the programs to exit"),
            Self::Checkpoint => f.write_str("Saving a checkpoint before stopping"),
            Self::Storage => f.write_str("Waiting for storage"),
            Self::Resume => f.write_str(
                "Suspended. The pods stay, because the job has no storage and they hold its state",
            ),
            Self::Store(error) => write!(f, "Waiting for the control plane's store: {error}"),
        }
    }
}
