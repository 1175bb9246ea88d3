//! Federated learning: the servers of an `FLInstance`, and the library that its clients use.
//!
//! ```no_run
//! use shoal_federated::{Client, Credentials, Kind, Weights};
//! # fn train(weights: &Weights) -> Weights { weights.clone() }
//! # let initial = Weights::default();
//!
//! let mut client = Client::new(Credentials::from_env()?, Some(initial))?;
//! while let Some(task) = client.next_task()? {
//!     if task.kind == Kind::Train {
//!         client.submit(&train(&task.weights), 600, &[("loss".into(), 0.3)].into())?;
//!     }
//! }
//! # Ok::<(), shoal_federated::Error>(())
//! ```
//!
//! ```text
//! client ─ HTTPS ─▶ server::http ─▶ one log of events, on every server ─▶ rounds
//!                                         └─▶ sums ─ allreduce ─▶ strategy ─▶ checkpoint
//! ```

mod client;
mod credentials;
mod masking;
pub mod messages;
mod privacy;
mod robust;
mod rounds;
mod scalars;
mod server;
mod settings;
mod state;
mod strategy;
mod update;
mod weights;

pub use client::{Client, Link, Task};
pub use credentials::{Credentials, Issuer, Safeguards, server_key};
pub use messages::Kind;
#[doc(hidden)]
pub use server::fuzzing;
pub use server::serve;
pub use shoal_collective::Error as ServerError;
pub use shoal_core::Metrics;
pub use state::{History, history};
pub use weights::Weights;

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// The caller's own mistake. Nothing was sent.
    #[error("{0}")]
    Invalid(String),
    #[error("the servers refused: {0}")]
    Refused(messages::Refusal),
    /// Going on could have exposed this client's update.
    #[error("the servers broke the protocol: {0}")]
    Distrusted(String),
    #[error("cannot {0}")]
    System(String),
    #[error("the call was cancelled")]
    Cancelled,
}
