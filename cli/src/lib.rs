//! The `shoal` command.

mod bench;
mod change;
mod convert;
mod enroll;
mod export;
mod local;
mod logs;
mod manifest;
mod run;
mod site;
mod stacks;
mod status;

use std::ffi::OsString;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::{CommandFactory, Parser, Subcommand};

pub use self::convert::convert;

/// How often a command that follows a job asks after it.
const LOOK_EVERY: Duration = Duration::from_secs(1);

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
    Convert(convert::Arguments),
    Status(status::Arguments),
    Logs(logs::Arguments),
    Scale(change::Scale),
    /// Save a job's state and stop its pods
    Suspend(site::OneJob),
    /// Let a suspended job go on
    Resume(site::OneJob),
    Export(export::Arguments),
    Enroll(enroll::Enroll),
    Revoke(change::Revoke),
    /// Run a built-in program
    #[command(subcommand)]
    Workload(Workload),
    Bench(bench::Arguments),
    /// Print a script that completes this command in a shell
    Completion {
        shell: clap_complete::Shell,
    },
    /// Be one of a job's embedding servers
    #[command(hide = true)]
    Serve,
    /// Be one of an FLInstance's servers
    #[command(hide = true)]
    Federate,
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
    FlClient(shoal_workloads::classify::client::Arguments),
    Hierarchical(shoal_workloads::hierarchical::Arguments),
    Recommend(shoal_workloads::recommend::Arguments),
}

/// The subcommands and their arguments.
pub fn grammar() -> clap::Command {
    Command::command()
}

/// Runs the command line `arguments`, which begin with the program's name, and returns the exit
/// code. `program` is a file that runs this command again.
pub fn main(arguments: impl IntoIterator<Item = OsString>, program: &Path) -> u8 {
    let arguments: Vec<_> = arguments.into_iter().collect();
    let done = |()| 0;
    let outcome = match Command::parse_from(&arguments) {
        Command::Run(run) => run::run(run, program),
        Command::Validate { file } => manifest::validate(&file).map(done),
        Command::Status(status) => status::show(&status),
        Command::Logs(logs) => logs::show(&logs).map(done),
        Command::Convert(convert) => convert::run(&convert).map(done),
        Command::Completion { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut grammar(), "shoal", &mut script);
            std::io::stdout().write_all(&script).map(done).map_err(Into::into)
        }
        Command::Workload(Workload::Classify(classify)) => {
            shoal_workloads::classify::run(&classify).map(done)
        }
        Command::Workload(Workload::Hierarchical(fit)) => {
            shoal_workloads::hierarchical::run(&fit).map(done)
        }
        Command::Scale(scale) => change::scale(&scale).map(done),
        Command::Suspend(job) => change::suspend(&job, true).map(done),
        Command::Resume(job) => change::suspend(&job, false).map(done),
        Command::Export(export) => export::run(&export).map(done),
        Command::Bench(bench) => bench::run(&bench, &arguments[1..], program),
        Command::Serve => shoal_embedding::serve().map(done).map_err(Into::into),
        Command::Workload(Workload::Recommend(fit)) => {
            shoal_workloads::recommend::run(&fit).map(done)
        }
        Command::Enroll(enroll) => enroll::run(&enroll).map(done),
        Command::Revoke(revoke) => change::revoke(&revoke).map(done),
        Command::Federate => match shoal_federated::serve() {
            // Starting it again would not help.
            Err(error @ shoal_federated::ServerError::Invalid(_)) => {
                eprintln!("error: {error}");
                Ok(shoal_core::env::FATAL_EXIT as u8)
            }
            served => served.map(done).map_err(Into::into),
        },
        Command::Workload(Workload::FlClient(client)) => {
            shoal_workloads::classify::client::run(&client).map(done)
        }
        Command::Agent { command } => shoal_agent::run(command),
    };
    outcome.unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        1
    })
}

fn runtime() -> std::io::Result<tokio::runtime::Runtime> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()
}
