//! What an FLInstance has beside its servers: their settings, their Service, and its clients.

use std::collections::BTreeMap;

use k8s_openapi::jiff::{SignedDuration, Timestamp};
use kube::ResourceExt;
use serde_json::{Value, json};
use shoal_core::Role;
use shoal_crds::{Federation, PodTemplate, ServiceType, TrainingJob, TrainingJobStatus};

use crate::edit::{default, prepend, set};
use crate::{Pod, PodState, Seat, names, render};

/// The servers' in their pods.
pub const PORT: u16 = 8443;
/// How old a client's pod that has crashed must be to be replaced: before the first iteration, and after.
const SHORTEST_LIVES: [SignedDuration; 2] =
    [SignedDuration::from_secs(30), SignedDuration::from_secs(2)];

/// What the servers hear.
pub fn settings(job: &TrainingJob) -> String {
    let Some(Federation { spec, authority, port }) = job.spec.federation.as_deref() else {
        return String::new();
    };
    let seats = |role| (0..job.clients(role)).map(move |index| (role, index));
    let mut settings = json!(spec);
    settings["cohort"]["minUpdates"] = spec.cohort.min_updates().into();
    settings["inside"] =
        seats(Role::Client).chain(seats(Role::Owner)).map(Federation::client_name).collect();
    (settings["authority"], settings["port"], settings["suspend"]) =
        (json!(authority), json!(port), job.spec.suspend.into());
    for field in ["servers", "storage", "clients", "template", "expose", "ttlSecondsAfterFinished"]
    {
        settings[field].take();
    }
    settings.pointer_mut("/hybrid/template").map(Value::take);
    settings.to_string()
}

pub(crate) fn server_template(job: &TrainingJob, federation: &Federation) -> PodTemplate {
    let mut pod = job.spec.workers.template.0.clone();
    default(&mut pod, &["spec", "containers"], json!([{}]));
    pod.pointer_mut("/spec/containers/0")
        .into_iter()
        .for_each(|main| set(main, &["command"], json!(["shoal", "federate"])));
    // A server that is drained sees its iteration through.
    default(
        &mut pod,
        &["spec", "terminationGracePeriodSeconds"],
        federation.spec.cohort.update_window_seconds + 120,
    );
    PodTemplate(pod)
}

/// Lets the Service find a server's pod, once that has joined the others.
pub(crate) fn publish(job: &TrainingJob, main: &mut Value) {
    prepend(main, &["ports"], [json!({"name": "clients", "containerPort": PORT})]);
    default(main, &["readinessProbe"], json!({"tcpSocket": {"port": PORT}, "periodSeconds": 1}));
    // It makes a relative spec.model.uri a path on the volume.
    if job.spec.storage.as_ref().is_some_and(|storage| storage.claim_name.is_some()) {
        set(main, &["workingDir"], render::VOLUME);
    }
}

pub fn service(job: &TrainingJob) -> Option<Value> {
    let expose = job.spec.federation.as_ref()?.spec.expose.as_ref();
    let mut service = json!({"apiVersion": "v1", "kind": "Service", "spec": {
        "type": expose.map_or(ServiceType::ClusterIP, |expose| expose.kind),
        "selector": {names::UID_LABEL: job.uid(), names::ROLE_LABEL: Role::Worker.name()},
        "ports": [{"name": "clients", "port": 443, "targetPort": PORT, "protocol": "TCP"}],
    }});
    service["metadata"]["annotations"] =
        json!(expose.map(|it| it.annotations.clone()).unwrap_or_default());
    render::adopt(&mut service, job, &names::service(job));
    Some(service)
}

/// The Service's, within the cluster.
pub fn url(job: &TrainingJob) -> String {
    format!("https://{}.{}.svc", names::service(job), job.namespace().unwrap_or_default())
}

/// The first checkpoint is of the first model. News of the second comes sooner than that of the rounds.
fn has_iterated(status: Option<&TrainingJobStatus>) -> bool {
    status.and_then(|status| status.last_checkpoint.as_ref()).is_some_and(|last| last.step > 1)
}

/// Whether a client's pod is to go. One whose program has finished stays, and is not replaced.
pub(crate) fn is_spent(job: &TrainingJob, pod: &Pod, now: Timestamp) -> bool {
    let has_died = pod.has_stopped() && pod.state != PodState::Ended(None);
    job.spec.suspend
        || (has_died
            && now >= pod.created + SHORTEST_LIVES[usize::from(has_iterated(job.status.as_ref()))])
}

/// Words for a client that has crashed.
pub(crate) fn crash(pod: &Pod) -> Option<String> {
    let PodState::Crashed(crash) = &pod.state else { return None };
    let last = crash
        .log
        .last()
        .map(|line| format!(". Its last line: {}", line.trim()))
        .unwrap_or_default();
    pod.role.is_client().then(|| format!("Pod {} {}{last}", pod.name, crash.reason))
}

/// Clients that all crash before the first iteration have a mistake in their program.
pub(crate) fn hopeless(
    job: &TrainingJob,
    status: &TrainingJobStatus,
    placed: &BTreeMap<Seat, &Pod>,
) -> Option<String> {
    let count = job.clients(Role::Client) as usize;
    let crashes: Vec<_> = placed
        .values()
        .filter(|pod| pod.role == Role::Client)
        .filter_map(|pod| crash(pod))
        .collect();
    let first =
        crashes.first().filter(|_| crashes.len() == count && !has_iterated(Some(status)))?;
    Some(format!("Every client has failed. {first}"))
}
