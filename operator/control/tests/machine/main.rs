//! The membership machine under simulated time.

mod elastic;
mod gang;
mod liveness;
mod policy;
mod sim;
mod stored;
