//! Jobs under `shoal run`, with real processes, sockets and signals.

mod classify;
mod durable;
mod failures;
mod federated;
mod injected;
mod policy;
mod processes;
mod recovery;
mod sizes;
mod tables;
mod watching;
