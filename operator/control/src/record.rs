//! What the store holds for a job, as versioned JSON.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use shoal_core::{Metrics, Orders, Saved, WorkerId};

use crate::StoreError;

const FORMAT: u32 = 1;

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct Record {
    pub orders: Orders,
    pub ledger: Ledger,
}

/// The part that agents have no use for.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct Ledger {
    pub outcome: Option<Outcome>,
    /// Progress as of the last write. Progress alone never causes one.
    pub step: u64,
    pub metrics: Metrics,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub note: String,
    pub restarts: u32,
    pub recoveries: u32,
    pub lost_steps: u64,
    pub time: TimeSpent,
    pub checkpoint: Option<Saved>,
    pub last_failure: Option<Failure>,
    /// Failures since the job last got past `failed_at_step`.
    pub failures: u32,
    /// Those that a rule has let off.
    #[serde(default, skip_serializing_if = "is_default")]
    pub excused: u32,
    /// The pause after the last failure.
    #[serde(default, skip_serializing_if = "is_default")]
    pub backoff_seconds: u32,
    /// How the job is to end, once its state is saved.
    #[serde(default, skip_serializing_if = "is_default")]
    pub verdict: Option<Outcome>,
    /// The highest step at which a failure was counted.
    pub failed_at_step: u64,
    /// A process launched before this attempt was already running at the last counted failure.
    pub counted_attempt: u64,
    /// Pods that were expelled, and may still be running somewhere.
    pub lost: BTreeSet<String>,
    /// The step that the job had reached when an epoch was aborted, until the next one starts.
    pub aborted_at: Option<u64>,
    /// Links blamed for the last abort, as (accuser, accused).
    pub accusations: Vec<(WorkerId, WorkerId)>,
    /// Links between live workers that failed in the epoch before the current one.
    pub strikes: Vec<(WorkerId, WorkerId)>,
}

/// Where the time went, up to the start of the last started epoch.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct TimeSpent {
    pub useful_seconds: f64,
    pub wasted_seconds: f64,
    /// The steps that the useful time made.
    pub steps: u64,
    /// The step that the epoch began from. Nothing once its time has been counted too.
    pub from_step: Option<u64>,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub enum Outcome {
    Succeeded,
    /// The last failure is one that no restart can mend.
    Fatal,
    /// The last failure passed `maxRestarts`.
    OutOfRestarts,
    /// The failure rule at this index says so of the last failure.
    Ruled(usize),
    Expired,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Failure {
    pub pod: String,
    /// Absent when the whole pod failed.
    pub local_rank: Option<u32>,
    /// Completes "The worker …" or "The pod …".
    pub reason: String,
    pub log: Vec<String>,
    pub step: u64,
}

#[derive(Deserialize, Serialize)]
struct Versioned<T> {
    format: u32,
    record: T,
}

impl Record {
    pub fn encode(&self) -> Vec<u8> {
        serde_json::to_vec(&Versioned { format: FORMAT, record: self }).expect("keys are strings")
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, StoreError> {
        let Versioned::<serde::de::IgnoredAny> { format, .. } = serde_json::from_slice(bytes)?;
        if format != FORMAT {
            return Err(
                format!("the record has format {format}, and this release reads {FORMAT}").into()
            );
        }
        Ok(serde_json::from_slice::<Versioned<Self>>(bytes)?.record)
    }
}
