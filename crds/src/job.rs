// Clippy takes the columns of `kubectl get` for repeats of one attribute.
#![allow(clippy::duplicated_attributes)]

use kube::core::Rule;
use kube::{CustomResource, KubeSchema};
use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use shoal_core::limits::WORKERS;

use crate::{Checkpoint, Embedding, FailurePolicy, PodTemplate, Storage, TrainingJobStatus};

/// A program that runs in several pods and keeps going while they die, join and leave.
#[derive(Clone, CustomResource, Debug, Deserialize, KubeSchema, PartialEq, Serialize)]
#[kube(
    group = "shoal.dev",
    version = "v1alpha1",
    kind = "TrainingJob",
    namespaced,
    cel,
    shortname = "tj",
    category = "shoal",
    doc = "A program that runs in several pods and keeps going while they die, join and leave.",
    status = "TrainingJobStatus",
    scale(
        spec_replicas_path = ".spec.workers.replicas",
        status_replicas_path = ".status.replicas",
        label_selector_path = ".status.selector"
    ),
    printcolumn(name = "Phase", type_ = "string", json_path = ".status.phase"),
    printcolumn(name = "Ready", type_ = "integer", json_path = ".status.readyWorkers"),
    printcolumn(name = "Replicas", type_ = "integer", json_path = ".spec.workers.replicas"),
    printcolumn(name = "Step", type_ = "integer", json_path = ".status.step"),
    printcolumn(name = "Restarts", type_ = "integer", json_path = ".status.restarts"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"),
    printcolumn(name = "Message", type_ = "string", json_path = ".status.message")
)]
#[serde(rename_all = "camelCase")]
#[x_kube(validation = Rule::new("!has(self.checkpoint) || has(self.storage)")
    .message("needs storage, such as storage: {claimName: training}")
    .field_path(".checkpoint"))]
#[x_kube(validation = Rule::new("!has(self.embedding) || has(self.storage)")
    .message("needs storage, such as storage: {claimName: training}")
    .field_path(".embedding"))]
#[x_kube(validation = Rule::new("has(self.embedding) == has(oldSelf.embedding)")
    .message(FIXED)
    .field_path(".embedding"))]
#[x_kube(validation = Rule::new("has(self.storage) == has(oldSelf.storage)")
    .message(FIXED)
    .field_path(".storage"))]
#[x_kube(validation = Rule::new("has(self.checkpoint) == has(oldSelf.checkpoint)")
    .message(FIXED)
    .field_path(".checkpoint"))]
#[x_kube(validation = Rule::new("oldSelf.suspend || self.workers.template == oldSelf.workers.template")
    .message("can change only while the job is suspended")
    .field_path(".workers.template"))]
pub struct TrainingJobSpec {
    pub workers: Workers,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub embedding: Option<Embedding>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[x_kube(validation = fixed())]
    pub storage: Option<Storage>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[x_kube(validation = fixed())]
    pub checkpoint: Option<Checkpoint>,
    /// Saves the job's state and removes its pods, until it is false again.
    #[serde(default)]
    pub suspend: bool,
    #[serde(default = "all_defaults::<FailurePolicy>")]
    pub failure_policy: FailurePolicy,
    #[serde(default = "all_defaults::<Network>")]
    pub network: Network,
    #[serde(default = "all_defaults::<Scheduling>")]
    pub scheduling: Scheduling,
    /// Fails the job, after a checkpoint, so long after it was made or last resumed.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[x_kube(validation = between(1, i32::MAX))]
    pub active_deadline_seconds: Option<i32>,
    /// Deletes the job and its pods so long after it has ended. Its checkpoints stay.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[x_kube(validation = between(0, i32::MAX))]
    pub ttl_seconds_after_finished: Option<i32>,
    /// For the job that stands for an FLInstance, which no cluster stores.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(skip)]
    pub federation: Option<Box<crate::Federation>>,
}

/// The pods that run the program.
#[derive(Clone, Debug, Deserialize, KubeSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
#[x_kube(validation = Rule::new("!has(self.minReplicas) || self.minReplicas <= self.replicas")
    .message("must not be greater than replicas; lower it to scale further down")
    .field_path(".minReplicas"))]
#[x_kube(validation = Rule::new("has(self.processesPerPod) == has(oldSelf.processesPerPod)")
    .message(FIXED)
    .field_path(".processesPerPod"))]
#[x_kube(validation = Rule::new(format!("!has(self.processesPerPod) || (self.replicas + self.standbys) * self.processesPerPod <= {WORKERS}"))
    .message(&*format!("with standbys, and times processesPerPod, must not be greater than {WORKERS}"))
    .field_path(".replicas"))]
