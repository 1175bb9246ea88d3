use shoal_crds::TrainingJob;
use shoal_crds::manifest::parse;

const GOOD: &str = "\
apiVersion: shoal.dev/v1alpha1
kind: TrainingJob
metadata: {name: a}
spec:
  workers:
    replicas: 4
    template: {spec: {containers: [{name: main, command: [python, a.py]}]}}
";

fn job(text: &str) -> TrainingJob {
    parse(text).unwrap().jobs.remove(0)
}

#[test]
fn every_example_is_valid() {
    let folder = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../examples")).unwrap();
    let files: Vec<_> = folder
        .map(|entry| entry.unwrap().path())
        .filter(|path| path.extension().unwrap() == "yaml")
        .collect();
    assert!(!files.is_empty());
    for file in files {
        assert_eq!(
            parse(&std::fs::read_to_string(&file).unwrap()).unwrap().unknown,
            [""; 0],
            "{file:?}"
        );
    }
}

#[test]
fn defaults_are_the_documented_ones() {
    let spec = job(GOOD).spec;
    let policy = spec.failure_policy;
    assert_eq!(
        (spec.workers.min_replicas(), spec.workers.processes(), spec.network.encryption),
        (4, 1, true)
    );
    assert_eq!(
        (policy.max_restarts, policy.heartbeat_timeout_seconds, policy.hang_timeout_seconds),
        (3, 5, 1800)
    );
}

#[test]
fn files_as_people_save_them_give_the_same_job() {
    let among_others = format!("---\napiVersion: v1\nkind: Namespace\n---\n{GOOD}---\n# nothing\n");
    let json = serde_json::to_string(&job(GOOD)).unwrap();
    let with_null = format!("{GOOD}  failurePolicy:\n");
    for text in
        [GOOD.replace('\n', "\r\n"), format!("\u{feff}{GOOD}"), among_others, json, with_null]
    {
        assert_eq!(job(&text).spec, job(GOOD).spec, "{text}");
    }
}

#[test]
fn a_file_mode_is_octal() {
    let text = GOOD
        .replace("{containers", "{volumes: [{name: v, secret: {defaultMode: 0440}}], containers");
    assert_eq!(
        job(&text).spec.workers.template.0["spec"]["volumes"][0]["secret"]["defaultMode"],
        0o440
    );
}

#[test]
fn mistakes_name_the_field_and_the_reason() {
    for (from, to, expected) in [
        ("replicas: 4", "replicas: 0", "spec.workers.replicas: must be between 1 and 10000"),
        ("replicas: 4", "replicas: four", "spec.workers.replicas: invalid type: string"),
        ("replicas: 4", "replica: 4", "spec.workers.replica: unknown field"),
        (
            "replicas: 4",
            "minReplicas: 2",
            "spec.workers.minReplicas: must not be greater than replicas",
        ),
        ("replicas: 4", "replicas: 4\n    replicas: 5", "duplicate"),
        (
            "  workers:",
            "  failurePolicy: {maxRestarts: -1}\n  workers:",
            "maxRestarts: must be at least 0",
        ),
        (
            "command: [python, a.py]",
            "image: mine",
            "spec.workers.template.spec.containers: the first container needs",
        ),
        (
            "a.py]",
            "a.py, 5]",
            "containers[0].command[2]: invalid type: integer `5`, expected a string (put it in",
        ),
        ("[{name: main, command: [python, a.py]}]", "[]", "containers: must have at least one"),
        (
            "{spec: {containers",
            "{spec: {container",
            "spec.workers.template.spec.containers: required",
        ),
        ("name: a}", "name: My_Job}", "metadata.name: \"My_Job\" must be"),
        ("v1alpha1", "v1", "apiVersion: \"shoal.dev/v1\" should be"),
        ("TrainingJob", "Trainingjob", "kind: \"Trainingjob\" should be"),
        ("    replicas", "\treplicas", "line 6"),
    ] {
        let error = parse(&GOOD.replace(from, to)).err().expect(to).to_string();
        assert!(error.contains(expected), "{to}: {error}");
    }
}

#[test]
fn unknown_pod_fields_pass_through_and_are_listed() {
    let manifest = parse(&GOOD.replace("name: main", "name: main, future: 1")).unwrap();
    assert_eq!(manifest.unknown, ["spec.workers.template.spec.containers[0].future"]);
    assert_eq!(manifest.jobs[0].spec.workers.template.main()["future"], 1);
}

#[test]
fn only_sizes_and_the_restart_limit_may_change() {
    let may_change =
        |from, to| job(&GOOD.replace(from, to)).validate_cel_update(&job(GOOD)).is_ok();
    assert!(may_change("replicas: 4", "replicas: 9\n    minReplicas: 2"));
    assert!(may_change("  workers:", "  failurePolicy: {maxRestarts: 9}\n  workers:"));
    assert!(!may_change("replicas: 4", "replicas: 4\n    processesPerPod: 2"));
    assert!(!may_change("a.py", "b.py"));
}
