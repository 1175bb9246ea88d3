//! The objects that a plan's new pods become.

use std::collections::BTreeSet;
use std::time::Duration;

use kube::{Resource, ResourceExt};
use serde_json::{Map, Value, json};
use shoal_core::env::{self, ControlAddress, PodSettings, Sharing};
use shoal_crds::TrainingJob;

use crate::{NewPod, names};

/// Selects every pod that Shoal made.
pub const MANAGED: (&str, &str) = ("app.kubernetes.io/managed-by", "shoal");
const AGENT_IN_IMAGE: &str = "/usr/local/bin/shoal-agent";
const SCRATCH: &str = "/.shoal";
const KEY_FIELD: &str = "key";

/// What an installation of Shoal adds to every pod.
#[derive(Clone, Debug)]
pub struct Site {
    pub image: String,
    pub pull_policy: String,
    pub control: ControlAddress,
}

pub fn pod_settings(
    job: &TrainingJob,
    pod: &NewPod,
    control: &ControlAddress,
    sharing: Sharing,
    scratch: &str,
) -> PodSettings {
    let policy = &job.spec.failure_policy;
    let seconds = |count: i32| Duration::from_secs(count.unsigned_abs().into());
    PodSettings {
        job: job.name_any(),
        uid: job.uid().unwrap_or_default(),
        pod: pod.name.clone(),
        index: pod.index,
        processes: job.spec.workers.processes(),
        max_restarts: policy.max_restarts.unsigned_abs(),
        heartbeat_timeout: seconds(policy.heartbeat_timeout_seconds),
        hang_timeout: seconds(policy.hang_timeout_seconds),
        encrypt: job.spec.network.encryption,
        control: control.clone(),
        sharing,
        scratch: scratch.into(),
    }
}

pub fn secret(job: &TrainingJob, name: &str, key: &str) -> Value {
    let mut secret = json!({"apiVersion": "v1", "kind": "Secret", "immutable": true});
    secret["stringData"] = json!({KEY_FIELD: key});
    adopt(&mut secret, job, name);
    secret
}

/// The user's template, with the agent put in. Where a part of the template has the wrong shape it
/// is left as it is, for the API server to name.
pub fn pod(job: &TrainingJob, new: &NewPod, site: &Site, secret: &str) -> Value {
    let template = &job.spec.workers.template;
    let mut pod = template.0.clone();
    set(&mut pod, &["apiVersion"], "v1");
    set(&mut pod, &["kind"], "Pod");
    adopt(&mut pod, job, &new.name);
    set(&mut pod, &["metadata", "labels", names::INDEX_LABEL], new.index.to_string());

    let mut main = template.main().clone();
    let own_image = template.image().is_none_or(|image| image == site.image);
    let in_own_image = json!({
        "image": site.image,
        "imagePullPolicy": site.pull_policy,
        "securityContext": {
            "allowPrivilegeEscalation": false,
            "capabilities": {"drop": ["ALL"]},
            "runAsNonRoot": template.0["spec"]["securityContext"]["runAsUser"] != 0,
            "seccompProfile": {"type": "RuntimeDefault"},
        },
    });
    let scratch = json!({"name": "shoal", "mountPath": SCRATCH});
    let agent = if own_image { AGENT_IN_IMAGE.into() } else { format!("{SCRATCH}/shoal-agent") };
    if own_image {
        set(&mut main, &["image"], &*site.image);
        default(&mut main, &["imagePullPolicy"], in_own_image["imagePullPolicy"].clone());
        default(&mut main, &["securityContext"], in_own_image["securityContext"].clone());
    } else {
        let mut installer = in_own_image;
        installer["name"] = "shoal-agent".into();
        installer["command"] = json!([AGENT_IN_IMAGE, "install", agent]);
        installer["volumeMounts"] = json!([scratch]);
        installer["resources"] = installer_resources(&main["resources"]);
        prepend(&mut pod, &["spec", "initContainers"], [installer]);
    }
    set(&mut main, &["command"], json!([agent, "--"]));
    set(&mut main, &["args"], template.command());
    default(&mut main, &["name"], "main");
    default(&mut main, &["terminationMessagePolicy"], "FallbackToLogsOnError");
    prepend(&mut main, &["env"], agent_env(job, new, site, secret));
    prepend(&mut main, &["volumeMounts"], [scratch]);
    prepend(&mut pod, &["spec", "volumes"], [json!({"name": "shoal", "emptyDir": {}})]);
    // A container's own /dev/shm holds 64 MiB, which PyTorch's data loaders soon fill.
    let mounts = main["volumeMounts"].as_array().into_iter().flatten();
    let mut paths = mounts.filter_map(|mount| mount["mountPath"].as_str());
    if !paths.any(|path| path.trim_end_matches('/') == "/dev/shm") {
        prepend(
            &mut main,
            &["volumeMounts"],
            [json!({"name": "shoal-shm", "mountPath": "/dev/shm"})],
        );
        let volume = json!({"name": "shoal-shm", "emptyDir": {"medium": "Memory"}});
        prepend(&mut pod, &["spec", "volumes"], [volume]);
    }
    default(
        &mut pod,
        &["metadata", "annotations", "kubectl.kubernetes.io/default-container"],
        main["name"].clone(),
    );
    if let Some(first) = pod.pointer_mut("/spec/containers/0") {
        *first = main;
    }

    // The agent restarts processes, and the controller replaces pods.
    set(&mut pod, &["spec", "restartPolicy"], "Never");
    default(&mut pod, &["spec", "enableServiceLinks"], false);
    if template.0["spec"]["serviceAccountName"].is_null() {
        default(&mut pod, &["spec", "automountServiceAccountToken"], false);
    }
    if !new.avoid.is_empty() {
        keep_off(&mut pod, &new.avoid);
    }
    pod
}

