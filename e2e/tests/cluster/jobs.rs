use std::collections::BTreeSet;
use std::process::Command;

use serde_json::{Value, json};
use shoal_e2e::cluster::{Namespace, output};
use shoal_e2e::{eventually, program, source, until};

use crate::running;

fn pods(replicas: u32) -> Value {
    json!({"workers": {"replicas": replicas}})
}

#[test]
#[ignore = "needs a cluster"]
fn the_example_learns_the_digits_and_never_runs_again() {
    let namespace = Namespace::new("restricted");
    let example = std::fs::read_to_string(source("examples/digits.yaml")).unwrap();
    namespace.try_kubectl("apply -f -", &example).unwrap();
    let job = namespace.job("digits");
    namespace.kubectl("wait trainingjob/digits --for=condition=Succeeded --timeout=3m");
    let finished = job.resource();
    assert!(finished["status"]["metrics"]["accuracy"].as_f64().unwrap() >= 0.95, "{finished:#}");
    let nodes: BTreeSet<_> =
        job.pods().iter().map(|pod| pod["spec"]["nodeName"].to_string()).collect();
    assert!(nodes.len() >= 2);
    until("its pods to complete", || {
        job.pods().iter().all(|pod| pod["status"]["phase"] == "Succeeded")
    });
    let status =
        output(Command::new(program("shoal")).args(["status", "-n", &namespace.name]), "").unwrap();
    for table in [status, namespace.kubectl("get tj")] {
        assert!(
            table.contains("Succeeded") && table.contains("Finished after 360 steps"),
            "{table}"
        );
    }

    namespace.kubectl("delete pods --all");
    // The operator has dealt with the deletions by the time that it has run a later job.
    namespace.submit("later", pods(1), running(&["sh", "-c", ":"])).await_phase("Succeeded");
    assert_eq!((job.pods(), job.resource()), (vec![], finished));
}

#[test]
#[ignore = "needs a cluster"]
fn kubectl_and_validate_refuse_the_same_mistakes() {
    let namespace = Namespace::new("restricted");
    let example = std::fs::read_to_string(source("examples/digits.yaml")).unwrap();
    for (from, to, field, reason) in [
        (
            "minReplicas: 2",
            "minReplicas: 5",
            "spec.workers.minReplicas",
            "must not be greater than replicas",
        ),
        (
            "minReplicas: 2",
            "processesPerPod: 0",
            "spec.workers.processesPerPod",
            "must be between 1 and 256",
        ),
        ("minReplicas", "minreplicas", "spec.workers.minreplicas", "unknown field"),
        ("replicas: 4", "replicas: four", "spec.workers.replicas", "string"),
        (
            "command: [shoal, workload, classify]",
            "image: mine",
            "template.spec.containers",
            "needs a command",
        ),
        ("name: digits", "name: Digits", "metadata.name", "lower"),
    ] {
        let manifest = example.replace(from, to);
        let validated = output(Command::new(program("shoal")).args(["validate", "-"]), &manifest);
        for refusal in
            [namespace.try_kubectl("apply -f -", &manifest).unwrap_err(), validated.unwrap_err()]
        {
            assert!(refusal.contains(field) && refusal.contains(reason), "{refusal}");
        }
    }
    let job = namespace.submit("fixed", pods(1), running(&["sh", "-c", ":"]));
    let mut changed = job.resource();
    changed["metadata"] = json!({"name": "fixed"});
    changed["spec"]["workers"]["template"]["spec"]["priority"] = 1.into();
    assert!(
        namespace
            .try_kubectl("apply -f -", &changed.to_string())
            .unwrap_err()
            .contains("only while the job is suspended")
    );
}

#[test]
#[ignore = "needs a cluster"]
fn a_bad_template_fails_its_own_job_and_no_other() {
    let namespace = Namespace::new("restricted");
    for (name, field, value, expected) in [
        (
            "unknown",
            "imagePullPolcy",
            json!("Never"),
            "unknown field \"spec.containers[0].imagePullPolcy\"",
        ),
        ("mistyped", "env", json!({"A": "b"}), "env"),
        (
            "invalid",
            "volumeMounts",
            json!([{"name": "none", "mountPath": "/a"}]),
            "Not found: \"none\"",
        ),
    ] {
        let mut pod = running(&["sh"]);
        pod["containers"][0][field] = value;
        assert_eq!(namespace.submit(name, pods(2), pod).await_message(expected)["phase"], "Failed");
    }
    namespace.submit("good", pods(1), running(&["sh", "-c", ":"])).await_phase("Succeeded");
}

#[test]
#[ignore = "needs a cluster"]
fn failures_name_their_cause_and_keep_their_pods() {
    let namespace = Namespace::new("restricted");
    let missing = namespace.submit("missing", pods(2), running(&["no-such-program"]));
    let crashing =
        namespace.submit("crashing", pods(2), running(&["sh", "-c", "echo bad luck; exit 7"]));
    assert_eq!(missing.await_message("could not start \"no-such-program\"")["phase"], "Failed");
    let status = crashing.await_phase("Failed");
    assert_eq!(
        (&status["restarts"], &status["lastFailure"]["log"]),
        (&json!(3), &json!(["bad luck"]))
    );
    let culprit = format!("pod {}", status["lastFailure"]["pod"].as_str().unwrap());
    until("the pod to end", || namespace.get(&culprit)["status"]["phase"] == "Failed");
    assert!(crashing.pods().len() == 2 && crashing.events().contains("exited with code 7"));
}