pub struct Workers {
    /// The number of pods. `kubectl scale` changes it, even while the job runs.
    #[serde(default = "number::<1>")]
    #[x_kube(validation = between(1, MAX_REPLICAS))]
    pub replicas: i32,
    /// The fewest pods that an elastic program goes on with. Below it, survivors wait and keep
    /// their state. If absent, it follows replicas.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[x_kube(validation = between(1, MAX_REPLICAS))]
    pub min_replicas: Option<i32>,
    /// Further pods, whose elastic programs start up and wait to take a lost worker's place.
    #[serde(default)]
    #[x_kube(validation = between(0, MAX_REPLICAS))]
    pub standbys: i32,
    /// Copies of the program in each pod. If absent, one for each GPU of the first container, or else 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[x_kube(validation = between(1, MAX_PROCESSES), validation = fixed())]
    pub processes_per_pod: Option<i32>,
    pub template: PodTemplate,
}

/// Shoal's connections between pods.
#[derive(Clone, Debug, Deserialize, KubeSchema, PartialEq, Serialize)]
pub struct Network {
    /// Whether collectives are encrypted. Connections are authenticated either way.
    #[x_kube(validation = fixed())]
    #[serde(default = "yes")]
    pub encryption: bool,
    /// Whether a NetworkPolicy lets only the job's own pods connect to them.
    #[x_kube(validation = fixed())]
    #[serde(default = "yes")]
    pub policy: bool,
}

/// How the job's pods are placed and drained. For Kueue, label the job kueue.x-k8s.io/queue-name.
#[derive(Clone, Debug, Deserialize, KubeSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
#[x_kube(validation = Rule::new("!has(self.queue) || (has(self.gang) && self.gang == 'Volcano')")
    .message("goes with gang: Volcano; for Kueue, label the job kueue.x-k8s.io/queue-name")
    .field_path(".queue"))]
#[x_kube(validation = Rule::new("has(self.gang) == has(oldSelf.gang)").message(FIXED).field_path(".gang"))]
pub struct Scheduling {
    /// The scheduler whose PodGroup has minReplicas workers and the servers placed together or not at all.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[x_kube(validation = fixed())]
    pub gang: Option<GangScheduler>,
    /// Volcano's queue.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub queue: Option<String>,
    /// How long a job that has too few workers holds its pods. It then saves a checkpoint, frees
    /// them, and tries again as much later.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[x_kube(validation = between(1, i32::MAX))]
    pub max_wait_seconds: Option<i32>,
    /// Whether a drain has to wait rather than take the last copy of the job's state or of a shard.
    #[serde(default = "yes")]
    pub disruption_budget: bool,
}

#[derive(Clone, Copy, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub enum GangScheduler {
    Volcano,
    Coscheduling,
}

impl TrainingJob {
    /// By its spec, or for a while because it has waited too long for workers.
    pub fn is_suspended(&self) -> bool {
        self.spec.suspend || self.status.as_ref().is_some_and(|status| status.retry_time.is_some())
    }

    /// The server pods to have. Those that the operator has added stay until the spec's number changes.
    pub fn servers(&self) -> u32 {
        let Some(Embedding { servers, max_servers, .. }) = self.spec.embedding else { return 0 };
        let status = self.status.as_ref().and_then(|status| status.embedding.as_ref());
        let grown = status.filter(|it| it.specified_servers == servers).map_or(0, |it| it.servers);
        grown.min(max_servers.unwrap_or(0)).max(servers).unsigned_abs()
    }
}

// The schema's rules keep these numbers positive.
impl Workers {
    pub fn replicas(&self) -> u32 {
        self.replicas.unsigned_abs()
    }

    /// Replicas and standbys.
    pub fn pods(&self) -> u32 {
        self.replicas() + self.standbys.unsigned_abs()
    }

    pub fn min_replicas(&self) -> u32 {
        self.min_replicas.unwrap_or(self.replicas).unsigned_abs()
    }

    pub fn processes(&self) -> u32 {
        self.processes_per_pod
            .map_or_else(|| self.template.gpus().clamp(1, MAX_PROCESSES as u32), i32::unsigned_abs)
    }
}

const MAX_REPLICAS: i32 = 10_000;
const MAX_PROCESSES: i32 = shoal_core::limits::PROCESSES_PER_POD as i32;
pub(crate) const FIXED: &str = "cannot change once it exists; delete it and apply it again";

pub(crate) fn number<const N: i32>() -> i32 {
    N
}

pub(crate) fn yes() -> bool {
    true
}

pub(crate) fn all_defaults<T: DeserializeOwned>() -> T {
    serde_json::from_str("{}").expect("every field has a default")
}

/// Ranges are CEL rules rather than schema bounds, so that one evaluator checks them everywhere.
pub(crate) fn between(least: i32, most: i32) -> Rule {
    let message = match most {
        i32::MAX => format!("must be at least {least}"),
        _ => format!("must be between {least} and {most}"),
    };
    Rule::new(format!("self >= {least} && self <= {most}")).message(&*message)
}

pub(crate) fn fixed() -> Rule {
    Rule::new("self == oldSelf").message(FIXED)
}
