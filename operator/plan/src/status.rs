//! The status, written for a person, and the events that its changes call for.

use std::collections::BTreeMap;
use std::time::Duration;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use k8s_openapi::jiff::{SignedDuration, Timestamp};
use shoal_control::{Failure, Outcome, View, Waiting};
use shoal_core::Role;
use shoal_crds::{LastCheckpoint, LastFailure, Phase, TrainingJob, TrainingJobStatus};

use crate::{
    Pod, PodState, Seat, Seen, clock, federation, guards, names, servers, template_mistake,
};

/// Progress alone rewrites the status no more often than this.
pub const PROGRESS_EVERY: Duration = Duration::from_secs(2);
/// A running pod that is this old and has not been heard from is worth a mention.
const SLOW_TO_CONNECT: SignedDuration = SignedDuration::from_secs(30);

#[derive(Debug, PartialEq)]
pub struct Event {
    pub is_warning: bool,
    pub reason: &'static str,
    pub note: String,
}

pub(crate) fn next(
    job: &TrainingJob,
    seen: &Seen<'_>,
    placed: &BTreeMap<Seat, &Pod>,
) -> TrainingJobStatus {
    let old = job.status.clone().unwrap_or_default();
    // An operator that has just started knows less than the status does.
    let is_learning = match &seen.control {
        Ok(view) => view.listening && view.waiting.is_none(),
        Err(trouble) => trouble.is_none(),
    };
    if old.phase.is_final() || (is_learning && old.phase != Phase::Pending) {
        return old;
    }
    let now = whole_seconds(seen.now);
    let mut status = TrainingJobStatus {
        replicas: (placed.range(..(Role::Server, 0)).count() as i32).min(job.spec.workers.replicas),
        shoal_image: seen.image.map(|image| image.name.clone()),
        shoal_image_pull_secrets: seen
            .image
            .map(|image| image.pull_secrets.clone())
            .unwrap_or_default(),
        observed_generation: job.metadata.generation.unwrap_or_default(),
        selector: format!(
            "{}={},{}={}",
            names::JOB_LABEL,
            names::job_label(job),
            names::ROLE_LABEL,
            Role::Worker.name()
        ),
        ..old.clone()
    };
    if let Ok(view @ View { listening: false, .. }) = &seen.control {
        copy_figures(&mut status, view, &now);
        status.embedding = servers::status(job, &view.tables);
        status.disruption_budgets = guards::budgets(job, seen.pods, view);
        if job.spec.federation.is_some() {
            status.rounds =
                serde_json::from_str(&view.note).ok().or(status.rounds).or(Some(<_>::default()));
        }
    }
    clock::wind(&mut status, job, seen, &now);
    describe(&mut status, job, seen, placed);
    stamp(&mut status, &now);
    let without_progress = TrainingJobStatus {
        step: old.step,
        metrics: old.metrics.clone(),
        goodput: old.goodput,
        embedding: (status.embedding.as_ref())
            .map(|new| servers::without_progress(new, old.embedding.as_ref().unwrap_or(new))),
        ..status.clone()
    };
    let has_progressed = (status.step, &status.metrics, &status.embedding)
        != (old.step, &old.metrics, &without_progress.embedding);
    let is_recent =
        old.last_progress_time.as_ref().is_some_and(|time| now.0 < time.0 + PROGRESS_EVERY);
    // A stalled job's goodput falls for ever, and that alone is not worth a write.
    if without_progress == old && (is_recent || !has_progressed) {
        return old;
    }
    TrainingJobStatus {
        last_progress_time: has_progressed.then_some(now).or(old.last_progress_time),
        ..status
    }
}

/// The status of a job that something other than its program has ended.
pub fn failed(status: TrainingJobStatus, message: &str, now: Timestamp) -> TrainingJobStatus {
    let mut status = TrainingJobStatus {
        phase: Phase::Failed,
        message: message.into(),
        waiting_for: None,
        ..status
    };
    stamp(&mut status, &whole_seconds(now));
    status
}

