//! The membership machine under simulated time.

mod elastic;
mod gang;
mod liveness;
mod sim;
mod stored;
