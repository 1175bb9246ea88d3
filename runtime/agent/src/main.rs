//! `shoal-agent`, which is linked statically so that it runs in any Linux image.

use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, bail};

fn main() -> anyhow::Result<ExitCode> {
    resolve_names_without_the_images_libraries();
    let mut arguments = std::env::args().skip(1);
    match (arguments.next().as_deref(), arguments.next()) {
        (Some("install"), Some(to)) => install(Path::new(&to)).map(|()| ExitCode::SUCCESS),
        (Some("stacks"), Some(uid)) => {
            print!("{}", shoal_agent::stack::of_job(&uid));
            Ok(ExitCode::SUCCESS)
        }
        (Some("--"), Some(program)) => {
            shoal_agent::run([program].into_iter().chain(arguments).collect()).map(ExitCode::from)
        }
        _ => bail!("usage: shoal-agent install FILE | stacks JOB_UID | -- COMMAND..."),
    }
}

fn install(to: &Path) -> anyhow::Result<()> {
    let copied = std::fs::copy(std::env::current_exe()?, to);
    copied.map(drop).with_context(|| format!("cannot copy the agent to {}", to.display()))
}

/// Even static glibc loads the modules that the image's `nsswitch.conf` names, and crashes if they
/// come from another version. These two are built in.
fn resolve_names_without_the_images_libraries() {
    #[cfg(target_env = "gnu")]
    {
        use std::ffi::{c_char, c_int};
        unsafe extern "C" {
            fn __nss_configure_lookup(database: *const c_char, services: *const c_char) -> c_int;
        }
        // SAFETY: both are C strings, and no other thread exists yet.
        unsafe { __nss_configure_lookup(c"hosts".as_ptr(), c"files dns".as_ptr()) };
    }
}
