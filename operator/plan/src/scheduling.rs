//! PodGroups, for Volcano and for the coscheduling plugin.

use serde_json::{Value, json};
use shoal_core::Role;
use shoal_crds::{GangScheduler, TrainingJob};

use crate::edit::{default, set};
use crate::{names, render};

pub fn pod_group(job: &TrainingJob) -> Option<Value> {
    let (workers, servers) = (job.spec.workers.min_replicas(), job.servers());
    let mut group = json!({"kind": "PodGroup", "spec": {"minMember": workers + servers}});
    match job.spec.scheduling.gang? {
        GangScheduler::Coscheduling => group["apiVersion"] = "scheduling.x-k8s.io/v1alpha1".into(),
        GangScheduler::Volcano => {
            group["apiVersion"] = "scheduling.volcano.sh/v1beta1".into();
            let spec = &mut group["spec"];
            spec["minTaskMember"] =
                json!({Role::Worker.name(): workers, Role::Server.name(): servers});
            spec["queue"] = job.spec.scheduling.queue.as_deref().unwrap_or("default").into();
            if let Some(class) = job.spec.workers.template.0["spec"].get("priorityClassName") {
                spec["priorityClassName"] = class.clone();
            }
        }
    }
    render::adopt(&mut group, job, &names::own(job, ""));
    Some(group)
}

pub(crate) fn enlist(job: &TrainingJob, role: Role, pod: &mut Value) {
    let Some(gang) = job.spec.scheduling.gang else { return };
    let group = names::own(job, "");
    match gang {
        GangScheduler::Coscheduling => {
            set(pod, &["metadata", "labels", "scheduling.x-k8s.io/pod-group"], group);
        }
        GangScheduler::Volcano => {
            set(pod, &["metadata", "annotations", "scheduling.k8s.io/group-name"], group);
            set(pod, &["metadata", "annotations", "volcano.sh/task-spec"], role.name());
        }
    }
    // All of a group must have one scheduler.
    let theirs = job.spec.workers.template.0["spec"]["schedulerName"].as_str();
    if let Some(scheduler) = theirs.or((gang == GangScheduler::Volcano).then_some("volcano")) {
        default(pod, &["spec", "schedulerName"], scheduler);
    }
}
