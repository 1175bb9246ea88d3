use std::process::Command;

use serde_json::{Value, json};
use shoal_e2e::cluster::{Namespace, output};
use shoal_e2e::{python, source};

/// A pod that runs an `example` with PyTorch: in the image `SHOAL_E2E_TORCH_IMAGE`, which on the test
/// cluster is empty and borrows this machine's Python.
fn torch_pod(example: &str, arguments: &str) -> Value {
    let script = std::fs::read_to_string(source("examples").join(example)).unwrap();
    let image = std::env::var("SHOAL_E2E_TORCH_IMAGE").expect("SHOAL_E2E_TORCH_IMAGE has PyTorch");
    let (mut interpreter, mut borrowed) = ("python".to_owned(), Vec::new());
    if image.ends_with(":lab") {
        interpreter = python();
        let folders = "import sys; print('/usr', sys.prefix, sys.base_prefix, sep='\\n')";
        borrowed = output(Command::new(&interpreter).args(["-c", folders]), "")
            .unwrap()
            .lines()
            .map(String::from)
            .collect();
        borrowed.retain(|folder| !folder.starts_with("/usr/"));
        borrowed.sort();
        borrowed.dedup();
    }
    let named = borrowed.iter().zip(0..).map(|(folder, number)| (folder, format!("host-{number}")));
    let (volumes, mounts): (Vec<_>, Vec<_>) = named
        .map(|(path, name)| {
            (
                json!({"name": name, "hostPath": {"path": path}}),
                json!({"name": name, "mountPath": path, "readOnly": true}),
            )
        })
        .unzip();
    let command =
        [&*interpreter, "-c", &script].into_iter().chain(arguments.split(' ')).collect::<Vec<_>>();
    let env = json!([{"name": "USER", "value": "e2e"}]);
    json!({"volumes": volumes, "containers": [{"name": "main", "image": image, "command": command, "env": env, "volumeMounts": mounts}]})
}

#[test]
#[ignore = "needs a cluster"]
fn an_unchanged_ddp_script_survives_a_killed_process() {
    let namespace = Namespace::new("privileged");
    let pod = torch_pod("ddp.py", "--steps=300 --pause=0.02");
    let job = namespace.submit("ddp", json!({"workers": {"replicas": 2}}), pod);
    job.await_phase("Running");
    let pods = job.pod_names();
    job.await_log(&pods[0], "step 20:");
    namespace.shell(&pods[1], "kill -9 -1").unwrap();
    let status = job.await_phase("Succeeded");
    assert_eq!((&status["restarts"], &status["lastFailure"]["pod"]), (&json!(1), &json!(pods[1])));
    let log = job.await_log(&pods[0], "step 300:");
    assert!(job.pod_names() == pods && log.matches("rank 0 of 2 starts").count() == 2);
}

#[test]
#[ignore = "needs a cluster"]
fn the_fashion_example_learns_through_a_killed_process_and_leaves_its_model_on_the_volume() {
    let namespace = Namespace::new("privileged");
    let (claim, mut pod) = (namespace.claim(), torch_pod("fashion.py", "--steps=500"));
    pod["containers"][0]["env"]
        .as_array_mut()
        .unwrap()
        .push(json!({"name": "OMP_NUM_THREADS", "value": "1"}));
    let spec =
        json!({"workers": {"replicas": 2, "minReplicas": 1}, "storage": {"claimName": "data"}});
    let job = namespace.submit("fashion", spec, pod);
    job.await_training(2);
    namespace.shell(&job.pod_names()[0], "kill -9 -1").unwrap();
    let status = job.await_phase("Succeeded");
    assert!(status["metrics"]["accuracy"].as_f64() > Some(0.86), "{status:#}");
    assert!(status["restarts"] == 1 && status["lostSteps"].as_u64() <= Some(1), "{status:#}");
    let own = std::fs::read_dir(&claim.folder).unwrap().next().unwrap().unwrap().path();
    assert!(own.join("output/fashion.pt").exists() && status["lastCheckpoint"]["step"] == 500);
}
