//! Installing what the checks need. Each call does nothing if its tool is there already.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, ensure};

use crate::shell::{Run, as_user, command};

pub fn is_root() -> bool {
    command("id -u").read().is_ok_and(|id| id == "0")
}

pub fn debian(packages: &[&str]) -> anyhow::Result<()> {
    let installed = |package: &&str| {
        let state = command("dpkg-query -Wf ${db:Status-Status}").arg(package).output();
        state.is_ok_and(|state| state.stdout == b"installed")
    };
    if packages.iter().all(installed) {
        return Ok(());
    }
    ensure!(
        is_root() && command("apt-get --version").works(),
        "installing {packages:?} takes root and apt"
    );
    let apt = |words| command(&format!("apt-get -qq -o DPkg::Lock::Timeout=600 {words}"));
    apt("update").run()?;
    apt("install --no-install-recommends")
        .args(packages)
        .env("DEBIAN_FRONTEND", "noninteractive")
        .run()
}

/// The interpreter of an environment that has `e2e/requirements.txt`. It is kept outside the
/// checkout, since PyTorch takes gigabytes.
pub fn python() -> anyhow::Result<PathBuf> {
    let environment = cache()?.join("python");
    let python = environment.join("bin/python");
    if !Command::new(&python).args(["-m", "pip", "--version"]).works() {
        command("python3 -m venv --clear").arg(&environment).run()?;
    }
    Command::new(&python)
        .args(["-m", "pip", "install", "--quiet", "-r", "e2e/requirements.txt"])
        .run()?;
    Ok(python)
}

/// Builds the wheel as a user's pip would, and installs it.
pub fn install_package(python: &Path) -> anyhow::Result<()> {
    as_user(Command::new(python))
        .args(["-m", "pip", "install", "--quiet", "--force-reinstall", "--no-deps", "."])
        .run()
}

/// SeaweedFS, whose S3 the tests use.
pub fn weed() -> anyhow::Result<PathBuf> {
    conda_forge("seaweedfs", "4", "weed")
}

/// It takes minutes to compile, so one that is not on the path comes ready-made.
pub fn cargo_deny() -> anyhow::Result<PathBuf> {
    if command("cargo-deny --version").works() {
        return Ok("cargo-deny".into());
    }
    conda_forge("cargo-deny", "0.19", "cargo-deny")
}

fn conda_forge(package: &str, version: &str, program: &str) -> anyhow::Result<PathBuf> {
    let environment = cache()?.join(package);
    let program = environment.join("bin").join(program);
    if !program.exists() {
        let words = format!("micromamba create -qy -c conda-forge {package}={version} -p");
        let installed = command(&words).arg(&environment).run();
        installed.with_context(|| format!("installing {package} takes micromamba"))?;
    }
    Ok(program)
}

fn cache() -> anyhow::Result<PathBuf> {
    let cache = std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from);
    let cache = cache.or_else(|| Some(std::env::home_dir()?.join(".cache")));
    Ok(cache.context("there is no home folder")?.join("shoal"))
}
