use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use k8s_openapi::jiff::{SignedDuration, Timestamp};
use shoal_control::{Action, PodFacts, Roster, Rule, View, Waiting};
use shoal_core::{Role, limits, torchrun};
use shoal_crds::{FailureAction, FailureRule, Phase, TrainingJob, TrainingJobStatus};

use crate::render::Image;
use crate::status::{self, Event};
use crate::{Group, Pod, PodState, Seat, clock, federation, kueue, names};

/// A pod that the cluster ends sooner than this keeps its place until then, so that a node which
/// rejects every pod is not flooded with them.
const SHORTEST_LIFE: SignedDuration = SignedDuration::from_secs(2);

pub struct Seen<'a> {
    pub pods: &'a [Pod],
    /// The error says why the control plane knows nothing yet, if anything is wrong.
    pub control: Result<View, Option<Waiting>>,
    /// The last attempt to create a pod was refused, and it is too soon for another.
    pub refusal: Option<Refusal>,
    /// Shoal's own, on a cluster.
    pub image: Option<&'a Image>,
    pub now: Timestamp,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Refusal {
    /// Such as "a pod".
    pub what: String,
    pub message: String,
    /// The template itself is wrong, so trying again cannot help.
    pub is_final: bool,
}

#[derive(Debug)]
pub struct Plan {
    pub create: Vec<NewPod>,
    pub delete: Vec<String>,
    /// Pods whose sidecars are to be stopped. The pods stay, for their logs.
    pub stop: Vec<String>,
    pub status: TrainingJobStatus,
    /// To publish once the status is written.
    pub events: Vec<Event>,
    /// When the job itself is to be deleted.
    pub end_of_life: Option<Timestamp>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct NewPod {
    pub name: String,
    pub seat: Seat,
    /// Nodes that have just lost pods. Kubernetes goes on scheduling to a dead node for a while.
    pub avoid: BTreeSet<String>,
    pub group: Option<Group>,
}

/// Whether any agent may still need the control plane.
pub fn needs_control(job: &TrainingJob, pods: &[Pod]) -> bool {
    !has_ended(job) || pods.iter().any(|pod| !pod.has_stopped() && !pod.role.is_client())
}

/// A mistake that the API server lets through.
pub fn template_mistake(job: &TrainingJob) -> Option<String> {
    let workers = &job.spec.workers;
    if workers.pods() * workers.processes() > limits::WORKERS {
        return Some(format!("its GPUs make more than {} processes in all", limits::WORKERS));
    }
    let conflict =
        torchrun::check(&workers.template.command(), workers.replicas(), workers.processes());
    conflict
        .err()
        .map(|conflict| format!("spec.workers.template.spec.containers[0].command: {conflict}"))
}

pub fn roster(job: &TrainingJob, pods: &[Pod], now: Timestamp) -> Roster {
    let (workers, policy) = (&job.spec.workers, &job.spec.failure_policy);
    let facts = |pod: &Pod| PodFacts {
        role: pod.role,
        index: pod.index,
        node: pod.node.clone().unwrap_or_default(),
        running: pod.state == PodState::Running,
        leaving: pod.deleting || pod.index >= count(job, pod.role),
        doubted: pod.doubted,
        crash: if let PodState::Crashed(crash) = &pod.state { Some(crash.clone()) } else { None },
    };
    let rule = |rule: &FailureRule| Rule {
        action: match rule.action {
            FailureAction::Fail => Action::Fail,
            FailureAction::Restart => Action::Restart,
            FailureAction::RestartForFree => Action::RestartForFree,
        },
        codes: rule.exit_codes.clone().unwrap_or_default(),
        reasons: rule.reasons.clone().unwrap_or_default(),
    };
    let present =
        pods.iter().filter(|pod| !matches!(pod.state, PodState::Ended(_)) && !pod.role.is_client());
    Roster {
        replicas: workers.replicas(),
        min_replicas: workers.min_replicas(),
        processes: workers.processes(),
        servers: job.servers(),
        copies: job.spec.embedding.as_ref().map_or(0, |it| it.copies.unsigned_abs()),
        settings: federation::settings(job),
        has_storage: job.spec.storage.is_some(),
        suspended: job.is_suspended(),
        expired: clock::has_expired(job, now),
        rules: policy.rules.iter().map(rule).collect(),
        backoff_seconds: (
            policy.backoff_seconds.unsigned_abs(),
            policy.max_backoff_seconds.unsigned_abs(),
        ),
        max_restarts: policy.max_restarts.unsigned_abs(),
        heartbeat_timeout: Duration::from_secs(
            policy.heartbeat_timeout_seconds.unsigned_abs().into(),
        ),
        restarts: job.status.as_ref().map_or(0, |status| status.restarts.unsigned_abs()),
        recoveries: job.status.as_ref().map_or(0, |status| status.recoveries.unsigned_abs()),
        lost_steps: job.status.as_ref().map_or(0, |status| status.lost_steps.unsigned_abs()),
        ended: has_ended(job) || job.metadata.deletion_timestamp.is_some(),
        pods: present.map(|pod| (pod.name.clone(), facts(pod))).collect(),
    }
}

pub fn plan(job: &TrainingJob, seen: &Seen<'_>) -> Plan {
    let (placed, surplus) = place(job, seen);
    let status = status::next(job, seen, &placed);
    let events = status::events(job.status.as_ref(), &status);
    let mut plan = Plan {
        create: Vec::new(),
        delete: Vec::new(),
        stop: Vec::new(),
        status,
        events,
        end_of_life: clock::end_of_life(job),
    };
    let names = |keep: &dyn Fn(&Pod) -> bool| {
        seen.pods
            .iter()
            .filter(|pod| !pod.deleting && keep(pod))
            .map(|pod| pod.name.clone())
            .collect()
    };
    if has_ended(job) {
        let has_failed = plan.status.phase == Phase::Failed;
        // The pods are kept for their logs, unless they cannot start. One that is merely pending
        // may have run already, since a short job can end before its kubelet reports.
        plan.delete = names(&|pod| match &pod.state {
            PodState::Pending(obstacle) => obstacle.is_some() || pod.node.is_none(),
            PodState::Running => pod.role.is_client() && has_failed,
            _ => false,
        });
        plan.stop = names(&|pod| pod.has_stopped() && pod.has_sidecars);
    } else if let Ok(view) = &seen.control
        && !plan.status.phase.is_final()
        && job.metadata.deletion_timestamp.is_none()
    {
        plan.delete = names(&|pod| surplus.contains(&pod.name));
        let (avoid, nonce) = (lost_nodes(seen), seen.now.to_string());
        plan.create = seats(job)
            .filter(|seat| {
                !job.is_suspended()
                    && !view.is_paused
                    && !placed.contains_key(seat)
                    && seen.refusal.is_none()
            })
            .map(|seat| NewPod {
                name: names::pod(job, seat, &nonce),
                seat,
                avoid: avoid.clone(),
                group: None,
            })
            .collect();
        if kueue::queue(job).is_some() {
            kueue::admit(job, seen.pods, &view.ledger.lost, &nonce, &mut plan);
        }
    }
    plan
}

/// All that the job is to have pods for, in the order in which those are made.
pub fn seats(job: &TrainingJob) -> impl Iterator<Item = Seat> {
    Role::ALL.into_iter().flat_map(|role| (0..count(job, role)).map(move |index| (role, index)))
}

fn count(job: &TrainingJob, role: Role) -> u32 {
    match role {
        Role::Worker => job.spec.workers.pods(),
        Role::Server => job.servers(),
        Role::Client | Role::Owner => job.clients(role),
    }
}

/// The pod that fills each seat, and the names of those that fill none.
fn place<'a>(
    job: &TrainingJob,
    seen: &Seen<'a>,
) -> (BTreeMap<Seat, &'a Pod>, BTreeSet<&'a String>) {
    let mut pods: Vec<_> = seen.pods.iter().collect();
    pods.sort_by_key(|pod| (pod.created, &pod.name));
    let (mut placed, mut surplus) = (BTreeMap::new(), BTreeSet::new());
    let lost = lost_nodes(seen);
    for pod in pods {
        // A crashed pod is retired only once the control plane has counted its failure.
        let retired = seen.control.as_ref().is_ok_and(|view| view.retired.contains(&pod.name));
        let ended = match pod.role.is_client() {
            true => federation::is_spent(job, pod, seen.now),
            false => {
                matches!(pod.state, PodState::Ended(_)) && seen.now >= pod.created + SHORTEST_LIFE
            }
        };
        // A server that is too many stays until its shards have gone, and is then retired.
        let is_extra = pod.role != Role::Server && pod.index >= count(job, pod.role);
        let unwanted = is_extra || placed.contains_key(&pod.seat());
        // It waits on a node that has since died, or for want of one that has since come back.
        let stranded = matches!(pod.state, PodState::Pending(_))
            && match &pod.node {
                Some(node) => lost.contains(node),
                None => {
                    !pod.avoids.is_subset(&lost)
                        && pod.state != PodState::Pending(None)
                        && pod.gate.is_none()
                }
            };
        if pod.deleting || retired || ended || unwanted || stranded {
            surplus.insert(&pod.name);
        } else {
            placed.insert(pod.seat(), pod);
        }
    }
    (placed, surplus)
}

/// The nodes of expelled pods. A live node soon removes such a pod, and is then trusted again.
fn lost_nodes(seen: &Seen<'_>) -> BTreeSet<String> {
    let is_lost =
        |pod: &&Pod| seen.control.as_ref().is_ok_and(|view| view.ledger.lost.contains(&pod.name));
    seen.pods.iter().filter(is_lost).filter_map(|pod| pod.node.clone()).collect()
}

fn has_ended(job: &TrainingJob) -> bool {
    job.status.as_ref().is_some_and(|status| status.phase.is_final())
}
