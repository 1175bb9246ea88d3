//! Scenarios that upset the whole cluster, and so run one at a time.

mod chaos;
mod nodes;
mod operator;
mod store;
mod upgrade;

use std::process::Command;

use serde_json::Value;
use shoal_e2e::cluster::{Job, Namespace, output};
use shoal_e2e::{eventually, until};

use crate::steps;

/// Puts the cluster right when it is dropped.
struct Undo<F: FnMut()>(F);

impl<F: FnMut()> Drop for Undo<F> {
    fn drop(&mut self) {
        self.0();
    }
}

/// Scales one of Shoal's own workloads to nothing, for a while.
fn outage(workload: &'static str) -> impl Drop {
    let (system, component) = (Namespace::system(), workload.rsplit('-').next().unwrap());
    let replicas = system.get(workload)["spec"]["replicas"].take();
    system.kubectl(&format!("scale {workload} --replicas=0"));
    let pods = format!("get pods -l app.kubernetes.io/component={component} -o name");
    until("it to stop", || system.kubectl(&pods).is_empty());
    Undo(move || {
        for words in [
            format!("scale {workload} --replicas={replicas}"),
            format!("rollout status {workload} --timeout=3m"),
        ] {
            let _ = system.try_kubectl(&words, "");
        }
    })
}

/// Waits for more steps than fit in so many seconds.
fn outlast(seconds: usize, job: &Job<'_>, pod: &str) {
    let before = steps(job, pod).len();
    until("more steps", || steps(job, pod).len() > before + 25 * seconds);
}

/// Kills a worker, and waits until the job has recovered from that.
fn recovers(job: &Job<'_>, pod: &str) -> Value {
    let before = job.resource()["status"].take();
    job.namespace.shell(pod, "kill -9 -1").unwrap();
    job.await_status("a recovery", |status| {
        status["recoveries"].as_u64() > before["recoveries"].as_u64()
    });
    job.await_training(job.pods().len() as u64)
}

fn leader() -> String {
    let holder = || {
        Namespace::system().get("lease shoal-operator")["spec"]["holderIdentity"]
            .as_str()
            .map(Into::into)
    };
    eventually("a leader", holder)
}

/// etcdctl on the bundled etcd, with the operator's certificate or with none.
fn etcdctl(words: &str, is_known: bool) -> Result<String, String> {
    let (system, folder) = (Namespace::system(), tempfile::tempdir().unwrap());
    let (_forward, port) = system.forward("service/shoal-etcd", 2379);
    let mut etcdctl = Command::new("etcdctl");
    etcdctl
        .arg(format!("--endpoints=https://127.0.0.1:{port}"))
        .args(["--insecure-skip-tls-verify", "--insecure-transport=false"]);
    for (flag, field) in [("cert", "tls.crt"), ("key", "tls.key")].into_iter().filter(|_| is_known)
    {
        std::fs::write(folder.path().join(field), system.secret("shoal-etcd-tls", field)).unwrap();
        etcdctl.arg(format!("--{flag}={field}"));
    }
    output(etcdctl.args(words.split(' ')).current_dir(&folder), "")
}
