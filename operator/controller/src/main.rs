//! `shoal-operator`: the controller and the control plane, in one process.

mod controller;
mod etcd;
mod http;
mod metrics;
mod pods;
mod reconcile;
mod root_key;

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;

use anyhow::Context;
use clap::Parser;
use shoal_control::ControlPlane;
use shoal_core::env::ControlAddress;
use shoal_plan::render::Site;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tracing_subscriber::EnvFilter;

use crate::controller::Operator;
use crate::etcd::Etcd;
use crate::metrics::Metrics;

/// Runs TrainingJobs on the cluster that it finds itself in.
#[derive(Parser)]
#[command(version)]
struct Arguments {
    /// Shoal's image, which brings the agent to every pod.
    #[arg(long)]
    image: String,
    #[arg(long, default_value = "IfNotPresent")]
    image_pull_policy: String,
    /// etcd's client URLs.
    #[arg(long, required = true, value_delimiter = ',')]
    etcd: Vec<String>,
    /// What all of this installation's keys in etcd begin with.
    #[arg(long, default_value = "/shoal")]
    etcd_prefix: String,
    /// The host and port at which pods reach the control plane.
    #[arg(long)]
    control_address: String,
    #[arg(long, default_value_t = 7443)]
    control_port: u16,
    /// Serves /metrics, /healthz and /readyz.
    #[arg(long, default_value_t = 8080)]
    http_port: u16,
    /// The Secret, in the operator's namespace, that holds its root key. It is made if absent.
    #[arg(long)]
    root_key_secret: String,
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let arguments = Arguments::parse();
    let filter =
        EnvFilter::try_from_default_env().unwrap_or_else(|_| "info,kube_runtime=warn".into());
    tracing_subscriber::fmt().with_env_filter(filter).init();
    let mut terminate = signal(SignalKind::terminate())?;
    tokio::select! {
        outcome = run(arguments) => outcome,
        // Nothing needs saving: all that agents were told is in etcd already.
        _ = terminate.recv() => Ok(()),
    }
}

async fn run(arguments: Arguments) -> anyhow::Result<()> {
    let client = kube::Client::try_default().await.context("cannot find the cluster")?;
    let root = root_key::obtain(&client, &arguments.root_key_secret).await?;
    let metrics = Metrics::new()?;
    let etcd =
        Arc::new(Etcd::connect(&arguments.etcd, &arguments.etcd_prefix, metrics.clone()).await?);
    let plane = ControlPlane::new(root, etcd.clone());
    let site = Site {
        image: arguments.image,
        pull_policy: arguments.image_pull_policy,
        control: ControlAddress {
            address: arguments.control_address,
            public_key: plane.public_key().to_string(),
        },
    };
    let (control, http) =
        (listen(arguments.control_port).await?, listen(arguments.http_port).await?);
    let (operator, reconciling) = Operator::start(client, plane.clone(), etcd, site, metrics);
    tracing::info!(version = env!("CARGO_PKG_VERSION"), "started");
    tokio::select! {
        served = http::serve(http, operator) => served.context("cannot serve HTTP"),
        _ = tokio::spawn(plane.serve(control)) => anyhow::bail!("the control plane stopped"),
        () = reconciling => anyhow::bail!("the controller stopped"),
    }
}

/// Listens on both address families, or on IPv4 where the kernel has no other.
async fn listen(port: u16) -> anyhow::Result<TcpListener> {
    let addresses: [SocketAddr; 2] =
        [(Ipv6Addr::UNSPECIFIED, port).into(), (Ipv4Addr::UNSPECIFIED, port).into()];
    TcpListener::bind(&addresses[..]).await.with_context(|| format!("cannot listen on port {port}"))
}
