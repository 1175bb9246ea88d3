//! All the jobs of one control plane, found by UID or by key.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use shoal_transport::{Key, PublicKey};
use tokio::task::AbortHandle;

use crate::{Job, Roster, Store};

pub struct ControlPlane {
    root: Key,
    store: Arc<dyn Store>,
    jobs: Mutex<Jobs>,
}

#[derive(Default)]
struct Jobs {
    by_uid: HashMap<String, (Arc<Job>, PublicKey, AbortHandle)>,
    by_key: HashMap<PublicKey, Arc<Job>>,
}

impl ControlPlane {
    /// Every other key is derived from `root`.
    pub fn new(root: Key, store: Arc<dyn Store>) -> Arc<Self> {
        Arc::new(Self { root, store, jobs: Mutex::default() })
    }

    /// What agents know this control plane by.
    pub fn public_key(&self) -> PublicKey {
        self.own_key().public()
    }

    /// What a job's pods prove themselves with, to the control plane and to each other.
    pub fn job_key(&self, uid: &str) -> Key {
        self.root.derive(&format!("job {uid}"))
    }

    pub(crate) fn own_key(&self) -> Key {
        self.root.derive("control plane")
    }

    /// Starts serving a job, or updates its roster. `changed` is kept from the first call, and is
    /// called whenever the job's view changes in more than progress.
    pub fn attend(
        &self,
        uid: &str,
        roster: Roster,
        changed: impl Fn() + Send + Sync + 'static,
    ) -> Arc<Job> {
        let mut jobs = self.jobs.lock();
        if let Some((job, ..)) = jobs.by_uid.get(uid) {
            job.set_roster(roster);
            return job.clone();
        }
        let (job, key) = (Arc::new(Job::new(uid.into(), roster)), self.job_key(uid).public());
        let (driven, store) = (job.clone(), self.store.clone());
        let driver = tokio::spawn(async move { driven.drive(&*store, &changed).await });
        jobs.by_uid.insert(uid.into(), (job.clone(), key, driver.abort_handle()));
        jobs.by_key.insert(key, job.clone());
        job
    }

    /// Stops serving a job and closes its agents' streams. Its record stays. True if it was served.
    pub fn forget(&self, uid: &str) -> bool {
        let mut jobs = self.jobs.lock();
        let Some((job, key, driver)) = jobs.by_uid.remove(uid) else { return false };
        jobs.by_key.remove(&key);
        driver.abort();
        job.orders.send_replace(None);
        true
    }

    pub fn job(&self, uid: &str) -> Option<Arc<Job>> {
        self.jobs.lock().by_uid.get(uid).map(|(job, ..)| job.clone())
    }

    pub fn uids(&self) -> Vec<String> {
        self.jobs.lock().by_uid.keys().cloned().collect()
    }

    pub(crate) fn job_with_key(&self, key: &PublicKey) -> Option<Arc<Job>> {
        self.jobs.lock().by_key.get(key).cloned()
    }
}
