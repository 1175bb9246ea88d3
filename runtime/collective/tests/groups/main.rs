//! Collectives against a plain reference, with a thread for each rank and real sockets and memory.

mod access;
mod failures;
mod job;
mod messages;
mod named;
mod results;
