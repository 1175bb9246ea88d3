//! One job: observe, plan, apply.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::core::v1 as k8s;
use k8s_openapi::jiff::Timestamp;
use kube::api::{DeleteParams, Patch, PatchParams, PostParams};
use kube::core::Request;
use kube::runtime::controller::Action;
use kube::runtime::events::{Event, EventType, Recorder};
use kube::runtime::reflector::ObjectRef;
use kube::{Api, Resource, ResourceExt};
use serde_json::{Value, json};
use shoal_crds::{FLInstance, Federation, Phase, TrainingJob};
use shoal_federated::Issuer;
use shoal_plan::{NewPod, PROGRESS_EVERY, Plan, Pod, Refusal, Seen, federation, names, render};

use crate::controller::{Operator, recorder};

const REQUESTS_AT_ONCE: usize = 32;
/// How long after a refusal or an error the next try comes.
const RETRY: Duration = Duration::from_secs(3);
/// The API server's limit on an event's note.
const NOTE_BYTES: usize = 1024;

#[derive(Debug, thiserror::Error)]
#[error("cannot {step}: {source}")]
pub struct Error {
    step: &'static str,
    source: Box<kube::Error>,
}

pub async fn reconcile(job: Arc<TrainingJob>, operator: Arc<Operator>) -> Result<Action, Error> {
    let _ = operator.pods.subscribe().wait_for(|pods| pods.listed).await;
    let started = Instant::now();
    let reconciler =
        Reconciler { uid: job.uid().unwrap_or_default(), job: &job, operator: &operator };
    let outcome = reconciler.run().await;
    if let Err(error) = &outcome {
        tracing::warn!(job = %ObjectRef::from_obj(&*job), %error, "reconciling failed");
        reconciler.publish(&operator.repeats, true, "ReconcileFailed", error.to_string()).await;
    }
    let result = if outcome.is_ok() { "ok" } else { "error" };
    operator
        .metrics
        .reconcile_seconds
        .with_label_values(&[result])
        .observe(started.elapsed().as_secs_f64());
    outcome
}

pub fn retry(_: Arc<TrainingJob>, _: &Error, _: Arc<Operator>) -> Action {
    Action::requeue(RETRY)
}

struct Reconciler<'a> {
    job: &'a TrainingJob,
    uid: String,
    operator: &'a Operator,
}

