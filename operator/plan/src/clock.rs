//! A job's limits in time: its deadline, its wait for workers, and its life after it has ended.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use k8s_openapi::jiff::{SignedDuration, Timestamp};
use shoal_control::Waiting;
use shoal_crds::{Phase, TrainingJob, TrainingJobStatus};

use crate::{Pod, PodState, Seen, kueue};

/// Time for whoever waits on the job to see how it ended.
const SHORTEST_TTL: i32 = 5;

fn after(time: &Option<Time>, seconds: Option<i32>) -> Option<Timestamp> {
    time.as_ref()?.0.checked_add(SignedDuration::from_secs(seconds?.into())).ok()
}

pub(crate) fn has_expired(job: &TrainingJob, now: Timestamp) -> bool {
    let status = job.status.as_ref().filter(|_| !job.spec.suspend);
    let deadline = status.and_then(|it| after(&it.active_since, job.spec.active_deadline_seconds));
    deadline.is_some_and(|deadline| now >= deadline)
}

/// When the job is to be deleted.
pub(crate) fn end_of_life(job: &TrainingJob) -> Option<Timestamp> {
    after(
        &job.status.as_ref()?.completion_time,
        job.spec.ttl_seconds_after_finished.map(|it| it.max(SHORTEST_TTL)),
    )
}

/// Sets the times that the limits count from, and the time to try again if the wait is too long.
pub(crate) fn wind(status: &mut TrainingJobStatus, job: &TrainingJob, seen: &Seen<'_>, now: &Time) {
    let holds_a_node =
        |pod: &Pod| !pod.deleting && (pod.node.is_some() || pod.state == PodState::Running);
    let holds_nodes = seen.pods.iter().any(holds_a_node);
    if job.spec.suspend {
        status.active_since = None;
    } else if holds_nodes || kueue::queue(job).is_none() {
        status.active_since.get_or_insert(now.clone());
    }

    let old = job.status.clone().unwrap_or_default();
    let is_due = |time: &mut Time| old.phase == Phase::Suspended && now.0 >= time.0;
    status
        .retry_time
        .take_if(|time| is_due(time) || old.observed_generation != status.observed_generation);
    let limit = job.spec.scheduling.max_wait_seconds;
    let is_short = seen
        .control
        .as_ref()
        .is_ok_and(|view| matches!(view.waiting, Some(Waiting::Workers { .. })));
    // With no storage, the pods have the only state.
    let can_let_go = job.spec.storage.is_some() || status.step == 0;
    if !(is_short && holds_nodes && can_let_go) || limit.is_none() || job.is_suspended() {
        return status.waiting_since = None;
    }
    status.waiting_since.get_or_insert(now.clone());
    if after(&status.waiting_since, limit).is_some_and(|end| now.0 >= end) {
        // Two jobs that each hold half of what the other needs must not come back together.
        let luck = shoal_core::digest((&job.metadata.uid, now.0));
        let pause = limit.map(|limit| limit.saturating_add((luck % (limit as u64 / 2 + 2)) as i32));
        (status.retry_time, status.waiting_since) =
            (after(&Some(now.clone()), pause).map(Time), None);
    }
}