/// A preference would not do: spreading and free resources both favour the node that just died.
fn keep_off(pod: &mut Value, nodes: &BTreeSet<String>) {
    let listed: Vec<_> = nodes.iter().map(String::as_str).collect();
    set(pod, &["metadata", "annotations", names::AVOIDS], listed.join(","));
    let required = "requiredDuringSchedulingIgnoredDuringExecution";
    let path = ["spec", "affinity", "nodeAffinity", required, "nodeSelectorTerms"];
    default(pod, &path, json!([{}]));
    // A node may match any one term, and a field requirement takes a single value.
    let not_on = |node| json!({"key": "metadata.name", "operator": "NotIn", "values": [node]});
    for term in entry(pod, &path).and_then(Value::as_array_mut).into_iter().flatten() {
        prepend(term, &["matchFields"], nodes.iter().map(not_on));
    }
}

/// Where the program has limits, the installer has the same. That adds nothing to what the pod asks
/// for, and keeps its quality of service. A low CPU limit would throttle the container's start.
fn installer_resources(main: &Value) -> Value {
    let mut resources = json!({"requests": {}, "limits": {}});
    for (name, request, limit) in [("cpu", "10m", "1"), ("memory", "16Mi", "128Mi")] {
        let (request, limit) = match (&main["requests"][name], &main["limits"][name]) {
            (_, Value::Null) => (request.into(), limit.into()),
            (Value::Null, limit) => (limit.clone(), limit.clone()),
            (request, limit) => (request.clone(), limit.clone()),
        };
        (resources["requests"][name], resources["limits"][name]) = (request, limit);
    }
    resources
}

/// These come first, so that the user's variables can refer to them.
fn agent_env(job: &TrainingJob, pod: &NewPod, site: &Site, secret: &str) -> Vec<Value> {
    let settings = pod_settings(job, pod, &site.control, Sharing::Pod, SCRATCH).to_env();
    let plain = settings.into_iter().map(|(name, value)| json!({"name": name, "value": value}));
    let referred = [
        json!({"name": env::POD_IP, "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}),
        json!({"name": env::KEY, "valueFrom": {"secretKeyRef": {"name": secret, "key": KEY_FIELD}}}),
    ];
    plain.chain(referred).collect()
}

/// Names an object, labels it and makes the job its owner.
fn adopt(object: &mut Value, job: &TrainingJob, name: &str) {
    set(object, &["metadata", "name"], name);
    set(object, &["metadata", "namespace"], job.namespace());
    set(object, &["metadata", "ownerReferences"], json!([job.controller_owner_ref(&())]));
    set(object, &["metadata", "labels", names::JOB_LABEL], names::job_label(job));
    set(object, &["metadata", "labels", MANAGED.0], MANAGED.1);
}

/// The value at `path`, which is made null if absent. Nothing if the way leads through a non-object.
fn entry<'a>(root: &'a mut Value, path: &[&str]) -> Option<&'a mut Value> {
    path.iter().try_fold(root, |value, &key| {
        if value.is_null() {
            *value = Map::new().into();
        }
        Some(value.as_object_mut()?.entry(key).or_insert(Value::Null))
    })
}

fn set(root: &mut Value, path: &[&str], value: impl Into<Value>) {
    if let Some(entry) = entry(root, path) {
        *entry = value.into();
    }
}

fn default(root: &mut Value, path: &[&str], value: impl Into<Value>) {
    if let Some(entry) = entry(root, path).filter(|entry| entry.is_null()) {
        *entry = value.into();
    }
}

fn prepend(root: &mut Value, path: &[&str], items: impl IntoIterator<Item = Value>) {
    default(root, path, json!([]));
    if let Some(Value::Array(list)) = entry(root, path) {
        list.splice(..0, items);
    }
}
