//! Every worker pod, by the UID of its job, reduced to what the planner needs.
//!
//! The operator's own writes show here at once, ahead of the watch. Otherwise a reconcile that came
//! too soon would create or delete the same pods again.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1 as k8s;
use kube::ResourceExt;
use kube::runtime::reflector::ObjectRef;
use kube::runtime::watcher::Event;
use shoal_crds::TrainingJob;
use shoal_plan::Pod;

/// A created pod that the watch has not shown by then was deleted while the watch was down.
const EXPECTED_WITHIN: Duration = Duration::from_secs(120);

type Index = HashMap<String, Owned>;

struct Owned {
    job: ObjectRef<TrainingJob>,
    pods: BTreeMap<String, Entry>,
}

struct Entry {
    pod: Pod,
    /// Set until the watch has shown it.
    expected_since: Option<Instant>,
}

#[derive(Default)]
pub struct Pods {
    index: Index,
    /// Filled while the watch lists afresh.
    listing: Index,
    pub listed: bool,
}

impl Pods {
    pub fn of(&self, uid: &str) -> Vec<Pod> {
        let entries = self.index.get(uid).into_iter().flat_map(|owned| owned.pods.values());
        entries.filter(|entry| !entry.is_overdue()).map(|entry| entry.pod.clone()).collect()
    }

    /// Notes a pod before it is created, so that the watch can only come later.
    pub fn expect(&mut self, uid: &str, job: ObjectRef<TrainingJob>, pod: Pod) {
        insert(&mut self.index, uid, job, Entry { pod, expected_since: Some(Instant::now()) });
    }

    /// Its creation failed.
    pub fn stop_expecting(&mut self, uid: &str, name: &str) {
        self.remove(uid, name, |entry| entry.expected_since.is_some());
    }

    pub fn change(&mut self, uid: &str, name: &str, change: impl FnOnce(&mut Pod)) {
        if let Some(entry) = self.index.get_mut(uid).and_then(|owned| owned.pods.get_mut(name)) {
            change(&mut entry.pod);
        }
    }

    /// Returns the jobs to reconcile.
    pub fn apply(&mut self, event: Event<k8s::Pod>) -> Vec<ObjectRef<TrainingJob>> {
        let (index, pod) = match &event {
            Event::Apply(pod) | Event::Delete(pod) => (&mut self.index, pod),
            Event::InitApply(pod) => (&mut self.listing, pod),
            Event::Init => {
                self.listing.clear();
                return Vec::new();
            }
            Event::InitDone => return self.finish_listing(),
        };
        let Some(((uid, job), mut seen)) = owner(pod).zip(Pod::observe(pod)) else {
            return Vec::new();
        };
        if let Event::Delete(_) = event {
            self.remove(&uid, &seen.name, |_| true);
            return vec![job];
        }
        let known = index.get(&uid).and_then(|owned| owned.pods.get(&seen.name));
        seen.deleting |= known.is_some_and(|entry| entry.pod.deleting);
        let is_news =
            matches!(event, Event::Apply(_)) && known.is_none_or(|entry| entry.pod != seen);
        insert(index, &uid, job.clone(), Entry { pod: seen, expected_since: None });
        is_news.then_some(job).into_iter().collect()
    }

    fn finish_listing(&mut self) -> Vec<ObjectRef<TrainingJob>> {
        let old = std::mem::replace(&mut self.index, std::mem::take(&mut self.listing));
        let jobs = old.values().chain(self.index.values()).map(|owned| owned.job.clone()).collect();
        for (uid, Owned { job, pods }) in old {
            for (name, entry) in pods {
                let listed =
                    self.index.get(&uid).is_some_and(|owned| owned.pods.contains_key(&name));
                if entry.expected_since.is_some() && !entry.is_overdue() && !listed {
                    insert(&mut self.index, &uid, job.clone(), entry);
                }
            }
        }
        self.listed = true;
        jobs
    }

    fn remove(&mut self, uid: &str, name: &str, condition: impl FnOnce(&Entry) -> bool) {
        let Some(Owned { pods, .. }) = self.index.get_mut(uid) else { return };
        if pods.get(name).is_some_and(condition) {
            pods.remove(name);
        }
        if pods.is_empty() {
            self.index.remove(uid);
        }
    }
}

impl Entry {
    fn is_overdue(&self) -> bool {
        self.expected_since.is_some_and(|since| since.elapsed() > EXPECTED_WITHIN)
    }
}

fn insert(index: &mut Index, uid: &str, job: ObjectRef<TrainingJob>, entry: Entry) {
    let owned = index.entry(uid.into()).or_insert_with(|| Owned { job, pods: BTreeMap::new() });
    owned.pods.insert(entry.pod.name.clone(), entry);
}

fn owner(pod: &k8s::Pod) -> Option<(String, ObjectRef<TrainingJob>)> {
    pod.owner_references().iter().find_map(|owner| {
        let job = ObjectRef::new(&owner.name).within(&pod.namespace()?);
        owner.api_version.starts_with("shoal.dev/").then(|| (owner.uid.clone(), job))
    })
}
