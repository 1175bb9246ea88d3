//! The watches, and what makes a job be reconciled: a change to it, to its pods, or to the control
//! plane's view of it.

use std::collections::{HashMap, HashSet};
use std::fmt::Debug;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use futures::{StreamExt, TryStreamExt};
use k8s_openapi::api::core::v1::Pod;
use kube::runtime::events::Recorder;
use kube::runtime::reflector::store::Writer;
use kube::runtime::reflector::{self, ObjectRef, Store};
use kube::runtime::watcher::Event;
use kube::runtime::{Controller, WatchStreamExt, controller, watcher};
use kube::{Api, Client, Resource, ResourceExt};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use shoal_control::{ControlPlane, StoreError};
use shoal_crds::{FLInstance, TrainingJob};
use shoal_federated::Issuer;
use shoal_plan::Refusal;
use shoal_plan::federation::PORT;
use shoal_plan::render::{MANAGED, Site};
use tokio::sync::{Notify, mpsc, watch};
use tokio_stream::wrappers::UnboundedReceiverStream;

use crate::etcd::Etcd;
use crate::metrics::Metrics;
use crate::pods::Pods;
use crate::reconcile;

const JOBS_AT_ONCE: u16 = 32;

pub fn recorder(client: &Client) -> Recorder {
    Recorder::new(client.clone(), "shoal-operator".into())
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
    /// The TrainingJobs, and the jobs that stand for FLInstances.
    stores: [Store<TrainingJob>; 2],
    pub pods: watch::Sender<Pods>,
    /// By job UID: why its last pod was refused, and when.
    pub refusals: Mutex<HashMap<String, (Refusal, Instant)>>,
    pub triggers: Triggers,
    /// Asks for the records of deleted and finished jobs to be removed.
    pub untidy: Notify,
    are_listed: [AtomicBool; 2],
}

impl Operator {
    /// The future runs the controller, for ever.
    pub fn start(
        client: Client,
        plane: Arc<ControlPlane>,
        etcd: Arc<Etcd>,
        site: Site,
        metrics: Metrics,
    ) -> (Arc<Self>, impl Future<Output = ()>) {
        let [(jobs, job_writer), (instances, instance_writer)] =
            [(); 2].map(|()| reflector::store());
        let [(first, for_jobs), (second, for_instances)] =
            [(); 2].map(|()| mpsc::unbounded_channel());
        let operator = Arc::new(Self {
            repeats: recorder(&client),
            pods: watch::Sender::default(),
            refusals: Mutex::default(),
            untidy: Notify::new(),
            are_listed: <_>::default(),
            client,
            plane,
            site,
            metrics,
            stores: [jobs, instances],
            triggers: Triggers([first, second]),
        });
        let own = operator.clone();
        (operator, async move {
            tokio::select! {
                () = own.control::<TrainingJob>(0, job_writer, for_jobs) => {}
                () = own.control::<FLInstance>(1, instance_writer, for_instances) => {}
                () = own.watch_pods() => {}
                () = own.tidy(&etcd) => {}
            }
        })
    }

    async fn control<K>(
        self: &Arc<Self>,
        store: usize,
        writer: Writer<TrainingJob>,
        triggered: mpsc::UnboundedReceiver<ObjectRef<TrainingJob>>,
    ) where
        K: Resource<DynamicType = ()>
            + Into<TrainingJob>
            + Clone
            + Debug
            + DeserializeOwned
            + Send
            + 'static,
    {
        let (watching, plane) = (self.clone(), self.plane.clone());
        let as_job = move |resource: K| {
            let mut job: TrainingJob = resource.into();
            job.managed_fields_mut().clear();
            let uid = job.uid().unwrap_or_default();
            if let Some(federation) = &mut job.spec.federation {
                let issuer = Issuer::derive(&uid, |uid| plane.job_key(uid));
                (federation.authority, federation.port) =
                    (issuer.authority.public().to_string(), PORT);
            }
            job
        };
        let changes = watcher(Api::<K>::all(self.client.clone()), watcher::Config::default())
            .default_backoff()
            .map_ok(move |event| match event {
                Event::Apply(it) => Event::Apply(as_job(it)),
                Event::Delete(it) => Event::Delete(as_job(it)),
                Event::InitApply(it) => Event::InitApply(as_job(it)),
                Event::Init => Event::Init,
                Event::InitDone => Event::InitDone,
            })
            .reflect(writer)
            .inspect_ok(move |event| {
                if matches!(event, Event::Delete(_) | Event::InitDone) {
                    watching.are_listed[store].store(true, Ordering::Relaxed);
                    watching.untidy.notify_one();
                }
            })
            .applied_objects();
        Controller::for_stream(changes, self.stores[store].clone())
            .with_config(controller::Config::default().concurrency(JOBS_AT_ONCE))
            .reconcile_on(UnboundedReceiverStream::new(triggered))
            .run(reconcile::reconcile, reconcile::retry, self.clone())
            .for_each(async |outcome| {
                if let Err(controller::Error::QueueError(error)) = outcome {
                    tracing::warn!(%error, kind = %K::kind(&()), "cannot watch");
                }
            })
            .await;
    }

    pub fn jobs(&self) -> Vec<Arc<TrainingJob>> {
        self.stores.iter().flat_map(Store::state).collect()
    }

    fn knows_all_jobs(&self) -> bool {
        self.are_listed.iter().all(|is_listed| is_listed.load(Ordering::Relaxed))
    }

    pub fn is_ready(&self) -> bool {
        self.knows_all_jobs() && self.pods.borrow().listed
    }

    async fn watch_pods(&self) {
        let ours = watcher::Config::default().labels(&format!("{}={}", MANAGED.0, MANAGED.1));
        let mut events =
            watcher(Api::<Pod>::all(self.client.clone()), ours).default_backoff().boxed();
        while let Some(event) = events.next().await {
            match event {
                Ok(event) => self.pods.send_modify(|pods| {
                    pods.apply(event).iter().for_each(|job| self.triggers.send(job));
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
            self.refusals.lock().remove(uid);
        }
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
