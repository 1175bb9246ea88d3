//! `shoal status --stacks`. Processes that are at the same place are shown once, the odd ones first.

use std::collections::BTreeMap;
use std::time::Duration;

use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::Pod;
use kube::{Api, ResourceExt};
use shoal_agent::stack::{self, SEPARATOR};
use shoal_crds::TrainingJob;
use shoal_plan::PodState;

use crate::site::{self, Site};

const PODS_AT_ONCE: usize = 32;
const PATIENCE: Duration = Duration::from_secs(20);

pub fn of(site: &Site, job: &TrainingJob) -> anyhow::Result<String> {
    let uid = job.uid().unwrap_or_default();
    let entries = if site.local {
        stack::of_job(&uid)
    } else {
        let has_agent = |pod: &Pod| {
            shoal_plan::Pod::observe(pod)
                .is_some_and(|it| it.state == PodState::Running && !it.role.is_client())
        };
        let running = stream::iter(site.pods(job)?.into_iter().filter(has_agent));
        site.on_cluster(async |pods| {
            running.map(|pod| ask(&pods, pod, &uid)).buffered(PODS_AT_ONCE).collect().await
        })?
    };
    let mut alike = BTreeMap::<_, Vec<_>>::new();
    for (who, stack) in entries.split(SEPARATOR).filter_map(|entry| entry.split_once('\n')) {
        alike.entry(stack).or_default().push(who);
    }
    if alike.is_empty() {
        return Ok("\nNo process of the job's is running\n".into());
    }
    let mut alike = Vec::from_iter(alike);
    alike.sort_by_key(|(_, who)| who.len());
    Ok(alike.iter().map(|(stack, who)| format!("\n== {}\n{stack}", who.join(", "))).collect())
}

/// A pod that does not answer is an entry too, since that may be the very cause.
async fn ask(pods: &Api<Pod>, pod: Pod, uid: &str) -> String {
    let agent = || pod.spec.as_ref()?.containers.first()?.command.as_ref()?.first().cloned();
    let (command, mut said) =
        (vec![agent().unwrap_or_default(), "stacks".into(), uid.into()], Vec::new());
    let why = match tokio::time::timeout(PATIENCE, site::exec(pods, &pod, command, &mut said)).await
    {
        Ok(Ok(_)) => return String::from_utf8_lossy(&said).into(),
        Ok(Err(error)) => format!("{error:#}"),
        Err(_) => "it did not answer".into(),
    };
    format!("{}\nCannot ask: {why}\n{SEPARATOR}", pod.name_any())
}
