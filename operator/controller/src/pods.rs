//! Every worker pod, by its job's [`key`], reduced to what the planner needs.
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
    pub fn of(&self, key: &str) -> Vec<Pod> {
        let entries = self.index.get(key).into_iter().flat_map(|owned| owned.pods.values());
        entries.filter(|entry| !entry.is_overdue()).map(|entry| entry.pod.clone()).collect()
    }

    /// Notes a pod before it is created, so that the watch can only come later.
    pub fn expect(&mut self, key: &str, job: ObjectRef<TrainingJob>, pod: Pod) {
        insert(&mut self.index, key, job, Entry { pod, expected_since: Some(Instant::now()) });
    }

    /// Its creation failed.
    pub fn stop_expecting(&mut self, key: &str, name: &str) {
        self.remove(key, name, |entry| entry.expected_since.is_some());
    }

    pub fn change(&mut self, key: &str, name: &str, change: impl FnOnce(&mut Pod)) {
        if let Some(entry) = self.index.get_mut(key).and_then(|owned| owned.pods.get_mut(name)) {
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
        let Some(((key, job), mut seen)) = owner(pod).zip(Pod::observe(pod)) else {
            return Vec::new();
        };
        if let Event::Delete(_) = event {
            self.remove(&key, &seen.name, |_| true);
            return vec![job];
        }
        let known = index.get(&key).and_then(|owned| owned.pods.get(&seen.name));
        seen.deleting |= known.is_some_and(|entry| entry.pod.deleting);
        let is_news =
            matches!(event, Event::Apply(_)) && known.is_none_or(|entry| entry.pod != seen);
        insert(index, &key, job.clone(), Entry { pod: seen, expected_since: None });
        is_news.then_some(job).into_iter().collect()
    }

    fn finish_listing(&mut self) -> Vec<ObjectRef<TrainingJob>> {
        let old = std::mem::replace(&mut self.index, std::mem::take(&mut self.listing));
        let jobs = old.values().chain(self.index.values()).map(|owned| owned.job.clone()).collect();
        for (key, Owned { job, pods }) in old {
            for (name, entry) in pods {
                let listed =
                    self.index.get(&key).is_some_and(|owned| owned.pods.contains_key(&name));
                if entry.expected_since.is_some() && !entry.is_overdue() && !listed {
                    insert(&mut self.index, &key, job.clone(), entry);
                }
            }
        }
        self.listed = true;
        jobs
    }

    fn remove(&mut self, key: &str, name: &str, condition: impl FnOnce(&Entry) -> bool) {
        let Some(Owned { pods, .. }) = self.index.get_mut(key) else { return };
        if pods.get(name).is_some_and(condition) {
            pods.remove(name);
        }
        if pods.is_empty() {
            self.index.remove(key);
        }
    }
}

impl Entry {
    fn is_overdue(&self) -> bool {
        self.expected_since.is_some_and(|since| since.elapsed() > EXPECTED_WITHIN)
    }
}

fn insert(index: &mut Index, key: &str, job: ObjectRef<TrainingJob>, entry: Entry) {
    let owned = index.entry(key.into()).or_insert_with(|| Owned { job, pods: BTreeMap::new() });
    owned.pods.insert(entry.pod.name.clone(), entry);
}

/// Anyone can make a pod that names another namespace's job as its owner.
pub fn key(namespace: &str, uid: &str) -> String {
    format!("{namespace}/{uid}")
}

fn owner(pod: &k8s::Pod) -> Option<(String, ObjectRef<TrainingJob>)> {
    pod.owner_references().iter().find_map(|owner| {
        let namespace = pod.namespace()?;
        let job = ObjectRef::new(&owner.name).within(&namespace);
        owner.api_version.starts_with("shoal.dev/").then(|| (key(&namespace, &owner.uid), job))
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_pod_in_another_namespace_is_never_a_jobs() {
        let mut pods = Pods::default();
        for namespace in ["own", "other"] {
            let pod = json!({"spec": {"containers": []}, "metadata": {
                "name": namespace, "namespace": namespace, "creationTimestamp": "2027-01-01T00:00:00Z",
                "labels": {"shoal.dev/role": "worker", "shoal.dev/index": "0"},
                "ownerReferences": [{"apiVersion": "shoal.dev/v1alpha1", "kind": "TrainingJob", "name": "job", "uid": "u"}],
            }});
            pods.apply(Event::Apply(serde_json::from_value(pod).unwrap()));
        }
        assert_eq!(
            Vec::from_iter(pods.of(&key("own", "u")).into_iter().map(|pod| pod.name)),
            ["own"]
        );
    }
}
