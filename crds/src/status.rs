use std::collections::BTreeMap;
use std::fmt;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// How the job stands.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct TrainingJobStatus {
    /// Succeeded and Failed are final.
    pub phase: Phase,
    /// A sentence for a person.
    pub message: String,
    /// What holds the job up, if anything does: Workers, Servers, Restart, Backoff, State, Donor,
    /// Heartbeats, Checkpoint, Storage, Store (etcd), Resume or Exit.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub waiting_for: Option<String>,
    /// The last final step of an elastic program.
    pub step: i64,
    /// Numbers as the program reported them. NaN and infinities are left out.
    pub metrics: BTreeMap<String, f64>,
    /// Pods that have a part in the job. None do once it has ended.
    pub replicas: i32,
    /// Pods whose workers are at work.
    pub ready_workers: i32,
    /// Pods whose workers are waiting to take a place.
    pub ready_standbys: i32,
    /// Program failures that the job went on from.
    pub restarts: i32,
    /// Times that survivors formed a new group after an unplanned loss.
    pub recoveries: i32,
    /// Steps that were begun and had to be done again.
    pub lost_steps: i64,
    /// The share of the time, since the first step began, that went into steps that were kept.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub goodput: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_checkpoint: Option<LastCheckpoint>,
    /// What has gone wrong with storage since the last checkpoint.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub storage_error: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub embedding: Option<crate::EmbeddingStatus>,
    #[serde(flatten)]
    #[schemars(skip)]
    pub rounds: Option<crate::RoundsStatus>,
    /// The image that brings Shoal to the job's pods.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub shoal_image: Option<String>,
    /// The Secrets for pulling that image.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub shoal_image_pull_secrets: Vec<String>,
    /// What a drain has to wait for, by role.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub disruption_budgets: BTreeMap<String, DisruptionBudget>,
    /// What activeDeadlineSeconds counts from.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub active_since: Option<Time>,
    /// What maxWaitSeconds counts from.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub waiting_since: Option<Time>,
    /// When a job that has passed maxWaitSeconds makes its pods again.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub retry_time: Option<Time>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_failure: Option<LastFailure>,
    /// When the job first ran, or failed without running.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub start_time: Option<Time>,
    /// When the step or the metrics last changed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_progress_time: Option<Time>,
    /// When the job succeeded or failed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub completion_time: Option<Time>,
    /// The generation of the spec that this status answers.
    pub observed_generation: i64,
    /// Selects the job's pods.
    pub selector: String,
    /// Running, Suspended, Succeeded and Failed.
    pub conditions: Vec<Condition>,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, JsonSchema, PartialEq, Serialize)]
pub enum Phase {
    #[default]
    Pending,
    Running,
    Suspended,
    Succeeded,
    Failed,
}

impl Phase {
    pub const ALL: [Self; 5] =
        [Self::Pending, Self::Running, Self::Suspended, Self::Succeeded, Self::Failed];

    pub fn is_final(self) -> bool {
        matches!(self, Self::Succeeded | Self::Failed)
    }
}

impl fmt::Display for Phase {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}"))
    }
}

/// So many of these pods must stay.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct DisruptionBudget {
    /// The pods that the budget covers.
    pub pods: Vec<String>,
    /// So many of its pods must stay.
    pub min_available: i32,
}

/// The newest durable checkpoint.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct LastCheckpoint {
    /// The last step that it holds.
    pub step: i64,
    /// What resumeFrom and `shoal export --from` take.
    pub uri: String,
    /// When it was written.
    pub time: Time,
}

/// The first cause of the latest failure.
#[derive(Clone, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct LastFailure {
    /// The pod's name.
    pub pod: String,
    /// Which of the pod's processes. Absent when the whole pod failed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub local_rank: Option<i32>,
    /// What happened, in words.
    pub reason: String,
    /// The last 20 lines that it wrote.
    pub log: Vec<String>,
    /// The last final step before it.
    pub step: i64,
}

impl fmt::Display for LastFailure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.local_rank {
            Some(rank) => write!(f, "Process {rank} of pod {} {}", self.pod, self.reason)?,
            None => write!(f, "Pod {} {}", self.pod, self.reason)?,
        }
        if self.step > 0 { write!(f, " after step {}", self.step) } else { Ok(()) }
    }
}
