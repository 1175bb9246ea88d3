use std::process::{Command, Stdio};

use serde_json::{Value, json};
use shoal_e2e::cluster::{Background, Namespace};
use shoal_e2e::{eventually, until};

use crate::federating;

#[test]
#[ignore = "needs a cluster"]
fn an_instance_learns_from_inside_and_outside_through_a_scale_a_kill_and_a_suspension() {
    let namespace = Namespace::new("restricted");
    let claim = namespace.claim();
    let node = namespace.get("nodes")["items"][0]["status"]["addresses"][0]["address"].take();
    let cohort = json!({"size": 4, "minUpdates": 4});
    federating(
        &namespace,
        "sites",
        json!({"servers": 2, "cohort": cohort, "evaluation": {"everyIterations": 5}, "expose": {"type": "NodePort", "host": node}}),
    );
    let awaiting = |what: &str, holds: &dyn Fn(&Value) -> bool| {
        eventually(what, || Some(namespace.get("fl sites")["status"].take()).filter(holds))
    };
    let goes_on = |servers: u64| {
        let before =
            awaiting("its servers", &|status| status["readyWorkers"] == servers)["iteration"]
                .as_u64();
        awaiting("an iteration", &|status| status["iteration"].as_u64() > before)["iteration"]
            .as_u64()
            .unwrap()
    };
    let patch = |spec: Value| {
        namespace.kubectl(&format!("patch fl sites --type=merge -p {}", json!({"spec": spec})))
    };
    awaiting("its own clients", &|status| {
        status["message"].as_str().is_some_and(|it| it.contains("3 of 4 clients have joined"))
    });
    let file = claim.folder.path().join("north.shoal");
    namespace.shoal(&format!("enroll sites --client north --out {}", file.display())).unwrap();
    let mut outside = Command::new(shoal_e2e::program("shoal"));
    outside.args(["workload", "fl-client", "--share=1", "--shares=9", "--credentials"]).arg(&file);
    let mut outside = Background(outside.stdout(Stdio::null()).spawn().unwrap());
    goes_on(2);

    namespace.kubectl("scale fl sites --replicas=3");
    goes_on(3);
    let server =
        namespace.get("pods -l shoal.dev/role=worker")["items"][0]["metadata"]["name"].take();
    namespace.shell(server.as_str().unwrap(), "kill -9 -1").unwrap();
    awaiting("the restart", &|status| status["restarts"] == 1);
    namespace.kubectl("delete pod -l shoal.dev/role=client,shoal.dev/index=0 --grace-period=1");
    goes_on(3);

    namespace.shoal("suspend sites").unwrap();
    let done = awaiting("the suspension", &|status| status["phase"] == "Suspended")["iteration"]
        .as_u64()
        .unwrap();
    until("the pods to go", || namespace.kubectl("get pods -o name").is_empty());
    patch(json!({"iterations": done + 12, "servers": 2, "suspend": false}));
    let status = awaiting("the end", &|status| status["phase"] == "Succeeded");
    assert!(
        status["iteration"] == done + 12 && status["metrics"]["eval_accuracy"].as_f64() > Some(0.9),
        "{status:#}"
    );
    assert!(eventually("the outside client's exit", || outside.0.try_wait().unwrap()).success());
    until("the final models", || {
        namespace.logs("-l shoal.dev/role=client").matches("final model").count() == 3
    });

    let out = claim.folder.path().join("out");
    namespace.shoal(&format!("export sites --iteration 2 --out {}", out.display())).unwrap();
    let history: Value =
        serde_json::from_slice(&std::fs::read(out.join("metrics.json")).unwrap()).unwrap();
    assert!(history[1]["updates"] == 4 && out.join("model.safetensors").exists());
}

#[test]
#[ignore = "needs a cluster"]
fn unsafe_settings_are_refused_at_apply_time() {
    let namespace = Namespace::new("restricted");
    for (mut spec, words) in [
        (json!({"cohort": {"size": 5, "minUpdates": 2}}), "3 or more"),
        (json!({"cohort": {"size": 9}, "strategy": {"name": "Krum"}}), "each client's own update"),
        (
            json!({"cohort": {"size": 9}, "strategy": {"name": "FedAdam", "learningRate": 0}}),
            "above 0",
        ),
        (
            json!({"cohort": {"size": 9}, "privacy": {"clipNorm": 1, "noiseMultiplier": 1}, "evaluation": {}}),
            "no noise",
        ),
    ] {
        (spec["iterations"], spec["storage"]) = (1.into(), json!({"claimName": "data"}));
        let manifest = json!({"apiVersion": "shoal.dev/v1alpha1", "kind": "FLInstance", "metadata": {"name": "it"}, "spec": spec}).to_string();
        let validated = shoal_e2e::cluster::output(
            Command::new(shoal_e2e::program("shoal")).args(["validate", "-"]),
            &manifest,
        );
        for why in [
            namespace.try_kubectl("apply --dry-run=server -f -", &manifest).unwrap_err(),
            validated.unwrap_err(),
        ] {
            assert!(why.contains(words), "{why}");
        }
    }
}
