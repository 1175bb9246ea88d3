//! Kueue's plain pod groups.
//!
//! A group's size is fixed, and Kueue deletes any pod past it. So the group is only what the job needs
//! to start. Each further pod is a workload of its own, and is made once the group is admitted.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1 as k8s;
use kube::ResourceExt;
use serde_json::Value;
use shoal_core::Role;
use shoal_crds::TrainingJob;

use crate::edit::{default, set};
use crate::{NewPod, Plan, Pod, names};

const PREFIX: &str = "kueue.x-k8s.io/";
const QUEUE: &str = "kueue.x-k8s.io/queue-name";
const GROUP: &str = "kueue.x-k8s.io/pod-group-name";
/// The group's workers and servers, with a comma between them.
const SIZES: &str = "shoal.dev/group-sizes";

#[derive(Clone, Debug, PartialEq)]
pub struct Group {
    name: String,
    /// By role.
    sizes: [usize; 2],
}

/// A pod's part in a group.
#[derive(Clone, Debug, PartialEq)]
pub struct Place {
    group: Group,
    /// Kueue counts it, and lets no other pod have its place.
    is_taken: bool,
    /// It has succeeded, and its share of the quota has gone back.
    is_given_up: bool,
}

impl Place {
    pub fn new(group: Group) -> Self {
        Self { group, is_taken: true, is_given_up: false }
    }

    pub fn of(pod: &k8s::Pod) -> Option<Self> {
        let (workers, servers) = pod.annotations().get(SIZES)?.split_once(',')?;
        let group = Group {
            name: pod.labels().get(GROUP)?.clone(),
            sizes: [workers.parse().ok()?, servers.parse().ok()?],
        };
        let phase = pod.status.as_ref().and_then(|status| status.phase.as_deref());
        let is_withdrawn =
            pod.metadata.deletion_timestamp.is_some() && pod.spec.as_ref()?.node_name.is_none();
        Some(Self {
            group,
            is_taken: phase != Some("Failed") && !is_withdrawn,
            is_given_up: phase == Some("Succeeded"),
        })
    }
}

pub fn queue(job: &TrainingJob) -> Option<&str> {
    let in_template = || job.spec.workers.template.0["metadata"]["labels"][QUEUE].as_str();
    job.labels().get(QUEUE).map(String::as_str).or_else(in_template)
}

/// Puts the plan's new pods in their group, and leaves out those that have to wait.
pub fn admit(
    job: &TrainingJob,
    pods: &[Pod],
    lost: &BTreeSet<String>,
    nonce: &str,
    Plan { create: wanted, delete, .. }: &mut Plan,
) {
    let is_needed = |new: &NewPod| match new.seat {
        (Role::Worker, index) => index < job.spec.workers.min_replicas(),
        (role, _) => role == Role::Server,
    };
    let is_live = |pod: &&Pod| !pod.deleting && !pod.has_stopped();
    let live = pods.iter().filter(is_live).find_map(|pod| Some(pod.place.as_ref()?.group.clone()));
    let Some(group) = live.or_else(|| {
        let count = |role| wanted.iter().filter(|new| is_needed(new) && new.seat.0 == role).count();
        let sizes = [Role::Worker, Role::Server].map(count);
        (sizes != [0; 2]).then(|| Group { name: names::group(job, nonce), sizes })
    }) else {
        return;
    };
    let members = pods.iter().filter_map(|pod| Some((pod, pod.place.as_ref()?)));
    let members: Vec<_> =
        members.filter(|(_, place)| place.group == group && place.is_taken).collect();
    let is_admitted = members.iter().any(|(pod, _)| pod.node.is_some() && !pod.deleting);
    // After a preemption they would be ahead of the group, and take the quota that it needs.
    let is_ahead = |pod: &&Pod| !is_admitted && pod.place.is_none() && pod.gate.is_some();
    delete.extend(pods.iter().filter(is_live).filter(is_ahead).map(|pod| pod.name.clone()));
    let taken = |role| members.iter().filter(|(pod, _)| pod.role == role).count();
    let mut free = [Role::Worker, Role::Server]
        .map(|role| group.sizes[role as usize].saturating_sub(taken(role)));
    // A leaving worker's place will be free in a moment. A server must first have a successor.
    let leaving = members.iter().filter(|(pod, place)| {
        pod.role == Role::Worker && !place.is_given_up && !lost.contains(&pod.name)
    });
    let leaving: BTreeSet<_> = leaving.map(|(pod, _)| pod.seat()).collect();
    wanted.retain_mut(|new| match free.get_mut(new.seat.0 as usize).filter(|free| **free > 0) {
        _ if leaving.contains(&new.seat) => false,
        Some(free) => {
            (*free, new.group) = (*free - 1, Some(group.clone()));
            true
        }
        None => is_admitted,
    });
}

pub fn label(job: &TrainingJob, new: &NewPod, pod: &mut Value) {
    let Some(queue) = queue(job) else { return };
    set(pod, &["metadata", "labels", QUEUE], queue);
    for (name, value) in job.labels().iter().filter(|(name, _)| name.starts_with(PREFIX)) {
        default(pod, &["metadata", "labels", name], &**value);
    }
    let Some(Group { name, sizes: [workers, servers] }) = &new.group else { return };
    set(pod, &["metadata", "labels", GROUP], &**name);
    for (name, value) in [
        (SIZES, format!("{workers},{servers}")),
        ("kueue.x-k8s.io/pod-group-total-count", (workers + servers).to_string()),
        // Kueue's own hash would take a replacement that keeps off a node for another role.
        ("kueue.x-k8s.io/role-hash", new.seat.0.name().into()),
        // The group then ends, and frees its quota, once none of its pods runs.
        ("kueue.x-k8s.io/retriable-in-group", "false".into()),
    ] {
        set(pod, &["metadata", "annotations", name], value);
    }
}