/// Kubernetes keeps whole seconds, and a finer time would look like a change.
fn whole_seconds(time: Timestamp) -> Time {
    Time(Timestamp::from_second(time.as_second()).unwrap_or(time))
}

/// Fills in what follows from the phase.
fn stamp(status: &mut TrainingJobStatus, now: &Time) {
    if !matches!(status.phase, Phase::Pending | Phase::Suspended) {
        status.start_time.get_or_insert(now.clone());
    }
    if status.phase.is_final() {
        (status.completion_time, status.ready_workers, status.replicas) = (Some(now.clone()), 0, 0);
        (status.ready_standbys, status.disruption_budgets) = Default::default();
        (status.retry_time, status.waiting_since) = (None, None);
        status.embedding.iter_mut().for_each(|it| it.ready_servers = 0);
    }
    if let (Some(rounds), Phase::Suspended | Phase::Failed) = (&mut status.rounds, status.phase) {
        (rounds.round, rounds.late_clients) = Default::default();
    }
    status.conditions = conditions(status, now);
}

fn copy_figures(status: &mut TrainingJobStatus, view: &View, now: &Time) {
    let signed = |count: u64| i64::try_from(count).unwrap_or(i64::MAX);
    let ledger = &view.ledger;
    (status.step, status.metrics) = (signed(view.step), view.metrics.clone());
    (status.ready_workers, status.ready_standbys) = (view.ready as i32, view.standing_by as i32);
    status.goodput = view.goodput.map(|share| (share * 1e3).round() / 1e3).or(status.goodput);
    status.storage_error.clone_from(&view.storage_trouble);
    let known = status.last_checkpoint.as_ref().map(|last| &last.uri);
    if let Some(saved) = ledger.checkpoint.as_ref().filter(|saved| Some(&saved.uri) != known) {
        let (step, uri, time) = (signed(saved.step), saved.uri.clone(), now.clone());
        status.last_checkpoint = Some(LastCheckpoint { step, uri, time });
    }
    // A store that was lost starts these again from zero.
    status.restarts = status.restarts.max(ledger.restarts as i32);
    status.recoveries = status.recoveries.max(ledger.recoveries as i32);
    status.lost_steps = status.lost_steps.max(signed(ledger.lost_steps));
    if let Some(Failure { pod, local_rank, reason, log, step }) = ledger.last_failure.clone() {
        let local_rank = local_rank.map(|rank| rank as i32);
        status.last_failure =
            Some(LastFailure { pod, local_rank, reason, log, step: signed(step) });
    }
    let has_run = view.launched || status.start_time.is_some();
    status.phase = if has_run { Phase::Running } else { Phase::Pending };
}

