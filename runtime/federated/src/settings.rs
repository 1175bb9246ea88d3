//! An instance's spec as its servers hear it. The CRD has checked it, and documents the fields.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Settings {
    /// The public key that signs the clients' badges.
    pub authority: String,
    pub port: u16,
    /// The clients that the instance runs itself.
    pub inside: BTreeSet<String>,
    pub iterations: u64,
    pub suspend: bool,
    pub cohort: Cohort,
    pub strategy: Strategy,
    pub secure_aggregation: Masking,
    pub privacy: Option<Privacy>,
    pub evaluation: Option<Evaluation>,
    pub hybrid: Option<Hybrid>,
    pub compression: Option<String>,
    pub model: Option<Source>,
    pub client_config: BTreeMap<String, String>,
    pub revoked: BTreeSet<String>,
}

#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Cohort {
    pub size: usize,
    pub min_updates: usize,
    pub join_window_seconds: u64,
    pub update_window_seconds: u64,
    pub masking_window_seconds: u64,
}

#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Masking {
    pub enabled: bool,
    pub neighbours: Option<usize>,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Privacy {
    pub clip_norm: f64,
    pub noise_multiplier: f64,
    pub delta: f64,
    pub max_epsilon: Option<f64>,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Evaluation {
    pub every_iterations: u64,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Hybrid {
    pub window_seconds: u64,
}

#[derive(Clone, Debug, Deserialize)]
pub struct Source {
    pub uri: String,
    #[serde(default)]
    pub buffers: BTreeSet<String>,
}

#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Strategy {
    pub name: Rule,
    pub learning_rate: Option<f64>,
    pub momentum: Option<f64>,
    pub beta1: Option<f64>,
    pub beta2: Option<f64>,
    pub tau: Option<f64>,
    pub mu: Option<f64>,
    pub q: Option<f64>,
    pub client_learning_rate: Option<f64>,
    pub trim: Option<f64>,
    pub byzantine: Option<usize>,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq)]
pub enum Rule {
    #[default]
    FedAvg,
    FedAvgM,
    FedProx,
    FedAdam,
    FedAdagrad,
    FedYogi,
    #[serde(rename = "q-FFL")]
    Fair,
    FedMeta,
    Median,
    TrimmedMean,
    Krum,
}
