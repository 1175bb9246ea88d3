use std::process::Command;

use serde_json::{Value, json};
use shoal_e2e::cluster::{Namespace, output};
use shoal_e2e::{source, until};

use super::{Undo, leader, recovers};
use crate::{endless_with, federating, repeated, running};

fn helm(words: &str, input: &str) -> Result<String, String> {
    output(Command::new("helm").args(["--namespace", "shoal-system"]).args(words.split(' ')), input)
}

/// An etcd of the user's own, which takes only clients with the Secret `own-etcd`.
fn start_own_etcd(namespace: &Namespace) -> String {
    let (system, folder, host) =
        (Namespace::system(), tempfile::tempdir().unwrap(), format!("etcd.{}.svc", namespace.name));
    let new = "req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256";
    let signed = format!(
        "-CA ca.crt -CAkey ca.key -addext basicConstraints=CA:FALSE -addext subjectAltName=DNS:{host}"
    );
    for words in [
        format!("{new} -subj /CN=ca -keyout ca.key -out ca.crt"),
        format!("{new} -subj /CN=etcd -keyout tls.key -out tls.crt {signed}"),
    ] {
        output(Command::new("openssl").args(words.split(' ')).current_dir(&folder), "").unwrap();
    }
    for namespace in [namespace, &system] {
        namespace.kubectl(&format!(
            "create secret generic own-etcd --from-file={}",
            folder.path().display()
        ));
    }
    let mut pod = system.get("statefulset shoal-etcd")["spec"]["template"]["spec"].take();
    let flags = "etcd --data-dir=/data/etcd --listen-client-urls=https://0.0.0.0:2379 --advertise-client-urls=https://etcd:2379 \
        --client-cert-auth --trusted-ca-file=/tls/ca.crt --cert-file=/tls/tls.crt --key-file=/tls/tls.key";
    pod["containers"][0]["command"] = flags.split(' ').collect();
    pod["containers"][0]["readinessProbe"].take();
    pod["volumes"] = json!([{"name": "data", "emptyDir": {}}, {"name": "tls", "secret": {"secretName": "own-etcd"}}]);
    namespace.apply(&json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "etcd", "labels": {"own": "etcd"}}, "spec": pod}));
    namespace.kubectl("expose pod etcd --port=2379");
    format!("https://{host}:2379")
}

#[test]
#[ignore = "needs a cluster"]
fn jobs_of_both_kinds_run_through_upgrades_to_other_stores_and_a_new_installation() {
    let (namespace, other, system) =
        (Namespace::new("restricted"), Namespace::new("restricted"), Namespace::system());
    let _claim = namespace.claim();
    let job = endless_with(
        &namespace,
        json!({"workers": {"replicas": 2, "minReplicas": 1}, "storage": {"claimName": "data"}}),
    );
    federating(&namespace, "sites", json!({"cohort": {"size": 3}}));
    let iterates = || {
        let iteration = || namespace.get("fl sites")["status"]["iteration"].as_u64().unwrap_or(0);
        let before = iteration();
        until("an iteration", || iteration() > before);
    };
    iterates();
    let uids =
        || namespace.kubectl("get pods -l shoal.dev/job -o jsonpath={.items[*].metadata.uid}");
    let (pods, before, values) =
        (job.pod_names(), uids(), helm("get values shoal -o json", "").unwrap());
    let install = |more: &str| {
        let chart = source("charts/shoal");
        helm(
            format!(
                "upgrade --install shoal {} --wait --force-conflicts -f - {more}",
                chart.display()
            )
            .trim_end(),
            &values,
        )
    };
    let restore = Undo(|| drop((install(""), system.try_kubectl("delete secret own-etcd", ""))));
    let upgrade = |more: &str| {
        install(more).unwrap();
        until("the old operators to go", || {
            system
                .kubectl("get pods -l app.kubernetes.io/component=operator -o name")
                .lines()
                .count()
                == 2
        });
    };

    let endpoint = start_own_etcd(&namespace);
    upgrade(&format!(
        "--set etcd.endpoints={{{endpoint}}},etcd.tlsSecretName=own-etcd,operator.logFormat=json,watchNamespaces={{{}}}",
        namespace.name
    ));
    let unserved = other.submit("unserved", json!({"workers": {}}), running(&["sh", "-c", ":"]));
    recovers(&job, &pods[1]);
    assert!(
        unserved.resource()["status"].is_null()
            && !system.kubectl("get statefulsets -o name").contains("etcd")
    );
    assert!(
        other
            .try_kubectl(
                "auth can-i create pods --as=system:serviceaccount:shoal-system:shoal-operator",
                ""
            )
            .is_err()
    );
    let log = system.logs(&leader());
    let lines: Vec<Value> = log.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(lines.iter().any(|line| line["message"] == "leading"));

    upgrade("--set etcd.replicas=3");
    unserved.await_phase("Succeeded");
    system.kubectl("scale statefulset shoal-etcd --replicas=2");
    system.kubectl("wait pod/shoal-etcd-2 --for=delete --timeout=2m");
    recovers(&job, &pods[1]);

    helm("uninstall shoal --wait", "").unwrap();
    drop(restore);
    let status = recovers(&job, &pods[1]);
    iterates();
    assert!(
        uids() == before && repeated(&job, &pods[0]) <= 3 && status["restarts"] == 3,
        "{status:#}"
    );
    assert_eq!(namespace.get("fl sites")["status"]["failedIterations"], 0);
}
