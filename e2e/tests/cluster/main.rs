//! Scenarios on a real cluster of two or more nodes. `docs/contributing.md` says how to run them.

mod alone;
mod control;
mod federated;
mod install;
mod jobs;
mod monitoring;
mod pytorch;
mod recovery;
mod scheduling;
mod storage;
mod tables;
mod tenancy;
mod watching;

use serde_json::{Value, json};
use shoal_e2e::cluster::{Job, Namespace};
use shoal_e2e::eventually;

/// A pod spec that runs `command` in Shoal's image.
fn running(command: &[&str]) -> Value {
    json!({"containers": [{"name": "main", "command": command}]})
}

/// A pod spec that the scheduler never looks at.
fn gated() -> Value {
    json!({"containers": [{"command": ["sh"]}], "schedulingGates": [{"name": "shoal.dev/never"}]})
}

/// Training that outlasts any test and logs each step, with its pods spread over the nodes.
fn endless(namespace: &Namespace, replicas: u32, min: u32) -> Job<'_> {
    endless_with(namespace, json!({"workers": {"replicas": replicas, "minReplicas": min}}))
}

fn endless_with(namespace: &Namespace, spec: Value) -> Job<'_> {
    let replicas = spec["workers"]["replicas"].as_u64().unwrap();
    let mut pod = running(&[
        "shoal",
        "workload",
        "classify",
        "--epochs=10000",
        "--pause-ms=40",
        "--log-steps",
    ]);
    pod["topologySpreadConstraints"] = json!([{
        "maxSkew": 1,
        "topologyKey": "kubernetes.io/hostname",
        "whenUnsatisfiable": "DoNotSchedule",
        "nodeTaintsPolicy": "Honor",
        "labelSelector": {"matchLabels": {"e2e": "worker"}},
    }]);
    let job = namespace.submit("train", spec, pod);
    job.await_training(replicas);
    job
}

/// Like [`endless`], with two workers that cache rows of tables on `servers`. It needs the claim.
fn recommending(namespace: &Namespace, servers: u32) -> Job<'_> {
    let spec = json!({"workers": {"replicas": 2}, "embedding": {"servers": servers}, "storage": {"claimName": "data"}});
    let command = "shoal workload recommend --epochs=10000 --pause-ms=20 --cache-rows=50";
    let job = namespace.submit("ratings", spec, running(&Vec::from_iter(command.split(' '))));
    job.await_training(2);
    job
}

/// An FLInstance with three clients of its own. It needs the claim.
fn federating(namespace: &Namespace, name: &str, mut spec: Value) {
    let pod = running(&["shoal", "workload", "fl-client", "--pause-ms=100"]);
    (spec["iterations"], spec["storage"]) = (10_000.into(), json!({"claimName": "data"}));
    spec["clients"] = json!({"replicas": 3, "template": {"spec": pod}});
    namespace.apply(&json!({"apiVersion": "shoal.dev/v1alpha1", "kind": "FLInstance", "metadata": {"name": name}, "spec": spec}));
}

/// The steps that a pod has begun, in order.
fn steps(job: &Job<'_>, pod: &str) -> Vec<u64> {
    let number = |line: &str| line.strip_prefix("step ")?.split(' ').next()?.parse().ok();
    job.log(pod).lines().filter_map(number).collect()
}

/// Like [`steps`], once there are a few.
fn await_steps(job: &Job<'_>, pod: &str) -> Vec<u64> {
    eventually("a few steps", || Some(steps(job, pod)).filter(|steps| steps.len() > 2))
}

/// How many steps a pod that has been there throughout has had to do again.
fn repeated(job: &Job<'_>, pod: &str) -> u64 {
    await_steps(job, pod).windows(2).map(|pair| (pair[0] + 1).saturating_sub(pair[1])).sum()
}
