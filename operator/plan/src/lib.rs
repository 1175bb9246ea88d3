//! The planner: a job and what was observed of it in, pods and status out. There is no I/O here,
//! so the operator and `shoal run` share every decision.
//!
//! ```text
//! pods ─▶ roster() ─▶ control plane ─▶ View ─▶ plan() ─▶ pods to create and delete, status, events
//! ```

mod clock;
mod edit;
pub mod federation;
pub mod guards;
mod kueue;
pub mod names;
mod observe;
mod plan;
pub mod render;
pub mod scheduling;
mod servers;
mod status;

pub use kueue::Group;
pub use observe::{Pod, PodState, Seat};
pub use plan::{NewPod, Plan, Refusal, Seen, needs_control, plan, roster, seats, template_mistake};
pub use servers::template;
pub use status::{Event, PROGRESS_EVERY, failed};
