use kube::KubeSchema;
use kube::core::Rule;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::job::between;

const ADAPTIVE: &[&str] = &["FedAdam", "FedAdagrad", "FedYogi"];

/// How the clients' updates make the next model.
#[derive(Clone, Debug, Deserialize, KubeSchema, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
#[x_kube(validation = only("learningRate", &["FedAvg", "FedAvgM", "FedProx", "FedAdam", "FedAdagrad", "FedYogi", "FedMeta"]))]
#[x_kube(validation = only("momentum", &["FedAvgM"]), validation = only("mu", &["FedProx"]))]
#[x_kube(validation = only("beta1", ADAPTIVE), validation = only("tau", ADAPTIVE))]
#[x_kube(validation = only("beta2", &["FedAdam", "FedYogi"]))]
#[x_kube(validation = only("q", &["q-FFL"]), validation = only("clientLearningRate", &["q-FFL"]))]
#[x_kube(validation = only("trim", &["TrimmedMean"]), validation = only("byzantine", &["Krum"]))]
#[x_kube(validation = Rule::new("self.name != 'q-FFL' || has(self.clientLearningRate)")
    .message("q-FFL needs clientLearningRate"))]
pub struct Strategy {
    /// The rule. Median, TrimmedMean and Krum look at each update, and withstand clients that lie.
    #[serde(default)]
    pub name: StrategyName,
    /// The servers'. If absent, 0.01 for FedAdam, FedAdagrad, FedYogi and FedMeta, and otherwise 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[x_kube(validation = positive())]
    pub learning_rate: Option<f64>,
    /// If absent, 0.9.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[x_kube(validation = below("1.0"))]
    pub momentum: Option<f64>,
    /// If absent, 0.9, or 0 for FedAdagrad.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[x_kube(validation = below("1.0"))]
    pub beta1: Option<f64>,
    /// If absent, 0.99.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[x_kube(validation = below("1.0"))]
    pub beta2: Option<f64>,
    /// If absent, 0.001.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[x_kube(validation = positive())]
    pub tau: Option<f64>,
    /// What clients get as proximal_mu. If absent, 0.01.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[x_kube(validation = below("1000000.0"))]
    pub mu: Option<f64>,
    /// If absent, 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[x_kube(validation = below("100.0"))]
    pub q: Option<f64>,
    /// The rate that clients train with.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[x_kube(validation = positive())]
    pub client_learning_rate: Option<f64>,
    /// The share that is left out at each end. If absent, 0.1.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[x_kube(validation = below("0.5"))]
    pub trim: Option<f64>,
    /// How many clients may be faulty. If absent, 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[x_kube(validation = between(0, 10_000))]
    pub byzantine: Option<i32>,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, JsonSchema, PartialEq, Serialize)]
pub enum StrategyName {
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

fn only(field: &str, names: &[&str]) -> Rule {
    Rule::new(format!("!has(self.{field}) || self.name in ['{}']", names.join("', '")))
        .message(&*format!("goes only with {}", names.join(", ")))
        .field_path(format!(".{field}"))
}

pub(crate) fn positive() -> Rule {
    Rule::new("self >= 1e-18 && self <= 1e18")
        .message("must be above 0, and between 1e-18 and 1e18")
}

fn below(most: &str) -> Rule {
    Rule::new(format!("self >= 0.0 && self < {most}"))
        .message(&*format!("must be at least 0 and below {most}"))
}
