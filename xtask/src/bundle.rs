//! A folder that checks Shoal on a machine with a GPU, no Rust and no network.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use anyhow::ensure;

use crate::shell::{Run, as_user, command};
use crate::tools;

const MOST_MIB: u64 = 50;
const COMMAND: &str =
    "#!/usr/bin/env python3\nimport sys\nfrom shoal._command import main\nsys.exit(main())\n";

pub fn build(folder: &Path) -> anyhow::Result<()> {
    ensure!(
        !folder.exists() || folder.join("site/shoal").exists(),
        "{} is there, and is not a bundle",
        folder.display()
    );
    command("rm -rf --").arg(folder).run()?;
    // The rest is pure Python, and the wheel serves every Python from 3.11.
    let install = [
        "-m",
        "pip",
        "install",
        "--quiet",
        "--no-compile",
        "-c",
        "e2e/requirements.txt",
        "--target",
    ];
    let python = tools::python()?;
    for packages in [&["--no-deps", "."][..], &["cloudpickle", "pytest", "safetensors"]] {
        as_user(Command::new(&python))
            .args(install)
            .arg(folder.join("site"))
            .args(packages)
            .run()?;
    }
    for (from, to) in [("python/tests", "tests"), ("e2e/bench", "bench"), ("e2e/gpu", "run")] {
        command("cp -r").arg(from).arg(folder.join(to)).run()?;
    }
    fs::create_dir(folder.join("bin"))?;
    fs::write(folder.join("bin/shoal"), COMMAND)?;
    fs::set_permissions(folder.join("bin/shoal"), PermissionsExt::from_mode(0o755))?;
    let size = command("du -sm --apparent-size").arg(folder).read()?;
    let size: u64 = size.split_whitespace().next().unwrap_or_default().parse()?;
    ensure!(size < MOST_MIB, "the bundle has {size} MiB, and may have {MOST_MIB}");
    println!("{} has {size} MiB. On the machine with the GPU, start its `run`", folder.display());
    Ok(())
}
