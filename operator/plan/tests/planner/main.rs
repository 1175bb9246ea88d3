mod clock;
mod guards;
mod kueue;

use std::collections::BTreeSet;

use k8s_openapi::jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};
use shoal_control::{Crash, Failure, Outcome, View, Waiting};
use shoal_core::env::ControlAddress;
use shoal_core::{Figure, Role};
use shoal_crds::{Phase, TrainingJob};
use shoal_plan::render::{self, Site};
use shoal_plan::{NewPod, Plan, Pod, PodState, Refusal, Seen, names, needs_control, plan, roster};

fn job_with(name: &str, replicas: u32, spec: Value) -> TrainingJob {
    serde_json::from_value(json!({
        "metadata": {"name": name, "namespace": "team", "uid": "u1", "generation": 1},
        "spec": {"workers": {"replicas": replicas, "template": {"spec": spec}}},
    }))
    .unwrap()
}

fn job(replicas: u32) -> TrainingJob {
    job_with(
        "job",
        replicas,
        json!({"containers": [{"image": "mine", "command": ["python"], "args": ["a.py"]}]}),
    )
}

fn at(second: i64) -> Timestamp {
    Timestamp::UNIX_EPOCH + SignedDuration::from_secs(second)
}

fn pods(count: u32) -> Vec<Pod> {
    (0..count)
        .map(|index| Pod {
            state: PodState::Running,
            ..Pod::new(format!("p{index}"), (Role::Worker, index), at(0))
        })
        .collect()
}

fn running(pods: &[Pod]) -> View {
    let connected = pods.iter().map(|pod| pod.name.clone()).collect();
    View { launched: true, ready: pods.len() as u32, connected, ..View::default() }
}

fn plan_at(second: i64, job: &TrainingJob, pods: &[Pod], view: View) -> Plan {
    plan(job, &Seen { pods, control: Ok(view), refusal: None, image: None, now: at(second) })
}

fn created(plan: &Plan) -> Vec<u32> {
    plan.create.iter().map(|pod| pod.seat.1).collect()
}

#[test]
fn thirty_deleted_pods_are_replaced_together_under_new_names() {
    let first = plan_at(0, &job(30), &[], View::default());
    let deleted =
        |new: &NewPod| Pod { deleting: true, ..Pod::new(new.name.clone(), new.seat, at(0)) };
    let second =
        plan_at(9, &job(30), &first.create.iter().map(deleted).collect::<Vec<_>>(), running(&[]));
    assert_eq!((created(&second), second.delete.len()), ((0..30).collect(), 0));
    let names: BTreeSet<_> =
        first.create.iter().chain(&second.create).map(|pod| &pod.name).collect();
    assert_eq!(names.len(), 60);
}

#[test]
fn scaling_down_deletes_the_highest_indexes_and_a_duplicate_goes_too() {
    let mut pods = pods(4);
    pods.push(Pod::new("again".into(), (Role::Worker, 1), at(5)));
    let plan = plan_at(9, &job(2), &pods, running(&pods));
    assert_eq!(
        (plan.delete, plan.create),
        (vec!["p2".into(), "p3".into(), "again".into()], vec![])
    );
}

#[test]
fn a_lost_pod_is_replaced_away_from_its_node() {
    let mut pods = pods(2);
    pods[1].node = Some("dead".into());
    let mut view = running(&pods);
    (view.retired, view.ledger.lost) = (["p1".into()].into(), ["p1".into()].into());
    let plan = plan_at(9, &job(2), &pods, view);
    assert_eq!((&plan.delete[..], created(&plan)), (&["p1".into()][..], vec![1]));
    assert_eq!(plan.create[0].avoid, ["dead".into()].into());
}

#[test]
fn a_pod_is_made_again_if_its_node_dies_first_or_the_node_that_it_avoids_returns() {
    let mut pods = pods(3);
    (pods[0].node, pods[0].deleting) = (Some("dead".into()), true);
    (pods[1].node, pods[1].state) = (Some("dead".into()), PodState::Pending(None));
    (pods[2].node, pods[2].state) = (None, PodState::Pending(Some("cannot be scheduled".into())));
    pods[2].avoids = ["dead".into()].into();
    let mut view = running(&pods);
    view.ledger.lost = ["p0".into()].into();
    assert_eq!(plan_at(9, &job(3), &pods, view).delete, ["p1"]);
    assert_eq!(plan_at(9, &job(3), &pods[1..], running(&pods)).delete, ["p2"]);
}

