//! Jobs under `shoal run`, with real processes, sockets and signals.

mod classify;
mod failures;
mod processes;
mod recovery;
