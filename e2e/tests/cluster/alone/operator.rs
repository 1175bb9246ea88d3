use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::time::Instant;

use rustix::process::{Pid, Signal};
use serde_json::json;
use shoal_e2e::cluster::{Background, Namespace};
use shoal_e2e::local::{processes_with, send};
use shoal_e2e::{program, until};

use super::{Undo, leader, outage, outlast, recovers};
use crate::{endless, gated, repeated, running};

#[test]
#[ignore = "needs a cluster"]
fn an_operator_restart_goes_unnoticed() {
    let namespace = Namespace::new("restricted");
    let job = endless(&namespace, 3, 2);
    let pods = job.pod_names();
    let outage = outage("deployment/shoal-operator");
    outlast(6, &job, &pods[0]);
    drop(outage);
    job.await_training(3);
    outlast(6, &job, &pods[0]);
    assert_eq!(job.log(&pods[0]).matches("training on").count(), 1, "the epoch changed");
    assert_eq!((repeated(&job, &pods[0]), job.pod_names()), (0, pods.clone()));

    recovers(&job, &pods[2]);
}

/// The cluster must be on this machine.
fn process(variable: &str, pod: &str) -> Pid {
    let found =
        processes_with(variable, pod).into_iter().find(|it| !it.env.contains_key("SHOAL_KEY"));
    found.unwrap().pid
}

#[test]
#[ignore = "needs a cluster"]
fn a_leader_that_is_killed_or_frozen_during_a_recovery_costs_at_most_one_step() {
    let namespace = Namespace::new("restricted");
    let job = endless(&namespace, 3, 2);
    let pods = job.pod_names();
    for (signal, count) in [(Signal::KILL, 1), (Signal::STOP, 2)] {
        let old = leader();
        let (operator, worker) = (process("POD_NAME", &old), process("SHOAL_POD", &pods[2]));
        let thaw = Undo(|| send(operator, Signal::CONT));
        send(worker, Signal::KILL);
        send(operator, signal);
        job.await_status("a recovery", |status| status["recoveries"] == count);
        job.await_training(3);
        assert_eq!(
            Namespace::system().kubectl("get pods -l shoal.dev/leader -o name"),
            format!("pod/{}\n", leader())
        );
        drop(thaw);
        if signal == Signal::STOP {
            assert_ne!(leader(), old);
            until("the old leader to exit", || {
                processes_with("POD_NAME", &old).iter().all(|it| it.pid != operator)
            });
        }
    }
    let status = job.await_training(3);
    assert!(
        repeated(&job, &pods[0]) <= 2 && job.pod_names() == pods && status["restarts"] == 2,
        "{status:#}"
    );
}

#[test]
#[ignore = "needs a cluster"]
fn an_agent_looks_for_the_operator_afresh_until_its_name_is_back() {
    let (namespace, system) = (Namespace::new("restricted"), Namespace::system());
    let mut service = system.get("service shoal-operator");
    service["metadata"]["resourceVersion"].take();
    // It comes back at another address.
    service["spec"]["clusterIP"].take();
    service["spec"]["clusterIPs"].take();
    let restore =
        Undo(|| drop(system.try_kubectl("create --field-manager=helm -f -", &service.to_string())));
    system.kubectl("delete service shoal-operator");
    let job = namespace.submit("early", json!({"workers": {}}), running(&["sh", "-c", ":"]));
    until("its complaint", || {
        job.pod_names().iter().any(|pod| job.log(pod).contains("cannot reach the control plane"))
    });
    drop(restore);
    assert_eq!(job.await_phase("Succeeded")["restarts"], 0);
}

/// By the leader's pod, from anyone.
fn bytes_received(system: &Namespace) -> u64 {
    let devices = system.shell(&leader(), "cat /proc/net/dev").unwrap();
    devices.split_once("eth0:").unwrap().1.split_whitespace().next().unwrap().parse().unwrap()
}

#[test]
#[ignore = "needs a cluster"]
fn a_flood_from_one_job_and_the_size_of_another_hold_no_third_up() {
    let (namespace, system) = (Namespace::new("restricted"), Namespace::system());
    let job = endless(&namespace, 2, 2);
    let pods = job.pod_names();
    let noisy = namespace.submit("noisy", json!({"workers": {"replicas": 20}}), gated());
    until("its pods", || noisy.pods().len() == 20);
    let env = noisy.pods()[0]["spec"]["containers"][0]["env"].take();
    let mut swarm = Command::new(program("shoal-swarm"));
    for variable in env.as_array().unwrap() {
        let secret = variable["valueFrom"]["secretKeyRef"]["name"]
            .as_str()
            .map(|name| namespace.secret(name, "key"));
        swarm.env(
            variable["name"].as_str().unwrap(),
            secret.unwrap_or(variable["value"].as_str().unwrap_or_default().into()),
        );
    }
    let address = system.get("service shoal-operator")["spec"]["clusterIP"].take();
    swarm.env("SHOAL_CONTROL", format!("{}:7443", address.as_str().unwrap()));
    let mut swarm = Background(
        swarm.arg("--flood").args(noisy.pod_names()).stdout(Stdio::piped()).spawn().unwrap(),
    );
    assert_eq!(
        BufReader::new(swarm.0.stdout.take().unwrap()).lines().next().unwrap().unwrap(),
        "started"
    );
    let (before, start) = (bytes_received(&system), Instant::now());
    outlast(6, &job, &pods[0]);
    let taken = bytes_received(&system) - before;
    // The flood may have 900 short requests a second, a burst of 5 s, and a window for each connection.
    let allowed = (start.elapsed().as_secs() + 6) * 900 * 500 + 20 * (256 << 10);
    assert!(taken < allowed, "the flood was not held back: {taken} bytes got through");
    drop(swarm);
    assert_eq!((&job.await_training(2)["recoveries"], job.pod_names()), (&json!(0), pods.clone()));

    namespace.submit("huge", json!({"workers": {"replicas": 10_000}}), gated());
    let status = recovers(&job, &pods[1]);
    let made = namespace.job("huge").resource()["status"]["replicas"].as_u64();
    namespace.kubectl("delete trainingjob huge");
    assert!(status["restarts"] == 1 && made < Some(10_000));
    // This is much faster than the garbage collector.
    let all = format!(
        "delete --raw /api/v1/namespaces/{}/pods?labelSelector=shoal.dev/job=huge",
        namespace.name
    );
    until("its pods to go", || namespace.kubectl(&all).contains("\"items\":[]"));
}
