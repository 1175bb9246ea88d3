//! Where a command looks for jobs: on the cluster, or among this folder's runs.

use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use kube::{Api, Client, ResourceExt};
use shoal_crds::TrainingJob;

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
            false => self.ask(async |jobs| Ok(jobs.list(&<_>::default()).await?.items)),
        }
    }

    pub fn job(&self, name: &str) -> anyhow::Result<TrainingJob> {
        self.jobs()?.into_iter().find(|job| job.name_any() == name).with_context(|| {
            match self.local {
                true => format!("no job named {name:?} was run in this folder"),
                false => format!("the namespace has no TrainingJob named {name:?}"),
            }
        })
    }

    /// Makes a short request of the cluster.
    pub fn ask<T>(
        &self,
        request: impl AsyncFnOnce(Api<TrainingJob>) -> kube::Result<T>,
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
