use std::process::Command;

use shoal_e2e::cluster::{Namespace, output};
use shoal_e2e::source;

fn template(words: &str) -> String {
    let mut helm = Command::new("helm");
    output(
        helm.args(["template", "other"]).arg(source("charts/shoal")).args(words.split_whitespace()),
        "",
    )
    .unwrap()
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
    let manifests = template(&format!("--namespace {} {without_crd}", namespace.name));
    namespace.try_kubectl("apply --dry-run=server --warnings-as-errors -f -", &manifests).unwrap();
    namespace
        .try_kubectl("apply --dry-run=server -f -", &template("-s templates/crd.yaml"))
        .unwrap();
}

#[test]
#[ignore = "needs a cluster"]
fn an_external_etcd_takes_the_place_of_the_bundled_one() {
    let manifests = template("--set etcd.endpoints={http://a:2379,http://b:2379}");
    assert!(
        manifests.contains("--etcd=http://a:2379,http://b:2379")
            && !manifests.contains("StatefulSet")
    );
}
