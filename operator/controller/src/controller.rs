//! The watches, and what makes a job be reconciled: a change to it, to its pods, or to the control
//! plane's view of it.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use futures::{StreamExt, TryStreamExt};
use k8s_openapi::api::core::v1::Pod;
use kube::runtime::events::Recorder;
use kube::runtime::reflector::{self, ObjectRef, Store};
use kube::runtime::{Controller, WatchStreamExt, controller, watcher};
use kube::{Api, Client, ResourceExt};
use parking_lot::Mutex;
use shoal_control::{ControlPlane, StoreError};
use shoal_crds::TrainingJob;
use shoal_plan::Refusal;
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

pub struct Operator {
    pub client: Client,
    /// For events that recur with every retry.
    pub repeats: Recorder,
    pub plane: Arc<ControlPlane>,
    pub site: Site,
    pub metrics: Metrics,
    pub jobs: Store<TrainingJob>,
    pub pods: watch::Sender<Pods>,
    /// By job UID: why its last pod was refused, and when.
    pub refusals: Mutex<HashMap<String, (Refusal, Instant)>>,
    pub triggers: mpsc::UnboundedSender<ObjectRef<TrainingJob>>,
    /// Asks for the records of deleted and finished jobs to be removed.
    pub untidy: Notify,
    jobs_listed: AtomicBool,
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
        let ((jobs, writer), (triggers, triggered)) =
            (reflector::store(), mpsc::unbounded_channel());
        let operator = Arc::new(Self {
            repeats: recorder(&client),
            pods: watch::Sender::default(),
            refusals: Mutex::default(),
            untidy: Notify::new(),
            jobs_listed: AtomicBool::new(false),
            client,
            plane,
            site,
            metrics,
            jobs,
            triggers,
        });
        let watching = operator.clone();
        let changes = watcher(Api::all(operator.client.clone()), watcher::Config::default())
            .default_backoff()
            .modify(|job: &mut TrainingJob| job.managed_fields_mut().clear())
            .reflect(writer)
            .inspect_ok(move |event| {
                if matches!(event, watcher::Event::Delete(_) | watcher::Event::InitDone) {
                    watching.jobs_listed.store(true, Ordering::Relaxed);
                    watching.untidy.notify_one();
                }
            })
            .applied_objects();
        let reconciling = Controller::for_stream(changes, operator.jobs.clone())
            .with_config(controller::Config::default().concurrency(JOBS_AT_ONCE))
            .reconcile_on(UnboundedReceiverStream::new(triggered))
            .run(reconcile::reconcile, reconcile::retry, operator.clone())
            .for_each(async |outcome| {
                if let Err(controller::Error::QueueError(error)) = outcome {
                    tracing::warn!(%error, "cannot watch TrainingJobs");
                }
            });
        let own = operator.clone();
        (operator, async move {
            tokio::select! { () = reconciling => {}, () = own.watch_pods() => {}, () = own.tidy(&etcd) => {} }
        })
    }

    pub fn is_ready(&self) -> bool {
        self.jobs_listed.load(Ordering::Relaxed) && self.pods.borrow().listed
    }

    async fn watch_pods(&self) {
        let ours = watcher::Config::default().labels(&format!("{}={}", MANAGED.0, MANAGED.1));
        let mut events =
            watcher(Api::<Pod>::all(self.client.clone()), ours).default_backoff().boxed();
        while let Some(event) = events.next().await {
            match event {
                Ok(event) => self.pods.send_modify(|pods| {
                    pods.apply(event).into_iter().for_each(|job| drop(self.triggers.send(job)));
                }),
                Err(error) => tracing::warn!(%error, "cannot watch pods"),
            }
        }
    }

    /// No finalizer holds a job back, so a job can be deleted while the operator is away.
    async fn tidy(&self, etcd: &Etcd) {
        loop {
            self.untidy.notified().await;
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
            self.jobs.state().iter().filter(|job| keep(job)).filter_map(|job| job.uid()).collect()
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
