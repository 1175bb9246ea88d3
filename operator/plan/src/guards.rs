//! What shields a job's pods: from other pods' connections, and from drains.

use std::collections::BTreeMap;

use kube::ResourceExt;
use serde_json::{Value, json};
use shoal_control::{View, Waiting};
use shoal_core::{Figure, Role};
use shoal_crds::{DisruptionBudget, TrainingJob};

use crate::{Pod, federation, names, render};

/// One holder of any few is enough, so a large job's budget names only so many.
const HOLDERS: usize = 4;

pub fn network_policy(job: &TrainingJob) -> Option<Value> {
    let roles = [Role::Worker, Role::Server].map(Role::name);
    let own = json!({
        "matchLabels": {names::UID_LABEL: job.uid()},
        "matchExpressions": [{"key": names::ROLE_LABEL, "operator": "In", "values": roles}],
    });
    let mut ingress = vec![json!({"from": [{"podSelector": own}]})];
    // Clients may be anywhere, and prove who they are.
    ingress.extend(
        job.spec
            .federation
            .as_ref()
            .map(|_| json!({"ports": [{"protocol": "TCP", "port": federation::PORT}]})),
    );
    let mut policy = json!({"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy"});
    policy["spec"] = json!({"podSelector": own, "policyTypes": ["Ingress"], "ingress": ingress});
    render::adopt(&mut policy, job, &names::own(job, ""));
    job.spec.network.policy.then_some(policy)
}

/// A budget names its pods, since a replacement is Ready long before it holds anything.
pub fn disruption_budget(job: &TrainingJob, role: &str, budget: &DisruptionBudget) -> Value {
    let named = json!({"key": names::POD_LABEL, "operator": "In", "values": budget.pods});
    let mut object = json!({"apiVersion": "policy/v1", "kind": "PodDisruptionBudget"});
    object["spec"] =
        json!({"minAvailable": budget.min_available, "selector": {"matchExpressions": [named]}});
    render::adopt(&mut object, job, &budget_name(job, role));
    object
}

pub fn budget_name(job: &TrainingJob, role: &str) -> String {
    names::own(job, &format!("-{role}s"))
}

pub(crate) fn budgets(
    job: &TrainingJob,
    pods: &[Pod],
    view: &View,
) -> BTreeMap<String, DisruptionBudget> {
    let is_saved = view.ledger.checkpoint.as_ref().is_some_and(|saved| saved.step == view.step);
    let is_resting = is_saved && matches!(view.waiting, Some(Waiting::Workers { .. }));
    if !job.spec.scheduling.disruption_budget || view.step == 0 || is_resting {
        return BTreeMap::new();
    }
    // A worker that is alone saves a checkpoint as it leaves.
    let saves_itself = job.spec.storage.is_some() && job.spec.workers.replicas == 1;
    let holders = view.holding.iter().take(HOLDERS).filter(|_| !saves_itself).cloned();
    let workers = DisruptionBudget { pods: holders.collect(), min_available: 1 };

    let (figures, wanted) = (&view.tables.figures, u64::from(job.servers()));
    let all = pods.iter().filter(|pod| pod.role == Role::Server && !pod.has_stopped());
    let is_settled = all.clone().all(|pod| !pod.deleting && view.connected.contains(&pod.name))
        && [all.clone().count() as u64, view.tables.servers.into(), figures[Figure::Servers]]
            == [wanted; 3]
        && figures[Figure::MovingShards] == 0
        && figures[Figure::Copies] > 1;
    let staying: Vec<_> = all.filter(|pod| !pod.deleting).map(|pod| pod.name.clone()).collect();
    let servers = DisruptionBudget {
        min_available: staying.len() as i32 - i32::from(is_settled),
        pods: staying,
    };
    let both = [(Role::Worker, workers), (Role::Server, servers)].into_iter();
    both.filter(|(_, budget)| !budget.pods.is_empty())
        .map(|(role, budget)| (role.name().into(), budget))
        .collect()
}
