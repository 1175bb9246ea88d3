//! TCP between pods.
//!
//! A [`Mesh`] makes links on demand and keeps them across epochs. Every link begins with a TLS
//! handshake under the job's key, and stays encrypted unless the job turns that off.

mod connect;
mod frame;
mod line;
mod link;
mod loan;
mod mesh;
mod pipe;
mod post;
mod writer;

pub use connect::Settings;
pub use line::{Caller, Line, Patience, Service};
pub use mesh::{Buffers, Exchange, Fold, Mesh};
pub use pipe::unpace;
pub use post::{Inbound, Label, Outbound, Post, Silence};