/// Sets the final phase if there is one, the message, and what the job waits for.
fn describe(
    status: &mut TrainingJobStatus,
    job: &TrainingJob,
    seen: &Seen<'_>,
    placed: &BTreeMap<Seat, &Pod>,
) {
    let view = seen.control.as_ref().ok();
    let final_refusal = seen.refusal.as_ref().filter(|refusal| refusal.is_final);
    let mistake = template_mistake(job).or(final_refusal.map(|refusal| refusal.message.clone()));
    let mistake = mistake.filter(|_| status.phase == Phase::Pending);
    let outcome = view.and_then(|view| view.ledger.outcome);
    let replicas = job.spec.workers.replicas();
    let waiting = match &seen.control {
        Ok(view) => view.waiting.clone(),
        Err(waiting) => waiting.clone(),
    };
    let is_connected = |pod: &&Pod| view.is_some_and(|view| view.connected.contains(&pod.name));
    let have =
        seen.pods.iter().filter(|pod| pod.role == Role::Worker).filter(is_connected).count() as u32;
    let starting =
        (status.phase == Phase::Pending).then_some(Waiting::Workers { have, need: replicas });
    let waiting = waiting.or(starting);
    let is_suspended = (job.spec.suspend || (job.is_suspended() && status.retry_time.is_some()))
        && (placed.is_empty() || waiting == Some(Waiting::Resume));
    let activity = status.rounds.as_ref().map(|it| it.activity.clone()).filter(|it| !it.is_empty());
    let mistake = mistake
        .map(|it| format!("The pod template is invalid: {it}"))
        .or(federation::hopeless(job, status, placed));
    status.waiting_for = None;
    match (outcome, mistake) {
        (Some(Outcome::Succeeded), _) => {
            status.phase = Phase::Succeeded;
            status.message = activity.unwrap_or_else(|| match status.step {
                0 => "Finished".into(),
                1 => "Finished after 1 step".into(),
                step => format!("Finished after {step} steps"),
            });
        }
        (Some(Outcome::Expired), _) => {
            let seconds = job.spec.active_deadline_seconds.map(|it| format!(" ({it})"));
            status.phase = Phase::Failed;
            status.message =
                format!("The job has passed activeDeadlineSeconds{}", seconds.unwrap_or_default());
        }
        (Some(outcome), _) => {
            status.phase = Phase::Failed;
            status.message =
                status.last_failure.as_ref().map(ToString::to_string).unwrap_or_default();
            if outcome == Outcome::OutOfRestarts {
                status.message += &format!(
                    ", and maxRestarts ({}) is spent",
                    job.spec.failure_policy.max_restarts
                );
            }
            if let Outcome::Ruled(at) = outcome {
                status.message += &format!(", and failurePolicy.rules[{at}] says to fail");
            }
            if let Some(line) = status.last_failure.as_ref().and_then(|failure| failure.log.last())
            {
                status.message += &format!(". Its last line: {}", line.trim());
            }
        }
        (None, Some(mistake)) => (status.phase, status.message) = (Phase::Failed, mistake),
        (None, None) if is_suspended => {
            (status.phase, status.ready_workers) = (Phase::Suspended, 0);
            status.message = match (waiting, &status.last_checkpoint) {
                (Some(Waiting::Resume), _) => Waiting::Resume.to_string(),
                _ if let Some(time) = &status.retry_time => format!(
                    "Freed its pods, having had too few workers for maxWaitSeconds. It tries again at {}",
                    time.0
                ),
                _ if let Some(rounds) = &status.rounds => {
                    format!("Suspended after iteration {}", rounds.iteration)
                }
                (_, Some(last)) => format!("Suspended, with a checkpoint of step {}", last.step),
                _ => "Suspended".into(),
            };
        }
        (None, None) => {
            status.waiting_for = waiting.as_ref().map(|waiting| waiting.name().into());
            let state = match (waiting, status.ready_workers) {
                (Some(waiting), _) => waiting.to_string(),
                (None, 0) => "Starting the programs".into(),
                (None, _) if let Some(activity) = activity => activity,
                (None, 1) if replicas == 1 => "Running on 1 pod".into(),
                (None, ready) if ready >= replicas as i32 => format!("Running on {ready} pods"),
                (None, ready) => format!("Running on {ready} of {replicas} pods"),
            };
            status.message = [
                Some(state),
                template_mistake(job),
                obstacle(seen, placed),
                status.storage_error.clone(),
                status.embedding.as_ref().and_then(|it| it.error.clone()),
            ]
            .into_iter()
            .flatten()
            .collect::<Vec<_>>()
            .join(". ");
        }
    }
}

/// Why a pod is missing, if anything is known.
fn obstacle(seen: &Seen<'_>, placed: &BTreeMap<Seat, &Pod>) -> Option<String> {
    if let Some(refusal) = &seen.refusal {
        return Some(format!("Cannot create {}: {}", refusal.what, refusal.message));
    }
    let is_unheard = |pod: &Pod| {
        let connected = seen.control.as_ref().map(|view| view.connected.contains(&pod.name));
        connected == Ok(false) && seen.now > pod.created + SLOW_TO_CONNECT
    };
    placed.values().find_map(|pod| match &pod.state {
        PodState::Pending(Some(why)) | PodState::Ended(Some(why)) => {
            Some(format!("Pod {} {why}", pod.name))
        }
        PodState::Ended(None) if pod.role.is_client() => {
            Some(format!("Pod {} has exited", pod.name))
        }
        _ if pod.role.is_client() => federation::crash(pod),
        PodState::Running if is_unheard(pod) => {
            Some(format!("Pod {} has not reached the operator; its log may say why", pod.name))
        }
        _ => None,
    })
}

