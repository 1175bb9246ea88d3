use std::io::Write;
use std::process::{Command, Stdio};

use serde_json::{Value, json};

const JOB: &str = "
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata: {name: bert, uid: old, labels: {team: nlp}}
spec:
  nprocPerNode: '4'
  runPolicy:
    backoffLimit: 6
    ttlSecondsAfterFinished: 60
    schedulingPolicy: {queue: gpus, scheduleTimeoutSeconds: 9}
  pytorchReplicaSpecs:
    Master:
      template: {spec: {containers: [{name: side}, {name: pytorch, image: 'bert:1', command: COMMAND, env: []}]}}
    worker:
      replicas: 3
      template: {spec: {containers: [{name: side}, {name: pytorch, image: 'bert:1', command: COMMAND}]}}
status: {conditions: []}
";

/// The spec that it makes, if any, and its notes.
fn convert(manifest: &str, more: &[&str]) -> (Value, String) {
    let mut shoal = Command::new(env!("CARGO_BIN_EXE_shoal"));
    shoal
        .args(["convert", "-"])
        .args(more)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    let mut shoal = shoal.spawn().unwrap();
    shoal.stdin.take().unwrap().write_all(manifest.as_bytes()).unwrap();
    let output = shoal.wait_with_output().unwrap();
    let [text, notes] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert_eq!(output.status.success(), shoal_crds::manifest::parse(&text).is_ok(), "{notes}");
    (
        shoal_crds::manifest::documents(&text).unwrap().pop().unwrap_or_default()["spec"].take(),
        notes,
    )
}

#[test]
fn what_has_a_place_is_carried_over_and_the_rest_is_named() {
    let (mut spec, notes) = convert(&JOB.replace("COMMAND", "[torchrun, a.py]"), &[]);
    assert_eq!(spec["workers"]["template"].take()["spec"]["containers"][0]["name"], "pytorch");
    assert_eq!(
        spec,
        json!({
            "workers": {"replicas": 4, "processesPerPod": 4, "template": null},
            "failurePolicy": {"maxRestarts": 6},
            "scheduling": {"gang": "Volcano", "queue": "gpus"},
            "ttlSecondsAfterFinished": 60,
        })
    );
    let fields: Vec<_> = notes.lines().map(|line| line.split(' ').nth(2).unwrap()).collect();
    assert_eq!(
        fields,
        [
            "Master.template.spec.containers[0].env",
            "spec.runPolicy.schedulingPolicy.scheduleTimeoutSeconds"
        ]
    );
}

#[test]
fn torchrun_loses_only_the_flags_that_say_how_pods_meet() {
    for (command, expected, processes) in [
        (
            json!([
                "torchrun",
                "--nnodes",
                "1:4",
                "--nproc_per_node=2",
                "--tee",
                "3",
                "a.py",
                "--nnodes=7",
                ""
            ]),
            "torchrun|--tee|3|a.py|--nnodes=7|",
            json!(2),
        ),
        (
            json!([
                "sh",
                "-c",
                "cd a && torchrun --rdzv-id=\"$A\" --node_rank \"$RANK\" --nproc-per-node=gpu a.py"
            ]),
            "sh|-c|cd a && torchrun    a.py",
            json!(null),
        ),
        (
            json!(["torchrun", "--nproc-per-node=$(N)", "a.py"]),
            "torchrun|--nproc-per-node=$(N)|a.py",
            json!(4),
        ),
        (json!(["python", "a.py"]), "python|a.py", json!(1)),
    ] {
        let workers =
            convert(&JOB.replace("COMMAND", &command.to_string()), &[]).0["workers"].take();
        let command = &workers["template"]["spec"]["containers"][0]["command"];
        assert_eq!(
            (command, &workers["processesPerPod"]),
            (&json!(Vec::from_iter(expected.split('|'))), &processes)
        );
    }
}

#[test]
fn what_would_not_run_is_refused_or_noted() {
    for (manifest, more, is_made, words) in [
        (JOB.replace("command: COMMAND", "args: [a]"), &[][..], false, "has no command"),
        (
            JOB.replace("command: COMMAND", "args: ['$(RANK)']"),
            &["--", "python"],
            true,
            "$(RANK) will not be filled in",
        ),
        (JOB.replace("COMMAND", "a"), &[], false, "must be a list"),
        (
            JOB.replace("COMMAND", "[a]").replace("replicas: 3", "replicas: 99999"),
            &[],
            false,
            "between 1 and 10000",
        ),
        (JOB.replace("pytorchReplicaSpecs", "replicas"), &[], false, "no spec.pytorchReplicaSpecs"),
        (JOB.replace("PyTorchJob", "TFJob"), &[], false, "no document of kind PyTorchJob"),
    ] {
        let (spec, notes) = convert(&manifest, more);
        assert!(spec.is_object() == is_made && notes.contains(words), "{notes}");
    }
}
