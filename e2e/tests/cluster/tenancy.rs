use serde_json::json;
use shoal_e2e::cluster::Namespace;
use shoal_e2e::until;

use crate::{endless, federating, gated};

/// The test cluster enforces no policy, so this has the API server say what each selector picks.
#[test]
#[ignore = "needs a cluster"]
fn a_jobs_policy_admits_its_own_pods_and_an_instances_clients_only_on_their_port() {
    let namespace = Namespace::new("restricted");
    let job = namespace.submit("sites", json!({"workers": {"replicas": 2}}), gated());
    federating(&namespace, "sites", json!({"cohort": {"size": 3}, "template": {"spec": gated()}}));
    namespace.submit("open", json!({"workers": {}, "network": {"policy": false}}), gated());
    until("their pods", || namespace.kubectl("get pods -o name").lines().count() == 7);
    let policies = namespace.get("networkpolicies")["items"].take();
    assert_eq!(policies.as_array().unwrap().len(), 2);
    for policy in policies.as_array().unwrap() {
        let (spec, owner) = (&policy["spec"], &policy["metadata"]["ownerReferences"][0]);
        let (uid, roles) = (
            &spec["podSelector"]["matchLabels"]["shoal.dev/uid"],
            &spec["podSelector"]["matchExpressions"][0]["values"],
        );
        assert_eq!(roles, &json!(["worker", "server"]));
        let picked = namespace
            .get(&format!("pods -l shoal.dev/role=worker,shoal.dev/uid={}", uid.as_str().unwrap()))
            ["items"]
            .take();
        let own = json!({"from": [{"podSelector": spec["podSelector"]}]});
        let expected = match owner["uid"] == job.resource()["metadata"]["uid"] {
            true => (2, json!([own])),
            false => (1, json!([own, {"ports": [{"port": 8443, "protocol": "TCP"}]}])),
        };
        assert_eq!((picked.as_array().unwrap().len(), spec["ingress"].clone()), expected);
    }
}

#[test]
#[ignore = "needs a cluster"]
fn each_job_has_its_own_key_and_no_key_shows_anywhere() {
    let (namespace, system) = (Namespace::new("restricted"), Namespace::system());
    let job = endless(&namespace, 1, 1);
    let spec = json!({"workers": {}, "failurePolicy": {"maxRestarts": 0}});
    namespace
        .submit("chatty", spec, crate::running(&["sh", "-c", "export -p; exit 1"]))
        .await_phase("Failed");
    let names = namespace.kubectl("get secrets -o jsonpath={.items[*].metadata.name}");
    let mut keys: Vec<_> = names.split(' ').map(|name| namespace.secret(name, "key")).collect();
    assert_ne!(keys[0], keys[1]);
    keys.push(system.secret("shoal-root-key", "key"));
    keys.push(system.secret("shoal-etcd-tls", "tls.key").lines().nth(1).unwrap().into());
    let shown = [
        namespace.kubectl("get tj,pods,events -o yaml"),
        namespace.logs("-l shoal.dev/job"),
        system.logs("-l app.kubernetes.io/name=shoal"),
        system.kubectl("get --raw /api/v1/namespaces/shoal-system/services/shoal-operator:metrics/proxy/metrics"),
    ];
    assert!(shown[1].contains("SHOAL_JOB") && shown[3].contains(&job.name));
    assert!(keys.iter().all(|key| key.len() >= 64 && !shown.concat().contains(key)));
}

#[test]
#[ignore = "needs a cluster"]
fn kubernetes_own_roles_take_in_shoals() {
    let namespace = Namespace::new("restricted");
    for (role, may_change) in
        [("view", false), ("shoal-viewer", false), ("edit", true), ("shoal-editor", true)]
    {
        namespace.kubectl(&format!("create rolebinding {role} --clusterrole={role} --user={role}"));
        let may =
            |words| namespace.try_kubectl(&format!("auth can-i --as={role} {words}"), "").is_ok();
        until("the binding", || may("list flinstances"));
        assert_eq!(
            [may("create trainingjobs"), may("patch trainingjobs --subresource=scale")],
            [may_change; 2]
        );
        assert!(!may("update trainingjobs --subresource=status"));
    }
}