fn conditions(status: &TrainingJobStatus, now: &Time) -> Vec<Condition> {
    let reason = match &status.waiting_for {
        Some(what) => format!("WaitingFor{what}"),
        None => status.phase.to_string(),
    };
    let condition = |phase: Phase| {
        let holds = status.phase == phase && status.waiting_for.is_none();
        let (type_, value) = (phase.to_string(), if holds { "True" } else { "False" });
        let old = status.conditions.iter().find(|old| old.type_ == type_ && old.status == value);
        Condition {
            last_transition_time: old.map_or(now, |old| &old.last_transition_time).clone(),
            message: if holds || phase == Phase::Running {
                status.message.clone()
            } else {
                String::new()
            },
            observed_generation: Some(status.observed_generation),
            reason: reason.clone(),
            status: value.into(),
            type_,
        }
    };
    [Phase::Running, Phase::Suspended, Phase::Succeeded, Phase::Failed].map(condition).into()
}

pub(crate) fn events(old: Option<&TrainingJobStatus>, new: &TrainingJobStatus) -> Vec<Event> {
    let old = old.cloned().unwrap_or_default();
    let mut events = Vec::new();
    let mut add =
        |is_warning, reason, note: String| events.push(Event { is_warning, reason, note });
    if old.phase == Phase::Pending && new.phase == Phase::Running {
        add(false, "Started", "The workers have started".into());
    }
    if (old.phase == Phase::Suspended) != (new.phase == Phase::Suspended) && !new.phase.is_final() {
        let reason = if new.phase == Phase::Suspended { "Suspended" } else { "Resumed" };
        add(false, reason, new.message.clone());
    }
    if let (None, Some(error)) = (&old.storage_error, &new.storage_error) {
        add(true, "StorageFailed", error.clone());
    }
    if let Some((old, new)) = old.embedding.as_ref().zip(new.embedding.as_ref()) {
        if new.servers > old.servers && new.specified_servers == old.specified_servers {
            add(
                false,
                "ServerAdded",
                format!("Memory is short, so there will be {} servers", new.servers),
            );
        }
        if let (None, Some(error)) = (&old.error, &new.error) {
            add(true, "MoveRefused", error.clone());
        }
    }
    let is_new = new.last_failure != old.last_failure || new.restarts > old.restarts;
    if let Some(failure) = new.last_failure.as_ref().filter(|_| is_new) {
        add(true, "WorkerFailed", failure.to_string());
    }
    if new.recoveries > old.recoveries && !new.phase.is_final() {
        add(
            false,
            "Recovered",
            format!("Going on from step {} on {} pods", new.step, new.ready_workers),
        );
    }
    let is_planned = new.recoveries == old.recoveries && new.last_failure == old.last_failure;
    if new.ready_workers != old.ready_workers
        && old.step > 0
        && is_planned
        && old.ready_workers.min(new.ready_workers) > 0
        && (old.phase, new.phase) == (Phase::Running, Phase::Running)
        && new.waiting_for.as_deref() != Some("Exit")
    {
        let note = format!(
            "From {} to {} pods at work, near step {}",
            old.ready_workers, new.ready_workers, new.step
        );
        add(false, "Resized", note);
    }
    if new.phase != old.phase && new.phase.is_final() {
        let failed = new.phase == Phase::Failed;
        add(failed, if failed { "Failed" } else { "Succeeded" }, new.message.clone());
    }
    events
}
