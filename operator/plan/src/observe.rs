//! What the planner needs to know of a pod, and how a Kubernetes pod tells it.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::{self as k8s, ContainerStateTerminated, ContainerStatus};
use k8s_openapi::jiff::Timestamp;
use shoal_control::Crash;
use shoal_core::env::REPLACE_ME;
use shoal_core::limits::LOG_LINES;
use shoal_core::{Cause, Reason, Role};

use crate::kueue::{Group, Place};
use crate::names::{AVOIDS, INDEX_LABEL, ROLE_LABEL};

/// A place in a job, which one pod after another fills.
pub type Seat = (Role, u32);

#[derive(Clone, Debug, PartialEq)]
pub struct Pod {
    pub name: String,
    pub role: Role,
    pub index: u32,
    pub node: Option<String>,
    /// The nodes that it may not be scheduled to.
    pub avoids: BTreeSet<String>,
    pub created: Timestamp,
    pub deleting: bool,
    /// Kubernetes has lost touch with its node.
    pub doubted: bool,
    /// Containers other than the main one are running.
    pub has_sidecars: bool,
    pub state: PodState,
    /// What keeps it from the scheduler.
    pub gate: Option<String>,
    pub place: Option<Place>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum PodState {
    /// With what holds it up, if anything does. The text completes "Pod NAME …".
    Pending(Option<String>),
    Running,
    /// Its agent has left, or the cluster ended it. That is no fault of the program's.
    Ended(Option<String>),
    Crashed(Crash),
}

impl Pod {
    /// A pod that was just asked for.
    pub fn new(name: String, (role, index): Seat, created: Timestamp) -> Self {
        let state = PodState::Pending(None);
        Self {
            name,
            role,
            index,
            node: None,
            avoids: BTreeSet::new(),
            created,
            deleting: false,
            doubted: false,
            has_sidecars: false,
            state,
            gate: None,
            place: None,
        }
    }

    #[must_use]
    pub fn within(self, group: Option<Group>) -> Self {
        Self { place: group.map(Place::new), ..self }
    }

    /// Nothing if it has no seat in a job.
    pub fn observe(pod: &k8s::Pod) -> Option<Self> {
        let (spec, status) = (pod.spec.as_ref()?, pod.status.clone().unwrap_or_default());
        let is_main = |container: &&ContainerStatus| {
            spec.containers.first().is_some_and(|first| first.name == container.name)
        };
        let (main, sidecars): (Vec<_>, Vec<_>) =
            status.container_statuses.iter().flatten().partition(is_main);
        let is =
            |kind, value: &str| condition(&status, kind).is_some_and(|found| found.status == value);
        // Load balancers' controllers add such gates, and the kubelet then clears Ready alone too.
        let is_held_back = condition(&status, "Ready")
            .is_some_and(|ready| ready.reason.as_deref() == Some("ReadinessGatesNotReady"));
        let avoids = pod.metadata.annotations.as_ref().and_then(|all| all.get(AVOIDS));
        let role = Role::named(pod.metadata.labels.as_ref()?.get(ROLE_LABEL)?);
        let has_succeeded =
            main.first().and_then(|main| ending(main)).is_some_and(|end| end.exit_code == 0);
        let gate = spec.scheduling_gates.iter().flatten().next().map(|gate| gate.name.clone());
        let place = Place::of(pod);
        let state = match state(&status, main.first().copied()) {
            PodState::Pending(_) if let Some(gate) = &gate => {
                PodState::Pending(Some(format!("waits to be admitted, at the gate {gate}")))
            }
            PodState::Crashed(crash)
                if place.is_some() && crash.cause == Cause::of_code(REPLACE_ME.into()) =>
            {
                PodState::Ended(None)
            }
            PodState::Ended(None) if role.is_client() && !has_succeeded => {
                PodState::Ended(Some("was lost".into()))
            }
            state => state,
        };
        Some(Self {
            avoids: avoids.into_iter().flat_map(|all| all.split(',')).map(Into::into).collect(),
            name: pod.metadata.name.clone()?,
            role,
            index: pod.metadata.labels.as_ref()?.get(INDEX_LABEL)?.parse().ok()?,
            node: spec.node_name.clone(),
            created: pod.metadata.creation_timestamp.as_ref()?.0,
            deleting: pod.metadata.deletion_timestamp.is_some(),
            // The node controller clears Ready alone. A failing probe would clear both.
            doubted: is("Ready", "False") && is("ContainersReady", "True") && !is_held_back,
            has_sidecars: spec.active_deadline_seconds != Some(1)
                && sidecars.into_iter().any(is_running),
            state,
            gate,
            place,
        })
    }