#[test]
fn a_crashed_pod_stays_until_it_is_counted_but_an_evicted_one_is_free() {
    let mut pods = pods(2);
    pods[0].state =
        PodState::Crashed(Crash { reason: "ran out of memory".into(), ..Crash::default() });
    pods[1].state = PodState::Ended(None);
    assert_eq!(roster(&job(2), &pods, at(0)).pods.keys().collect::<Vec<_>>(), ["p0"]);
    assert_eq!(plan_at(9, &job(2), &pods, running(&pods)).delete, ["p1"]);
    assert!(
        plan_at(1, &job(2), &pods, running(&pods)).create.is_empty(),
        "too soon after its creation"
    );
}

#[test]
fn nothing_is_written_when_nothing_has_changed_and_progress_is_spaced_out() {
    let (mut job, pods) = (job(2), pods(2));
    let at_step = |step| View { step, ..running(&pods) };
    job.status = Some(plan_at(10, &job, &pods, at_step(5)).status);
    let same =
        |second, step| Some(plan_at(second, &job, &pods, at_step(step)).status) == job.status;
    assert!(same(999, 5) && same(11, 6) && !same(12, 6));
    let just_started = View { listening: true, ..View::default() };
    assert_eq!(Some(plan_at(20, &job, &pods, just_started).status), job.status);
}

#[test]
fn a_failed_job_names_the_cause_keeps_its_pods_and_never_runs_again() {
    let (mut job, mut pods) = (job(2), pods(2));
    let mut view = running(&pods);
    let (reason, log) = ("exited with code 1".into(), vec!["ValueError: no".into()]);
    view.ledger.last_failure =
        Some(Failure { pod: "p1".into(), local_rank: Some(0), reason, log, step: 7 });
    view.ledger.outcome = Some(Outcome::OutOfRestarts);
    let plan = plan_at(9, &job, &pods, view);
    let expected = "Process 0 of pod p1 exited with code 1 after step 7, and maxRestarts (3) is spent. \
        Its last line: ValueError: no";
    assert_eq!((plan.status.phase, &*plan.status.message), (Phase::Failed, expected));
    assert_eq!(
        plan.events.iter().map(|event| event.reason).collect::<Vec<_>>(),
        ["WorkerFailed", "Failed"]
    );

    job.status = Some(plan.status);
    pods.iter_mut().for_each(|pod| pod.state = PodState::Ended(None));
    pods[0].has_sidecars = true;
    assert!(!needs_control(&job, &pods));
    let plan = plan_at(99, &job, &pods, View::default());
    assert_eq!((plan.delete.len(), plan.stop), (0, vec!["p0".into()]));
    let plan = plan_at(99, &job, &[], View::default());
    assert_eq!((plan.create.len(), Some(plan.status)), (0, job.status));
}

#[test]
fn a_finished_job_deletes_only_the_pods_that_cannot_start() {
    let (mut job, mut pods) = (job(3), pods(3));
    job.status = Some(shoal_plan::failed(<_>::default(), "over", at(0)));
    (pods[0].state, pods[0].node) = (PodState::Pending(None), Some("node".into()));
    (pods[1].state, pods[1].node) =
        (PodState::Pending(Some("no image".into())), Some("node".into()));
    pods[2].state = PodState::Pending(None);
    assert_eq!(plan_at(1, &job, &pods, View::default()).delete, ["p1", "p2"]);
}

#[test]
fn a_refused_pod_shows_in_the_status_and_only_a_bad_template_fails_the_job() {
    for (is_final, phase) in [(false, Phase::Pending), (true, Phase::Failed)] {
        let refusal =
            Some(Refusal { what: "a pod".into(), message: "exceeded quota".into(), is_final });
        let plan = plan(
            &job(1),
            &Seen { pods: &[], control: Ok(View::default()), refusal, image: None, now: at(0) },
        );
        assert!(
            plan.status.phase == phase
                && plan.status.message.contains("exceeded quota")
                && plan.create.is_empty()
        );
    }
}

#[test]
fn no_pod_is_touched_while_the_store_is_away() {
    let control = Err(Some(Waiting::Store("no answer".into())));
    let plan = plan(&job(1), &Seen { pods: &[], control, refusal: None, image: None, now: at(0) });
    assert!(plan.create.is_empty() && plan.status.message.contains("store: no answer"));
}