impl Reconciler<'_> {
    async fn run(&self) -> Result<Action, Error> {
        let mut plan = self.plan();
        let observed = self.job.status.as_ref().map(|status| status.observed_generation);
        let is_new = observed != self.job.metadata.generation || !plan.create.is_empty();
        if self.job.spec.federation.is_some() && is_new && !plan.status.phase.is_final() {
            self.open_to_clients()
                .await
                .map_err(failed_to("make the Service and the authority's Secret"))?;
        }
        if !(plan.create.is_empty() && plan.delete.is_empty() && plan.stop.is_empty()) {
            let ((), cleared) = tokio::join!(self.create(&plan.create), self.clear(&plan));
            cleared?;
            plan = self.plan();
        }
        let at_rest = plan.status.phase.is_final() || plan.status.phase == Phase::Suspended;
        self.write_status(plan).await?;
        Ok(if at_rest { Action::await_change() } else { Action::requeue(PROGRESS_EVERY) })
    }

    fn plan(&self) -> Plan {
        let Self { job, uid, operator } = self;
        let pods = operator.pods.borrow().of(uid);
        let control = if shoal_plan::needs_control(job, &pods) {
            let (triggers, reference) = (operator.triggers.clone(), ObjectRef::from_obj(*job));
            let changed = move || triggers.send(&reference);
            operator.plane.attend(uid, shoal_plan::roster(job, &pods), changed).view()
        } else {
            if operator.plane.forget(uid) {
                operator.untidy.notify_one();
            }
            Err(None)
        };
        let mut refusals = operator.refusals.lock();
        let refusal = refusals
            .get(uid)
            .filter(|(_, when)| when.elapsed() < RETRY)
            .map(|(why, _)| why.clone());
        if refusal.is_none() {
            refusals.remove(uid);
        }
        drop(refusals);
        shoal_plan::plan(
            job,
            &Seen {
                pods: &pods,
                control,
                refusal,
                image: Some(&operator.site.image),
                now: Timestamp::now(),
            },
        )
    }

    /// A refusal is kept for the next plan, which shows it in the status.
    async fn create(&self, pods: &[NewPod]) {
        if pods.is_empty() {
            return;
        }
        if let Err(refusal) = self.try_create(pods).await {
            self.publish(&self.operator.repeats, true, "FailedCreate", refusal.message.clone())
                .await;
            self.operator.refusals.lock().insert(self.uid.clone(), (refusal, Instant::now()));
        }
    }

    async fn try_create(&self, pods: &[NewPod]) -> Result<(), Refusal> {
        let key = self.operator.plane.job_key(&self.uid);
        let secret = self.keep_key(&key.public().to_string(), &key.expose()).await?;
        // One refusal ends the batch, though not the requests that are already under way.
        for batch in pods.chunks(REQUESTS_AT_ONCE) {
            let created =
                futures::future::join_all(batch.iter().map(|pod| self.create_pod(pod, &secret)));
            created.await.into_iter().collect::<Result<(), _>>()?;
        }
        Ok(())
    }

    async fn create_pod(&self, pod: &NewPod, secret: &str) -> Result<(), Refusal> {
        let Self { job, uid, operator } = self;
        let own = match job.spec.federation.as_ref().filter(|_| pod.seat.0.is_client()) {
            Some(it) => {
                let (name, is_masked) =
                    (Federation::client_name(pod.seat), it.spec.secure_aggregation.enabled);
                let credentials = self.issuer().enroll_inside(
                    &name,
                    &federation::url(job),
                    is_masked,
                    it.neighbours(),
                );
                Some(
                    self.keep_key(&format!("{} {name}", it.authority), &credentials.expose())
                        .await?,
                )
            }
            None => None,
        };
        let secret = own.as_deref().unwrap_or(secret);
        let expected = Pod::new(pod.name.clone(), pod.seat, Timestamp::now());
        operator.pods.send_modify(|pods| pods.expect(uid, ObjectRef::from_obj(*job), expected));
        self.post::<k8s::Pod>(&render::pod(job, pod, &operator.site, secret)).await.map_err(
            |error| {
                operator.pods.send_modify(|pods| pods.stop_expecting(uid, &pod.name));
                refusal(&error, &pod.name)
            },
        )
    }

    /// Returns the name of the Secret that has it, which follows from its `identity`.
    async fn keep_key(&self, identity: &str, key: &str) -> Result<String, Refusal> {
        let name = names::secret(self.job, identity);
        self.keep_secret(&name, key)
            .await
            .map_err(|error| Refusal { is_final: false, ..refusal(&error, &name) })?;
        Ok(name)
    }

    async fn keep_secret(&self, name: &str, text: &str) -> kube::Result<()> {
        match self.post::<k8s::Secret>(&render::secret(self.job, name, text)).await {
            Err(kube::Error::Api(status)) if status.is_already_exists() => Ok(()),
            created => created,
        }
    }

    fn issuer(&self) -> Issuer {
        Issuer::derive(&self.uid, |uid| self.operator.plane.job_key(uid))
    }

    async fn open_to_clients(&self) -> kube::Result<()> {
        self.keep_secret(&names::authority(self.job), &json!(self.issuer()).to_string()).await?;
        let (name, service) =
            (names::service(self.job), Patch::Apply(federation::service(self.job)));
        self.api::<k8s::Service>()
            .patch(&name, &PatchParams::apply("shoal-operator"), &service)
            .await
            .map(drop)
    }

    /// Creates an untyped object with strict field validation, which kube offers only for patches.
    async fn post<K: Resource<DynamicType = ()>>(&self, object: &Value) -> kube::Result<()> {
        let path = K::url_path(&(), self.job.namespace().as_deref());
        let request =
            Request::new(&path).create(&PostParams::default(), object.to_string().into_bytes());
        let mut request = request.map_err(kube::Error::BuildRequest)?;
        *request.uri_mut() =
            format!("{path}?fieldValidation=Strict").parse().expect("a valid path");
        self.operator.client.request_text(request).await.map(drop)
    }

    async fn clear(&self, plan: &Plan) -> Result<(), Error> {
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
        match outcome {
            Err(kube::Error::Api(status)) if status.is_not_found() => {}
            outcome => outcome.map_err(failed_to("remove a pod"))?,
        }
        let done = |pod: &mut Pod| (pod.deleting, pod.has_sidecars) = (delete, false);
        self.operator.pods.send_modify(|pods| pods.change(&self.uid, &name, done));
        Ok(())
    }

    async fn write_status(&self, Plan { status, events, .. }: Plan) -> Result<(), Error> {
        if self.job.status.as_ref() == Some(&status) {
            return Ok(());
        }
        let job = TrainingJob { status: Some(status), ..self.job.clone() };
        let (name, params) = (job.name_any(), PostParams::default());
        let written = match job.instance() {
            Some(instance) => {
                self.api::<FLInstance>().replace_status(&name, &params, &instance).await.map(drop)
            }
            None => self.api::<TrainingJob>().replace_status(&name, &params, &job).await.map(drop),
        };
        match written {
            // The cache is behind, and the watch will bring what is missing.
            Err(kube::Error::Api(status)) if status.is_conflict() || status.is_not_found() => {
                return Ok(());
            }
            written => written.map_err(failed_to("write the status"))?,
        };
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
        Ok(())
    }

    async fn publish(&self, recorder: &Recorder, is_warning: bool, reason: &str, mut note: String) {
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
}

/// The object's name is left out: it differs with every try, and the status would too.
fn refusal(error: &kube::Error, name: &str) -> Refusal {
    let kube::Error::Api(status) = error else {
        return Refusal { message: error.to_string(), is_final: false };
    };
    // Admission control answers with the same codes as validation, but may change its mind.
    let by_policy =
        ["admission webhook", "AdmissionPolicy"].iter().any(|word| status.message.contains(word));
    Refusal {
        message: status.message.replace(&format!(" \"{name}\""), ""),
        is_final: matches!(status.code, 400 | 422) && !by_policy,
    }
}

fn failed_to(step: &'static str) -> impl FnOnce(kube::Error) -> Error {
    move |source| Error { step, source: Box::new(source) }
}
