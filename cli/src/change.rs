//! `shoal scale`, `suspend` and `resume`.

use anyhow::{Context, ensure};
use kube::api::{Patch, PatchParams};
use serde_json::{Value, json};
use shoal_crds::TrainingJobSpec;

use crate::site::OneJob;
use crate::{local, manifest};

/// Change a job's size while it runs
#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("size").required(true).multiple(true))]
pub struct Scale {
    #[command(flatten)]
    job: OneJob,
    /// The number of pods
    #[arg(long, group = "size")]
    workers: Option<i32>,
    /// The fewest pods that an elastic program goes on with
    #[arg(long, group = "size")]
    min: Option<i32>,
    /// Further pods, which wait to take a lost worker's place
    #[arg(long, group = "size")]
    standbys: Option<i32>,
    /// Server pods for embedding tables
    #[arg(long, group = "size")]
    servers: Option<i32>,
}

pub fn scale(Scale { job, workers, min, standbys, servers }: &Scale) -> anyhow::Result<()> {
    change(job, "scaled", |spec| {
        spec.workers.replicas = workers.unwrap_or(spec.workers.replicas);
        spec.workers.min_replicas = min.or(spec.workers.min_replicas);
        spec.workers.standbys = standbys.unwrap_or(spec.workers.standbys);
        if let Some(servers) = servers {
            spec.embedding
                .as_mut()
                .context("the job keeps its tables in its workers, and has no servers")?
                .servers = *servers;
        }
        Ok(())
    })
}

pub fn suspend(job: &OneJob, suspend: bool) -> anyhow::Result<()> {
    change(job, if suspend { "is being suspended" } else { "resumed" }, |spec| {
        spec.suspend = suspend;
        Ok(())
    })
}

fn change(
    OneJob { name, site }: &OneJob,
    done: &str,
    edit: impl Fn(&mut TrainingJobSpec) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let mut job = site.job(name)?;
    let phase = job.status.take().unwrap_or_default().phase;
    let hint =
        if site.local { "; `shoal run --resume` goes on from its last checkpoint" } else { "" };
    ensure!(!phase.is_final(), "{name} has ended as {phase}{hint}");
    let before = changeable(&job.spec);
    edit(&mut job.spec)?;
    manifest::check_change(&job)?;
    if site.local {
        local::request(local::ROOT.as_ref(), &job)?;
    } else {
        // Only what differs, so that another's change to another field is not undone.
        let mut patch = json!({});
        for ((path, old), (_, new)) in before.into_iter().zip(changeable(&job.spec)) {
            if old != new {
                *path.split('.').fold(&mut patch, |value, key| &mut value[key]) = new;
            }
        }
        site.ask(async |jobs| {
            jobs.patch(name, &PatchParams::default(), &Patch::Merge(patch)).await
        })?;
    }
    println!("{name} {done}");
    Ok(())
}

fn changeable(spec: &TrainingJobSpec) -> [(&'static str, Value); 5] {
    [
        ("spec.embedding.servers", spec.embedding.as_ref().map(|it| it.servers).into()),
        ("spec.workers.replicas", spec.workers.replicas.into()),
        ("spec.workers.minReplicas", spec.workers.min_replicas.into()),
        ("spec.workers.standbys", spec.workers.standbys.into()),
        ("spec.suspend", spec.suspend.into()),
    ]
}
