//! A job with tables and a federated instance, under seeded faults of every kind. The cluster must be
//! on this machine.

mod census;
mod faults;

use std::fs;
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use shoal_core::env;
use shoal_e2e::cluster::{Job, Namespace};
use shoal_e2e::{eventually, program, until};

use self::census::Census;
use self::faults::Storm;
use crate::running;

#[test]
#[ignore = "needs a cluster"]
fn a_storm_of_faults_changes_no_result_and_leaves_nothing_behind() {
    let seed = env::read("SHOAL_E2E_CHAOS_SEED").unwrap_or(1);
    let length = Duration::from_secs(env::read("SHOAL_E2E_CHAOS_SECONDS").unwrap_or(60));
    let namespace = Namespace::new("restricted");
    let claim = namespace.claim();
    let folder = claim.folder.path();
    fs::copy(program("shoal-tables"), folder.join("shoal-tables")).unwrap();
    let job = start_job(&namespace);
    start_instance(&namespace, "sites", 10_000, 400);

    let (mut storm, mut census) = (Storm::new(&namespace, seed), Census::default());
    let (mut before, start) = (await_calm(&job), Instant::now());
    let mut longest = Duration::ZERO;
    while start.elapsed() < length {
        let share = start.elapsed().div_duration_f64(length);
        print!("{:4} s:", start.elapsed().as_secs());
        let most_lost = storm.strike(share);
        let struck = Instant::now();
        let after = await_calm(&job);
        longest = longest.max(struck.elapsed());
        let lost = after["lostSteps"].as_u64().unwrap() - before["lostSteps"].as_u64().unwrap();
        println!(" calm after {:.1?}, at step {}, {lost} lost", struck.elapsed(), after["step"]);
        assert!(most_lost.is_none_or(|most| lost <= most), "{after:#}");
        census.take(&namespace, share);
        before = after;
    }
    println!("{} faults. The longest wait for calm was {longest:.1?}", storm.count);

    // The program has checked every row and its model at each step, and now checks whole tables.
    fs::write(folder.join("finish"), "").unwrap();
    let iterations = instance(&namespace, "sites")["iteration"].as_u64().unwrap() + 20;
    namespace.kubectl(&format!(
        "patch fl sites --type=merge -p {}",
        json!({"spec": {"iterations": iterations}})
    ));
    let status = job.await_phase("Succeeded");
    until("its verdict", || namespace.logs("-l e2e=worker").contains("is right"));
    println!("The job made {} steps, and lost {}", status["step"], status["lostSteps"]);

    start_instance(&namespace, "calm", iterations, 0);
    let [stormy, calm] = ["sites", "calm"].map(|name| {
        let mut status = instance(&namespace, name);
        while status["phase"] != "Succeeded" {
            status = await_iteration(&namespace, name);
        }
        println!("{name} made {iterations} iterations, and {} failed", status["failedIterations"]);
        let out = folder.join(name);
        namespace.shoal(&format!("export {name} --out {}", out.display())).unwrap();
        let model = fs::read(out.join("model.safetensors")).unwrap();
        shoal_storage::Bundle::parse(&model.into()).unwrap().tensors
    });
    assert!(!calm.is_empty() && stormy == calm, "the faults changed the model");
    census.check();
}

/// Any exit of its own, as from a wrong row, fails it.
fn start_job(namespace: &Namespace) -> Job<'_> {
    let mut pod = running(&["./shoal-tables", "--step-ms=50", "--cache=200", "--ids=5000"]);
    pod["containers"][0]["workingDir"] = "/shoal-storage".into();
    let spec = json!({
        "workers": {"replicas": 3, "minReplicas": 2},
        "embedding": {"servers": 2},
        "storage": {"claimName": "data"},
        "checkpoint": {"everySeconds": 10},
        "failurePolicy": {"maxRestarts": 10, "rules": [{"action": "Fail", "reasons": ["Error"]}]},
    });
    namespace.submit("rows", spec, pod)
}

/// Every iteration needs every client, so that there is one right model.
fn start_instance(namespace: &Namespace, name: &str, iterations: u64, pause_ms: u64) {
    let pod = running(&["shoal", "workload", "fl-client", &format!("--pause-ms={pause_ms}")]);
    let spec = json!({
        "iterations": iterations,
        "servers": if pause_ms == 0 { 1 } else { 2 },
        "storage": {"claimName": "data"},
        "cohort": {"size": 3, "minUpdates": 3, "updateWindowSeconds": 5, "maskingWindowSeconds": 3},
        "strategy": {"name": "FedAdam"},
        "clients": {"replicas": 3, "template": {"spec": pod}},
    });
    namespace.apply(&json!({"apiVersion": "shoal.dev/v1alpha1", "kind": "FLInstance", "metadata": {"name": name}, "spec": spec}));
}

fn instance(namespace: &Namespace, name: &str) -> Value {
    namespace.get(&format!("fl {name}"))["status"].take()
}

fn await_iteration(namespace: &Namespace, name: &str) -> Value {
    let before = instance(namespace, name)["iteration"].as_u64().or(Some(0));
    eventually("an iteration", || {
        let status = instance(namespace, name);
        assert!(status["phase"] != "Failed", "{status:#}");
        (status["iteration"].as_u64() > before || status["phase"] == "Succeeded").then_some(status)
    })
}

/// Waits until both are whole and have gone on since, and returns the job's status.
fn await_calm(job: &Job<'_>) -> Value {
    let spec = job.resource()["spec"].take();
    let is_whole = |status: &Value| {
        let tables = &status["embedding"];
        status["readyWorkers"] == spec["workers"]["replicas"]
            && status["waitingFor"].is_null()
            && tables["readyServers"] == spec["embedding"]["servers"]
            && tables["copies"] == 2
            && tables["movingShards"] == 0
    };
    // The first change may be of a status from before the faults.
    let mut status = job.resource()["status"].take();
    for _ in 0..2 {
        let step = status["step"].as_u64();
        status = job.await_status("calm", |now| is_whole(now) && now["step"].as_u64() > step);
    }
    await_iteration(job.namespace, "sites");
    status
}
