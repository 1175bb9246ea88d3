use serde_json::json;
use shoal_e2e::cluster::Namespace;
use shoal_e2e::until;

use crate::{await_steps, endless, endless_with, repeated, running, steps};

#[test]
#[ignore = "needs a cluster"]
fn a_job_is_suspended_changed_resumed_exported_and_outlived_by_its_checkpoints() {
    let namespace = Namespace::new("restricted");
    let claim = namespace.claim();
    let job = endless_with(
        &namespace,
        json!({"workers": {"replicas": 3}, "storage": {"claimName": "data"}}),
    );
    namespace.shoal("suspend train").unwrap();
    let status = job.await_phase("Suspended");
    until("the pods to go", || namespace.kubectl("get pods -o name").is_empty());
    let saved = status["lastCheckpoint"].clone();
    assert_eq!(saved["step"], status["step"]);

    namespace.kubectl(r#"patch tj train --type=merge -p {"spec":{"workers":{"template":{"metadata":{"labels":{"new":"yes"}}}}}}"#);
    namespace.shoal("scale train --workers 2").unwrap();
    namespace.shoal("resume train").unwrap();
    let status = job.await_training(2);
    assert_eq!(await_steps(&job, &job.pod_names()[1])[0] - 1, saved["step"]);
    assert!(status["lostSteps"] == 0 && job.pods()[0]["metadata"]["labels"]["new"] == "yes");
    until("events", || ["Suspended", "Resumed"].iter().all(|reason| job.events().contains(reason)));

    let out = claim.folder.path().join("out");
    namespace.shoal(&format!("export train --out {}", out.display())).unwrap();
    let model = std::fs::read(out.join("model.safetensors")).unwrap();
    assert_eq!(shoal_storage::Bundle::parse(&model.into()).unwrap().tensors["1"].shape, [129, 10]);

    namespace.kubectl("delete tj train");
    let spec = json!({"workers": {"replicas": 2}, "storage": {"claimName": "data"}, "checkpoint": {"resumeFrom": saved["uri"]}});
    let next = namespace.submit("next", spec, running(&["shoal", "workload", "classify"]));
    assert_eq!(next.await_phase("Succeeded")["lastCheckpoint"]["step"], 360);
    next.await_log(&next.pod_names()[0], &format!("from step {}\n", saved["step"]));
}

#[test]
#[ignore = "needs a cluster"]
fn without_storage_a_suspended_job_keeps_its_pods_and_its_state() {
    let namespace = Namespace::new("restricted");
    let job = endless(&namespace, 2, 2);
    let pods = job.pod_names();
    namespace.shoal("suspend train").unwrap();
    job.await_message("The pods stay");
    namespace.shoal("resume train").unwrap();
    job.await_training(2);
    assert_eq!((repeated(&job, &pods[0]), job.pod_names()), (0, pods));
    assert!(namespace.shoal("export train --out none").unwrap_err().contains("has no storage"));
}

#[test]
#[ignore = "needs a cluster"]
fn a_standby_takes_the_place_of_a_deleted_pod() {
    let namespace = Namespace::new("restricted");
    let job = endless_with(&namespace, json!({"workers": {"replicas": 2, "standbys": 1}}));
    job.await_status("a standby", |status| status["readyStandbys"] == 1);
    let pods = job.pod_names();
    until("both workers' steps", || {
        pods.iter().filter(|pod| !steps(&job, pod).is_empty()).count() == 2
    });
    let (idle, busy): (Vec<_>, Vec<_>) = pods.iter().partition(|pod| steps(&job, pod).is_empty());
    namespace.kubectl(&format!("delete pod {}", busy[0]));
    await_steps(&job, idle[0]);
    let status = job.await_status("a new standby", |status| status["readyStandbys"] == 1);
    assert_eq!((repeated(&job, busy[1]), &status["replicas"]), (0, &json!(2)));
}
