//! The test cluster: `e2e/cluster`, with Shoal installed.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{bail, ensure};

use crate::shell::{Run, command, root, target};
use crate::{images, tools};

pub fn lab(words: &str) -> Command {
    let mut lab = Command::new(script());
    lab.args(words.split_whitespace()).env("LAB_TOOLS", tools()).env("LAB_STATE", state());
    lab
}

pub fn script() -> PathBuf {
    root().join("e2e/cluster")
}

pub fn tools() -> PathBuf {
    std::env::var_os("LAB_TOOLS").map_or("/opt/shoal-lab".into(), Into::into)
}

fn state() -> PathBuf {
    std::env::var_os("LAB_STATE").map_or("/var/cache/shoal-lab".into(), Into::into)
}

fn is_up() -> bool {
    lab("exec true").works()
}

/// The error says why this machine cannot host the cluster.
pub fn check_host() -> anyhow::Result<()> {
    ensure!(tools::is_root(), "the cluster needs root");
    ensure!(command("apt-get --version").works(), "the cluster needs Debian's packages");
    ensure!(Path::new("/sys/fs/cgroup/memory").is_dir(), "the cluster needs cgroup v1");
    ensure!(
        command("unshare --net --pid --fork true").works(),
        "the cluster needs to make namespaces"
    );
    if !tools().join("complete").exists() && !command("micromamba --version").works() {
        bail!("the cluster needs micromamba, to install Kubernetes");
    }
    Ok(())
}

pub fn up() -> anyhow::Result<()> {
    check_host()?;
    lab("install").run()?;
    if !is_up() {
        lab("up --nodes 2").run()?;
    }
    let tag = images::load()?;
    add_volumes_for_etcd()?;
    let packages = target().join("chart");
    let _ = fs::remove_dir_all(&packages);
    lab("exec helm package charts/shoal --destination").arg(&packages).run()?;
    // etcd and the operator stay on node 1, so that tests can cut node 2.
    lab("exec helm upgrade --install shoal --namespace shoal-system --create-namespace --wait")
        .arg(packages.join(concat!("shoal-", env!("CARGO_PKG_VERSION"), ".tgz")))
        .arg(format!("--set-string=image.tag={tag},etcd.image.registry=,etcd.image.tag=lab"))
        .args(["--reset-values", "--force-conflicts"])
        .args(
            ["operator", "etcd"]
                .map(|part| format!(r"--set={part}.nodeSelector.kubernetes\.io/hostname=node1")),
        )
        .run()?;
    println!("\nOn this cluster, put `e2e/cluster exec` before kubectl, helm and shoal.");
    Ok(())
}

pub fn down() -> anyhow::Result<()> {
    lab("down").run()
}

/// Brings the cluster up for `work`, and leaves it up only if it was.
pub fn during(work: impl FnOnce() -> anyhow::Result<()>) -> anyhow::Result<()> {
    let was_up = is_up();
    let outcome = up().and_then(|()| work());
    if !was_up {
        down()?;
    }
    outcome
}

/// The cluster has no provisioner, so the claims of up to three members get volumes made by hand.
fn add_volumes_for_etcd() -> anyhow::Result<()> {
    let (manifest, mut volumes) = (state().join("etcd-volumes.yaml"), String::new());
    for name in (0..3).map(|member| format!("data-shoal-etcd-{member}")) {
        let folder = state().join(&name);
        fs::create_dir_all(&folder)?;
        fs::set_permissions(&folder, fs::Permissions::from_mode(0o777))?;
        volumes += &format!(
            "---\n{{apiVersion: v1, kind: PersistentVolume, metadata: {{name: {name}}}, spec: {{capacity: {{storage: 2Gi}}, \
             accessModes: [ReadWriteOnce], hostPath: {{path: {folder:?}}}, claimRef: {{namespace: shoal-system, name: {name}}}}}}}\n"
        );
    }
    fs::write(&manifest, volumes)?;
    lab("exec kubectl apply -f").arg(manifest).run()
}
