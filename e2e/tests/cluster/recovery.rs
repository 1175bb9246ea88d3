use std::process::Command;

use serde_json::json;
use shoal_e2e::cluster::{Job, Namespace, output};
use shoal_e2e::until;

use crate::{endless, repeated, steps};

/// Waits until the pod at `index`, of four, is a new one, and has made steps.
fn await_replacement(job: &Job<'_>, index: usize, old: &str) {
    until("a replacement's steps", || {
        let pods = job.pod_names();
        pods.len() == 4 && pods[index] != old && steps(job, &pods[index]).len() > 2
    });
    assert!(steps(job, &job.pod_names()[index])[0] > 1, "it did not take a peer's state");
}

#[test]
#[ignore = "needs a cluster"]
fn a_deleted_pod_costs_no_step_and_a_forced_deletion_at_most_one() {
    let namespace = Namespace::new("restricted");
    let job = endless(&namespace, 4, 2);
    let pods = job.pod_names();
    for (index, how, most) in
        [(0, "--wait=false", 0), (2, "--wait=false", 0), (1, "--force --grace-period=0", 1)]
    {
        namespace.kubectl(&format!("delete pod {} {how}", pods[index]));
        await_replacement(&job, index, &pods[index]);
        let status = job.await_training(4);
        assert!(
            repeated(&job, &pods[3]) <= most && status["lostSteps"].as_u64() <= Some(most),
            "{status:#}"
        );
        assert_eq!(status["restarts"], 0);
    }
}

#[test]
#[ignore = "needs a cluster"]
fn a_sigkill_costs_at_most_one_step_and_restarts_in_place() {
    let namespace = Namespace::new("restricted");
    let job = endless(&namespace, 4, 2);
    let pods = job.pod_names();
    // This reaches every process in the container but its first.
    namespace.shell(&pods[0], "kill -9 -1").unwrap();
    job.await_status("a recovery", |status| status["recoveries"] == 1);
    let status = job.await_training(4);
    assert!(repeated(&job, &pods[1]) <= 1 && status["lostSteps"].as_u64() <= Some(1));
    assert_eq!((job.pod_names(), &status["restarts"]), (pods, &json!(1)));
    assert!(job.events().contains("was killed by signal 9"), "{}", job.events());
}

/// Cuts a node's power, and restores it when dropped.
struct PowerCut(String);

impl PowerCut {
    fn switch(&self, how: &str) -> Result<String, String> {
        let power =
            std::env::var("SHOAL_E2E_POWER").expect("SHOAL_E2E_POWER stops and starts a node");
        output(Command::new("sh").args(["-c", &format!("{power} \"$@\""), "sh", how, &self.0]), "")
    }
}

impl Drop for PowerCut {
    fn drop(&mut self) {
        let _ = self.switch("start");
    }
}

#[test]
#[ignore = "needs a cluster"]
fn a_node_losing_power_costs_at_most_one_step() {
    let (namespace, system) = (Namespace::new("restricted"), Namespace::system());
    let job = endless(&namespace, 4, 2);
    let spared = system.kubectl("get pods -o jsonpath={..nodeName}");
    let pods = job.pods();
    let node_of = |index: usize| pods[index]["spec"]["nodeName"].as_str().unwrap();
    let node =
        (0..4).map(node_of).find(|node| !spared.split(' ').any(|name| name == *node)).unwrap();
    let (lost, kept): (Vec<_>, Vec<_>) = (0..4).partition(|&index| node_of(index) == node);
    let names = job.pod_names();

    let cut = PowerCut(node.into());
    cut.switch("stop").unwrap();
    job.await_status("a recovery", |status| status["recoveries"].as_u64() >= Some(1));
    for &index in &lost {
        await_replacement(&job, index, &names[index]);
        let pod = namespace.get(&format!("pod {}", names[index]));
        assert!(pod["metadata"]["deletionTimestamp"].is_string(), "it stays Terminating");
    }
    drop(cut);
    until("the node's old pods to go", || {
        namespace.kubectl("get pods -o name").lines().count() == 4
    });
    let status = job.await_training(4);
    assert!(
        repeated(&job, &names[kept[0]]) <= 1 && status["lostSteps"].as_u64() <= Some(1),
        "{status:#}"
    );
    assert!(status["restarts"] == 0 && job.events().contains("sent no heartbeat for 5 s"));
}

