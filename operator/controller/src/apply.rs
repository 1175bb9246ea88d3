//! A plan's writes to the API server.

use std::time::Instant;

use futures::future::{join_all, try_join_all};
use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::core::v1 as k8s;
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use k8s_openapi::jiff::Timestamp;
use kube::api::{
    ApiResource, DeleteParams, DynamicObject, GroupVersionKind, Patch, PatchParams, PostParams,
    Preconditions,
};
use kube::core::{Request, TypeMeta};
use kube::runtime::events::{Event, EventType, Recorder};
use kube::runtime::reflector::ObjectRef;
use kube::{Api, Resource, ResourceExt};
use serde::Deserialize;
use serde_json::{Value, json};
use shoal_core::Role;
use shoal_crds::{FLInstance, Federation, TrainingJob, TrainingJobStatus};
use shoal_federated::Issuer;
use shoal_plan::{NewPod, Plan, Pod, Refusal, federation, guards, names, render, scheduling};

use crate::controller::{Operator, Scope, recorder};

/// A larger job then gives its turn to the others.
pub const PODS_A_TURN: usize = 128;
const REQUESTS_AT_ONCE: usize = 32;
/// The API server's limit on an event's note.
const NOTE_BYTES: usize = 1024;

#[derive(Debug, thiserror::Error)]
#[error("cannot {0}")]
pub struct Error(String);

impl From<Refusal> for Error {
    fn from(Refusal { what, message, .. }: Refusal) -> Self {
        Self(format!("write {what}: {message}"))
    }
}

pub struct Writer<'a> {
    pub job: &'a TrainingJob,
    pub uid: String,
    /// Of its pods.
    pub key: String,
    pub operator: &'a Operator,
    pub scope: &'a Scope,
}

