use std::process::{Command, Stdio};

use serde_json::{Value, json};
use shoal_e2e::cluster::{Background, Namespace, output};
use shoal_e2e::{GARBAGE, send_garbage, until};

use crate::{endless, endless_with, federating, recommending};

#[test]
#[ignore = "needs a cluster"]
fn prometheus_scrapes_the_job_and_every_dashboard_query_has_data() {
    let (namespace, system) = (Namespace::new("restricted"), Namespace::system());
    let (_forward, target) = system.forward("service/shoal-operator", 8080);
    let folder = tempfile::tempdir().unwrap();
    let config = format!(
        "global: {{scrape_interval: 500ms}}\n\
         scrape_configs: [{{job_name: shoal, static_configs: [{{targets: ['127.0.0.1:{target}']}}]}}]"
    );
    std::fs::write(folder.path().join("prometheus.yml"), config).unwrap();
    let address = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let mut prometheus = Command::new("prometheus");
    prometheus.args([
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=data",
        &format!("--web.listen-address={address}"),
    ]);
    let _prometheus =
        Background(prometheus.current_dir(&folder).stderr(Stdio::null()).spawn().unwrap());
    let values = |query: &str| -> Vec<f64> {
        let answer = output(
            Command::new("promtool").args([
                "query",
                "instant",
                "-o",
                "json",
                &format!("http://{address}"),
                query,
            ]),
            "",
        );
        let series: Vec<Value> = serde_json::from_str(&answer.unwrap_or("[]".into())).unwrap();
        series.iter().map(|one| one["value"][1].as_str().unwrap().parse().unwrap()).collect()
    };
    until("the first scrape", || values("up") == [1.0]);

    let _claim = namespace.claim();
    let job = endless_with(
        &namespace,
        json!({"workers": {"replicas": 2}, "storage": {"claimName": "data"}}),
    );
    recommending(&namespace, 1);
    federating(
        &namespace,
        json!({"cohort": {"size": 3}, "privacy": {"clipNorm": 1, "noiseMultiplier": 1}}),
    );
    // A series' first increase is invisible to rate(), so etcd is given more to do.
    namespace.shell(&job.pod_names()[0], "kill -9 -1").unwrap();
    let installed = system.get("configmap -l grafana_dashboard=1");
    let files = installed["items"][0]["data"].as_object().unwrap().values();
    let dashboards: Vec<Value> =
        files.map(|file| serde_json::from_str(file.as_str().unwrap()).unwrap()).collect();
    let panels = dashboards.iter().flat_map(|dashboard| dashboard["panels"].as_array().unwrap());
    let targets = panels.flat_map(|panel| panel["targets"].as_array().unwrap());
    let queries: Vec<_> = targets.map(|target| target["expr"].as_str().unwrap()).collect();
    assert!(queries.len() >= 10);
    for query in queries {
        let query = query
            .replace("$namespace", &namespace.name)
            .replace("$job", ".*")
            .replace("$__rate_interval", "1m");
        until(&query, || values(&query).iter().any(|value| value.is_finite()));
    }
    let ours = format!("job_namespace=\"{}\"", namespace.name);
    until("accuracy", || {
        values(&format!("shoal_job_metric{{{ours}, metric=\"accuracy\"}} > 0.9")).len() == 1
    });
    until("the restart", || values(&format!("sum(shoal_job_restarts_total{{{ours}}})")) == [1.0]);

    namespace.kubectl("delete trainingjobs,flinstances --all");
    until("its series to go", || values(&format!("{{{ours}}}")).is_empty());
}

#[test]
#[ignore = "needs a cluster"]
fn garbage_on_the_operators_ports_does_no_harm() {
    let (namespace, system) = (Namespace::new("restricted"), Namespace::system());
    let job = endless(&namespace, 2, 2);
    let started = || system.kubectl("get pods -o jsonpath={..running.startedAt}");
    let before = started();
    for (port, garbage) in
        [7443, 8080].into_iter().flat_map(|port| GARBAGE.map(|garbage| (port, garbage)))
    {
        // kubectl stops forwarding once a connection is reset.
        let (_forward, port) = system.forward("service/shoal-operator", port);
        send_garbage(port, garbage);
    }
    assert_eq!((&job.await_training(2)["recoveries"], started()), (&0.into(), before));
}
