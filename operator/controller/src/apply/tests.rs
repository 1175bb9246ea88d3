//! Making pods, on an API server that has a quota.

use std::sync::Arc;

use axum::Router;
use axum::http::{StatusCode, Uri};
use parking_lot::Mutex;
use shoal_control::{ControlPlane, FileStore};
use shoal_core::env::ControlAddress;
use shoal_plan::render::{Image, Site};
use shoal_transport::Key;

use super::*;
use crate::certificates::Source;
use crate::etcd::Etcd;
use crate::metrics::Metrics;

/// It has room for workers, and none for servers.
#[derive(Default)]
struct Cluster {
    most_secrets: u32,
    charged_secrets: u32,
    has_secret: bool,
    refused_servers: u32,
    workers: u32,
}

impl Cluster {
    /// As in Kubernetes, the quota has its say before the name is looked up.
    fn create(&mut self, uri: &Uri, object: &Value) -> (StatusCode, String) {
        let failure = |code: StatusCode, reason, message| {
            let status = json!({"status": "Failure", "code": code.as_u16(), "reason": reason, "message": message});
            (code, status.to_string())
        };
        let full = failure(StatusCode::FORBIDDEN, "Forbidden", "exceeded quota: few");
        let is_real = !uri.to_string().contains("dryRun=All");
        match object["kind"].as_str() {
            Some("Secret") if self.charged_secrets == self.most_secrets => return full,
            Some("Secret") => {
                self.charged_secrets += u32::from(is_real);
                if self.has_secret {
                    return failure(StatusCode::CONFLICT, "AlreadyExists", "it exists");
                }
                self.has_secret = is_real;
            }
            Some("Pod") if object["metadata"]["labels"][names::ROLE_LABEL] == "server" => {
                self.refused_servers += 1;
                return full;
            }
            Some("Pod") => self.workers += 1,
            _ => {}
        }
        (StatusCode::CREATED, object.to_string())
    }
}

/// After three tries, each for 100 servers and a worker.
async fn cluster_with(most_secrets: u32) -> Cluster {
    let cluster = Arc::new(Mutex::new(Cluster { most_secrets, ..Cluster::default() }));
    let served = cluster.clone();
    let server = Router::new().fallback(move |uri: Uri, body: String| async move {
        served.lock().create(&uri, &serde_json::from_str(&body).unwrap_or_default())
    });
    let metrics = Metrics::new().unwrap();
    let unused = ["http://127.0.0.1:0".into()];
    let etcd = Etcd::new(&unused, &Source::None, "", 1, metrics.clone()).await.unwrap();
    let site = Site {
        image: Image { name: "shoal".into(), pull_secrets: Vec::new() },
        pull_policy: "Never".into(),
        control: ControlAddress { address: String::new(), public_key: String::new() },
    };
    let plane = ControlPlane::new(Key::generate(), Arc::new(FileStore(<_>::default())));
    let client = kube::Client::new(server, "system");
    let (operator, _) = Operator::start(client, plane, etcd.into(), (site, &[]), metrics);
    let job = &serde_json::from_value(json!({
        "metadata": {"name": "job", "namespace": "team", "uid": "u"},
        "spec": {"workers": {"template": {"spec": {"containers": [{"args": ["bench"]}]}}}},
    }))
    .unwrap();
    let (uid, key, scope) = ("u".into(), "team/u".into(), operator.scope_of(job));
    let writer = Writer { job, uid, key, operator: &operator, scope };
    let seats = (0..100).map(|index| (Role::Server, index)).chain([(Role::Worker, 0)]);
    let pods = Vec::from_iter(seats.map(|seat| NewPod {
        name: names::pod(job, seat, ""),
        seat,
        avoid: <_>::default(),
        group: None,
    }));
    for _ in 0..3 {
        writer.create(&pods).await;
    }
    std::mem::take(&mut cluster.lock())
}

#[tokio::test]
async fn refused_servers_are_tried_again_one_at_a_time_and_hold_no_worker_up() {
    let cluster = cluster_with(9).await;
    assert_eq!((cluster.refused_servers as usize, cluster.workers), (REQUESTS_AT_ONCE + 2, 3));
}

#[tokio::test]
async fn a_job_takes_one_secret_of_the_quota_and_needs_no_more() {
    assert_eq!(cluster_with(9).await.charged_secrets, 1);
    assert_eq!(cluster_with(1).await.workers, 3);
    assert_eq!(cluster_with(0).await.workers, 0);
}
