use std::collections::BTreeSet;
use std::fs;

use rustix::process::Signal;
use serde_json::json;
use shoal_e2e::local::{Run, send};
use shoal_e2e::{GARBAGE, cluster, send_garbage, until};

/// A worker with a child in a session of its own, which ignores SIGTERM.
const STRAYS: &str = r#"setsid sh -c 'trap "" TERM; echo stray; sleep 600' & sleep 600"#;

fn with_strays() -> Run {
    let run = Run::start(["-n", "2", "--", "sh", "-c", STRAYS]);
    ["[0] stray", "[1] stray"].iter().for_each(|line| run.await_log(line));
    run
}

#[test]
fn nothing_outlives_ctrl_c() {
    let mut run = with_strays();
    send(run.pid(), Signal::INT);
    let (exit, report) = run.wait();
    assert_eq!(
        (exit.code(), &report["message"], run.processes().len()),
        (Some(130), &json!("Interrupted"), 0)
    );
}

#[test]
fn a_second_ctrl_c_kills_what_ignores_the_first() {
    let mut run = Run::start([
        "--",
        "sh",
        "-c",
        "trap 'echo ignored' TERM; echo up; while :; do sleep 1; done",
    ]);
    for line in ["up", "ignored"] {
        run.await_log(&format!("[0] {line}"));
        send(run.pid(), Signal::INT);
    }
    assert_eq!((run.wait().0.code(), run.processes().len()), (Some(130), 0));
}

#[test]
fn nothing_outlives_sigkill() {
    let run = with_strays();
    send(run.pid(), Signal::KILL);
    until("every process to end", || run.processes().is_empty());
    let mut status = std::process::Command::new(shoal_e2e::program("shoal"));
    let status = status.args(["status", "--local"]).current_dir(run.path()).output().unwrap();
    assert!(String::from_utf8_lossy(&status.stdout).contains("Its shoal run was killed"));
}

#[test]
fn a_restart_leaves_nothing_of_the_last_attempt() {
    let run = with_strays();
    let attempt = |count: &str| {
        let is_of = |value: Option<&String>| value.is_some_and(|value| value == count);
        run.processes()
            .iter()
            .filter(|process| is_of(process.env.get("TORCHELASTIC_RESTART_COUNT")))
            .count()
    };
    let leader = |pid| rustix::process::getpgid(Some(pid)).unwrap();
    let agent = run.agent(0);
    let is_agents_child = |pid: rustix::process::Pid| {
        let status =
            fs::read_to_string(format!("/proc/{}/status", pid.as_raw_pid())).unwrap_or_default();
        status.contains(&format!("PPid:\t{}\n", agent.as_raw_pid()))
    };
    send(
        leader(run.processes().iter().map(|p| p.pid).find(|&pid| is_agents_child(pid)).unwrap()),
        Signal::KILL,
    );
    until("the next attempt alone", || attempt("1") >= 4 && attempt("0") == 0);
}

#[test]
fn signals_are_forwarded() {
    let mut run =
        Run::start(["--", "sh", "-c", "trap 'exit 0' USR1; echo up; while :; do sleep 1; done"]);
    run.await_log("[0] up");
    send(run.agent(0), Signal::USR1);
    run.succeeds();
}

#[test]
fn each_attempt_has_a_fresh_port_and_workers_never_see_the_key() {
    let script =
        r#"echo "port $MASTER_PORT key $SHOAL_KEY."; [ "$TORCHELASTIC_RESTART_COUNT" = 2 ]"#;
    let mut run = Run::start(["--", "sh", "-c", script]);
    run.succeeds();
    let log = run.log();
    let lines: BTreeSet<_> = log.lines().filter(|line| line.starts_with("[0] port")).collect();
    assert!(lines.len() == 3 && lines.iter().all(|line| line.ends_with("key .")), "{log}");
}

#[test]
fn a_commands_words_stay_text() {
    let mut run = Run::start(["--", "echo", "$(SHOAL_INDEX) $$ 'a; b'"]);
    run.succeeds();
    assert!(run.log().contains("[0] $(SHOAL_INDEX) $$ 'a; b'\n"));
}

#[test]
fn a_manifests_variables_are_expanded_and_what_needs_a_cluster_is_named() {
    let env = json!([{"name": "A", "value": "pod $(SHOAL_INDEX)"}, {"name": "B", "valueFrom": {}}]);
    let container = json!({"image": "mine", "command": ["echo", "$(A)"], "env": env});
    let spec =
        json!({"workers": {"template": {"spec": {"containers": [container], "nodeName": "n"}}}});
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("job.yaml"), cluster::manifest("a", spec).to_string()).unwrap();
    let mut run = Run::start_in(folder, ["job.yaml"]);
    run.succeeds();
    let log = run.log();
    assert!(
        log.contains("[0] pod 0\n")
            && log.contains("containers[0].image, nodeName, the valueFrom of B"),
        "{log}"
    );
}

#[test]
fn it_listens_on_loopback_only_and_garbage_does_no_harm() {
    let mut run = Run::probe(json!({"workers": {"replicas": 2}}), "--transport tcp");
    run.await_steps(2);
    let descriptors = run
        .processes()
        .into_iter()
        .flat_map(|p| fs::read_dir(format!("/proc/{}/fd", p.pid.as_raw_pid())));
    let sockets: BTreeSet<_> =
        descriptors.flatten().flatten().filter_map(|fd| fs::read_link(fd.path()).ok()).collect();
    let tables = ["tcp", "tcp6"]
        .map(|name| fs::read_to_string(format!("/proc/net/{name}")).unwrap_or_default())
        .concat();
    let rows = tables.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
    let listening = rows.filter(|row| {
        row[3] == "0A"
            && sockets.contains(&std::path::PathBuf::from(format!("socket:[{}]", row[9])))
    });
    let addresses: Vec<_> = listening.map(|row| row[1].split_once(':').unwrap()).collect();
    assert_eq!(addresses.len(), 3, "the control plane and two workers");
    for (address, port) in addresses {
        assert_eq!(address, "0100007F");
        GARBAGE
            .iter()
            .for_each(|garbage| send_garbage(u16::from_str_radix(port, 16).unwrap(), garbage));
    }
    run.await_steps(2);
    assert_eq!(run.finish()["recoveries"], 0);
}

#[test]
fn an_agent_with_a_wrong_key_gets_no_orders() {
    let mut run = Run::probe(
        json!({"workers": {"replicas": 1}, "failurePolicy": {"heartbeatTimeoutSeconds": 2}}),
        "",
    );
    run.await_steps(1);
    let agent = run.agent(0);
    let env = run.processes().into_iter().find(|process| process.pid == agent).unwrap().env;
    let mut impostor = std::process::Command::new(shoal_e2e::program("shoal"));
    impostor.args(["agent", "--", "echo", "admitted"]).envs(env).env("SHOAL_KEY", "ab".repeat(32));
    let log = run.path().join("impostor");
    let file = fs::File::create(&log).unwrap();
    let mut impostor = impostor.stdout(file.try_clone().unwrap()).stderr(file).spawn().unwrap();
    until("its first line", || fs::read_to_string(&log).unwrap().contains('\n'));
    impostor.kill().unwrap();
    impostor.wait().unwrap();
    assert!(fs::read_to_string(&log).unwrap().starts_with("shoal: cannot reach the control plane"));
    assert_eq!(run.finish()["recoveries"], 0);
}
