use std::collections::BTreeSet;

use serde_json::Value;
use shoal_e2e::cluster::Namespace;
use shoal_e2e::local::Run;
use shoal_e2e::until;

use crate::recommending;

/// Each pass and its error, to six places.
fn passes(log: &str) -> BTreeSet<(u32, String)> {
    let pass = |line: &str| {
        let words: Vec<_> = line.split_once("pass ")?.1.split(' ').collect();
        Some((words[0].parse().ok()?, words.last()?.to_string()))
    };
    log.lines().filter_map(pass).collect()
}

#[test]
#[ignore = "needs a cluster"]
fn tables_are_resized_and_lose_servers_and_learn_what_they_would_without_any() {
    let namespace = Namespace::new("restricted");
    let claim = namespace.claim();
    let job = recommending(&namespace, 1);
    let servers =
        || namespace.get("pods -l shoal.dev/role=server")["items"].as_array().unwrap().clone();
    let name = |pod: &Value| pod["metadata"]["name"].as_str().unwrap().to_string();
    let settles = |count: usize| {
        until("the servers' pods", || servers().len() == count);
        job.await_training(2);
        job.await_status("the shards to settle", |status| {
            let tables = &status["embedding"];
            tables["readyServers"] == count && tables["copies"] == 2 && tables["movingShards"] == 0
        })
    };
    namespace.kubectl(r#"patch tj ratings --type=merge -p {"spec":{"embedding":{"servers":3}}}"#);
    settles(3);
    let nodes =
        BTreeSet::from_iter(servers().iter().map(|pod| pod["spec"]["nodeName"].to_string()));
    assert!(nodes.len() > 1);

    namespace.shell(&name(&servers()[0]), "kill -9 -1").unwrap();
    job.await_status("the restart", |status| status["restarts"] == 1);
    settles(3);
    namespace.kubectl(&format!("delete pod {}", name(&servers()[1])));
    settles(3);
    namespace.shoal("scale ratings --servers 2").unwrap();
    let status = settles(2);
    assert!(
        status["recoveries"] == 0
            && status["lostSteps"] == 0
            && status["embedding"]["rows"] == 2000
    );

    let seen = || passes(&job.pod_names().iter().map(|pod| job.log(pod)).collect::<String>());
    let before = seen().len();
    until("another pass", || seen().len() > before);
    let stormy = seen();
    let mut calm = Run::start(
        format!("-n 2 -- shoal workload recommend --epochs={}", stormy.len()).split(' '),
    );
    calm.succeeds();
    assert_eq!(stormy, passes(&calm.log()));

    namespace.shoal("suspend ratings").unwrap();
    job.await_phase("Suspended");
    until("the pods to go", || namespace.kubectl("get pods -o name").is_empty());
    let out = claim.folder.path().join("out");
    namespace.shoal(&format!("export ratings --out {}", out.display())).unwrap();
    let file = std::fs::read(out.join("tables.safetensors")).unwrap();
    assert_eq!(
        shoal_storage::Bundle::parse(&file.into()).unwrap().tensors["users.weights"].shape,
        [1000, 33]
    );
    namespace.shoal("resume ratings").unwrap();
    assert_eq!(settles(2)["lostSteps"], 0);
}
