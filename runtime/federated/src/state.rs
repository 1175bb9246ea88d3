//! All that outlives an attempt. Every server has the same, and a checkpoint holds it as safetensors.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use shoal_core::Metrics;
use shoal_storage::{Bundle, Bytes, Error, Tensor};

use crate::Weights;

const FORMAT: u32 = 1;
const LEDGER: &str = "shoal.federated";
const MODEL: &str = "model.";
const EXTRA: &str = "optimizer.";

#[derive(Clone, Default)]
pub struct State {
    pub ledger: Ledger,
    pub model: Weights,
    /// The strategy's state, and what half types have lost to rounding.
    pub extras: BTreeMap<String, Tensor>,
}

#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Ledger {
    format: u32,
    buffers: BTreeSet<String>,
    /// One for each iteration that has succeeded.
    pub history: Vec<History>,
    pub failed: u64,
    /// The last iteration whose evaluation is over.
    pub evaluated: u64,
    /// Of the privacy budget, as the sum of the draws' costs.
    pub spent: f64,
    /// For choosing the units of masked updates: a client's usual weight, and each tensor's size.
    pub usual_weight: f64,
    pub scales: Vec<f64>,
    /// The clients that are owed the final model.
    pub known: BTreeSet<String>,
}

#[derive(Clone, Deserialize, Serialize)]
pub struct History {
    pub iteration: u64,
    /// Of the checkpoint that first held its model.
    pub step: u64,
    pub updates: usize,
    pub metrics: Metrics,
}

impl Ledger {
    pub fn iteration(&self) -> u64 {
        self.history.len() as u64
    }
}

impl State {
    pub fn to_parts(&self) -> Result<Vec<Bytes>, Error> {
        let ledger =
            Ledger { format: FORMAT, buffers: self.model.buffers.clone(), ..self.ledger.clone() };
        let named = [(MODEL, &self.model.tensors), (EXTRA, &self.extras)].into_iter().flat_map(
            |(prefix, tensors)| {
                tensors
                    .iter()
                    .map(move |(name, tensor)| (format!("{prefix}{name}"), tensor.clone()))
            },
        );
        let text = [(LEDGER.into(), serde_json::to_string(&ledger).expect("it is plain data"))];
        Bundle { text: text.into(), tensors: named.collect() }.into_parts()
    }

    /// Nothing if it is not an instance's.
    pub fn parse(file: &Bytes) -> Result<Option<Self>, Error> {
        let Some(bundle) = Bundle::parse(file).ok().filter(|it| it.text.contains_key(LEDGER))
        else {
            return Ok(None);
        };
        let ledger = serde_json::from_str::<Ledger>(&bundle.text[LEDGER])
            .ok()
            .filter(|it| it.format == FORMAT);
        let ledger = ledger.ok_or(Error::Invalid(format!(
            "this release reads instances of format {FORMAT} only"
        )))?;
        let part = |prefix| {
            let own = |(name, tensor): (&String, &Tensor)| {
                Some((name.strip_prefix(prefix)?.into(), tensor.clone()))
            };
            bundle.tensors.iter().filter_map(own).collect()
        };
        let model = Weights { tensors: part(MODEL), buffers: ledger.buffers.clone() };
        if ledger.scales.len() != model.tensors.len() {
            return Err(Error::Invalid("the instance's ledger does not fit its model".into()));
        }
        Ok(Some(Self { ledger, model, extras: part(EXTRA) }))
    }
}

/// The iterations up to a checkpoint's `state`. Nothing if it is not an instance's.
pub fn history(state: &Bytes) -> Result<Option<Vec<History>>, Error> {
    Ok(State::parse(state)?.map(|state| state.ledger.history))
}
