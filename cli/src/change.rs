//! `shoal scale`, `suspend`, `resume` and `revoke`.

use anyhow::{Context, ensure};
use kube::api::{Patch, PatchParams};
use kube::{Api, ResourceExt};
use serde_json::{Value, json};
use shoal_crds::{FLInstance, TrainingJob, TrainingJobSpec};

use crate::site::{OneJob, Site};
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
    /// Server pods, for embedding tables or of an FLInstance
    #[arg(long, group = "size")]
    servers: Option<i32>,
}

/// Shut a client out of an FLInstance
#[derive(clap::Args)]
pub struct Revoke {
    #[command(flatten)]
    instance: OneJob,
    #[arg(long, value_name = "ID", value_parser = crate::enroll::client_name)]
    client: String,
}

pub fn revoke(Revoke { instance, client }: &Revoke) -> anyhow::Result<()> {
    change(instance, &format!("has revoked {client}"), |spec| {
        let revoked =
            &mut spec.federation.as_mut().context("it is not an FLInstance")?.spec.revoked;
        revoked.extend((!revoked.contains(client)).then(|| client.clone()));
        Ok(())
    })
}

pub fn scale(Scale { job, workers, min, standbys, servers }: &Scale) -> anyhow::Result<()> {
    change(job, "scaled", |spec| {
        if let Some(federation) = &mut spec.federation {
            let count = servers.filter(|_| workers.or(*min).or(*standbys).is_none());
            spec.workers.replicas = count.context("an FLInstance takes only --servers")?;
            federation.spec.servers = spec.workers.replicas;
            return Ok(());
        }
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
        spec.federation.iter_mut().for_each(|it| it.spec.suspend = suspend);
        Ok(())
    })
}

fn change(
    OneJob { name, site }: &OneJob,
    done: &str,
    edit: impl Fn(&mut TrainingJobSpec) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    // The status changes the version too, so a patch may have to be made again.
    while !try_change(site, site.job(name)?, &edit)? {}
    println!("{name} {done}");
    Ok(())
}

/// False if another change came first.
fn try_change(
    site: &Site,
    mut job: TrainingJob,
    edit: &impl Fn(&mut TrainingJobSpec) -> anyhow::Result<()>,
) -> anyhow::Result<bool> {
    let (name, phase) = (job.name_any(), job.status.take().unwrap_or_default().phase);
    let hint =
        if site.local { "; `shoal run --resume` goes on from its last checkpoint" } else { "" };
    ensure!(!phase.is_final(), "{name} has ended as {phase}{hint}");
    let before = changeable(&job.spec);
    edit(&mut job.spec)?;
    manifest::check_change(&job)?;
    if site.local {
        return local::request(local::ROOT.as_ref(), &job).map(|()| true);
    }
    // Only what differs, so that another's change to another field is not undone.
    let mut patch = json!({});
    for ((path, old), (_, new)) in before.into_iter().zip(changeable(&job.spec)) {
        if old != new {
            if new.is_array() {
                patch["metadata"] = json!({"resourceVersion": job.resource_version()});
            }
            *path.split('.').fold(&mut patch, |value, key| &mut value[key]) = new;
        }
    }
    let (params, patch) = (PatchParams::default(), Patch::Merge(patch));
    let is_made = |patched: kube::Result<()>| match patched {
        Err(kube::Error::Api(status)) if status.is_conflict() => Ok(false),
        patched => patched.map(|()| true),
    };
    match job.spec.federation {
        Some(_) => site.ask(async |all: Api<FLInstance>| {
            is_made(all.patch(&name, &params, &patch).await.map(drop))
        }),
        None => site.ask(async |all: Api<TrainingJob>| {
            is_made(all.patch(&name, &params, &patch).await.map(drop))
        }),
    }
}

fn changeable(spec: &TrainingJobSpec) -> Vec<(&'static str, Value)> {
    let mut fields = match &spec.federation {
        Some(it) => {
            vec![("spec.servers", it.spec.servers.into()), ("spec.revoked", json!(it.spec.revoked))]
        }
        None => vec![
            ("spec.embedding.servers", spec.embedding.as_ref().map(|it| it.servers).into()),
            ("spec.workers.replicas", spec.workers.replicas.into()),
            ("spec.workers.minReplicas", spec.workers.min_replicas.into()),
            ("spec.workers.standbys", spec.workers.standbys.into()),
        ],
    };
    fields.push(("spec.suspend", spec.suspend.into()));
    fields
}