fn observe(status: Value) -> Pod {
    let pod = json!({
        "metadata": {"name": "p", "labels": {names::INDEX_LABEL: "0", names::ROLE_LABEL: "worker"}, "creationTimestamp": at(0).to_string()},
        "spec": {"containers": [{"name": "main"}, {"name": "sidecar"}]},
        "status": status,
    });
    Pod::observe(&serde_json::from_value(pod).unwrap()).unwrap()
}

#[test]
fn kubernetes_states_are_told_apart() {
    let main = |state: Value| json!([{"name": "sidecar", "state": {"running": {}}}, {"name": "main", "state": state}]);
    let ended =
        |code: i32, reason: &str| main(json!({"terminated": {"exitCode": code, "reason": reason}}));
    let condition =
        |kind: &str, status: &str| json!({"type": kind, "status": status, "message": "why"});
    let state = |status| format!("{:?}", observe(status).state);
    for (status, expected) in [
        (
            json!({"containerStatuses": ended(137, "OOMKilled")}),
            "Crashed(Crash { cause: Cause { reason: OutOfMemory, code: 137 }, reason: \"ran out of memory",
        ),
        (json!({"containerStatuses": ended(0, "Completed")}), "Ended(None)"),
        (json!({"containerStatuses": ended(255, "Unknown")}), "Ended(None)"),
        (
            json!({"phase": "Failed", "reason": "Evicted", "containerStatuses": ended(137, "Error")}),
            "Ended(Some",
        ),
        (
            json!({"conditions": [condition("DisruptionTarget", "True")], "containerStatuses": ended(1, "")}),
            "Ended(Some",
        ),
        (json!({"phase": "Failed", "initContainerStatuses": ended(2, "Error")}), "Crashed"),
        (
            json!({"conditions": [condition("PodScheduled", "False")]}),
            "Pending(Some(\"cannot be scheduled: why",
        ),
        (
            json!({"containerStatuses": main(json!({"waiting": {"reason": "ErrImagePull"}}))}),
            "Pending(Some(\"cannot start",
        ),
    ] {
        assert!(state(status.clone()).starts_with(expected), "{}", state(status));
    }
    assert!(observe(json!({"conditions": [condition("Ready", "False"), condition("ContainersReady", "True")]})).doubted);
    assert!(!observe(json!({"conditions": [condition("Ready", "False"), condition("ContainersReady", "False")]})).doubted);
    let gated = json!({"type": "Ready", "status": "False", "reason": "ReadinessGatesNotReady"});
    assert!(!observe(json!({"conditions": [gated, condition("ContainersReady", "True")]})).doubted);
}

#[test]
fn a_failed_init_container_is_blamed_and_not_the_sidecar_that_was_killed_for_it() {
    let ended = |name, code| json!({"name": name, "state": {"terminated": {"exitCode": code}}});
    let inits = [ended("proxy", 137), ended("download", 2)];
    let state = observe(json!({"phase": "Failed", "initContainerStatuses": inits})).state;
    let PodState::Crashed(crash) = state else { panic!("{state:?}") };
    assert_eq!(crash.reason, "exited with code 2 in container download");
}

#[test]
fn a_dot_and_a_dash_give_different_services() {
    let [dash, dot] = ["a-b", "a.b"].map(|name| names::service(&job_with(name, 1, json!({}))));
    assert_eq!(dash, "fl-a-b");
    assert!(dot != dash && !dot.contains('.'), "{dot}");
}

fn rendered(job: &TrainingJob) -> Value {
    render_one(job, &plan_at(0, job, &[], View::default()).create[0])
}

fn render_one(job: &TrainingJob, pod: &NewPod) -> Value {
    let control = ControlAddress { address: "operator:1".into(), public_key: "public".into() };
    let site = Site {
        image: render::Image { name: "shoal:1".into(), pull_secrets: vec!["ours".into()] },
        pull_policy: "Never".into(),
        control,
    };
    render::pod(job, pod, &site, "secret")
}

#[test]
fn a_pod_has_a_process_for_each_gpu_unless_it_says_otherwise() {
    for (gpus, stated, processes) in
        [(json!(4), None, 4), (json!("2"), None, 2), (json!(0), None, 1), (json!(4), Some(1), 1)]
    {
        let container =
            json!({"command": ["a"], "resources": {"limits": {"nvidia.com/gpu": gpus}}});
        let mut job = job_with("job", 1, json!({"containers": [container]}));
        job.spec.workers.processes_per_pod = stated;
        let wanted = json!({"name": "SHOAL_PROCESSES", "value": processes.to_string()});
        assert!(
            rendered(&job)["spec"]["containers"][0]["env"].as_array().unwrap().contains(&wanted)
        );
    }
}

