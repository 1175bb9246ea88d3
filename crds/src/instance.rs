// Clippy takes the columns of `kubectl get` for repeats of one attribute.
#![allow(clippy::duplicated_attributes)]

use std::collections::BTreeMap;

use kube::{CustomResource, KubeSchema};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::embedding::any_object;
use crate::job::{FIXED, all_defaults, between, fixed, number, yes};
use crate::strategy::{Strategy, positive};
use crate::{PodTemplate, Storage, TrainingJobStatus};

const MOST_CLIENTS: i32 = 10_000;
const LONGEST_WINDOW: i32 = 7 * 86_400;

/// Federated learning: clients train one model on data that never leaves them.
#[derive(Clone, CustomResource, Debug, Deserialize, KubeSchema, PartialEq, Serialize)]
#[kube(
    group = "shoal.dev",
    version = "v1alpha1",
    kind = "FLInstance",
    namespaced,
    cel,
    shortname = "fl",
    category = "shoal",
    doc = "Federated learning: clients train one model on data that never leaves them.",
    status = "FLInstanceStatus",
    scale(
        spec_replicas_path = ".spec.servers",
        status_replicas_path = ".status.replicas",
        label_selector_path = ".status.selector"
    ),
    printcolumn(name = "Phase", type_ = "string", json_path = ".status.phase"),
    printcolumn(name = "Servers", type_ = "integer", json_path = ".status.readyWorkers"),
    printcolumn(name = "Iteration", type_ = "integer", json_path = ".status.iteration"),
    printcolumn(name = "Failed", type_ = "integer", json_path = ".status.failedIterations"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"),
    printcolumn(name = "Message", type_ = "string", json_path = ".status.message")
)]
#[serde(rename_all = "camelCase")]
#[x_kube(validation = Rule::new("!self.secureAggregation.enabled || (has(self.cohort.minUpdates) ? self.cohort.minUpdates : self.cohort.size) >= 3")
    .message("secure aggregation needs a size and minUpdates of 3 or more, since one of two clients could work out the other's update")
    .field_path(".cohort"))]
#[x_kube(validation = Rule::new("!self.secureAggregation.enabled || !(self.strategy.name in ['Median', 'TrimmedMean', 'Krum'])")
    .message("needs each client's own update, and so secureAggregation: {enabled: false}")
    .field_path(".strategy.name"))]
#[x_kube(validation = Rule::new("self.strategy.name != 'Krum' || (has(self.cohort.minUpdates) ? self.cohort.minUpdates : self.cohort.size - self.cohort.size / 5) >= 3 + 2 * (has(self.strategy.byzantine) ? self.strategy.byzantine : 1)")
    .message("Krum needs minUpdates of 2 * byzantine + 3 or more")
    .field_path(".cohort"))]
#[x_kube(validation = Rule::new("self.strategy.name != 'TrimmedMean' || (has(self.strategy.trim) ? self.strategy.trim : 0.1) * double(has(self.cohort.minUpdates) ? self.cohort.minUpdates : self.cohort.size - self.cohort.size / 5) > 0.999999999")
    .message("would leave out nothing; trim times minUpdates must be 1 or more")
    .field_path(".strategy.trim"))]
#[x_kube(validation = Rule::new("!has(self.privacy) || self.privacy.delta * double(self.cohort.size) < 1.0")
    .message("must be below 1 / cohort.size, or it allows a client to be exposed")
    .field_path(".privacy.delta"))]
#[x_kube(validation = Rule::new("!has(self.compression) || !(self.secureAggregation.enabled || has(self.privacy))")
    .message("goes with neither secureAggregation nor privacy")
    .field_path(".compression"))]
#[x_kube(validation = Rule::new("!has(self.privacy) || !(self.strategy.name in ['q-FFL', 'Median', 'TrimmedMean', 'Krum'])")
    .message("adds noise to a plain sum, which this strategy does not take")
    .field_path(".privacy"))]
#[x_kube(validation = Rule::new("!has(self.privacy) || !has(self.evaluation)")
    .message("would publish metrics that have no noise, so it does not go with privacy")
    .field_path(".evaluation"))]
