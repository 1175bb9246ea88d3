//! The control plane: who is in each job, and what they are to do.
//!
//! ```text
//! planner ─ Roster ─▶ ┌─────────┐ ─ Record ─▶ Store
//!         ◀─ View ─── │ Machine │               │ once written
//! agents ─ PodReport ▶└─────────┘ ─ Orders ◀────┘─▶ agents
//! ```
//!
//! The [`Machine`] decides and does no I/O. A [`Job`] drives one against a [`Store`], and the
//! [`ControlPlane`] serves all jobs' agents over gRPC.

mod allowance;
mod announced;
mod job;
mod machine;
mod plane;
mod record;
mod roster;
mod service;
mod store;
mod view;

pub use job::Job;
pub use machine::Machine;
pub use plane::ControlPlane;
pub use record::{Failure, Ledger, Outcome, Record, TimeSpent};
pub use roster::{Action, Crash, PodFacts, Roster, Rule};
pub use store::{FileStore, Store, StoreError, Stored};
pub use view::{Pace, TableView, View, Waiting};
