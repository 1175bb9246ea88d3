use std::process::{Command, Stdio};

use serde_json::{Value, json};
use shoal_e2e::cluster::{Background, Namespace, output};
use shoal_e2e::{GARBAGE, send_garbage, source, until};

use crate::{endless, endless_with, federating, recommending, running};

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
        "sites",
        json!({"cohort": {"size": 3}, "privacy": {"clipNorm": 1, "noiseMultiplier": 1}}),
    );
    federating(&namespace, "open", json!({"cohort": {"size": 3}}));
    namespace.submit("held", json!({"workers": {}}), crate::gated());
    // A series' first increase is invisible to rate(), so etcd is given more to do.
    namespace.shell(&job.pod_names()[0], "kill -9 -1").unwrap();
    let installed = system.get("configmap -l grafana_dashboard=1");
    let files = installed["items"][0]["data"].as_object().unwrap().values();
    let dashboards: Vec<Value> =
        files.map(|file| serde_json::from_str(file.as_str().unwrap()).unwrap()).collect();
    let panels = dashboards.iter().flat_map(|dashboard| dashboard["panels"].as_array().unwrap());
    let targets = panels.flat_map(|panel| panel["targets"].as_array().unwrap());
    let queries: Vec<_> = targets.map(|target| target["expr"].as_str().unwrap()).collect();
    assert!(dashboards.len() == 4 && queries.len() >= 40);
    for query in queries {
        let query = query
            .replace("$namespace", &namespace.name)
            .replace("$job", ".*")
            .replace("$__rate_interval", "1m");
        until(&query, || values(&query).iter().any(|value| value.is_finite()));
    }
    let ours = format!("job_namespace=\"{}\"", namespace.name);
    until("accuracy", || {
        values(&format!(
            "shoal_job_metric{{{ours}, job_name=\"train\", metric=\"accuracy\"}} > 0.9"
        ))
        .len()
            == 1
    });
    let uneven = "exec shoal workload classify --epochs=10000 --pause-ms=$((RANK == 1 ? 200 : 0))";
    namespace.submit("uneven", json!({"workers": {"replicas": 3}}), running(&["sh", "-c", uneven]));
    let its = format!("{{{ours}, job_name=\"uneven\"}}");
    let is_plain = format!(
        "shoal_job_collectives_share{its} > 0.55 and shoal_job_slowest_rank_collectives_share{its} < 0.2"
    );
    until("the slowest rank", || {
        values(&format!("shoal_job_slowest_rank{its} and ({is_plain})")) == [1.0]
    });
    until("the restart", || values(&format!("sum(shoal_job_restarts_total{{{ours}}})")) == [1.0]);

    let alerts = std::fs::read_to_string(source("charts/shoal/alerts.yaml")).unwrap();
    for name in alerts
        .split(|it: char| !it.is_alphanumeric() && it != '_')
        .filter(|it| it.starts_with("shoal_"))
    {
        assert!(!values(name).is_empty(), "an alert reads {name}");
    }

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

#[test]
#[ignore = "needs promtool"]
fn each_alert_fires_stays_quiet_and_has_a_runbook_entry() {
    output(
        Command::new("promtool")
            .args(["test", "rules"])
            .arg(source("e2e/tests/cluster/alerts.yaml")),
        "",
    )
    .unwrap();
    let [rules, tests, runbook] =
        ["charts/shoal/alerts.yaml", "e2e/tests/cluster/alerts.yaml", "docs/runbook.md"]
            .map(|file| std::fs::read_to_string(source(file)).unwrap());
    for alert in rules.lines().filter_map(|line| line.trim().strip_prefix("- alert: ")) {
        assert!(tests.contains(alert) && runbook.contains(&format!("## {alert}\n")), "{alert}");
    }
}
