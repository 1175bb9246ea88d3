//! `shoal export`. A cluster's storage is read from a pod there, which sends the files back.

use std::fs::{self, File};
use std::io::{self, Read, Seek, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, bail};
use k8s_openapi::api::core::v1::Pod;
use kube::Api;
use kube::api::{DeleteParams, PostParams};
use kube::core::{ApiResource, DynamicObject};
use shoal_core::env::{S3Settings, StorageSettings};
use shoal_crds::TrainingJob;
use shoal_plan::render::{self, Folders, Image};
use shoal_plan::{PodState, names};
use shoal_storage::{Archive, Bytes};

use crate::local;
use crate::site::{Site, explained};

const POD_START: Duration = Duration::from_secs(300);

/// Write the model and the tables of a job's newest checkpoint, as safetensors
#[derive(clap::Args)]
pub struct Arguments {
    /// The job or the instance
    #[arg(required_unless_present = "from", conflicts_with_all = ["from", "endpoint", "region"])]
    name: Option<String>,
    #[command(flatten)]
    site: Site,
    /// A job's folder or one of its checkpoints: a path, or s3://BUCKET/PREFIX
    #[arg(long, value_name = "URI")]
    from: Option<String>,
    /// The URL of an S3 service other than Amazon's. The keys come from the AWS_* variables
    #[arg(long, value_name = "URL")]
    endpoint: Option<String>,
    /// The bucket's region
    #[arg(long)]
    region: Option<String>,
    /// For an FLInstance, the model of this iteration [default: the newest]
    #[arg(long)]
    iteration: Option<u64>,
    /// The folder to write to, or - for a tar archive on standard output
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
}

pub fn run(
    Arguments { name, site, from, endpoint, region, iteration, out }: &Arguments,
) -> anyhow::Result<()> {
    let Some(name) = name else {
        let s3 = S3Settings { endpoint: endpoint.clone(), region: region.clone() };
        return export(from.as_deref().unwrap_or_default(), &s3, *iteration, out);
    };
    let job = site.job(name)?;
    let folders = if site.local {
        local::folders(local::ROOT.as_ref(), &job)?
    } else {
        Folders::in_cluster(&job)
    };
    let storage = render::storage_settings(&job, &folders);
    let storage =
        storage.with_context(|| format!("{name} has no storage, and so no checkpoints"))?;
    if site.local {
        return export(&storage.uri, &storage.s3, *iteration, out);
    }
    let mut archive =
        site.on_cluster(async |pods| fetch(pods, &job, &storage, *iteration).await)??;
    archive.rewind()?;
    if is_standard_output(out) {
        return Ok(io::copy(&mut archive, &mut io::stdout()).map(drop)?);
    }
    for entry in tar::Archive::new(archive).entries()? {
        let entry = entry?;
        let name =
            entry.path()?.file_name().context("the pod sent a file with no name")?.to_owned();
        write(&out.join(name), entry)?;
    }
    Ok(())
}

fn export(uri: &str, s3: &S3Settings, iteration: Option<u64>, out: &Path) -> anyhow::Result<()> {
    let (mut stored, mut history) = (Archive::new(uri, s3), None);
    if let Some(wanted) = iteration {
        let newest =
            stored.newest_that(drop, |snapshot| shoal_federated::history(snapshot.state()?));
        let mut all = newest
            .with_context(|| format!("cannot read {uri}"))?
            .flatten()
            .with_context(|| format!("{uri} has no iterations"))?;
        let step = all
            .iter()
            .find(|it| it.iteration == wanted)
            .with_context(|| format!("there are iterations 1 to {}", all.len()))?
            .step;
        all.truncate(wanted as usize);
        (stored, history) = (
            stored.at_step(step)?.context("that iteration's checkpoint has been removed")?,
            Some(all),
        );
    }
    let found = stored.newest_that(
        |why| eprintln!("shoal: passed over {why}"),
        |snapshot| {
            let mut files = shoal_storage::export::files(&snapshot)?;
            files.extend(
                shoal_embedding::export(&stored, &snapshot)?
                    .map(|parts| ("tables.safetensors", parts)),
            );
            let mut what = format!("step {}", snapshot.saved.step);
            if let Some(own) = shoal_federated::history(snapshot.state()?)? {
                what = format!("iteration {}", own.len());
                let text = serde_json::to_vec_pretty(history.as_ref().unwrap_or(&own))
                    .expect("it is plain data");
                files.push(("metrics.json", vec![text.into()]));
            }
            Ok((what, files))
        },
    );
    let found = found.with_context(|| format!("cannot read {uri}"))?;
    let (what, files) = found.with_context(|| format!("there is no checkpoint at {uri}. A running job writes one every checkpoint.everySeconds, and when it is suspended"))?;
    eprintln!("shoal: exporting {what}");
    let mut archive = is_standard_output(out).then(|| tar::Builder::new(io::stdout()));
    for (name, parts) in files {
        let Some(archive) = &mut archive else {
            write(&out.join(name), Parts(parts.into()))?;
            continue;
        };
        let mut header = tar::Header::new_gnu();
        header.set_size(parts.iter().map(|part| part.len() as u64).sum());
        header.set_mode(0o644);
        archive.append_data(&mut header, name, Parts(parts.into()))?;
    }
    Ok(archive.map_or(Ok(()), |archive| archive.into_inner()?.flush())?)
}

