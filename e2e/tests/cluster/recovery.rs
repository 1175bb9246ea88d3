use serde_json::json;
use shoal_e2e::cluster::{Job, Namespace};
use shoal_e2e::until;

use crate::{endless, repeated, steps};

/// Waits until the pod at `index`, of four, is a new one, and has made steps.
pub fn await_replacement(job: &Job<'_>, index: usize, old: &str) {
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

#[test]
#[ignore = "needs a cluster"]
fn thirty_deleted_pods_are_replaced_together() {
    let namespace = Namespace::new("restricted");
    let job = namespace.submit("many", json!({"workers": {"replicas": 30}}), crate::gated());
    until("its pods", || job.pods().len() == 30);
    let old = job.pod_names();
    // No replacement ever starts, so none can have waited for the one before it.
    namespace.kubectl(&format!("delete --raw /api/v1/namespaces/{}/pods", namespace.name));
    until("new pods", || job.pod_names().iter().filter(|pod| !old.contains(pod)).count() == 30);
    assert_eq!(job.resource()["status"]["restarts"], 0);
}
