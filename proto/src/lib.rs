//! The messages of `shoal.proto`, and their conversions to and from [`shoal_core`]'s types.
//!
//! A message is checked once, here, as it becomes a core type.

mod change;
mod orders;
pub mod pieces;
mod report;

#[allow(clippy::all)]
mod generated {
    tonic::include_proto!("shoal.v1");
}
pub use change::KNOWN;
pub use generated::*;

/// A message with a missing, malformed or oversized part.
#[derive(Debug, PartialEq, thiserror::Error)]
#[error("a message has a bad {0}")]
pub struct Malformed(pub &'static str);

impl From<Malformed> for tonic::Status {
    fn from(error: Malformed) -> Self {
        Self::invalid_argument(error.to_string())
    }
}

/// Converts a field that must be present.
pub fn required<M, T>(field: Option<M>, name: &'static str) -> Result<T, Malformed>
where
    T: TryFrom<M, Error = Malformed>,
{
    field.ok_or(Malformed(name))?.try_into()
}

fn each<M, T: TryFrom<M, Error = Malformed>>(items: Vec<M>) -> Result<Vec<T>, Malformed> {
    items.into_iter().map(T::try_from).collect()
}

fn address(text: &str) -> Result<std::net::SocketAddr, Malformed> {
    text.parse().map_err(|_| Malformed("address"))
}

/// The control plane adds to these, so one that no job could reach is refused.
fn counters(all: &[u64]) -> Result<(), Malformed> {
    ensure(all.iter().all(|&count| count < 1 << 53), "counter")
}

fn ensure(holds: bool, name: &'static str) -> Result<(), Malformed> {
    holds.then_some(()).ok_or(Malformed(name))
}
