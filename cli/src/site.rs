//! Where a command looks for jobs: on the cluster, or among this folder's runs.

use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use k8s_openapi::NamespaceResourceScope;
use kube::{Api, Client, Resource, ResourceExt};
use shoal_crds::{FLInstance, TrainingJob};

use crate::local;

const PATIENCE: Duration = Duration::from_secs(20);

#[derive(clap::Args)]
pub struct Site {
    /// Runs that were started in this folder, instead of the cluster of the kubeconfig context
    #[arg(long, conflicts_with = "namespace")]
    pub local: bool,
    /// [default: the context's]
    #[arg(short, long)]
    namespace: Option<String>,
}

#[derive(clap::Args)]
pub struct OneJob {
    pub name: String,
    #[command(flatten)]
    pub site: Site,
}

impl Site {
    pub fn jobs(&self) -> anyhow::Result<Vec<TrainingJob>> {
        match self.local {
            true => local::latest_runs(local::ROOT.as_ref()),
            false => {
                let jobs =
                    self.ask(async |jobs: Api<TrainingJob>| jobs.list(&<_>::default()).await)?;
                let instances = self.ask(async |instances: Api<FLInstance>| {
                    match instances.list(&<_>::default()).await {
                        // A user's role, or an older installation, may have only jobs.
                        Err(kube::Error::Api(status)) if matches!(status.code, 403 | 404) => {
                            Ok(Vec::new())
                        }
                        listed => listed.map(|list| list.items),
                    }
                })?;
                Ok(jobs.into_iter().chain(instances.into_iter().map(Into::into)).collect())
            }
        }
    }

    pub fn job(&self, name: &str) -> anyhow::Result<TrainingJob> {
        // As with kubectl, "fl/NAME" tells the kind.
        let (kind, name) = name.split_once('/').unwrap_or(("", name));
        let is_meant = |job: &TrainingJob| {
            kind.is_empty()
                || kind.to_lowercase().starts_with("fl") == job.spec.federation.is_some()
        };
        let mut found: Vec<_> = self
            .jobs()?
            .into_iter()
            .filter(|job| job.name_any() == name && is_meant(job))
            .collect();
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
        let ask = async {
            let (client, namespace) = self.connect().await?;
            request(Api::namespaced(client, &namespace)).await.map_err(|error| match error {
                kube::Error::Api(status) if status.code == 404 => {
                    anyhow!("Shoal is not installed on this cluster")
                }
                error => explained(error),
            })
        };
        let answer =
            crate::runtime()?.block_on(async { tokio::time::timeout(PATIENCE, ask).await });
        answer.context("the cluster did not answer; for a run on this machine, add --local")?
    }

    /// With the namespace.
    pub async fn connect(&self) -> anyhow::Result<(Client, String)> {
        let client = Client::try_default().await.ok();
        let client = client
            .context("no usable kubeconfig was found; for a run on this machine, add --local")?;
        let namespace = self.namespace.clone().unwrap_or_else(|| client.default_namespace().into());
        if !namespace.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-') {
            bail!("{namespace:?} is not the name of a namespace");
        }
        Ok((client, namespace))
    }
}

pub fn explained(error: kube::Error) -> anyhow::Error {
    match error {
        kube::Error::Api(status) => anyhow!("{}", status.message),
        error => anyhow::Error::new(error).context("cannot reach the cluster"),
    }
}
