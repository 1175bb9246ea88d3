use kube::KubeSchema;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::job::{between, number};

const MAX_SERVERS: i32 = 128;

/// Server pods for the program's embedding tables. Without them, every worker holds the tables.
#[derive(Clone, Debug, Deserialize, KubeSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
#[x_kube(validation = Rule::new("!has(self.minServers) || self.minServers <= self.servers")
    .message("must not be greater than servers")
    .field_path(".minServers"))]
#[x_kube(validation = Rule::new("!has(self.maxServers) || self.maxServers >= self.servers")
    .message("must not be less than servers")
    .field_path(".maxServers"))]
pub struct Embedding {
    /// The number of server pods. It may change while the job runs.
    #[serde(default = "number::<2>")]
    #[x_kube(validation = between(1, MAX_SERVERS))]
    pub servers: i32,
    /// How many servers keep each row, if there are as many.
    #[serde(default = "number::<2>")]
    #[x_kube(validation = between(1, 5))]
    pub copies: i32,
    /// The fewest that servers may be set to.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[x_kube(validation = between(1, MAX_SERVERS))]
    pub min_servers: Option<i32>,
    /// Lets the operator add servers, up to this many, when their memory runs short.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[x_kube(validation = between(1, MAX_SERVERS))]
    pub max_servers: Option<i32>,
    /// A new server's memory budget. If absent, 80% of its container's limit, or half the machine's.
    #[serde(rename = "memoryMiB", skip_serializing_if = "Option::is_none")]
    #[x_kube(validation = between(64, i32::MAX))]
    pub memory_mib: Option<i32>,
    /// A new server's disk for rows past that budget; 0 for none. If absent, half the free space.
    #[serde(rename = "diskMiB", skip_serializing_if = "Option::is_none")]
    #[x_kube(validation = between(0, i32::MAX))]
    pub disk_mib: Option<i32>,
    /// A pod template for new servers. Its first container runs the server, by default in Shoal's image.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "any_object")]
    pub template: Option<Value>,
}

pub(crate) fn any_object(_: &mut SchemaGenerator) -> Schema {
    json_schema!({"type": "object", "x-kubernetes-preserve-unknown-fields": true})
}

/// How the embedding tables stand.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct EmbeddingStatus {
    /// The server pods that the job is to have, with any that the operator has added.
    pub servers: i32,
    /// The spec's servers, which those were added to.
    pub specified_servers: i32,
    /// Servers that are up, and are to stay.
    pub ready_servers: i32,
    /// Copies of the shard that has the fewest.
    pub copies: i32,
    /// Copies of shards that have yet to reach their servers.
    pub moving_shards: i32,
    /// The rows of all tables, with expired ones that are not yet freed.
    pub rows: i64,
    /// What every copy of the rows takes in memory.
    pub memory_bytes: i64,
    /// What every copy of the rows takes on disk.
    pub disk_bytes: i64,
    /// Why shards cannot move, such as for a scale-down that would not fit.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}
