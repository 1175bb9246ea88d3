//! The watches, and what makes a job be reconciled: a change to it, to its pods, or to the control
//! plane's view of it.

use std::collections::{HashMap, HashSet};
use std::future::ready;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use futures::{StreamExt, TryStreamExt};
use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::api::core::v1::Pod;
use kube::api::{Patch, PatchParams};
use kube::runtime::events::Recorder;
use kube::runtime::reflector::store::Writer;
use kube::runtime::reflector::{self, ObjectRef, Store};
use kube::runtime::watcher::Event;
use kube::runtime::{Controller, WatchStreamExt, controller, watcher};
use kube::{Api, Client, Resource, ResourceExt};
use parking_lot::Mutex;
use serde_json::json;
use shoal_control::{ControlPlane, StoreError};
use shoal_crds::{FLInstance, Guarded, JobKind, TrainingJob};
use shoal_federated::Issuer;
use shoal_plan::Refusal;
use shoal_plan::federation::PORT;
use shoal_plan::render::{MANAGED, Site};
use tokio::sync::{Notify, mpsc, watch};
use tokio::task::JoinSet;
use tokio_stream::wrappers::UnboundedReceiverStream;

use crate::etcd::Etcd;
use crate::metrics::Metrics;
use crate::pods::Pods;
use crate::reconcile;

const JOBS_AT_ONCE: u16 = 32;
/// A resource may have 1.5 MiB, and a page is read whole.
const PAGE: u32 = 100;

pub fn recorder(client: &Client) -> Recorder {
    Recorder::new(client.clone(), crate::NAME.into())
}

/// A name may be a TrainingJob's, an FLInstance's or both, so each controller hears of it.
#[derive(Clone)]
pub struct Triggers([mpsc::UnboundedSender<ObjectRef<TrainingJob>>; 2]);

impl Triggers {
    pub fn send(&self, job: &ObjectRef<TrainingJob>) {
        self.0.iter().for_each(|controller| drop(controller.send(job.clone())));
    }
}

pub struct Operator {
    pub client: Client,
    /// For events that recur with every retry.
    pub repeats: Recorder,
    pub plane: Arc<ControlPlane>,
    pub site: Site,
    pub metrics: Metrics,
    scopes: Vec<Scope>,
    /// By job UID: why its last try to make pods was refused, if it was, and when.
    pub refusals: Mutex<HashMap<String, (Refusal, Instant)>>,
    /// Jobs whose disruption budgets may not be those in their status.
    pub unsure: Mutex<HashSet<String>>,
    /// Asks for the records of deleted and finished jobs to be removed.
    pub untidy: Notify,
}

/// One namespace, or all.
pub struct Scope {
    namespace: Option<String>,
    /// The TrainingJobs, and the jobs that stand for FLInstances.
    stores: [Store<TrainingJob>; 2],
    are_listed: [AtomicBool; 2],
    pub pods: watch::Sender<Pods>,
    pub triggers: Triggers,
}

type Triggered = mpsc::UnboundedReceiver<ObjectRef<TrainingJob>>;

impl Operator {
    /// The tasks run the controller, for ever.
    pub fn start(
        client: Client,
        plane: Arc<ControlPlane>,
        etcd: Arc<Etcd>,
        (site, namespaces): (Site, &[String]),
        metrics: Metrics,
    ) -> (Arc<Self>, JoinSet<()>) {
        let scope = |namespace| {
            let [(jobs, job_writer), (instances, instance_writer)] =
                [(); 2].map(|()| reflector::store());
            let [(first, for_jobs), (second, for_instances)] =
                [(); 2].map(|()| mpsc::unbounded_channel());
            let (stores, triggers) = ([jobs, instances], Triggers([first, second]));
            let scope = Scope {
                namespace,
                stores,
                triggers,
                are_listed: <_>::default(),
                pods: <_>::default(),
            };
            (scope, ((job_writer, for_jobs), (instance_writer, for_instances)))
        };
        let all = namespaces.is_empty().then_some(None);
        let (scopes, ends): (_, Vec<_>) =
            namespaces.iter().cloned().map(Some).chain(all).map(scope).unzip();
        let operator = Arc::new(Self {
            repeats: recorder(&client),
            refusals: Mutex::default(),
            unsure: Mutex::default(),
            untidy: Notify::new(),
            client,
            plane,
            site,
            metrics,
            scopes,
        });
        let mut tasks = JoinSet::new();
        for (scope, (jobs, instances)) in ends.into_iter().enumerate() {
            tasks.spawn(operator.clone().control::<TrainingJob>(scope, 0, jobs));
            tasks.spawn(operator.clone().control::<FLInstance>(scope, 1, instances));
            tasks.spawn(operator.clone().watch_pods(scope));
        }
        let own = operator.clone();
        tasks.spawn(async move { own.tidy(&etcd).await });
        (operator, tasks)
    }

    pub fn scope_of(&self, job: &TrainingJob) -> &Scope {
        let own = self.scopes.iter().find(|scope| scope.namespace == job.metadata.namespace);
        own.unwrap_or(&self.scopes[0])
    }

    fn api<K: Resource<DynamicType = (), Scope = NamespaceResourceScope>>(
        &self,
        namespace: Option<&String>,
    ) -> Api<K> {
        let client = self.client.clone();
        match namespace {
            Some(namespace) => Api::namespaced(client, namespace),
            None => Api::all(client),
        }
    }

