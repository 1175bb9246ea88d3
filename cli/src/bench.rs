//! `shoal bench`. In a job it is one of the workers; elsewhere it starts a local job of itself.

use std::ffi::OsString;
use std::path::Path;

use serde_json::json;
use shoal_core::env;
use shoal_workloads::bench;

use crate::local::{self, Options, Transport};
use crate::manifest;

/// Time a collective on this machine or, as a job's command, on a cluster
#[derive(clap::Args)]
#[group(skip)]
pub struct Arguments {
    #[command(flatten)]
    bench: bench::Arguments,
    /// The number of ranks on this machine
    #[arg(short = 'n', long, default_value_t = 2)]
    workers: u32,
    /// How the ranks on this machine exchange data
    #[arg(long, value_enum, default_value_t)]
    transport: Transport,
    /// Leave this machine's TCP unencrypted
    #[arg(long)]
    plain: bool,
}

pub fn run(arguments: &Arguments, words: &[OsString], program: &Path) -> anyhow::Result<u8> {
    if std::env::var_os(env::AGENT).is_some() {
        return bench::run(&arguments.bench).map(|()| 0);
    }
    arguments.bench.check()?;
    let words = words.iter().map(|word| word.to_string_lossy().into_owned());
    let spec = json!({
        "workers": {"replicas": arguments.workers},
        "failurePolicy": {"maxRestarts": 0},
        "network": {"encryption": !arguments.plain},
    });
    let job = manifest::for_command(
        "bench",
        spec,
        &["shoal".into()].into_iter().chain(words).collect::<Vec<_>>(),
    )?;
    let root = tempfile::tempdir()?;
    let options = Options {
        program: program.into(),
        root: root.path().into(),
        transport: arguments.transport,
        resume: false,
        quiet: true,
    };
    Ok(local::run(job, &options)?.code)
}