impl Writer<'_> {
    /// A refusal is kept for the next plan, which shows it in the status.
    pub async fn create(&self, pods: &[NewPod]) {
        if pods.is_empty() {
            return;
        }
        let was_refused = self.operator.refusals.lock().remove(&self.uid).is_some();
        if let Err(refusal) = self.try_create(pods, was_refused).await {
            self.publish(&self.operator.repeats, true, "FailedCreate", refusal.message.clone())
                .await;
            self.operator.refusals.lock().insert(self.uid.clone(), (refusal, Instant::now()));
        }
    }

    /// Each role has its try, since a quota that refuses one may have room for the next.
    async fn try_create(&self, pods: &[NewPod], was_refused: bool) -> Result<(), Refusal> {
        let key = self.operator.plane.job_key(&self.uid);
        let (secret, key) = (names::secret(self.job, &key.public().to_string()), key.expose());
        tokio::try_join!(self.keep_jobs_secret(&secret, &key), self.furnish())?;
        let mut outcome = Ok(());
        for alike in pods.chunk_by(|one, next| one.seat.0 == next.seat.0) {
            outcome = outcome.and(self.create_alike(alike, &secret, was_refused).await);
        }
        outcome
    }

    /// One refusal ends it, though not the requests that are already under way. After one, a single
    /// pod asks for all, since a job may wait days for its quota.
    async fn create_alike(
        &self,
        pods: &[NewPod],
        secret: &str,
        was_refused: bool,
    ) -> Result<(), Refusal> {
        let (first, rest) = pods[..pods.len().min(PODS_A_TURN)].split_at(was_refused.into());
        for batch in first.chunks(1).chain(rest.chunks(REQUESTS_AT_ONCE)) {
            let created = join_all(batch.iter().map(|pod| self.create_pod(pod, secret)));
            created.await.into_iter().collect::<Result<(), _>>()?;
        }
        Ok(())
    }

    /// Makes or updates what must be there before any pod is.
    pub async fn furnish(&self) -> Result<(), Refusal> {
        let job = self.job;
        if job.spec.federation.is_some() {
            self.keep_jobs_secret(&names::authority(job), &json!(self.issuer()).to_string())
                .await?;
        }
        let objects =
            [guards::network_policy(job), scheduling::pod_group(job), federation::service(job)];
        try_join_all(objects.into_iter().flatten().map(|object| self.apply(object))).await.map(drop)
    }

    async fn apply(&self, object: Value) -> Result<(), Refusal> {
        let types = TypeMeta::deserialize(&object).expect("the planner gives each its type");
        let resource =
            ApiResource::from_gvk(&GroupVersionKind::try_from(&types).expect("and a valid one"));
        let name = object["metadata"]["name"].as_str().unwrap_or_default();
        let params = PatchParams::apply(crate::NAME).force().validation_strict();
        let outcome = self.untyped(&resource).patch(name, &params, &Patch::Apply(&object)).await;
        outcome.map(drop).map_err(|error| {
            let refusal = Refusal {
                is_final: false,
                ..refusal(&error, &format!("its {}", types.kind), name)
            };
            match error {
                kube::Error::Api(status) if status.code == 404 => Refusal {
                    message: format!(
                        "the cluster has no {}; is that scheduler installed?",
                        types.api_version
                    ),
                    ..refusal
                },
                _ => refusal,
            }
        })
    }

    async fn create_pod(&self, pod: &NewPod, secret: &str) -> Result<(), Refusal> {
        let Self { job, key, operator, scope, .. } = self;
        let mut secret = secret.to_owned();
        if let Some(it) = job.spec.federation.as_ref().filter(|_| pod.seat.0.is_client()) {
            let (name, is_masked) =
                (Federation::client_name(pod.seat), it.spec.secure_aggregation.enabled);
            let credentials = self.issuer().enroll_inside(
                &name,
                &federation::url(job),
                is_masked,
                it.neighbours(),
            );
            secret = names::secret(job, &format!("{} {name}", it.authority));
            self.keep_secret(&secret, &credentials.expose()).await?;
        }
        let expected =
            Pod::new(pod.name.clone(), pod.seat, Timestamp::now()).within(pod.group.clone());
        scope.pods.send_modify(|pods| pods.expect(key, ObjectRef::from_obj(*job), expected));
        let object = render::pod(job, pod, &operator.site, &secret);
        self.post::<k8s::Pod>(&object, "").await.map(drop).map_err(|error| {
            scope.pods.send_modify(|pods| pods.stop_expecting(key, &pod.name));
            refusal(&error, "a pod", &pod.name)
        })
    }

    /// For a Secret that is made before any pod. A full quota refuses it even when it exists.
    async fn keep_jobs_secret(&self, name: &str, text: &str) -> Result<(), Refusal> {
        let has_had_pods = || {
            self.job.status.as_ref().is_some_and(|status| status.start_time.is_some())
                || !self.scope.pods.borrow().of(&self.key).is_empty()
        };
        match self.keep_secret(name, text).await {
            Err(refusal) if refusal.message.contains("exceeded quota") && has_had_pods() => Ok(()),
            kept => kept,
        }
    }

    /// A dry run asks whether it exists. A real try would be charged to the quota even if it did.
    async fn keep_secret(&self, name: &str, text: &str) -> Result<(), Refusal> {
        let secret = render::secret(self.job, name, text);
        let refused = |error| Refusal { is_final: false, ..refusal(&error, "a Secret", name) };
        if self.post::<k8s::Secret>(&secret, "&dryRun=All").await.map_err(refused)? {
            self.post::<k8s::Secret>(&secret, "").await.map_err(refused)?;
        }
        Ok(())
    }

    fn issuer(&self) -> Issuer {
        Issuer::derive(&self.uid, |uid| self.operator.plane.job_key(uid))
    }

    /// Creates an untyped object with strict field validation, which kube offers only for patches.
    /// False if it exists, as it may when kube has sent the request again after a 504.
    async fn post<K: Resource<DynamicType = ()>>(
        &self,
        object: &Value,
        options: &str,
    ) -> kube::Result<bool> {
        let path = K::url_path(&(), self.job.namespace().as_deref());
        let request =
            Request::new(&path).create(&PostParams::default(), object.to_string().into_bytes());
        let mut request = request.map_err(kube::Error::BuildRequest)?;
        *request.uri_mut() =
            format!("{path}?fieldValidation=Strict{options}").parse().expect("a valid path");
        match self.operator.client.request_text(request).await {
            Err(kube::Error::Api(status)) if status.is_already_exists() => Ok(false),
            created => created.map(|_| true),
        }
    }

    pub async fn clear(&self, plan: &Plan) -> Result<(), Error> {
        let removals = plan.delete.iter().map(|name| (name.clone(), true));
        let work: Vec<_> =
            removals.chain(plan.stop.iter().map(|name| (name.clone(), false))).collect();
        stream::iter(work)
            .map(Ok)
            .try_for_each_concurrent(REQUESTS_AT_ONCE, |(name, delete)| {
                self.clear_pod(name, delete)
            })
            .await
    }

    async fn clear_pod(&self, name: String, delete: bool) -> Result<(), Error> {
        let pods = self.api::<k8s::Pod>();
        let outcome = if delete {
            pods.delete(&name, &DeleteParams::default()).await.map(drop)
        } else {
            // The one way to stop a pod's containers and keep their logs.
            let expire = Patch::Merge(json!({"spec": {"activeDeadlineSeconds": 1}}));
            pods.patch(&name, &PatchParams::default(), &expire).await.map(drop)
        };
        unless_stale(outcome, "remove a pod")?;
        let done = |pod: &mut Pod| (pod.deleting, pod.has_sidecars) = (delete, false);
        self.scope.pods.send_modify(|pods| pods.change(&self.key, &name, done));
        Ok(())
    }

    /// Only as it was seen: its time to live may have been raised since.
    pub async fn delete_job(&self) -> Result<(), Error> {
        let seen =
            Preconditions { uid: self.job.uid(), resource_version: self.job.resource_version() };
        let resource = match self.job.spec.federation {
            Some(_) => ApiResource::erase::<FLInstance>(&()),
            None => ApiResource::erase::<TrainingJob>(&()),
        };
        let deleted = self
            .untyped(&resource)
            .delete(&self.job.name_any(), &DeleteParams::background().preconditions(seen))
            .await;
        unless_stale(deleted, "delete the job").map(drop)
    }

    /// The status says which budgets there are, so they are written first.
    async fn write_budgets(&self, status: &TrainingJobStatus) -> Result<(), Error> {
        let (old, new) =
            (self.job.status.as_ref().map(|it| &it.disruption_budgets), &status.disruption_budgets);
        let is_unsure = self.operator.unsure.lock().contains(&self.uid);
        for role in [Role::Worker, Role::Server].map(Role::name) {
            if old.and_then(|old| old.get(role)) == new.get(role) && !is_unsure {
                continue;
            }
            self.operator.unsure.lock().insert(self.uid.clone());
            if let Some(budget) = new.get(role) {
                self.apply(guards::disruption_budget(self.job, role, budget)).await?;
            } else {
                let name = guards::budget_name(self.job, role);
                let deleted =
                    self.api::<PodDisruptionBudget>().delete(&name, &DeleteParams::default()).await;
                unless_stale(deleted, "remove a disruption budget")?;
            }
        }
        Ok(())
    }

    pub async fn write_status(&self, Plan { mut status, events, .. }: Plan) -> Result<(), Error> {
        let guarded = self.write_budgets(&status).await;
        if guarded.is_err() {
            status.disruption_budgets.clear();
        }
        let job = TrainingJob { status: Some(status), ..self.job.clone() };
        let (name, params) = (job.name_any(), PostParams::default());
        let written = match job.instance() {
            _ if job.status == self.job.status => Ok(()),
            Some(instance) => {
                self.api::<FLInstance>().replace_status(&name, &params, &instance).await.map(drop)
            }
            None => self.api::<TrainingJob>().replace_status(&name, &params, &job).await.map(drop),
        };
        if !unless_stale(written, "write the status")? {
            return guarded;
        }
        for event in events {
            tracing::info!(job = %ObjectRef::from_obj(&job), reason = event.reason, "{}", event.note);
            // A recorder folds events with one reason into the first, and drops their notes.
            self.publish(
                &recorder(&self.operator.client),
                event.is_warning,
                event.reason,
                event.note,
            )
            .await;
        }
        guarded?;
        self.operator.unsure.lock().remove(&self.uid);
        Ok(())
    }

    pub async fn publish(
        &self,
        recorder: &Recorder,
        is_warning: bool,
        reason: &str,
        mut note: String,
    ) {
        note.truncate(note.floor_char_boundary(NOTE_BYTES));
        let event = Event {
            type_: if is_warning { EventType::Warning } else { EventType::Normal },
            reason: reason.into(),
            note: Some(note),
            action: "Reconcile".into(),
            secondary: None,
        };
        let about =
            k8s::ObjectReference { kind: Some(self.job.kind().into()), ..self.job.object_ref(&()) };
        if let Err(error) = recorder.publish(&event, &about).await {
            tracing::warn!(%error, reason, "cannot publish an event");
        }
    }

    fn api<K>(&self) -> Api<K>
    where
        K: Resource<Scope = k8s_openapi::NamespaceResourceScope, DynamicType = ()>,
    {
        Api::namespaced(self.operator.client.clone(), &self.job.namespace().unwrap_or_default())
    }

    fn untyped(&self, resource: &ApiResource) -> Api<DynamicObject> {
        Api::namespaced_with(
            self.operator.client.clone(),
            &self.job.namespace().unwrap_or_default(),
            resource,
        )
    }
}

/// The object's name is left out: it differs with every try, and the status would too.
fn refusal(error: &kube::Error, what: &str, name: &str) -> Refusal {
    let kube::Error::Api(status) = error else {
        return Refusal { what: what.into(), message: error.to_string(), is_final: false };
    };
    // Admission control answers with the same codes as validation, but may change its mind.
    let by_policy =
        ["admission webhook", "AdmissionPolicy"].iter().any(|word| status.message.contains(word));
    let mut message = status.message.replace(&format!(" \"{name}\""), "");
    message.truncate(message.floor_char_boundary(NOTE_BYTES));
    Refusal {
        what: what.into(),
        message,
        is_final: matches!(status.code, 400 | 413 | 422) && !by_policy,
    }
}

/// False if the cache was behind. The watch will bring what is missing.
fn unless_stale<T>(outcome: kube::Result<T>, step: &str) -> Result<bool, Error> {
    match outcome {
        Ok(_) => Ok(true),
        Err(kube::Error::Api(status)) if status.is_conflict() || status.is_not_found() => Ok(false),
        Err(error) => Err(Error(format!("{step}: {error}"))),
    }
}

#[cfg(test)]
mod tests;