    async fn control<K: JobKind>(
        self: Arc<Self>,
        scope: usize,
        store: usize,
        (writer, triggered): (Writer<TrainingJob>, Triggered),
    ) {
        let (reading, watching) = (self.clone(), self.clone());
        let resources = self.api::<Guarded<K>>(self.scopes[scope].namespace.as_ref());
        let changes = watcher(resources, watcher::Config::default().page_size(PAGE))
            .default_backoff()
            .try_filter_map(move |event| {
                ready(Ok(match event {
                    Event::Apply(it) => reading.read(it).map(Event::Apply),
                    Event::InitApply(it) => {
                        // A job that a new list leaves out would count as deleted.
                        let known = reading.scopes[scope].stores[store]
                            .get(&ObjectRef::from_obj(&it.job))
                            .filter(|known| known.uid() == it.job.uid());
                        let last = || known.map(Arc::unwrap_or_clone);
                        reading.read(it).or_else(last).map(Event::InitApply)
                    }
                    Event::Delete(it) => Some(Event::Delete(it.job)),
                    Event::Init => Some(Event::Init),
                    Event::InitDone => Some(Event::InitDone),
                }))
            })
            .reflect(writer)
            .inspect_ok(move |event| {
                if matches!(event, Event::Delete(_) | Event::InitDone) {
                    watching.scopes[scope].are_listed[store].store(true, Ordering::Relaxed);
                    watching.untidy.notify_one();
                }
            })
            .applied_objects();
        Controller::for_stream(changes, self.scopes[scope].stores[store].clone())
            .with_config(controller::Config::default().concurrency(JOBS_AT_ONCE))
            .reconcile_on(UnboundedReceiverStream::new(triggered))
            .run(reconcile::reconcile, reconcile::retry, self.clone())
            .for_each(|outcome| {
                if let Err(controller::Error::QueueError(error)) = outcome {
                    tracing::warn!(%error, kind = %K::kind(&()), "cannot watch");
                }
                ready(())
            })
            .await;
    }

    /// A job that has become unreadable goes on as it last was.
    fn read<K: JobKind>(
        &self,
        Guarded { mut job, is_broken, .. }: Guarded<K>,
    ) -> Option<TrainingJob> {
        if is_broken {
            let resources = self.api::<Guarded<K>>(job.metadata.namespace.as_ref());
            let (name, message) = (job.name_any(), job.status?.message);
            tracing::warn!(name, namespace = job.metadata.namespace, "{message}");
            let patch = Patch::Merge(json!({"status": {"message": message}}));
            tokio::spawn(async move {
                resources.patch_status(&name, &PatchParams::default(), &patch).await
            });
            return None;
        }
        let uid = job.uid().unwrap_or_default();
        if let Some(federation) = &mut job.spec.federation {
            let issuer = Issuer::derive(&uid, |uid| self.plane.job_key(uid));
            (federation.authority, federation.port) = (issuer.authority.public().to_string(), PORT);
        }
        Some(job)
    }

    pub fn jobs(&self) -> Vec<Arc<TrainingJob>> {
        self.scopes.iter().flat_map(|scope| &scope.stores).flat_map(Store::state).collect()
    }

    fn knows_all_jobs(&self) -> bool {
        self.scopes
            .iter()
            .flat_map(|scope| &scope.are_listed)
            .all(|is_listed| is_listed.load(Ordering::Relaxed))
    }

    async fn watch_pods(self: Arc<Self>, scope: usize) {
        let Scope { namespace, pods, triggers, .. } = &self.scopes[scope];
        let ours = watcher::Config::default().labels(&format!("{}={}", MANAGED.0, MANAGED.1));
        let mut events =
            watcher(self.api::<Pod>(namespace.as_ref()), ours).default_backoff().boxed();
        while let Some(event) = events.next().await {
            match event {
                Ok(event) => pods.send_modify(|pods| {
                    pods.apply(event).iter().for_each(|job| triggers.send(job))
                }),
                Err(error) => tracing::warn!(%error, "cannot watch pods"),
            }
        }
    }

    /// No finalizer holds a job back, so a job can be deleted while the operator is away.
    async fn tidy(&self, etcd: &Etcd) {
        loop {
            self.untidy.notified().await;
            if !self.knows_all_jobs() {
                continue;
            }
            if let Err(error) = self.remove_leftovers(etcd).await {
                tracing::warn!(%error, "cannot remove old records yet");
                self.untidy.notify_one();
            }
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
    }

    async fn remove_leftovers(&self, etcd: &Etcd) -> Result<(), StoreError> {
        // Whatever is listed first belongs to a job that the cache knew of by then.
        let uids = |keep: fn(&TrainingJob) -> bool| -> HashSet<_> {
            self.jobs().iter().filter(|job| keep(job)).filter_map(|job| job.uid()).collect()
        };
        let (served, existing) = (self.plane.uids(), uids(|_| true));
        for uid in served.iter().filter(|uid| !existing.contains(*uid)) {
            self.plane.forget(uid);
            self.unsure.lock().remove(uid);
        }
        self.refusals.lock().retain(|uid, _| existing.contains(uid));
        let stored = etcd.uids().await?;
        let unfinished =
            uids(|job| job.status.as_ref().is_none_or(|status| !status.phase.is_final()));
        for uid in
            stored.iter().filter(|uid| !unfinished.contains(*uid) && self.plane.job(uid).is_none())
        {
            etcd.remove(uid).await?;
        }
        Ok(())
    }
}
