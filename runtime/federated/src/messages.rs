//! What clients and servers say to each other. Bodies are postcard, but for models and updates.
//!
//! | Request | Body | Reply |
//! | --- | --- | --- |
//! | `POST /v1/message/ATTEMPT` | A [`Message`] | An [`Instruction`], once there is one |
//! | `GET /v1/hello/` | | Nothing, if the client is welcome |
//! | `GET /v1/model/ID` | | safetensors |
//! | `PUT /v1/update/ATTEMPT` | The values, and then the [`Scalars`] | |
//! | `PUT /v1/model/ATTEMPT` | safetensors | |
//!
//! Each has the header [`BADGE`], on a connection that proved that badge's key.

use std::collections::BTreeMap;

use bytes::Bytes;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub use crate::credentials::Badge;
pub use crate::scalars::Scalars;

pub const BADGE: &str = "shoal-badge";
/// A client is never away for longer.
pub const LONGEST_ABSENCE_SECONDS: u64 = 60;
pub type Digest = [u8; 32];

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub enum Kind {
    Train,
    Evaluate,
    /// The owner's worker gets each aggregate before it is published.
    Retrain,
    Final,
}

/// The same for every client in one attempt.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Terms {
    /// No two attempts have the same.
    pub attempt: u64,
    pub iteration: u64,
    pub kind: Kind,
    /// Under masking it is the model's digest.
    pub model: Digest,
    pub config: BTreeMap<String, String>,
    pub weighting: Weighting,
    pub encoding: Encoding,
}

/// What a client's change to the model counts for.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub enum Weighting {
    Samples,
    Equal,
    /// By the client's loss to the power of `q`.
    Fair {
        q: f64,
        rate: f64,
    },
    /// Equal, and it sends its parameters' gradients.
    Gradients,
    /// Equal, and cut to this norm. Nothing else is sent, since nothing else gets noise.
    Clipped {
        norm: f64,
        are_gradients: bool,
    },
}

impl Weighting {
    pub fn takes_gradients(self) -> bool {
        matches!(self, Self::Gradients | Self::Clipped { are_gradients: true, .. })
    }
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub enum Encoding {
    Floats,
    /// Blocks of bytes, each after its scale.
    Int8,
    /// Weighted, as whole numbers of a unit for each tensor, which is 2 to these powers.
    Masked(Vec<i32>),
}

/// A client's public keys for one attempt.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Card {
    pub badge: Badge,
    pub sealing: Digest,
    pub masking: Digest,
    /// Of the seed of its own mask.
    pub seed: Digest,
    pub signature: Bytes,
}

/// Something for each of a client's holders, in their order.
pub type ByHolder = Vec<Option<Bytes>>;

#[derive(Clone, Debug, Deserialize, Serialize)]
pub enum Message {
    Wait {
        /// It has initial weights.
        can_seed: bool,
        /// It has heard [`Instruction::Later`] with a reason since its last task.
        was_put_off: bool,
    },
    /// It has no further part in the attempt that it had joined, if any.
    Leave,
    /// Its update would need so many more bits than a client may have.
    TooLarge(u16),
    Join(Option<Box<Card>>),
    Shares(ByHolder),
    /// Its signature on the list of survivors.
    Vouch(Bytes),
    Reveal(ByHolder),
    /// It is done with the final model.
    Goodbye,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub enum Instruction {
    /// It is to ask again after so many seconds.
    Later {
        seconds: u64,
        why: String,
    },
    /// There is no model yet.
    Seed,
    Invite(Terms),
    /// A digest of each member's card, and the cards of this one's holders.
    Roster(Vec<Digest>, Vec<Card>),
    /// It is to do its task. Under masking, these are its holders' shares for it.
    Work(ByHolder),
    Survivors(Vec<u32>),
    /// The survivors, and the holders' signatures on them.
    Unmask(Vec<u32>, ByHolder),
    /// A task that takes no joining.
    Direct(Terms),
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize, thiserror::Error)]
pub enum Refusal {
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    Forbidden(String),
    /// That attempt, or that round of it, is not open to this client.
    #[error("{0}")]
    Late(String),
    #[error("this client's update has been counted already")]
    Repeated,
    /// It is worth trying again.
    #[error("{0}")]
    Unavailable(String),
}

impl Refusal {
    pub fn status(&self) -> u16 {
        match self {
            Self::Invalid(_) => 400,
            Self::Forbidden(_) => 403,
            Self::Late(_) => 410,
            Self::Repeated => 409,
            Self::Unavailable(_) => 503,
        }
    }

    pub fn of(status: u16, text: String) -> Self {
        match status {
            403 => Self::Forbidden(text),
            410 => Self::Late(text),
            409 => Self::Repeated,
            500.. => Self::Unavailable(text),
            _ => Self::Invalid(text),
        }
    }
}

pub fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(value).expect("it is plain data")
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Option<T> {
    postcard::take_from_bytes(bytes).ok().and_then(|(value, rest)| rest.is_empty().then_some(value))
}

/// SHA-256 of its encoding.
pub fn digest(value: &impl Serialize) -> Digest {
    let digest = ring::digest::digest(&ring::digest::SHA256, &encode(value));
    digest.as_ref().try_into().expect("it has 32 bytes")
}