fn is_standard_output(out: &Path) -> bool {
    out == Path::new("-")
}

/// An older file of that name stays until the new one is whole.
fn write(path: &Path, mut from: impl Read) -> anyhow::Result<()> {
    let draft = path.with_extension("partial");
    let mut write = || {
        fs::create_dir_all(path.parent().unwrap_or(path))?;
        let mut file = io::BufWriter::with_capacity(1 << 20, File::create(&draft)?);
        io::copy(&mut from, &mut file)?;
        file.into_inner()?.sync_all()?;
        fs::rename(&draft, path)
    };
    let written = write().inspect_err(|_| drop(fs::remove_file(&draft)));
    written.with_context(|| format!("cannot write {}", path.display()))?;
    println!("{}", path.display());
    Ok(())
}

struct Parts(std::collections::VecDeque<Bytes>);

impl Read for Parts {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        while self.0.pop_front_if(|part| part.is_empty()).is_some() {}
        let Some(part) = self.0.front_mut() else { return Ok(0) };
        Read::read(&mut &part.split_to(part.len().min(into.len()))[..], into)
    }
}

/// The export, as a tar archive.
async fn fetch(
    pods: Api<Pod>,
    job: &TrainingJob,
    storage: &StorageSettings,
    iteration: Option<u64>,
) -> anyhow::Result<File> {
    let status = job.status.clone().unwrap_or_default();
    let image = status.shoal_image.context("the operator has not seen the job yet")?;
    let image = Image { name: image, pull_secrets: status.shoal_image_pull_secrets };
    let name = names::visitor(job, &shoal_transport::random_u64().to_string());
    let pod = render::visitor(job, &image, &name);
    let untyped = Api::<DynamicObject>::namespaced_with(
        pods.clone().into_client(),
        pods.namespace().unwrap_or_default(),
        &ApiResource::erase::<Pod>(&()),
    );
    let created = untyped.create(&PostParams::default(), &serde_json::from_value(pod)?).await;
    created.map_err(explained).context("cannot create a pod to read the job's storage")?;
    let archive = tokio::select! {
        archive = export_in(&pods, &name, storage, iteration) => archive,
        _ = tokio::signal::ctrl_c() => Err(anyhow::anyhow!("interrupted")),
    };
    let _ = pods.delete(&name, &DeleteParams::default()).await;
    archive
}

async fn export_in(
    pods: &Api<Pod>,
    name: &str,
    storage: &StorageSettings,
    iteration: Option<u64>,
) -> anyhow::Result<File> {
    let start = std::time::Instant::now();
    let pod = loop {
        let pod = pods.get(name).await.map_err(explained)?;
        match PodState::of(&pod) {
            PodState::Running => break pod,
            PodState::Pending(_) if start.elapsed() < POD_START => {}
            PodState::Pending(Some(why)) | PodState::Ended(Some(why)) => {
                bail!("the pod {name} {why}")
            }
            _ => bail!("the pod {name} did not start"),
        }
        tokio::time::sleep(Duration::from_millis(200)).await;
    };
    let iteration = iteration.map(|it| it.to_string());
    let flags = [
        ("iteration", iteration.as_ref()),
        ("from", Some(&storage.uri)),
        ("endpoint", storage.s3.endpoint.as_ref()),
        ("region", storage.s3.region.as_ref()),
    ];
    let flags = flags.into_iter().filter_map(|(flag, value)| Some(format!("--{flag}={}", value?)));
    let command: Vec<_> =
        ["shoal", "export", "--out=-"].map(String::from).into_iter().chain(flags).collect();
    let mut archive = tokio::fs::File::from_std(tempfile::tempfile()?);
    let said = crate::site::exec(pods, &pod, command, &mut archive)
        .await
        .context("the export failed in its pod")?;
    eprint!("{said}");
    Ok(archive.into_std().await)
}
