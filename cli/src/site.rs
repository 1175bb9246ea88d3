//! Where a command looks for jobs: on the cluster, or among this folder's runs.

use std::cell::OnceCell;
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::api::core::v1::Pod;
use kube::api::{AttachParams, ListParams};
use kube::{Api, Client, Resource, ResourceExt};
use shoal_crds::{FLInstance, Guarded, JobKind, TrainingJob};
use shoal_plan::names;
use tokio::io::{AsyncReadExt, AsyncWrite};
use tokio::runtime::Runtime;

use crate::local;

const PATIENCE: Duration = Duration::from_secs(20);

#[derive(clap::Args)]
pub struct Site {
    /// Runs that were started in this folder, instead of the cluster of the kubeconfig context
    #[arg(long, conflicts_with = "namespace")]
    pub local: bool,
    /// The namespace on the cluster [default: the context's]
    #[arg(short, long)]
    namespace: Option<String>,
    /// A client is kept, since making one may run a kubeconfig's plugin.
    #[arg(skip)]
    link: OnceCell<(Runtime, Client, String)>,
}

#[derive(clap::Args)]
pub struct OneJob {
    /// The job or the instance. Write tj/NAME or fl/NAME if both have this name
    pub name: String,
    #[command(flatten)]
    pub site: Site,
}

impl Site {
    /// All of them, or those of one name.
    pub fn jobs(&self, name: Option<&str>) -> anyhow::Result<Vec<TrainingJob>> {
        let mut jobs = match self.local {
            true => local::latest_runs(local::ROOT.as_ref())?,
            false => {
                let is_plain = |name: &&str| !name.contains([',', '=', '\\', '!']);
                let field_selector =
                    name.filter(is_plain).map(|name| format!("metadata.name={name}"));
                let params = ListParams { field_selector, ..ListParams::default() };
                let jobs = self.ask(async |all| list::<TrainingJob>(&all, &params).await)?;
                let instances =
                    self.ask(async |all| match list::<FLInstance>(&all, &params).await {
                        // A user's role may have only jobs.
                        Err(kube::Error::Api(status)) if status.code == 403 => Ok(Vec::new()),
                        listed => listed,
                    })?;
                [jobs, instances].concat()
            }
        };
        jobs.retain(|job| name.is_none_or(|name| job.name_any() == name));
        Ok(jobs)
    }

    /// The job's pods on the cluster, of every role.
    pub fn pods(&self, job: &TrainingJob) -> anyhow::Result<Vec<Pod>> {
        let own = ListParams::default().labels(&format!(
            "{}={}",
            names::UID_LABEL,
            job.uid().unwrap_or_default()
        ));
        Ok(self.ask(async |pods: Api<Pod>| pods.list(&own).await)?.items)
    }

    pub fn job(&self, name: &str) -> anyhow::Result<TrainingJob> {
        // As with kubectl, "fl/NAME" tells the kind.
        let (kind, name) = name.split_once('/').unwrap_or(("", name));
        let is_meant = |job: &TrainingJob| {
            kind.is_empty()
                || kind.to_lowercase().starts_with("fl") == job.spec.federation.is_some()
        };
        let mut found: Vec<_> = self.jobs(Some(name))?.into_iter().filter(is_meant).collect();
        ensure!(
            found.len() < 2,
            "a TrainingJob and an FLInstance have that name; write tj/{name} or fl/{name}"
        );
        found.pop().with_context(|| match self.local {
            true => format!("no job named {name:?} was run in this folder"),
            false => format!("the namespace has no TrainingJob or FLInstance named {name:?}"),
        })
    }

    /// Makes a short request of the cluster.
    pub fn ask<K: Resource<Scope = NamespaceResourceScope, DynamicType = ()>, T>(
        &self,
        request: impl AsyncFnOnce(Api<K>) -> kube::Result<T>,
    ) -> anyhow::Result<T> {
        let answer =
            self.on_cluster(async |api| tokio::time::timeout(PATIENCE, request(api)).await)?;
        let answer =
            answer.context("the cluster did not answer; for a run on this machine, add --local")?;
        answer.map_err(|error| match error {
            kube::Error::Api(status) if status.code == 404 => {
                anyhow!("Shoal is not installed on this cluster")
            }
            error => explained(error),
        })
    }

    /// Does work of any length in the namespace.
    pub fn on_cluster<K: Resource<Scope = NamespaceResourceScope, DynamicType = ()>, T>(
        &self,
        work: impl AsyncFnOnce(Api<K>) -> T,
    ) -> anyhow::Result<T> {
        if self.link.get().is_none() {
            let _ = self.link.set(self.connect()?);
        }
        let (runtime, client, namespace) = self.link.get().expect("it was just set");
        Ok(runtime.block_on(work(Api::namespaced(client.clone(), namespace))))
    }

    fn connect(&self) -> anyhow::Result<(Runtime, Client, String)> {
        let runtime = crate::runtime()?;
        shoal_transport::tls::set_default_provider();
        let client = runtime.block_on(Client::try_default()).ok();
        let client = client
            .context("no usable kubeconfig was found; for a run on this machine, add --local")?;
        let namespace = self.namespace.clone().unwrap_or_else(|| client.default_namespace().into());
        if !namespace.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-') {
            bail!("{namespace:?} is not the name of a namespace");
        }
        Ok((runtime, client, namespace))
    }
}

async fn list<K: JobKind>(
    all: &Api<Guarded<K>>,
    params: &ListParams,
) -> kube::Result<Vec<TrainingJob>> {
    Ok(all.list(params).await?.into_iter().map(|it| it.job).collect())
}

/// Runs a command in a pod. Its output goes to `to`, and what it said on standard error is returned.
pub async fn exec(
    pods: &Api<Pod>,
    pod: &Pod,
    command: Vec<String>,
    mut to: impl AsyncWrite + Unpin,
) -> anyhow::Result<String> {
    let main = pod
        .spec
        .as_ref()
        .and_then(|spec| spec.containers.first())
        .context("it has no container")?;
    let params = AttachParams::default().container(&main.name).max_stdout_buf_size(1 << 20);
    let mut process = pods.exec(&pod.name_any(), command, &params).await.map_err(explained)?;
    let ((mut output, mut errors), status) = (process.stdout().zip(process.stderr()))
        .zip(process.take_status())
        .context("it has no output")?;
    let mut said = String::new();
    tokio::try_join!(tokio::io::copy(&mut output, &mut to), errors.read_to_string(&mut said))?;
    let succeeded = status.await.is_some_and(|status| status.status.as_deref() == Some("Success"));
    ensure!(succeeded, "{}", said.trim().trim_start_matches("error: "));
    Ok(said)
}

pub fn explained(error: kube::Error) -> anyhow::Error {
    match error {
        kube::Error::Api(status) => anyhow!("{}", status.message),
        kube::Error::UpgradeConnection(error) => {
            // A WebSocket opens with a GET, and Kubernetes asks for "create" too from 1.35.
            anyhow!("{error}; it takes the rights to get and create pods/exec")
        }
        error => anyhow::Error::new(error).context("cannot reach the cluster"),
    }
}