#[test]
fn the_agent_is_copied_into_other_images_only() {
    let spec = &rendered(&job(1))["spec"];
    assert_eq!(spec["containers"][0]["command"], json!(["/.shoal/shoal-agent", "--"]));
    assert_eq!(spec["containers"][0]["args"], json!(["python", "a.py"]));
    assert_eq!(spec["initContainers"][0]["resources"]["limits"]["memory"], "128Mi");
    let limits = json!({"cpu": 4, "memory": "1Gi", "nvidia.com/gpu": 1});
    let limited = json!({"containers": [{"image": "mine", "command": ["a"], "resources": {"limits": limits}}]});
    let resources =
        &rendered(&job_with("job", 1, limited))["spec"]["initContainers"][0]["resources"];
    assert_eq!(
        (&resources["requests"], &resources["limits"]),
        (&resources["limits"], &json!({"cpu": 4, "memory": "1Gi"}))
    );
    assert_eq!(spec["automountServiceAccountToken"], false);

    let mounts = json!([{"name": "mine", "mountPath": "/dev/shm/"}]);
    let spec = &rendered(&job_with(
        "job",
        1,
        json!({"containers": [{"args": ["status"], "volumeMounts": mounts}]}),
    ))["spec"];
    assert_eq!(spec["containers"][0]["args"], json!(["shoal", "status"]));
    assert!(spec["initContainers"].is_null() && !spec.to_string().contains("shoal-shm"));
}

#[test]
fn a_template_of_the_wrong_shape_is_left_for_the_api_server_to_name() {
    let spec = json!({"volumes": "none", "affinity": 3, "containers": [{"command": ["a"], "env": {"A": "1"}}]});
    let pod = rendered(&job_with("job", 1, spec));
    assert_eq!(
        (&pod["spec"]["volumes"], &pod["spec"]["containers"][0]["env"]),
        (&json!("none"), &json!({"A": "1"}))
    );
}

#[test]
fn the_longest_names_are_shortened_and_stay_distinct() {
    let named = |last| {
        let job = job_with(
            &format!("{}{last}", "a.".repeat(126)),
            1,
            json!({"containers": [{"command": ["a"]}]}),
        );
        [
            names::job_label(&job),
            names::pod(&job, (Role::Server, 9999), ""),
            names::secret(&job, "key"),
        ]
    };
    for (one, other) in named('x').iter().zip(named('y')) {
        assert!(one.len() <= 63 && *one != other && !one.contains(".-"), "{one}");
    }
}

#[test]
fn servers_have_seats_of_their_own_and_one_is_added_at_a_time_up_to_the_most() {
    let mut job = job(1);
    job.spec.embedding = serde_json::from_value(json!({"servers": 1, "maxServers": 2})).unwrap();
    let seats = |plan: &Plan| Vec::from_iter(plan.create.iter().map(|pod| pod.seat));
    assert_eq!(
        seats(&plan_at(0, &job, &[], View::default())),
        [(Role::Server, 0), (Role::Worker, 0)]
    );
    for (holding, fullest, wanted) in [(1, 700, 1), (1, 900, 2), (1, 900, 2), (2, 900, 2)] {
        let mut view = running(&pods(1));
        (view.tables.figures[Figure::Servers], view.tables.figures[Figure::Fullest]) =
            (holding, fullest);
        job.status = Some(plan_at(9, &job, &pods(1), view).status);
        assert_eq!(job.servers(), wanted);
    }
}

#[test]
fn a_pod_gets_the_agents_pull_secret_and_stays_out_of_meshes_unless_it_asks_in() {
    let mut job = job(1);
    let pod = rendered(&job);
    assert_eq!(pod["metadata"]["labels"]["sidecar.istio.io/inject"], "false");
    assert_eq!(pod["metadata"]["annotations"]["linkerd.io/inject"], "disabled");
    let template = &mut job.spec.workers.template.0;
    template["metadata"]["annotations"] = json!({"sidecar.istio.io/inject": "true"});
    template["spec"]["imagePullSecrets"] = json!([{"name": "theirs"}]);
    let pod = rendered(&job);
    assert!(pod["metadata"]["labels"]["sidecar.istio.io/inject"].is_null());
    assert_eq!(pod["spec"]["imagePullSecrets"], json!([{"name": "ours"}, {"name": "theirs"}]));
}