#[test]
#[ignore = "needs a cluster"]
fn pods_that_are_made_again_after_each_failure_still_reach_the_limit() {
    let namespace = Namespace::new("baseline");
    let mut pod = running(&["sh"]);
    pod["initContainers"] =
        json!([{"name": "prepare", "image": other_image(), "command": ["false"]}]);
    let spec = json!({"workers": {"replicas": 2}, "failurePolicy": {"maxRestarts": 2}});
    let status = namespace
        .submit("doomed", spec, pod)
        .await_message("exited with code 1 in container prepare");
    assert_eq!((&status["phase"], &status["restarts"]), (&json!("Failed"), &json!(2)));
}

#[test]
#[ignore = "needs a cluster"]
fn the_status_says_what_holds_a_pod_up() {
    let namespace = Namespace::new("baseline");
    let mut pod = running(&["sh"]);
    pod["nodeSelector"] = json!({"no": "where"});
    let unplaced = namespace.submit("unplaced", pods(1), pod);
    let container =
        json!({"name": "main", "image": "absent:1", "imagePullPolicy": "Never", "command": ["a"]});
    let unpulled = namespace.submit("unpulled", pods(1), json!({"containers": [container]}));
    for (job, why) in
        [(unplaced, "cannot be scheduled: 0/"), (unpulled, "cannot start: ErrImageNeverPull")]
    {
        let status = job
            .await_message(&format!("Pod {} {why}", eventually("a pod", || job.pod_names().pop())));
        assert_eq!(
            (&status["phase"], &status["waitingFor"]),
            (&json!("Pending"), &json!("Workers"))
        );
    }
}

#[test]
#[ignore = "needs a cluster"]
fn a_refusal_by_quota_is_shown_and_tried_again() {
    let namespace = Namespace::new("restricted");
    namespace.kubectl("create quota few --hard=pods=1");
    until("the quota to count", || namespace.get("quota few")["status"]["used"].is_object());
    let job = namespace.submit("limited", pods(2), running(&["sh", "-c", ":"]));
    assert_eq!(job.await_message("exceeded quota")["phase"], "Pending");
    namespace.kubectl("delete quota few");
    job.await_phase("Succeeded");
}

/// A small image that is not Shoal's, and has no C library.
pub fn other_image() -> String {
    std::env::var("SHOAL_E2E_BUSYBOX_IMAGE").unwrap_or_else(|_| "busybox:1.37".into())
}

#[test]
#[ignore = "needs a cluster"]
fn any_image_runs_with_a_long_name_and_a_sidecar_that_never_exits() {
    let namespace = Namespace::new("restricted");
    let container = |name: &str, script: &str| {
        let security =
            json!({"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}});
        json!({"name": name, "image": other_image(), "command": ["sh", "-c", script], "securityContext": security})
    };
    let pod = json!({
        "securityContext": {"runAsNonRoot": true, "runAsUser": 1234, "seccompProfile": {"type": "RuntimeDefault"}},
        "terminationGracePeriodSeconds": 1,
        "containers": [
            container("main", "dd if=/dev/zero of=/dev/shm/a bs=1M count=80 && echo rank $RANK of $WORLD_SIZE"),
            container("sidecar", "sleep 9999"),
        ],
    });
    let name = format!("{}.{}", "a".repeat(126), "b".repeat(126));
    let job =
        namespace.submit(&name, json!({"workers": {"replicas": 2, "processesPerPod": 2}}), pod);
    job.await_phase("Succeeded");
    until("the sidecars to stop", || {
        job.pods().iter().all(|pod| pod["status"]["phase"] == "Failed")
    });
    job.await_log(&job.pod_names()[1], "[1] rank 3 of 4");
}

#[test]
#[ignore = "needs a cluster"]
fn an_idle_job_is_not_written_to_and_its_agent_uses_under_10_mib() {
    let namespace = Namespace::new("baseline");
    let container = json!({"name": "main", "image": other_image(), "command": ["sh", "-c", "env; sleep 9999"], "resources": {"limits": {"cpu": 1}}});
    let job = namespace.submit("idle", pods(1), json!({"containers": [container]}));
    job.await_message("Running on 1 pod");
    let before = job.resource();
    // The command lasts for several of the operator's periods.
    let memory = namespace
        .shell(&job.pod_names()[0], "sleep 6; awk '/VmHWM/ {print $2}' /proc/1/status")
        .unwrap();
    println!("the agent's peak is {} KiB", memory.trim());
    assert!(memory.trim().parse::<u32>().unwrap() < 10 << 10, "{memory} KiB");
    assert_eq!(job.resource(), before);
    assert!(
        job.log(&job.pod_names()[0]).contains("OMP_NUM_THREADS=1\n"),
        "threads follow the CPU limit"
    );
    namespace.kubectl("delete trainingjob idle");
    until("its pod and key to go", || namespace.kubectl("get pods,secrets -o name").is_empty());
}

#[test]
#[ignore = "needs a cluster"]
fn collectives_span_shared_memory_and_tcp() {
    let namespace = Namespace::new("restricted");
    let pod = running(&["shoal", "bench", "allreduce", "--sizes=8,4M", "--shared", "--json"]);
    let job =
        namespace.submit("bench", json!({"workers": {"replicas": 3, "processesPerPod": 2}}), pod);
    job.await_phase("Succeeded");
    job.await_log(&job.pod_names()[0], r#""bytes":4194304,"ranks":6"#);
}
