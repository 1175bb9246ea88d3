//! `shoal run`.

use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use serde_json::json;
use shoal_crds::TrainingJob;

use crate::local::{self, Options, Transport};
use crate::manifest;

/// Run a manifest or a command on this machine
#[derive(clap::Args)]
#[command(
    override_usage = "shoal run [OPTIONS] FILE\n       shoal run [OPTIONS] -n WORKERS -- COMMAND..."
)]
pub struct Arguments {
    /// A manifest with one TrainingJob or FLInstance, or - for standard input
    #[arg(required_unless_present = "command", conflicts_with_all = ["command", "Shape"])]
    file: Option<PathBuf>,
    #[command(flatten)]
    shape: Shape,
    /// How the job's pods exchange data
    #[arg(long, value_enum, default_value_t)]
    transport: Transport,
    /// Write the job's final status to this file, as JSON
    #[arg(long, value_name = "STATUS.json")]
    report: Option<PathBuf>,
    /// Go on from the last checkpoint of the newest run of this name
    #[arg(long)]
    resume: bool,
    /// The program and its arguments
    #[arg(last = true)]
    command: Vec<String>,
}

/// What a manifest would say.
#[derive(clap::Args)]
struct Shape {
    /// The number of pods [default: 1]
    #[arg(short = 'n', long)]
    workers: Option<u32>,
    /// The fewest pods that an elastic program goes on with [default: all]
    #[arg(long)]
    min: Option<u32>,
    /// Further pods, which wait to take a lost worker's place [default: 0]
    #[arg(long, value_name = "COUNT")]
    standbys: Option<u32>,
    /// Server pods for embedding tables [default: none, and each worker holds the tables]
    #[arg(long, value_name = "COUNT")]
    servers: Option<u32>,
    /// How many servers keep each row [default: 2]
    #[arg(long, value_name = "COUNT", requires = "servers")]
    copies: Option<u32>,
    /// The time between an elastic program's durable checkpoints [default: 300]
    #[arg(long, value_name = "SECONDS")]
    checkpoint_every: Option<u32>,
    /// Start from another run's folder, or one of its checkpoints
    #[arg(long, value_name = "URI")]
    resume_from: Option<String>,
    /// Copies of the program in each pod [default: 1]
    #[arg(long, value_name = "COUNT")]
    processes_per_pod: Option<u32>,
    /// Program failures to put up with since the last final step [default: 3]
    #[arg(long, value_name = "COUNT")]
    max_restarts: Option<u32>,
    /// The job's name, for `shoal status --local` [default: job]
    #[arg(long)]
    name: Option<String>,
}

pub fn run(
    Arguments { file, shape, transport, report, resume, command }: Arguments,
    program: &Path,
) -> anyhow::Result<u8> {
    let job = match file {
        Some(file) => only_job(&file)?,
        None => {
            // The folder of a name stands for its newest run.
            let newest = |from: String| {
                let run = std::fs::read_link(Path::new(&from).join("latest"));
                run.map(|run| format!("{from}/{}", run.display())).unwrap_or(from)
            };
            let spec = json!({
                "workers": {
                    "replicas": shape.workers,
                    "minReplicas": shape.min,
                    "standbys": shape.standbys,
                    "processesPerPod": shape.processes_per_pod,
                },
                "embedding": shape.servers.filter(|&servers| servers > 0).map(|servers| json!({"servers": servers, "copies": shape.copies})),
                "storage": {"claimName": local::VOLUME},
                "checkpoint": {"everySeconds": shape.checkpoint_every, "resumeFrom": shape.resume_from.map(newest)},
                "failurePolicy": {"maxRestarts": shape.max_restarts},
            });
            manifest::for_command(shape.name.as_deref().unwrap_or("job"), spec, &command)?
        }
    };
    // Found now, not after the job has run. No earlier run's report is left to be mistaken for this one's.
    let cannot_write = |path: &PathBuf| format!("cannot write {}", path.display());
    let report = report
        .map(|path| std::fs::File::create(&path).with_context(|| cannot_write(&path)))
        .transpose()?;
    let ending = local::run(
        job,
        &Options {
            program: program.into(),
            root: local::ROOT.into(),
            transport,
            resume,
            quiet: false,
        },
    )?;
    if let Some(report) = report {
        serde_json::to_writer_pretty(report, &ending.status).context("cannot write the report")?;
    }
    Ok(ending.code)
}

fn only_job(file: &Path) -> anyhow::Result<TrainingJob> {
    if file.extension().is_some_and(|extension| extension == "py") {
        bail!("{0} is not a manifest; try: shoal run -n 2 -- python {0}", file.display());
    }
    let mut manifest = manifest::read(file)?;
    if manifest.jobs.len() > 1 {
        bail!(
            "{} has {} TrainingJobs, and shoal run takes one",
            file.display(),
            manifest.jobs.len()
        );
    }
    manifest
        .others
        .iter()
        .for_each(|kind| eprintln!("shoal: ignoring a {kind}, which needs a cluster"));
    Ok(manifest.jobs.remove(0))
}
