//! `shoal status`.

use std::collections::BTreeMap;
use std::fmt::Write as _;
use std::io::Write as _;
use std::time::Duration;

use anyhow::{Context, bail};
use kube::{Api, Client, ResourceExt};
use shoal_crds::{TrainingJob, TrainingJobStatus};

use crate::local;

const PATIENCE: Duration = Duration::from_secs(20);

/// Show how jobs stand, on the cluster of the current kubeconfig context
#[derive(clap::Args)]
pub struct Arguments {
    /// One job [default: a line for each]
    name: Option<String>,
    /// Show runs that were started in this folder instead
    #[arg(long, conflicts_with = "namespace")]
    local: bool,
    /// [default: the context's]
    #[arg(short, long)]
    namespace: Option<String>,
    #[arg(short, long, value_enum, default_value_t)]
    output: Output,
}

#[derive(Clone, Copy, Default, clap::ValueEnum)]
enum Output {
    #[default]
    Text,
    /// One job's status, or an object of them by name
    Json,
}

pub fn show(arguments: &Arguments) -> anyhow::Result<()> {
    let mut jobs = match arguments.local {
        true => local::latest_runs(local::ROOT.as_ref())?,
        false => crate::runtime()?.block_on(async {
            let answer = tokio::time::timeout(PATIENCE, on_cluster(arguments)).await;
            answer.context("the cluster did not answer; for a run on this machine, add --local")?
        })?,
    };
    jobs.retain(|job| arguments.name.as_ref().is_none_or(|name| *name == job.name_any()));
    jobs.sort_by_key(ResourceExt::name_any);
    let text = match (&arguments.name, jobs.first(), arguments.output) {
        (Some(name), None, _) if arguments.local => {
            bail!("no job named {name:?} was run in this folder")
        }
        (Some(name), None, _) => bail!("the namespace has no TrainingJob named {name:?}"),
        (Some(_), Some(job), Output::Text) => describe(job),
        (Some(_), Some(job), Output::Json) => serde_json::to_string_pretty(&status(job))? + "\n",
        (None, _, Output::Text) => table(&jobs),
        (None, _, Output::Json) => {
            let all: BTreeMap<_, _> =
                jobs.iter().map(|job| (job.name_any(), status(job))).collect();
            serde_json::to_string_pretty(&all)? + "\n"
        }
    };
    let _ = std::io::stdout().write_all(text.as_bytes()); // Such as into `head`.
    Ok(())
}

async fn on_cluster(arguments: &Arguments) -> anyhow::Result<Vec<TrainingJob>> {
    let client = Client::try_default().await.ok();
    let client =
        client.context("no usable kubeconfig was found; for a run on this machine, add --local")?;
    let namespace =
        arguments.namespace.clone().unwrap_or_else(|| client.default_namespace().into());
    if !namespace.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-') {
        bail!("{namespace:?} is not the name of a namespace");
    }
    match Api::<TrainingJob>::namespaced(client, &namespace).list(&<_>::default()).await {
        Err(kube::Error::Api(status)) if status.code == 404 => {
            bail!("Shoal is not installed on this cluster")
        }
        Err(kube::Error::Api(status)) => bail!("{}", status.message),
        listed => Ok(listed.context("cannot reach the cluster")?.items),
    }
}

fn status(job: &TrainingJob) -> TrainingJobStatus {
    let unseen = || TrainingJobStatus {
        message: "The operator has not seen it yet".into(),
        ..<_>::default()
    };
    job.status.clone().unwrap_or_else(unseen)
}

fn table(jobs: &[TrainingJob]) -> String {
    let width = jobs.iter().map(|job| job.name_any().len()).fold(4, usize::max);
    let mut text = format!("{:width$}  PHASE      READY    STEP       RESTARTS  MESSAGE\n", "NAME");
    for job in jobs {
        let TrainingJobStatus { phase, ready_workers, step, restarts, message, .. } = status(job);
        let (name, ready) =
            (job.name_any(), format!("{ready_workers}/{}", job.spec.workers.replicas));
        let _ = writeln!(
            text,
            "{name:width$}  {phase:9}  {ready:7}  {step:<9}  {restarts:<8}  {message}"
        );
    }
    text
}

fn describe(job: &TrainingJob) -> String {
    let status = status(job);
    let mut rows = vec![
        ("Name", job.name_any()),
        ("Phase", status.phase.to_string()),
        ("Message", status.message.clone()),
        ("Ready", format!("{} of {} pods", status.ready_workers, job.spec.workers.replicas)),
        ("Step", status.step.to_string()),
        ("Metrics", metrics(&status.metrics)),
        ("Restarts", status.restarts.to_string()),
        ("Recoveries", status.recoveries.to_string()),
        ("Lost steps", status.lost_steps.to_string()),
    ];
    if let Some(failure) = &status.last_failure {
        rows.push(("Last failure", failure.to_string()));
        rows.extend(failure.log.iter().map(|line| ("", format!("| {line}"))));
    }
    let filled = rows.into_iter().filter(|(_, value)| !value.is_empty());
    filled.map(|(name, value)| format!("{name:14}{value}\n")).collect()
}

pub fn metrics(metrics: &BTreeMap<String, f64>) -> String {
    let pair = |(name, value): (&String, &f64)| match value.abs() {
        0.0 | 1e-3..1e6 => format!("{name} {value:.4}"),
        _ => format!("{name} {value:.3e}"),
    };
    metrics.iter().map(pair).collect::<Vec<_>>().join(", ")
}