#[x_kube(validation = Rule::new("has(self.privacy) == has(oldSelf.privacy)").message(FIXED).field_path(".privacy"))]
pub struct FLInstanceSpec {
    /// How many iterations are to succeed. It may be raised until the instance has finished.
    #[x_kube(validation = between(1, 10_000))]
    pub iterations: i32,
    /// The number of server pods. `kubectl scale` changes it, even while the instance runs.
    #[serde(default = "number::<1>")]
    #[x_kube(validation = between(1, 64))]
    pub servers: i32,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(required)]
    #[x_kube(validation = fixed())]
    pub storage: Option<Storage>,
    pub cohort: Cohort,
    #[serde(default = "all_defaults::<Strategy>")]
    pub strategy: Strategy,
    #[serde(default = "all_defaults::<SecureAggregation>")]
    #[x_kube(validation = fixed())]
    pub secure_aggregation: SecureAggregation,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub privacy: Option<Privacy>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub evaluation: Option<Evaluation>,
    /// How updates are made smaller.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub compression: Option<Compression>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub model: Option<Model>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hybrid: Option<Hybrid>,
    /// What clients get with each task.
    #[serde(default)]
    pub client_config: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub clients: Option<Clients>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub expose: Option<Expose>,
    /// Clients whose credentials open nothing any more.
    #[serde(default)]
    pub revoked: Vec<String>,
    /// A pod template for new servers. Its first container runs the server, by default in Shoal's image.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "any_object")]
    pub template: Option<Value>,
    /// Gives up the iteration under way and removes the pods, until it is false again.
    #[serde(default)]
    pub suspend: bool,
    /// Deletes the instance and its pods so long after it has ended. Its models stay.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[x_kube(validation = between(0, i32::MAX))]
    pub ttl_seconds_after_finished: Option<i32>,
}

/// The clients of one iteration.
#[derive(Clone, Debug, Deserialize, KubeSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
#[x_kube(validation = Rule::new("!has(self.minUpdates) || self.minUpdates <= self.size")
    .message("must not be greater than size")
    .field_path(".minUpdates"))]
pub struct Cohort {
    /// The first so many clients to ask take part.
    #[x_kube(validation = between(1, MOST_CLIENTS))]
    pub size: i32,
    /// The fewest updates with which an iteration succeeds. If absent, four fifths of size.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[x_kube(validation = between(1, MOST_CLIENTS))]
    pub min_updates: Option<i32>,
    /// How long a cohort that has minUpdates waits to be full, from its first client.
    #[serde(default = "number::<60>")]
    #[x_kube(validation = between(1, LONGEST_WINDOW))]
    pub join_window_seconds: i32,
    /// How long clients have to train and upload, and to take the final model.
    #[serde(default = "number::<600>")]
    #[x_kube(validation = between(1, LONGEST_WINDOW))]
    pub update_window_seconds: i32,
    /// How long clients have for each of secure aggregation's own rounds.
    #[serde(default = "number::<30>")]
    #[x_kube(validation = between(1, LONGEST_WINDOW))]
    pub masking_window_seconds: i32,
}

impl Cohort {
    pub fn min_updates(&self) -> i32 {
        self.min_updates.unwrap_or(self.size - self.size / 5)
    }
}

/// Masks updates, so that servers see only their sum.
#[derive(Clone, Debug, Deserialize, KubeSchema, PartialEq, Serialize)]
pub struct SecureAggregation {
    /// Without it, servers see each update.
    #[serde(default = "yes")]
    pub enabled: bool,
    /// How many others each client agrees masks with. If absent, enough for the cohort's size.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[x_kube(validation = between(2, 254))]
    pub neighbours: Option<i32>,
}

