use std::process::Command;

use serde_json::json;
use shoal_e2e::cluster::{Namespace, output};
use shoal_e2e::until;

use super::Undo;
use crate::recovery::await_replacement;
use crate::{endless, repeated, running};

/// One that has none of Shoal's own pods.
pub fn spare_node() -> String {
    let system = Namespace::system();
    let (all, used) = (
        system.kubectl("get nodes -o jsonpath={..metadata.name}"),
        system.kubectl("get pods -o jsonpath={..nodeName}"),
    );
    all.split(' ').find(|node| !used.split(' ').any(|name| name == *node)).unwrap().into()
}

pub fn upset<'a>(node: &'a str, how: &str, back: &'a str) -> impl Drop + use<'a> {
    let switch = move |how: &str| {
        let power =
            std::env::var("SHOAL_E2E_POWER").expect("SHOAL_E2E_POWER stops and starts a node");
        output(Command::new("sh").args(["-c", &format!("{power} \"$@\""), "sh", how, node]), "")
    };
    switch(how).unwrap();
    Undo(move || drop(switch(back)))
}

#[test]
#[ignore = "needs a cluster"]
fn a_node_losing_power_costs_at_most_one_step() {
    let namespace = Namespace::new("restricted");
    let job = endless(&namespace, 4, 2);
    let (pods, node) = (job.pods(), &spare_node());
    let node_of = |index: usize| pods[index]["spec"]["nodeName"].as_str().unwrap();
    let (lost, kept): (Vec<_>, Vec<_>) = (0..4).partition(|&index| node_of(index) == node);
    let names = job.pod_names();

    let cut = upset(node, "stop", "start");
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
fn a_partition_between_two_nodes_costs_at_most_one_step_and_leaves_one_job() {
    let namespace = Namespace::new("restricted");
    let (job, node) = (endless(&namespace, 4, 2), spare_node());
    let kept = job.pods().iter().position(|pod| pod["spec"]["nodeName"] != *node).unwrap();
    let kept = &job.pod_names()[kept];
    let cut = upset(&node, "cut", "mend");
    job.await_status("a recovery", |status| status["recoveries"].as_u64() >= Some(1));
    super::outlast(6, &job, kept);
    drop(cut);
    let status = job.await_training(4);
    assert!(
        repeated(&job, kept) <= 1
            && status["lostSteps"].as_u64() <= Some(1)
            && status["restarts"] == 0,
        "{status:#}"
    );
}

/// The pods are gone before their replacements have started, so only their budgets can save the job.
#[test]
#[ignore = "needs a cluster"]
fn draining_the_node_that_has_a_whole_job_loses_neither_state_nor_rows() {
    let (namespace, node) = (Namespace::new("baseline"), spare_node());
    let _claim = namespace.claim();
    let _uncordon = Undo(|| drop(namespace.try_kubectl("uncordon -l kubernetes.io/hostname", "")));
    namespace.kubectl(&format!("cordon -l kubernetes.io/hostname!={node}"));
    let mut pod = running(&["shoal", "workload", "recommend", "--epochs=10000", "--pause-ms=20"]);
    let slow =
        json!([{"name": "slow", "image": crate::jobs::other_image(), "command": ["sleep", "4"]}]);
    (pod["terminationGracePeriodSeconds"], pod["initContainers"]) = (1.into(), slow.clone());
    let servers =
        json!({"template": {"spec": {"terminationGracePeriodSeconds": 1, "initContainers": slow}}});
    let spec = json!({"workers": {"replicas": 2, "minReplicas": 1}, "embedding": servers, "storage": {"claimName": "data"}});
    let job = namespace.submit("ratings", spec, pod);
    job.await_training(2);
    job.await_status("its budgets", |status| {
        status["disruptionBudgets"]["server"]["minAvailable"] == 1
    });
    namespace.kubectl("uncordon -l kubernetes.io/hostname");
    namespace.kubectl(&format!(
        "drain {node} --delete-emptydir-data --timeout=3m --pod-selector=shoal.dev/job=ratings"
    ));
    let status = job.await_training(2);
    assert!(status["lostSteps"].as_u64() <= Some(2) && status["restarts"] == 0, "{status:#}");
    assert!(status["lastCheckpoint"].is_null(), "its last worker had to save itself");
    assert!(!namespace.kubectl("get pods -o jsonpath={..nodeName}").contains(&node));
}
