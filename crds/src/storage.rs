use kube::KubeSchema;
use serde::{Deserialize, Serialize};

use crate::job::{all_defaults, between, number};

/// Where checkpoints go: a volume, or S3. Each job has a folder there, which outlasts it.
#[derive(Clone, Debug, Default, Deserialize, KubeSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
#[x_kube(validation = Rule::new("has(self.claimName) != has(self.uri)")
    .message("must have either claimName or uri"))]
#[x_kube(validation = Rule::new("has(self.uri) || !(has(self.endpoint) || has(self.region) || has(self.secretName))")
    .message("endpoint, region and secretName go with a uri, not with claimName"))]
pub struct Storage {
    /// A PersistentVolumeClaim that all the job's pods can mount at once.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[x_kube(validation = Rule::new("size(self) > 0").message("must not be empty"))]
    pub claim_name: Option<String>,
    /// s3://BUCKET/PREFIX
    #[serde(skip_serializing_if = "Option::is_none")]
    #[x_kube(validation = Rule::new("self.matches('^s3://[^/]+') && size(self) <= 512")
        .message("must be s3://BUCKET/PREFIX, in at most 512 characters"))]
    pub uri: Option<String>,
    /// The URL of an S3 service other than Amazon's.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[x_kube(validation = Rule::new("self.matches('^https?://[^/ ]+')")
        .message("must begin with https:// or http://"))]
    pub endpoint: Option<String>,
    /// The bucket's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub region: Option<String>,
    /// A Secret with AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub secret_name: Option<String>,
}

/// Durable checkpoints of an elastic program.
#[derive(Clone, Debug, Deserialize, KubeSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Checkpoint {
    /// The time between checkpoints.
    #[serde(default = "number::<300>")]
    #[x_kube(validation = between(1, i32::MAX))]
    pub every_seconds: i32,
    /// How many to keep.
    #[serde(default = "number::<3>")]
    #[x_kube(validation = between(1, i32::MAX))]
    pub keep: i32,
    /// Another job's folder or one of its checkpoints, as its status shows them, to start from.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[x_kube(validation = Rule::new("size(self) > 0").message("must not be empty"))]
    pub resume_from: Option<String>,
}

impl Default for Checkpoint {
    fn default() -> Self {
        all_defaults()
    }
}