/// Differential privacy for each client.
#[derive(Clone, Debug, Deserialize, KubeSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Privacy {
    /// Each update is cut to this Euclidean norm.
    #[x_kube(validation = positive())]
    pub clip_norm: f64,
    /// The noise on a sum has a deviation of so many clipNorms.
    #[x_kube(validation = Rule::new("self >= 0.001 && self <= 10000.0").message("must be between 0.001 and 10000"))]
    pub noise_multiplier: f64,
    /// The δ of the (ε, δ) bound.
    #[serde(default = "usual_delta")]
    #[x_kube(validation = Rule::new("self > 0.0 && self < 1.0").message("must be above 0 and below 1"))]
    pub delta: f64,
    /// The instance finishes when another iteration would pass it.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[x_kube(validation = positive())]
    pub max_epsilon: Option<f64>,
}

fn usual_delta() -> f64 {
    1e-5
}

/// Has a cohort evaluate the model, after so many iterations and after the last.
#[derive(Clone, Debug, Deserialize, KubeSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Evaluation {
    /// The iterations between evaluations.
    #[serde(default = "number::<1>")]
    #[x_kube(validation = between(1, i32::MAX))]
    pub every_iterations: i32,
}

#[derive(Clone, Copy, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub enum Compression {
    #[serde(rename = "int8")]
    Int8,
}

/// The first model. Without it, the first client's initial weights are.
#[derive(Clone, Debug, Deserialize, KubeSchema, PartialEq, Serialize)]
pub struct Model {
    /// A safetensors file: a path on the volume, or s3://BUCKET/KEY.
    #[x_kube(validation = Rule::new("size(self) > 0 && (self.startsWith('s3://') || !self.contains('://'))").message("must be a path, or s3://BUCKET/KEY"))]
    pub uri: String,
    /// Tensors to average and never optimise, beside integers and those that end in running_mean or running_var.
    #[serde(default)]
    pub buffers: Vec<String>,
}

/// Has the client named "owner" retrain each aggregate before it is published.
#[derive(Clone, Debug, Deserialize, KubeSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Hybrid {
    /// How long the owner has to retrain.
    #[serde(default = "number::<600>")]
    #[x_kube(validation = between(1, LONGEST_WINDOW))]
    pub window_seconds: i32,
    /// Its pod. Without one, enroll it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub template: Option<PodTemplate>,
}

/// Clients that the instance runs itself, named client-0, client-1 and so on.
#[derive(Clone, Debug, Deserialize, KubeSchema, PartialEq, Serialize)]
pub struct Clients {
    /// The number of client pods.
    #[serde(default = "number::<1>")]
    #[x_kube(validation = between(0, MOST_CLIENTS))]
    pub replicas: i32,
    pub template: PodTemplate,
}

/// How clients outside the cluster reach the servers' Service, whose port is 443.
#[derive(Clone, Debug, Deserialize, KubeSchema, PartialEq, Serialize)]
pub struct Expose {
    /// The Service's.
    #[serde(default, rename = "type")]
    pub kind: ServiceType,
    /// What `shoal enroll` writes into credentials. If absent, the load balancer's address.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub host: Option<String>,
    /// The Service's.
    #[serde(default)]
    pub annotations: BTreeMap<String, String>,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
pub enum ServiceType {
    #[default]
    LoadBalancer,
    NodePort,
    ClusterIP,
}

/// How the instance stands. Its servers are the workers of a job, whose steps are checkpoints.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
pub struct FLInstanceStatus {
    #[serde(flatten)]
    pub job: TrainingJobStatus,
    #[serde(flatten)]
    pub rounds: RoundsStatus,
}

#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct RoundsStatus {
    /// Iterations that have succeeded.
    pub iteration: i64,
    /// Attempts that failed, and were made again.
    pub failed_iterations: i64,
    /// The privacy budget that is spent.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub epsilon: Option<f64>,
    /// The round that is open: join, shares, update, vouch or reveal.
    pub round: String,
    /// The first 20 clients that the round waits for.
    pub late_clients: Vec<String>,
    /// Clients that have ever called, and so are owed the final model.
    pub clients: i32,
    /// The updates that went into the last iteration.
    pub updates: i32,
    /// What the servers last said that they were doing.
    pub activity: String,
}
