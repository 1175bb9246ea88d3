use std::process::Command;

use shoal_e2e::cluster::{Namespace, output};
use shoal_e2e::source;

fn template(words: &str) -> Result<String, String> {
    let mut helm = Command::new("helm");
    output(
        helm.args(["template", "other"]).arg(source("charts/shoal")).args(words.split_whitespace()),
        "",
    )
}

#[test]
#[ignore = "needs a cluster"]
fn the_operator_may_do_only_what_it_needs() {
    let system = Namespace::system();
    let may = |words| {
        let asked =
            format!("auth can-i --as=system:serviceaccount:shoal-system:shoal-operator {words}");
        system.try_kubectl(&asked, "").is_ok()
    };
    assert!(may("create pods -A") && may("get secret/shoal-root-key"));
    for words in [
        "get secrets -A",
        "list secrets",
        "create pods --subresource=exec -A",
        "update trainingjobs -A",
        "get nodes",
    ] {
        assert!(!may(words), "{words}");
    }
}

#[test]
#[ignore = "needs a cluster"]
fn the_chart_passes_plain_kubectl_apply_under_restricted_pod_security() {
    let namespace = Namespace::new("restricted");
    namespace.kubectl(&format!(
        "label namespace {} pod-security.kubernetes.io/warn=restricted",
        namespace.name
    ));
    let without_crd = "-s templates/operator.yaml -s templates/etcd.yaml -s templates/rbac.yaml";
    let manifests = template(&format!("--namespace {} {without_crd}", namespace.name)).unwrap();
    namespace.try_kubectl("apply --dry-run=server --warnings-as-errors -f -", &manifests).unwrap();
    namespace
        .try_kubectl("apply --dry-run=server -f -", &template("-s templates/crd.yaml").unwrap())
        .unwrap();
}

#[test]
#[ignore = "needs a cluster"]
fn the_chart_renders_the_same_each_time_and_refuses_mistakes_by_name() {
    let values = "--set image.registry=mirror.example/,image.tag=20270102,imagePullSecrets[0].name=pull,podMonitor.enabled=true,alerts.enabled=true";
    let manifests = template(values).unwrap();
    assert!(template(values).unwrap() == manifests && !manifests.contains("kind: Secret"));
    for text in [
        "--image=mirror.example/shoal:20270102",
        "--image-pull-secrets=pull",
        "kind: PodMonitor",
        "#shoalnoleader",
    ] {
        assert!(manifests.contains(text), "{text}");
    }
    for (value, words) in [
        ("etcd.replicas=2", "etcd/replicas"),
        ("watchNamespace={a}", "watchNamespace"),
        ("etcd.endpoints={https://a:2379}", "etcd.tlsSecretName"),
    ] {
        assert!(template(&format!("--set {value}")).unwrap_err().contains(words), "{value}");
    }
}