    pub fn seat(&self) -> Seat {
        (self.role, self.index)
    }

    pub(crate) fn has_stopped(&self) -> bool {
        matches!(self.state, PodState::Ended(_) | PodState::Crashed(_))
    }
}

impl PodState {
    /// Of a pod with one container.
    pub fn of(pod: &k8s::Pod) -> Self {
        let status = pod.status.clone().unwrap_or_default();
        state(&status, status.container_statuses.iter().flatten().next())
    }
}

fn state(status: &k8s::PodStatus, main: Option<&ContainerStatus>) -> PodState {
    let failed = status.phase.as_deref() == Some("Failed");
    let disruption = condition(status, "DisruptionTarget").filter(|found| found.status == "True");
    let by_cluster = disruption.map(|found| (&found.reason, &found.message));
    let by_cluster =
        by_cluster.or(status.reason.is_some().then_some((&status.reason, &status.message)));
    let init = || status.init_container_statuses.iter().flatten();
    // The last, since sidecars that began before it are killed once it has failed.
    let failed_init =
        init().rfind(|init| failed && ending(init).is_some_and(|end| end.exit_code != 0));
    let ended = main.filter(|main| ending(main).is_some()).or(failed_init);
    match (ended.and_then(|container| Some((container, ending(container)?))), by_cluster) {
        (_, Some((reason, message))) if failed || ended.is_some() => {
            PodState::Ended(Some(format!("was ended by the cluster: {}", explain(reason, message))))
        }
        // A container that went down with its node has no known ending.
        (Some((_, end)), _) if end.exit_code == 0 || is_unknown(end) => PodState::Ended(None),
        (Some((container, end)), _) => PodState::Crashed(crash(&container.name, end)),
        (None, _) if failed => PodState::Ended(None),
        (None, _) if main.is_some_and(is_running) => PodState::Running,
        (None, _) => PodState::Pending(obstacle(status)),
    }
}

fn crash(container: &str, end: &ContainerStateTerminated) -> Crash {
    let mut cause = Cause::of_code(end.exit_code);
    let reason = match end.reason.as_deref() {
        Some("OOMKilled") => {
            cause.reason = Reason::OutOfMemory;
            "ran out of memory".into()
        }
        Some("StartError") => "could not start".into(),
        _ => format!("exited with code {}", end.exit_code),
    };
    let lines: Vec<_> =
        end.message.iter().flat_map(|text| text.lines()).map(String::from).collect();
    let log = lines[lines.len().saturating_sub(LOG_LINES)..].to_vec();
    Crash { reason: format!("{reason} in container {container}"), log, cause }
}

fn obstacle(status: &k8s::PodStatus) -> Option<String> {
    if let Some(unscheduled) =
        condition(status, "PodScheduled").filter(|found| found.status == "False")
    {
        return Some(format!("cannot be scheduled: {}", explain(&None, &unscheduled.message)));
    }
    let containers =
        status.init_container_statuses.iter().chain(&status.container_statuses).flatten();
    containers
        .filter_map(|container| container.state.as_ref()?.waiting.as_ref())
        .find(|wait| {
            !matches!(wait.reason.as_deref(), None | Some("ContainerCreating" | "PodInitializing"))
        })
        .map(|wait| format!("cannot start: {}", explain(&wait.reason, &wait.message)))
}

fn explain(reason: &Option<String>, message: &Option<String>) -> String {
    [reason, message].into_iter().flatten().cloned().collect::<Vec<_>>().join(": ")
}

fn condition<'a>(status: &'a k8s::PodStatus, kind: &str) -> Option<&'a k8s::PodCondition> {
    status.conditions.iter().flatten().find(|condition| condition.type_ == kind)
}

fn ending(container: &ContainerStatus) -> Option<&ContainerStateTerminated> {
    container.state.as_ref()?.terminated.as_ref()
}

fn is_running(container: &ContainerStatus) -> bool {
    container.state.as_ref().is_some_and(|state| state.running.is_some())
}

fn is_unknown(end: &ContainerStateTerminated) -> bool {
    matches!(end.reason.as_deref(), Some("Unknown" | "ContainerStatusUnknown"))
}
