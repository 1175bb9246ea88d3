//! The `shoal` command.

mod bench;
mod local;
mod manifest;
mod run;
mod status;

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// Distributed training that keeps going while workers die, join and leave
#[derive(Parser)]
#[command(name = "shoal", version)]
enum Command {
    Run(run::Arguments),
    /// Check a manifest as a cluster would
    Validate {
        /// The manifest, or - for standard input
        file: PathBuf,
    },
    Status(status::Arguments),
    /// Run a built-in program
    #[command(subcommand)]
    Workload(Workload),
    Bench(bench::Arguments),
    /// Be one pod of a local job
    #[command(hide = true)]
    Agent {
        #[arg(last = true, required = true)]
        command: Vec<String>,
    },
}

#[derive(Subcommand)]
enum Workload {
    Classify(shoal_workloads::classify::Arguments),
}

/// Runs the command line `arguments`, which begin with the program's name.
pub fn main(arguments: impl IntoIterator<Item = OsString>) -> ExitCode {
    let arguments: Vec<_> = arguments.into_iter().collect();
    let done = |()| ExitCode::SUCCESS;
    let outcome = match Command::parse_from(&arguments) {
        Command::Run(run) => run::run(run),
        Command::Validate { file } => manifest::validate(&file).map(done),
        Command::Status(status) => status::show(&status).map(done),
        Command::Workload(Workload::Classify(classify)) => {
            shoal_workloads::classify::run(&classify).map(done)
        }
        Command::Bench(bench) => bench::run(&bench, &arguments[1..]),
        Command::Agent { command } => shoal_agent::run(command),
    };
    outcome.unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}

fn runtime() -> std::io::Result<tokio::runtime::Runtime> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()
}
