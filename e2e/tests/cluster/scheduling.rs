use serde_json::json;
use shoal_e2e::cluster::Namespace;
use shoal_e2e::until;

use crate::gated;

/// No such scheduler runs here. A cluster that lacks its CRD gets one that takes any fields.
#[test]
#[ignore = "needs a cluster"]
fn a_gang_has_its_pod_group_before_any_pod_and_it_follows_the_jobs_size() {
    let namespace = Namespace::new("restricted");
    let _claim = namespace.claim();
    for (gang, group, version, mark) in [
        (
            "Volcano",
            "scheduling.volcano.sh",
            "v1beta1",
            "/annotations/scheduling.k8s.io~1group-name",
        ),
        (
            "Coscheduling",
            "scheduling.x-k8s.io",
            "v1alpha1",
            "/labels/scheduling.x-k8s.io~1pod-group",
        ),
    ] {
        let (name, kind) = (gang.to_lowercase(), format!("podgroups.{group}"));
        let is_installed = namespace.try_kubectl(&format!("get crd {kind}"), "").is_ok();
        let spec = json!({"workers": {"replicas": 3, "minReplicas": 2}, "scheduling": {"gang": gang}, "embedding": {"servers": 1}, "storage": {"claimName": "data"}});
        let mut pod = gated();
        pod["schedulerName"] = "another".into();
        let job = namespace.submit(&name, spec, pod);
        if !is_installed {
            job.await_message("is that scheduler installed?");
            assert!(job.pods().is_empty());
            let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
            namespace.apply(&json!({
                "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
                "metadata": {"name": kind, "annotations": {"api-approved.kubernetes.io": "unapproved"}},
                "spec": {"group": group, "scope": "Namespaced", "names": {"plural": "podgroups", "kind": "PodGroup"},
                    "versions": [{"name": version, "served": true, "storage": true, "schema": schema}]},
            }));
        }
        until("its pods", || job.pods().len() == 3);
        let pods = namespace.get(&format!("pods -l shoal.dev/job={name}"))["items"].take();
        let own = || namespace.get(&kind)["items"][0].take();
        assert_eq!(own()["spec"]["minMember"], 3);
        for pod in pods.as_array().unwrap() {
            assert!(
                pod["metadata"].pointer(mark) == Some(&own()["metadata"]["name"])
                    && pod["spec"]["schedulerName"] == "another"
            );
        }
        namespace.shoal(&format!("scale {name} --min 3")).unwrap();
        until("a larger group", || own()["spec"]["minMember"] == 4);
    }
}
