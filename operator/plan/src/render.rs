//! The objects that a plan's new pods become.

use std::collections::BTreeSet;
use std::time::Duration;

use kube::{Resource, ResourceExt};
use serde_json::{Value, json};
use shoal_core::Role;
use shoal_core::env::{
    self, Budget, ControlAddress, PodSettings, S3Settings, Sharing, StorageSettings,
};
use shoal_crds::TrainingJob;

use crate::edit::{default, entry, prepend, set};
use crate::{NewPod, federation, kueue, names, scheduling};

/// Selects every pod that Shoal made.
pub const MANAGED: (&str, &str) = ("app.kubernetes.io/managed-by", "shoal");
const AGENT_IN_IMAGE: &str = "/usr/local/bin/shoal-agent";
const SCRATCH: &str = "/.shoal";
/// Where a pod has the job's volume.
pub(crate) const VOLUME: &str = "/shoal-storage";
/// The user and group of Shoal's image.
const USER: u32 = 65532;
pub const KEY_FIELD: &str = "key";

/// What an installation of Shoal adds to every pod.
#[derive(Clone, Debug)]
pub struct Site {
    pub image: Image,
    pub pull_policy: String,
    pub control: ControlAddress,
}

/// Shoal's own.
#[derive(Clone, Debug)]
pub struct Image {
    pub name: String,
    pub pull_secrets: Vec<String>,
}

/// A pod's folders, as its processes see them.
pub struct Folders {
    pub scratch: String,
    /// The job's own, on its volume.
    pub on_volume: String,
    /// What a relative `resumeFrom` starts from.
    pub base: String,
}

impl Folders {
    pub fn in_cluster(job: &TrainingJob) -> Self {
        let on_volume = format!("{VOLUME}/{}", names::folder(job));
        Self { scratch: SCRATCH.into(), on_volume, base: VOLUME.into() }
    }
}

pub fn storage_settings(job: &TrainingJob, folders: &Folders) -> Option<StorageSettings> {
    let (storage, checkpoint) =
        (job.spec.storage.clone()?, job.spec.checkpoint.clone().unwrap_or_default());
    let in_bucket = |uri: String| format!("{}/{}", uri.trim_end_matches('/'), names::folder(job));
    let whole = |from: String| match from.starts_with('/') || from.contains("://") {
        true => from,
        false => format!("{}/{from}", folders.base),
    };
    Some(StorageSettings {
        uri: storage.uri.map_or_else(|| folders.on_volume.clone(), in_bucket),
        s3: S3Settings { endpoint: storage.endpoint, region: storage.region },
        every: Duration::from_secs(checkpoint.every_seconds.unsigned_abs().into()),
        keep: checkpoint.keep.unsigned_abs() as usize,
        resume_from: checkpoint.resume_from.map(whole),
        is_used: job.status.as_ref().is_some_and(|status| status.last_checkpoint.is_some()),
    })
}

pub fn pod_settings(
    job: &TrainingJob,
    pod: &NewPod,
    control: &ControlAddress,
    sharing: Sharing,
    folders: &Folders,
) -> PodSettings {
    let has_volume = job.spec.storage.as_ref().is_some_and(|storage| storage.claim_name.is_some());
    let policy = &job.spec.failure_policy;
    let seconds = |count: i32| Duration::from_secs(count.unsigned_abs().into());
    let (role, index) = pod.seat;
    let embedding = job.spec.embedding.as_ref().filter(|_| role == Role::Server);
    let budget = embedding.map(|it| Budget {
        memory_mib: it.memory_mib.map(i32::unsigned_abs),
        disk_mib: it.disk_mib.map(i32::unsigned_abs),
    });
    PodSettings {
        budget: budget.unwrap_or_default(),
        job: job.name_any(),
        uid: job.uid().unwrap_or_default(),
        pod: pod.name.clone(),
        role,
        index,
        processes: if role == Role::Server { 1 } else { job.spec.workers.processes() },
        max_restarts: policy.max_restarts.unsigned_abs(),
        heartbeat_timeout: seconds(policy.heartbeat_timeout_seconds),
        hang_timeout: seconds(policy.hang_timeout_seconds),
        encrypt: job.spec.network.encryption,
        control: control.clone(),
        sharing,
        scratch: folders.scratch.clone(),
        output_dir: format!(
            "{}/output",
            if has_volume { &folders.on_volume } else { &folders.scratch }
        ),
        storage: storage_settings(job, folders),
    }
}

