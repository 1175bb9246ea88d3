use std::collections::BTreeMap;
use std::time::Duration;

use shoal_core::{Cause, Reason, Role};

/// What the planner knows of a job: its settings, and the pods that may still have processes.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Roster {
    pub replicas: u32,
    pub min_replicas: u32,
    pub processes: u32,
    pub servers: u32,
    pub copies: u32,
    /// For the program, which hears of each change.
    pub settings: String,
    pub has_storage: bool,
    pub suspended: bool,
    /// The job has passed its deadline.
    pub expired: bool,
    pub max_restarts: u32,
    /// The first that matches a failure says what comes of it.
    pub rules: Vec<Rule>,
    /// The first pause before a restart, and the longest.
    pub backoff_seconds: (u32, u32),
    pub heartbeat_timeout: Duration,
    /// The counts in the job's status, which outlasts the store.
    pub restarts: u32,
    pub recoveries: u32,
    pub lost_steps: u64,
    /// The job's status says that it has succeeded or failed.
    pub ended: bool,
    pub pods: BTreeMap<String, PodFacts>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct PodFacts {
    pub role: Role,
    pub index: u32,
    pub node: String,
    /// Its agent has been started.
    pub running: bool,
    /// It is being deleted.
    pub leaving: bool,
    /// Kubernetes has lost touch with its node.
    pub doubted: bool,
    pub crash: Option<Crash>,
}

/// The whole container died through a fault of the job's own.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Crash {
    pub cause: Cause,
    /// Completes "The pod …".
    pub reason: String,
    pub log: Vec<String>,
}

/// An empty list matches anything.
#[derive(Clone, Debug, PartialEq)]
pub struct Rule {
    pub action: Action,
    pub codes: Vec<i32>,
    pub reasons: Vec<Reason>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Action {
    Fail,
    Restart,
    RestartForFree,
}

impl Rule {
    pub(crate) fn matches(&self, cause: Cause) -> bool {
        (self.codes.is_empty() || self.codes.contains(&cause.code))
            && (self.reasons.is_empty() || self.reasons.contains(&cause.reason))
    }
}
