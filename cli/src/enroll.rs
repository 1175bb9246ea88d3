//! `shoal enroll`.

use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use k8s_openapi::api::core::v1::{Secret, Service};
use kube::Api;
use shoal_crds::{Federation, ServiceType, TrainingJob};
use shoal_federated::{Issuer, Safeguards};
use shoal_plan::{names, render};

use crate::local;
use crate::site::{OneJob, Site};

/// Write the credentials with which an outside client joins an FLInstance
#[derive(clap::Args)]
pub struct Enroll {
    #[command(flatten)]
    instance: OneJob,
    /// The client's name, which the status and the log show
    #[arg(long, value_name = "ID", value_parser = client_name)]
    client: String,
    /// The file to write. It holds the client's secret key
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    /// Where the client reaches the servers [default: from spec.expose]
    #[arg(long, value_name = "https://HOST:PORT")]
    url: Option<String>,
}

pub fn client_name(name: &str) -> Result<String, &'static str> {
    let is_plain = name.chars().all(|it| it.is_alphanumeric() || "-_.@".contains(it));
    (is_plain && (1..=63).contains(&name.len()))
        .then(|| name.into())
        .ok_or("a client's name has up to 63 letters, digits and '-_.@'")
}

pub fn run(
    Enroll { instance: OneJob { name, site }, client, out, url }: &Enroll,
) -> anyhow::Result<()> {
    let job = site.job(name)?;
    let federation =
        job.spec.federation.as_ref().with_context(|| format!("{name} is not an FLInstance"))?;
    let spec = &federation.spec;
    ensure!(
        !spec.revoked.contains(client),
        "{client} has been revoked; enroll it under another name"
    );
    let is_taken = client.strip_prefix("client-").is_some_and(|rest| rest.parse::<u32>().is_ok());
    ensure!(
        !(is_taken && spec.clients.is_some()),
        "the instance's own clients have such names as {client}"
    );
    ensure!(
        url.as_ref().is_none_or(|url| url.starts_with("https://")),
        "--url must begin with https://"
    );
    let issuer = if site.local {
        local::keys(local::ROOT.as_ref(), &job)?.issuer
    } else {
        issuer(site, &job)?
    };
    let url = url.clone().map_or_else(|| address(site, &job, federation), Ok)?;
    let least_updates = spec.cohort.min_updates().unsigned_abs() as usize;
    let masking = spec
        .secure_aggregation
        .enabled
        .then_some(Safeguards { least_updates, neighbours: federation.neighbours() });
    write_secret(out, &issuer.enroll(client, &url, masking).expose())
        .with_context(|| format!("cannot write {}", out.display()))?;
    println!("{client} reaches {name} at {url}, with {}", out.display());
    Ok(())
}

/// Only its owner may read it, and it takes no other file's place.
pub fn write_secret(path: &Path, text: &str) -> std::io::Result<()> {
    std::fs::File::options()
        .write(true)
        .create_new(true)
        .mode(0o600)
        .open(path)?
        .write_all(text.as_bytes())
}

fn issuer(site: &Site, job: &TrainingJob) -> anyhow::Result<Issuer> {
    let secret =
        site.ask(async |secrets: Api<Secret>| secrets.get_opt(&names::authority(job)).await)?;
    let text = secret.and_then(|secret| secret.data?.remove(render::KEY_FIELD));
    Ok(serde_json::from_slice(
        &text.context("the operator has not made the instance's keys yet")?.0,
    )?)
}

fn address(site: &Site, job: &TrainingJob, federation: &Federation) -> anyhow::Result<String> {
    if site.local {
        return Ok(local::url(federation.port));
    }
    let Some(expose) = &federation.spec.expose else {
        bail!(
            "the instance has no spec.expose; for a client within the cluster, add --url {}",
            shoal_plan::federation::url(job)
        );
    };
    let service = site
        .ask(async |services: Api<Service>| services.get_opt(&names::service(job)).await)?
        .unwrap_or_default();
    let ingress =
        || service.status?.load_balancer?.ingress?.into_iter().find_map(|it| it.hostname.or(it.ip));
    let host = expose
        .host
        .clone()
        .or_else(ingress)
        .context("the Service has no address yet; set spec.expose.host, or add --url")?;
    let port = match expose.kind {
        ServiceType::NodePort => service
            .spec
            .and_then(|spec| spec.ports?.first()?.node_port)
            .context("the Service has no node port yet")?,
        _ => 443,
    };
    Ok(if host.parse::<std::net::Ipv6Addr>().is_ok() {
        format!("https://[{host}]:{port}")
    } else {
        format!("https://{host}:{port}")
    })
}
