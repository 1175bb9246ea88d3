use std::process::{Command, Stdio};

/// Whether it succeeded, and all that it printed.
fn shoal(words: &str, manifest: &str) -> (bool, String) {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("job.yaml"), manifest).unwrap();
    let mut shoal = Command::new(env!("CARGO_BIN_EXE_shoal"));
    shoal
        .args(words.split(' '))
        .current_dir(&folder)
        .env("KUBECONFIG", "none")
        .env_remove("KUBERNETES_SERVICE_HOST");
    let output = shoal.output().unwrap();
    (output.status.success(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

const DIGITS: &str = include_str!("../../examples/digits.yaml");

#[test]
fn validate_accepts_the_example() {
    assert_eq!(shoal("validate job.yaml", DIGITS), (true, "TrainingJob digits is valid\n".into()));
}

#[test]
fn bad_input_is_refused_with_its_cause() {
    for (words, manifest, expected) in [
        (
            "validate job.yaml",
            DIGITS.replace("replicas: 4", "replicas: 1"),
            "spec.workers.minReplicas: must not",
        ),
        ("validate job.yaml", DIGITS.replace("args:", "arg:"), "containers[0].arg: unknown field"),
        (
            "validate job.yaml",
            DIGITS.replace("shoal, workload", "torchrun, --standalone"),
            "--standalone contradicts",
        ),
        (
            "validate job.yaml",
            format!("{DIGITS}  failurePolicy: {{rules: [{{action: Fail, exitCodes: []}}]}}"),
            "exitCodes: must not be empty",
        ),
        (
            "validate job.yaml",
            format!("{DIGITS}  failurePolicy: {{rules: [{{action: Fail, reasons: []}}]}}"),
            "reasons: must not be empty",
        ),
        ("validate none.yaml", String::new(), "cannot read none.yaml"),
        ("run job.yaml", format!("{DIGITS}---\n{DIGITS}"), "has 2 TrainingJobs"),
        ("run job.yaml -n 2", DIGITS.into(), "cannot be used with"),
        ("run job.yaml --report no/where", DIGITS.into(), "cannot write no/where"),
        ("run -n 0 -- true", String::new(), "-n: must be between 1 and"),
        ("run --name ../up -- true", String::new(), "--name: "),
        ("run -- torchrun --nproc-per-node 2 a.py", String::new(), "set --processes-per-pod to 2"),
        ("run a.py", String::new(), "try: shoal run -n 2 -- python a.py"),
        (
            "validate job.yaml",
            DIGITS.replace("args: [--pause-ms=30]", "resources: {limits: {memory: 4GB}}"),
            "limits.memory: \"4GB\" is not",
        ),
        ("status", String::new(), "add --local"),
        ("status --local a", String::new(), "no job named \"a\""),
        ("bench allreduce --sizes 3", String::new(), "a multiple of 4 bytes"),
    ] {
        let (succeeded, output) = shoal(words, &manifest);
        assert!(!succeeded && output.contains(expected), "{words}: {output}");
    }
}

#[test]
fn bench_times_and_checks_each_collective() {
    for words in [
        "allreduce --shared",
        "allreduce --transport tcp",
        "broadcast",
        "reduce",
        "gather",
        "scatter --transport tcp",
        "reduce-scatter",
        "all-to-all",
        "barrier",
        "send",
        "allgather --transport tcp --plain",
    ] {
        let (succeeded, output) =
            shoal(&format!("bench {words} -n 3 --sizes 8,100K --sample-ms 1 --json"), "");
        let rows: Vec<serde_json::Value> =
            output.lines().map(|line| serde_json::from_str(line).expect(line)).collect();
        let sizes: Vec<_> = rows.iter().map(|row| &row["bytes"]).collect();
        let expected = if words == "barrier" { &[0][..] } else { &[8, 102_400] };
        assert!(succeeded && sizes.into_iter().eq(expected) && rows[0]["ranks"] == 3, "{output}");
    }
}

#[test]
fn a_reader_that_comes_after_the_job_has_ended_still_gets_every_line() {
    let folder = tempfile::tempdir().unwrap();
    let mut run = Command::new(env!("CARGO_BIN_EXE_shoal"));
    run.args(["run", "--", "seq", "16000"])
        .current_dir(&folder)
        .stdout(Stdio::piped())
        .stderr(Stdio::null());
    let run = run.spawn().unwrap();
    let status = folder.path().join(".shoal/job/latest/job.json");
    while !std::fs::read_to_string(&status).is_ok_and(|job| job.contains(r#""phase": "Succeeded""#))
    {
        std::thread::yield_now();
    }
    let output = String::from_utf8(run.wait_with_output().unwrap().stdout).unwrap();
    assert!(output.lines().count() == 16_000 && output.ends_with("[0] 16000\n"));
}

#[test]
fn a_workload_started_by_hand_is_a_world_of_one() {
    let (succeeded, output) = shoal("workload classify --epochs 1", "");
    assert!(
        succeeded
            && output.starts_with("train: 1438 rows of 64 features")
            && output.contains("on 1 workers"),
        "{output}"
    );
}

#[test]
fn bash_completes_a_subcommands_options() {
    let (_, script) = shoal("completion bash", "");
    let ask =
        "COMP_WORDS=(shoal status --sta) COMP_CWORD=2; _shoal shoal --sta status; echo $COMPREPLY";
    let mut bash = Command::new("bash");
    assert_eq!(
        bash.arg("-c").arg(format!("{script}\n{ask}")).output().unwrap().stdout,
        b"--stacks\n"
    );
}
