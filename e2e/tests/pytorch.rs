//! Programs written for torchrun, under `shoal run`.

use std::collections::BTreeMap;
use std::process::Command;

use rustix::process::Signal;
use shoal_e2e::local::{Run, send};
use shoal_e2e::{python, source};

fn ddp(ours: &str, launcher: &str, its: &str) -> Run {
    let (python, script) = (python(), source("examples/ddp.py"));
    let command =
        ["--", &python].into_iter().chain(launcher.split_whitespace()).chain(script.to_str());
    Run::start(ours.split(' ').chain(command).chain(its.split(' ')))
}

#[test]
#[ignore = "needs PyTorch; `cargo xtask test` runs it"]
fn ddp_survives_the_death_of_rank_0_and_ends_with_the_same_loss() {
    let last_loss =
        |run: &Run| run.log().lines().rfind(|line| line.contains("step 200:")).unwrap().to_owned();
    let mut calm = ddp("-n 2", "", "--steps 200");
    calm.succeeds();
    let mut rough = ddp("-n 2", "", "--steps 200 --checkpoint c.pt --pause 0.02");
    rough.await_log("step 40:");
    send(rough.worker(0), Signal::KILL);
    let report = rough.succeeds();
    assert!(
        report["restarts"] == 1 && report["lastFailure"]["reason"].to_string().contains("SIGKILL"),
        "{report}"
    );
    assert_eq!(rough.log().matches("starts from step 0").count(), 2);
    assert_eq!(last_loss(&rough), last_loss(&calm));
}

#[test]
#[ignore = "needs PyTorch; `cargo xtask test` runs it"]
fn a_command_that_is_torchrun_launches_its_workers_once() {
    let mut run = ddp("-n 2 --processes-per-pod 2", "-m torch.distributed.run", "--steps 20");
    run.succeeds();
    assert!((0..4).all(|rank| run.log().matches(&format!("rank {rank} of 4 starts")).count() == 1));
}

#[test]
#[ignore = "needs PyTorch; `cargo xtask test` runs it"]
fn workers_get_every_variable_that_torchrun_sets() {
    let rank_1 = ["sh", "-c", r#"[ "$RANK" = 0 ] || env"#];
    let variables = |text: &str| -> BTreeMap<String, String> {
        let pairs =
            text.lines().filter_map(|line| line.trim_start_matches("[0] [1] ").split_once('='));
        pairs.map(|(name, value)| (name.into(), value.into())).collect()
    };
    let mut torchrun = Command::new(python());
    torchrun.args(
        "-m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node=2"
            .split(' '),
    );
    let theirs = torchrun.args(["--max-restarts=3", "--no-python"]).args(rank_1).output().unwrap();
    let theirs = variables(&String::from_utf8(theirs.stdout).unwrap());
    let mut run = Run::start(["--processes-per-pod", "2", "--"].into_iter().chain(rank_1));
    run.succeeds();
    let ours = variables(&run.log());
    let differ =
        ["MASTER_PORT", "OMP_NUM_THREADS", "_RUN_ID", "_ERROR_FILE", "_USE_AGENT_STORE", "PWD"];
    let added: Vec<_> =
        theirs.iter().filter(|(name, _)| std::env::var_os(name).is_none()).collect();
    assert!(added.len() >= 18, "{added:?}");
    for (name, value) in added {
        let own = ours.get(name).unwrap_or_else(|| panic!("{name} is missing"));
        assert!(
            own == value || differ.iter().any(|end| name.ends_with(end)),
            "{name}: {own} for {value}"
        );
    }
}
