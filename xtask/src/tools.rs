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
    let environment = cache()?.join("seaweedfs");
    if !environment.join("bin/weed").exists() {
        let mut install = command("micromamba create -qy -c conda-forge seaweedfs=4 -p");
        install.arg(&environment).run().context("installing SeaweedFS takes micromamba")?;
    }
    Ok(environment.join("bin/weed"))
}

fn cache() -> anyhow::Result<PathBuf> {
    let cache = std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from);
    let cache = cache.or_else(|| Some(std::env::home_dir()?.join(".cache")));
    Ok(cache.context("there is no home folder")?.join("shoal"))
}
