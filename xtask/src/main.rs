//! `cargo xtask`: building images, the test cluster, and the checks.

mod bundle;
mod checks;
mod cluster;
mod directions;
mod images;
mod shell;
mod tools;

use std::path::PathBuf;

use clap::{Parser, Subcommand};

use crate::shell::{Run, cargo};

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Install what the tests need, and run them all
    Test {
        /// Fail if this machine cannot run some of them
        #[arg(long)]
        skip_nothing: bool,
    },
    /// Run the scenarios on the test cluster, which must be up
    Scenarios {
        /// Only those whose names contain this
        filter: Option<String>,
    },
    /// Strike a job and a federated instance on the test cluster with random faults, and check their results
    Chaos {
        #[arg(long, default_value_t = 1)]
        seed: u64,
        #[arg(long, default_value_t = 30)]
        minutes: u64,
    },
    /// Run rustfmt, clippy, ruff and mypy, and check the dependencies' directions, licences and sources
    Lint,
    /// A two-node Kubernetes cluster on this machine
    #[command(subcommand)]
    Cluster(Cluster),
    /// Time Shoal beside its rivals. The arguments go to e2e/bench/compare.py
    #[command(disable_help_flag = true)]
    Bench {
        #[arg(allow_hyphen_values = true)]
        arguments: Vec<String>,
    },
    /// Build the image's three programs into a folder
    Binaries { folder: PathBuf },
    /// Build a folder whose one script runs every GPU test and benchmark
    GpuBundle {
        #[arg(default_value = "target/gpu-bundle")]
        folder: PathBuf,
    },
    /// Write the chart's CRDs and docs/reference afresh from the code
    Generate,
}

#[derive(Subcommand)]
enum Cluster {
    /// Build the images, start the cluster if it is down, and install the chart
    Up,
    Down,
}

fn main() -> anyhow::Result<()> {
    let task = Task::parse();
    let caller = std::env::current_dir()?;
    std::env::set_current_dir(shell::root())?;
    match task {
        Task::Test { skip_nothing } => checks::test(skip_nothing),
        Task::Scenarios { filter } => checks::scenarios(filter.as_deref()),
        Task::Chaos { seed, minutes } => checks::chaos(seed, minutes),
        Task::Lint => checks::lint(),
        Task::Cluster(Cluster::Up) => cluster::up(),
        Task::Cluster(Cluster::Down) => cluster::down(),
        Task::Bench { arguments } => {
            cargo("build --locked --release --workspace").run()?;
            let mut compare = shell::command("python3 e2e/bench/compare.py");
            compare.env("SHOAL_BIN", shell::target().join("release")).args(arguments).run()
        }
        Task::Binaries { folder } => images::binaries(&caller.join(folder)),
        Task::GpuBundle { folder } => bundle::build(&caller.join(folder)),
        Task::Generate => checks::generate(),
    }
}
