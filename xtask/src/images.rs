//! The programs of Shoal's image, and the test cluster's images, which are made without Docker.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;
use std::process::Command;

use anyhow::Context;

use crate::cluster::{self, lab};
use crate::shell::{Run, cargo, command, target};

const ETCD: &str = "etcd:lab";
/// Holds only links into `/usr`. A pod mounts that and a Python environment from the machine.
pub const PYTHON: &str = "python:lab";
const CERTIFICATES: &str = "etc/ssl/certs/ca-certificates.crt";

pub fn binaries(folder: &Path) -> anyhow::Result<()> {
    fs::create_dir_all(folder)?;
    let copy = |name: &str| {
        fs::copy(target().join("release").join(name), folder.join(name))
            .with_context(|| format!("cannot copy {name}"))
    };
    cargo("build --locked --release --workspace").run()?;
    copy("shoal")?;
    copy("shoal-operator")?;
    // The flag goes to this one crate. In RUSTFLAGS it would break every procedural macro.
    cargo("rustc --locked --release -p shoal-agent --bin shoal-agent -- -C target-feature=+crt-static").run()?;
    copy("shoal-agent").map(drop)
}

/// Returns the tag of Shoal's image, which changes when its programs do.
pub fn load() -> anyhow::Result<String> {
    let images = target().join("images");
    let _ = fs::remove_dir_all(&images);
    let [shoal, etcd, python] = ["shoal", "etcd", "python"].map(|name| images.join(name));

    let bin = shoal.join("usr/local/bin");
    binaries(&bin)?;
    let tag = command("sh -c").arg("cat -- * | cksum").current_dir(&bin).read()?.replace(' ', "-");
    for program in ["shoal", "shoal-operator"] {
        add_libraries(&shoal, &bin.join(program))?;
    }
    add(&shoal, Path::new("/bin/busybox"), "bin/sh")?; // The Dockerfile's base has a shell too.
    add(&shoal, &Path::new("/").join(CERTIFICATES), CERTIFICATES)?;
    lab("image")
        .arg(format!("shoal:{tag}"))
        .arg(&shoal)
        .arg("shoal")
        .env("LAB_USER", "65532:65532")
        .run()?;

    let etcd_program = cluster::tools().join("bin/etcd");
    add(&etcd, &etcd_program, "usr/local/bin/etcd")?;
    add_libraries(&etcd, &etcd_program)?;
    lab("image").arg(ETCD).arg(&etcd).run()?;

    fs::create_dir_all(python.join("tmp"))?;
    fs::set_permissions(python.join("tmp"), fs::Permissions::from_mode(0o1777))?;
    for link in ["bin", "sbin", "lib", "lib64"] {
        symlink(format!("usr/{link}"), python.join(link))?;
    }
    lab("image").arg(PYTHON).arg(&python).run()?;
    Ok(tag)
}

fn add(root: &Path, file: &Path, place: &str) -> anyhow::Result<()> {
    command("install -D").arg(file).arg(root.join(place)).run()
}

fn add_libraries(root: &Path, program: &Path) -> anyhow::Result<()> {
    // ldd fails on a static program, and then lists nothing.
    let listing = String::from_utf8(Command::new("ldd").arg(program).output()?.stdout)?;
    let mut libraries =
        listing.split_whitespace().filter_map(|word| Some((word, word.strip_prefix('/')?)));
    libraries.try_for_each(|(path, place)| add(root, path.as_ref(), place))
}
