//! Which replica leads. It holds a Lease, and its pod has the label that the operator's Service selects.
//!
//! A leader that cannot renew exits before its Lease runs out. If it is frozen and does not, its term
//! keeps it from writing to etcd.

use std::future::pending;
use std::time::{Duration, Instant};

use anyhow::ensure;
use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use k8s_openapi::jiff::{SignedDuration, Timestamp};
use kube::api::{ListParams, ObjectMeta, Patch, PatchParams, PostParams};
use kube::{Api, Client, ResourceExt};
use serde_json::json;
use tokio::time::{sleep, timeout};

const LABEL: &str = "shoal.dev/leader";
const LOOK_EVERY: Duration = Duration::from_millis(500);

pub struct Election {
    leases: Api<Lease>,
    pods: Api<Pod>,
    name: String,
    /// This replica's pod.
    own: String,
    duration: Duration,
}

impl Election {
    pub fn new(client: &Client, name: &str, own: &str, duration: Duration) -> Self {
        let (leases, pods) =
            (Api::default_namespaced(client.clone()), Api::default_namespaced(client.clone()));
        Self { leases, pods, name: name.into(), own: own.into(), duration }
    }

    /// Waits to lead, and returns the term. It is the time of the takeover, so that it still rises if
    /// the Lease is deleted.
    pub async fn win(&self) -> i64 {
        // Clocks differ, so a Lease has run out only once this replica has seen it stand still.
        let mut seen = (None, Instant::now());
        loop {
            match timeout(self.duration / 3, self.stand(&mut seen)).await {
                Ok(Ok(Some(term))) => return term,
                Ok(Ok(None)) => {}
                Ok(Err(kube::Error::Api(status))) if status.code == 409 => {}
                Ok(Err(error)) => tracing::warn!(%error, "cannot stand for election"),
                Err(_) => tracing::warn!("the API server did not answer in time"),
            }
            sleep(LOOK_EVERY).await;
        }
    }

    async fn stand(&self, seen: &mut (Option<String>, Instant)) -> kube::Result<Option<i64>> {
        let found = self.leases.get_opt(&self.name).await?;
        let version = found.as_ref().and_then(ResourceExt::resource_version);
        if version != seen.0 {
            *seen = (version.clone(), Instant::now());
        }
        let old = found.and_then(|lease| lease.spec).unwrap_or_default();
        let lasts =
            Duration::from_secs(old.lease_duration_seconds.unwrap_or(0).unsigned_abs().into());
        let is_anothers = old.holder_identity.is_some_and(|it| !it.is_empty() && it != self.own);
        if is_anothers && seen.1.elapsed() < lasts {
            return Ok(None);
        }
        let now = Timestamp::now();
        let term =
            old.acquire_time.map_or(now, |last| now.max(last.0 + SignedDuration::from_millis(1)));
        let lease = Lease {
            metadata: ObjectMeta {
                name: Some(self.name.clone()),
                resource_version: version,
                ..<_>::default()
            },
            spec: Some(LeaseSpec {
                holder_identity: Some(self.own.clone()),
                lease_duration_seconds: Some(self.duration.as_secs() as i32),
                lease_transitions: Some(old.lease_transitions.map_or(0, |count| count + 1)),
                acquire_time: Some(MicroTime(term)),
                renew_time: Some(MicroTime(now)),
                ..LeaseSpec::default()
            }),
        };
        match seen.0 {
            Some(_) => self.leases.replace(&self.name, &PostParams::default(), &lease).await?,
            None => self.leases.create(&PostParams::default(), &lease).await?,
        };
        Ok(Some(term.as_microsecond()))
    }

    /// Renews the Lease, and returns only once this replica must stop.
    pub async fn hold(&self) -> anyhow::Error {
        // A slow webhook on pods must not hold the renewals up.
        let label = async {
            let attempt = async || anyhow::Ok(timeout(self.duration, self.take_label()).await??);
            while let Err(error) = attempt().await {
                tracing::warn!(%error, "cannot label the leader");
                sleep(self.duration / 8).await;
            }
            pending().await
        };
        tokio::select! {
            error = self.renew() => error,
            never = label => never,
        }
    }

    async fn renew(&self) -> anyhow::Error {
        let mut renewed = Instant::now();
        loop {
            let began = Instant::now();
            let Some(left) = (self.duration * 2 / 3).checked_sub(renewed.elapsed()) else {
                return anyhow::anyhow!("could not renew the Lease in time");
            };
            let renew = self.edit(|spec| spec.renew_time = Some(MicroTime(Timestamp::now())));
            // A request to an API server that has died leaves time for one to another.
            match timeout(left.min(self.duration / 3), renew).await {
                Ok(Ok(())) => renewed = began,
                Ok(Err(error)) if error.is::<kube::Error>() => {
                    tracing::warn!(%error, "cannot renew the Lease")
                }
                Ok(Err(error)) => return error,
                Err(_) => tracing::warn!("the API server did not answer in time"),
            }
            let pause = (self.duration / 8).min(left);
            sleep(pause.saturating_sub(began.elapsed())).await;
        }
    }

    /// Lets the other replica lead at once.
    pub async fn resign(&self) {
        let _ = timeout(self.duration / 3, self.edit(|spec| spec.holder_identity = None)).await;
    }

    async fn edit(&self, change: impl FnOnce(&mut LeaseSpec)) -> anyhow::Result<()> {
        let mut lease = self.leases.get_opt(&self.name).await?.unwrap_or_default();
        let spec = lease.spec.get_or_insert_default();
        ensure!(
            spec.holder_identity.as_ref() == Some(&self.own),
            "this replica no longer holds the Lease"
        );
        change(spec);
        Ok(self.leases.replace(&self.name, &PostParams::default(), &lease).await.map(drop)?)
    }

    async fn take_label(&self) -> kube::Result<()> {
        let label = async |pod: &str, value: Option<&str>| {
            let patch = Patch::Merge(json!({"metadata": {"labels": {LABEL: value}}}));
            self.pods.patch(pod, &PatchParams::default(), &patch).await.map(drop)
        };
        label(&self.own, Some(&self.name)).await?;
        let labelled = ListParams::default().labels(&format!("{LABEL}={}", self.name));
        for other in self.pods.list_metadata(&labelled).await?.iter().map(ResourceExt::name_any) {
            if other != self.own {
                label(&other, None).await?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

    use axum::Router;
    use axum::routing::get;

    use super::*;

    /// The server never answers about pods, nor the renewals for which `is_lost` holds. After two
    /// others, it says that the Lease is another's.
    async fn why_it_stops(is_lost: fn(u32) -> bool) -> String {
        let lease = |holder| json!({"spec": {"holderIdentity": holder}}).to_string();
        let reads = Arc::new(AtomicU32::new(0));
        let read = move || async move {
            match reads.fetch_add(1, Relaxed) {
                number if is_lost(number) => pending().await,
                number => lease(if number < 3 { "own" } else { "other" }),
            }
        };
        let server = Router::new()
            .route("/apis/{*lease}", get(read).put(lease("own")))
            .fallback(pending::<()>);
        let election =
            Election::new(&Client::new(server, "system"), "lease", "own", Duration::from_secs(3));
        election.hold().await.to_string()
    }

    #[tokio::test]
    async fn a_leader_outlasts_a_lost_request_and_a_stuck_label_but_not_silence() {
        let (once, always) = tokio::join!(why_it_stops(|it| it == 0), why_it_stops(|_| true));
        assert_eq!(once, "this replica no longer holds the Lease");
        assert_eq!(always, "could not renew the Lease in time");
    }
}
