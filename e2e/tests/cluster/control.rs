use serde_json::json;
use shoal_e2e::cluster::Namespace;
use shoal_e2e::until;

use crate::{await_steps, endless_with, running};

#[test]
#[ignore = "needs a cluster"]
fn running_out_of_memory_is_named_and_can_be_ruled_on() {
    let namespace = Namespace::new("restricted");
    let mut pod = running(&["sh", "-c", "text=more; while :; do text=$text$text; done"]);
    pod["containers"][0]["resources"] = json!({"limits": {"memory": "64Mi"}});
    let spec = json!({"workers": {}, "failurePolicy": {"rules": [{"action": "Fail", "reasons": ["OutOfMemory"]}]}});
    let status = namespace.submit("greedy", spec, pod).await_message("rules[0] says to fail");
    assert!(
        status["lastFailure"]["reason"].as_str().unwrap().starts_with("ran out of memory"),
        "{status:#}"
    );
}

#[test]
#[ignore = "needs a cluster"]
fn a_job_that_never_starts_fails_at_its_deadline_and_goes_after_its_time_to_live() {
    let namespace = Namespace::new("restricted");
    let job = namespace.submit(
        "late",
        json!({"workers": {}, "activeDeadlineSeconds": 2}),
        crate::gated(),
    );
    assert_eq!(job.await_message("passed activeDeadlineSeconds (2)")["phase"], "Failed");
    namespace.kubectl(r#"patch tj late --type=merge -p {"spec":{"ttlSecondsAfterFinished":3}}"#);
    until("it to go", || {
        namespace.kubectl("get tj,pods,secrets,networkpolicies -o name").is_empty()
    });
}

#[test]
#[ignore = "needs a cluster"]
fn a_job_that_has_too_few_workers_for_too_long_saves_frees_its_pods_and_comes_back() {
    let namespace = Namespace::new("restricted");
    let _claim = namespace.claim();
    let job = endless_with(
        &namespace,
        json!({"workers": {"replicas": 2}, "storage": {"claimName": "data"}}),
    );
    let pods = job.pod_names();
    namespace.kubectl("create quota none --hard=pods=0");
    until("the quota to count", || namespace.get("quota none")["status"]["used"].is_object());
    namespace
        .kubectl(r#"patch tj train --type=merge -p {"spec":{"scheduling":{"maxWaitSeconds":10}}}"#);
    namespace.kubectl(&format!("delete pod {}", pods[0]));
    let status = job.await_message("Freed its pods");
    assert!(
        status["phase"] == "Suspended"
            && status["lastCheckpoint"]["step"] == status["step"]
            && job.pods().is_empty()
    );
    namespace.kubectl("delete quota none");
    assert_eq!(job.await_training(2)["lostSteps"], 0);
    assert_eq!(await_steps(&job, &job.pod_names()[0])[0] - 1, status["step"]);
}

#[test]
#[ignore = "needs a cluster"]
fn a_resource_that_cannot_be_read_says_so_and_stalls_no_other() {
    let namespace = Namespace::new("restricted");
    let mut pod = running(&["sh"]);
    pod["deep"] = (0..200).fold(json!(0), |inner, _| json!({"a": inner}));
    namespace.submit("broken", json!({"workers": {}}), pod);
    namespace
        .submit("good", json!({"workers": {}}), running(&["sh", "-c", ":"]))
        .await_phase("Succeeded");
    until("its message", || namespace.kubectl("get tj broken").contains("nested over 128 deep"));
    let table = namespace.shoal("status").unwrap();
    assert!(table.contains("nested over 128 deep") && table.contains("Succeeded"), "{table}");
    let spec = json!({"workers": {"replicas": 10_000, "processesPerPod": 3, "template": {"spec": running(&["sh"])}}});
    let refusal = namespace
        .try_kubectl("apply -f -", &shoal_e2e::cluster::manifest("vast", spec).to_string());
    assert!(refusal.unwrap_err().contains("must not be greater than 20000"));
}