/// A client has none of the job's settings, and no part in its storage.
pub fn client_env(
    job: &TrainingJob,
    pod: &NewPod,
    output_dir: &str,
) -> Vec<(&'static str, String)> {
    vec![
        ("SHOAL_JOB", job.name_any()),
        (env::POD, pod.name.clone()),
        (env::INDEX, pod.seat.1.to_string()),
        (env::CLIENTS, job.clients(Role::Client).to_string()),
        ("SHOAL_ROLE", pod.seat.0.name().into()),
        (env::OUTPUT_DIR, output_dir.into()),
        ("PYTHONUNBUFFERED", "1".into()),
    ]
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
    let (role, index) = new.seat;
    let template = &crate::template(job, role);
    let mut pod = template.0.clone();
    set(&mut pod, &["apiVersion"], "v1");
    set(&mut pod, &["kind"], "Pod");
    adopt(&mut pod, job, &new.name);
    set(&mut pod, &["metadata", "labels", names::INDEX_LABEL], index.to_string());
    set(&mut pod, &["metadata", "labels", names::ROLE_LABEL], role.name());
    set(&mut pod, &["metadata", "labels", names::POD_LABEL], &*new.name);
    set(&mut pod, &["metadata", "labels", names::UID_LABEL], job.uid());
    kueue::label(job, new, &mut pod);
    scheduling::enlist(job, role, &mut pod);
    keep_out_of_meshes(&mut pod);

    let mut main = template.main().clone();
    let own_image = template.image().is_none_or(|image| image == site.image.name);
    let in_own_image = json!({
        "image": site.image.name,
        "imagePullPolicy": site.pull_policy,
        "securityContext": restricted(job),
    });
    let scratch = json!({"name": "shoal", "mountPath": SCRATCH});
    let agent = if own_image { AGENT_IN_IMAGE.into() } else { format!("{SCRATCH}/shoal-agent") };
    if own_image {
        set(&mut main, &["image"], &*site.image.name);
        default(&mut main, &["imagePullPolicy"], in_own_image["imagePullPolicy"].clone());
        default(&mut main, &["securityContext"], in_own_image["securityContext"].clone());
    } else if !role.is_client() {
        let mut installer = in_own_image;
        installer["name"] = "shoal-agent".into();
        installer["command"] = json!([AGENT_IN_IMAGE, "install", agent]);
        installer["volumeMounts"] = json!([scratch]);
        installer["resources"] = installer_resources(&main["resources"]);
        prepend(&mut pod, &["spec", "initContainers"], [installer]);
    }
    if own_image || !role.is_client() {
        add_pull_secrets(&mut pod, &site.image);
    }
    if role.is_client() {
        default(&mut main, &["command"], json!(["shoal"]));
    } else {
        set(&mut main, &["command"], json!([agent, "--"]));
        set(&mut main, &["args"], template.command());
    }
    default(&mut main, &["name"], "main");
    default(&mut main, &["terminationMessagePolicy"], "FallbackToLogsOnError");
    prepend(&mut main, &["env"], agent_env(job, new, site, secret));
    prepend(&mut main, &["volumeMounts"], [scratch]);
    prepend(&mut pod, &["spec", "volumes"], [json!({"name": "shoal", "emptyDir": {}})]);
    if !role.is_client() {
        attach_storage(job, &mut pod, &mut main, own_image && role == Role::Worker);
    }
    if job.spec.federation.is_some() && role == Role::Worker {
        federation::publish(job, &mut main);
    }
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

/// A pod in Shoal's `image` that has the job's storage and only waits, for `shoal export` to run in.
pub fn visitor(job: &TrainingJob, image: &Image, name: &str) -> Value {
    let theirs = &job.spec.workers.template.0["spec"];
    let mut main = json!({
        "name": "main",
        "image": image.name,
        "command": ["sh", "-c", "read never"],
        "stdin": true,
        "securityContext": restricted(job),
        "resources": {},
        "volumeMounts": [{"name": "tmp", "mountPath": "/tmp"}],
    });
    // It reads a whole checkpoint, which fits wherever a worker does.
    for (kind, name) in
        ["requests", "limits"].into_iter().flat_map(|kind| [(kind, "cpu"), (kind, "memory")])
    {
        let amount = &job.spec.workers.template.main()["resources"][kind][name];
        if !amount.is_null() {
            set(&mut main, &["resources", kind, name], amount.clone());
        }
    }
    let mut pod = json!({"apiVersion": "v1", "kind": "Pod", "spec": {
        "restartPolicy": "Never",
        "activeDeadlineSeconds": 6 * 3600,
        "terminationGracePeriodSeconds": 1,
        "volumes": [{"name": "tmp", "emptyDir": {}}],
    }});
    for field in ["securityContext", "serviceAccountName", "imagePullSecrets", "tolerations"] {
        pod["spec"][field] = theirs[field].clone();
    }
    attach_storage(job, &mut pod, &mut main, false);
    pod["spec"]["containers"] = json!([main]);
    pod["metadata"] = json!({"name": name, "namespace": job.namespace()});
    add_pull_secrets(&mut pod, image);
    keep_out_of_meshes(&mut pod);
    pod
}

fn add_pull_secrets(pod: &mut Value, image: &Image) {
    for secret in image.pull_secrets.iter().map(|name| json!({"name": name})) {
        if !pod["spec"]["imagePullSecrets"].as_array().is_some_and(|all| all.contains(&secret)) {
            prepend(pod, &["spec", "imagePullSecrets"], [secret]);
        }
    }
}

/// A proxy would slow every collective, and its sidecar would never exit. The template's word stands.
fn keep_out_of_meshes(pod: &mut Value) {
    for (kind, name, value) in [
        ("labels", "sidecar.istio.io/inject", "false"),
        ("labels", "istio.io/dataplane-mode", "none"),
        ("labels", "kuma.io/sidecar-injection", "disabled"),
        ("annotations", "linkerd.io/inject", "disabled"),
        ("annotations", "consul.hashicorp.com/connect-inject", "false"),
    ] {
        if pod["metadata"]["annotations"][name].is_null() {
            default(pod, &["metadata", kind, name], value);
        }
    }
}

fn restricted(job: &TrainingJob) -> Value {
    json!({
        "allowPrivilegeEscalation": false,
        "capabilities": {"drop": ["ALL"]},
        "runAsNonRoot": job.spec.workers.template.0["spec"]["securityContext"]["runAsUser"] != 0,
        "seccompProfile": {"type": "RuntimeDefault"},
    })
}

/// With `take_over`, a new volume, which only root could write to, is given to Shoal's user.
fn attach_storage(job: &TrainingJob, pod: &mut Value, main: &mut Value, take_over: bool) {
    let Some(storage) = &job.spec.storage else { return };
    if let Some(secret) = &storage.secret_name {
        prepend(main, &["envFrom"], [json!({"secretRef": {"name": secret}})]);
    }
    let Some(claim) = &storage.claim_name else { return };
    // The kubelet cannot start a pod that names one claim in two volumes.
    let mut volumes = pod["spec"]["volumes"].as_array().into_iter().flatten();
    let theirs = volumes.find(|volume| volume["persistentVolumeClaim"]["claimName"] == **claim);
    let name =
        theirs.map(|volume| volume["name"].clone()).unwrap_or_else(|| "shoal-storage".into());
    if theirs.is_none() {
        let volume = json!({"name": name, "persistentVolumeClaim": {"claimName": claim}});
        prepend(pod, &["spec", "volumes"], [volume]);
    }
    prepend(main, &["volumeMounts"], [json!({"name": name, "mountPath": VOLUME})]);
    if take_over {
        default(pod, &["spec", "securityContext", "fsGroup"], USER);
        default(pod, &["spec", "securityContext", "fsGroupChangePolicy"], "OnRootMismatch");
    }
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
    let settings = pod_settings(job, pod, &site.control, Sharing::Pod, &Folders::in_cluster(job));
    // The kubelet would expand $(NAME) in a user's text.
    let is_client = pod.seat.0.is_client();
    let plain =
        if is_client { client_env(job, pod, SCRATCH) } else { settings.to_env() }.into_iter();
    let plain = plain.map(|(name, value)| json!({"name": name, "value": value.replace('$', "$$")}));
    let referred = [
        json!({"name": env::POD_IP, "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}),
        json!({"name": if is_client { env::CREDENTIALS } else { env::KEY }, "valueFrom": {"secretKeyRef": {"name": secret, "key": KEY_FIELD}}}),
    ];
    let keeps_place = pod.group.is_some() && pod.seat.0 == Role::Worker;
    plain
        .chain(referred)
        .chain(keeps_place.then(|| json!({"name": env::KEEPS_PLACE, "value": "1"})))
        .collect()
}

/// Names an object, labels it and makes the job its owner.
pub(crate) fn adopt(object: &mut Value, job: &TrainingJob, name: &str) {
    set(object, &["metadata", "name"], name);
    set(object, &["metadata", "namespace"], job.namespace());
    let mut owner = json!(job.controller_owner_ref(&()));
    owner["kind"] = job.kind().into();
    set(object, &["metadata", "ownerReferences"], json!([owner]));
    set(object, &["metadata", "labels", names::JOB_LABEL], names::job_label(job));
    set(object, &["metadata", "labels", MANAGED.0], MANAGED.1);
}
