use kube::KubeSchema;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};
use shoal_core::Reason;

use crate::job::{between, fixed, number};

/// When a worker counts as dead, and when the job gives up.
#[derive(Clone, Debug, Deserialize, KubeSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct FailurePolicy {
    /// Program failures to put up with since the last final step. Simultaneous deaths count once.
    /// Evictions, deleted pods and lost nodes are free.
    #[x_kube(validation = between(0, i32::MAX))]
    #[serde(default = "number::<3>")]
    pub max_restarts: i32,
    /// The first that matches a program failure says what comes of it. With none, it spends a restart.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 20))]
    #[x_kube(validation = Rule::new("size(self) <= 20").message("must have at most 20 rules"))]
    pub rules: Vec<FailureRule>,
    /// The pause before a restart, from the second of several quick failures on. It doubles each time.
    #[x_kube(validation = between(0, 86_400))]
    #[serde(default = "number::<1>")]
    pub backoff_seconds: i32,
    /// The longest pause before a restart.
    #[x_kube(validation = between(0, 86_400))]
    #[serde(default = "number::<60>")]
    pub max_backoff_seconds: i32,
    /// How long a pod or an elastic worker may stay silent before it is replaced.
    #[x_kube(validation = between(1, 3600), validation = fixed())]
    #[serde(default = "number::<5>")]
    pub heartbeat_timeout_seconds: i32,
    /// How long an elastic worker that has made a step may go without calling Shoal before it is
    /// restarted.
    #[x_kube(validation = between(1, i32::MAX), validation = fixed())]
    #[serde(default = "number::<1800>")]
    pub hang_timeout_seconds: i32,
}

/// It matches a failure that has one of its exit codes and one of its reasons. An absent list matches any.
#[derive(Clone, Debug, Deserialize, KubeSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct FailureRule {
    /// RestartForFree spends none of maxRestarts. Fail saves a checkpoint first.
    pub action: FailureAction,
    /// A signal's is 128 and its number.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 255))]
    #[x_kube(validation = is_filled())]
    #[x_kube(validation = Rule::new("self.all(code, code >= 1 && code <= 255)").message("must be between 1 and 255"))]
    pub exit_codes: Option<Vec<i32>>,
    /// How the process ended. Frozen and Hung are for passing the heartbeat and the hang timeout.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "reasons")]
    #[x_kube(validation = is_filled())]
    pub reasons: Option<Vec<Reason>>,
}

#[derive(Clone, Copy, Debug, Deserialize, JsonSchema, PartialEq, Serialize)]
pub enum FailureAction {
    Fail,
    Restart,
    RestartForFree,
}

fn is_filled() -> kube::core::Rule {
    kube::core::Rule::new("size(self) > 0").message("must not be empty; leave it out to match any")
}

fn reasons(_: &mut SchemaGenerator) -> Schema {
    json_schema!({"type": "array", "items": {"type": "string", "enum": Reason::ALL}})
}