#[test]
#[ignore = "needs a cluster"]
fn scaling_from_2_to_4_to_2_repeats_no_step() {
    let namespace = Namespace::new("restricted");
    let job = endless(&namespace, 2, 2);
    let pods = job.pod_names();
    for replicas in [4, 2] {
        namespace.kubectl(&format!("scale trainingjob train --replicas={replicas}"));
        assert_eq!(job.await_training(replicas)["replicas"], replicas);
        until("steps at that size", || {
            job.log(&pods[1]).ends_with(&format!("on {replicas} workers\n"))
        });
    }
    until("the extra pods to go", || namespace.kubectl("get pods -o name").lines().count() == 2);
    assert_eq!((repeated(&job, &pods[0]), job.pod_names()), (0, pods));
    until("events", || ["to 4 pods", "to 2 pods"].iter().all(|note| job.events().contains(note)));
    let refusal = namespace.try_kubectl("scale trainingjob train --replicas=1", "").unwrap_err();
    assert!(refusal.contains("must not be greater than replicas"), "{refusal}");
}

/// Scales one of Shoal's own workloads to nothing, and back when dropped.
struct Outage(&'static str);

impl Outage {
    fn of(workload: &'static str) -> Self {
        let (system, component) = (Namespace::system(), workload.rsplit('-').next().unwrap());
        system.kubectl(&format!("scale {workload} --replicas=0"));
        let pods = format!("get pods -l app.kubernetes.io/component={component} -o name");
        until("it to stop", || system.kubectl(&pods).is_empty());
        Self(workload)
    }
}

impl Drop for Outage {
    fn drop(&mut self) {
        for words in [
            format!("scale {} --replicas=1", self.0),
            format!("rollout status {} --timeout=3m", self.0),
        ] {
            let _ = Namespace::system().try_kubectl(&words, "");
        }
    }
}

/// Waits for more steps than fit in a heartbeat timeout.
fn outlast_the_timeout(job: &Job<'_>, pod: &str) {
    let before = steps(job, pod).len();
    until("more steps", || steps(job, pod).len() > before + 160);
}

#[test]
#[ignore = "needs a cluster"]
fn an_operator_restart_goes_unnoticed() {
    let namespace = Namespace::new("restricted");
    let job = endless(&namespace, 3, 2);
    let pods = job.pod_names();
    let outage = Outage::of("deployment/shoal-operator");
    outlast_the_timeout(&job, &pods[0]);
    drop(outage);
    job.await_training(3);
    outlast_the_timeout(&job, &pods[0]);
    assert_eq!(job.log(&pods[0]).matches("training on").count(), 1, "the epoch changed");
    assert_eq!((repeated(&job, &pods[0]), job.pod_names()), (0, pods.clone()));

    namespace.shell(&pods[2], "kill -9 -1").unwrap();
    job.await_status("a recovery", |status| status["recoveries"] == 1);
}

#[test]
#[ignore = "needs a cluster"]
fn steps_go_on_without_etcd_and_recovery_waits_for_it() {
    let namespace = Namespace::new("restricted");
    let job = endless(&namespace, 3, 2);
    let pods = job.pod_names();
    let outage = Outage::of("statefulset/shoal-etcd");
    outlast_the_timeout(&job, &pods[0]);
    namespace.shell(&pods[2], "kill -9 -1").unwrap();
    job.await_status("word of the outage", |status| status["waitingFor"] == "Store");
    drop(outage);
    let status = job.await_training(3);
    assert!(repeated(&job, &pods[0]) <= 1 && job.pod_names() == pods, "{status:#}");
    assert_eq!((&status["restarts"], &status["recoveries"]), (&json!(1), &json!(1)));
}

/// A new prefix looks to the operator like an etcd that has lost everything.
#[test]
#[ignore = "needs a cluster"]
fn a_job_outlives_an_upgrade_that_loses_the_store() {
    let namespace = Namespace::new("restricted");
    let job = endless(&namespace, 3, 2);
    let pods = job.pod_names();
    let mut helm = Command::new("helm");
    helm.args("upgrade shoal --namespace shoal-system --reuse-values --wait".split(' '));
    output(
        helm.arg(shoal_e2e::source("charts/shoal"))
            .arg(format!("--set=etcd.prefix=/{}", namespace.name)),
        "",
    )
    .unwrap();
    job.await_training(3);
    namespace.shell(&pods[0], "kill -9 -1").unwrap();
    job.await_status("a recovery", |status| status["recoveries"] == 1);
    job.await_training(3);
    assert!(repeated(&job, &pods[1]) <= 1 && job.pod_names() == pods);
}
