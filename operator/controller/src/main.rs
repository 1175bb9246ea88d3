//! `shoal-operator`: the controller and the control plane, in one process.

mod apply;
mod certificates;
mod controller;
mod etcd;
mod http;
mod job_metrics;
mod leader;
mod metrics;
mod pods;
mod reconcile;
mod root_key;

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use clap::Parser;
use kube::client::ClientBuilder;
use shoal_control::ControlPlane;
use shoal_core::env::ControlAddress;
use shoal_plan::render::{Image, Site};
use shoal_transport::Key;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tower::timeout::TimeoutLayer;
use tracing_subscriber::EnvFilter;

use crate::certificates::Source;
use crate::controller::Operator;
use crate::etcd::Etcd;
use crate::http::Leading;
use crate::leader::Election;
use crate::metrics::Metrics;

const NAME: &str = "shoal-operator";
/// The API server gives up on a request after 60 s.
const ANSWER_WITHIN: Duration = Duration::from_secs(65);

/// Runs TrainingJobs and FLInstances on the cluster that it finds itself in.
#[derive(Parser)]
#[command(version)]
struct Arguments {
    /// Shoal's image, which brings the agent to every pod.
    #[arg(long)]
    image: String,
    #[arg(long, default_value = "IfNotPresent")]
    image_pull_policy: String,
    /// Secrets for that image, which every job's namespace has.
    #[arg(long, value_delimiter = ',')]
    image_pull_secrets: Vec<String>,
    /// The namespaces to serve [default: all].
    #[arg(long, value_delimiter = ',')]
    namespaces: Vec<String>,
    /// A folder with etcd's ca.crt, and perhaps a client's tls.crt and tls.key.
    #[arg(long, conflicts_with = "etcd_secret")]
    etcd_tls: Option<PathBuf>,
    /// The Secret in which the operator keeps certificates for the bundled etcd.
    #[arg(long)]
    etcd_secret: Option<String>,
    /// The names in those.
    #[arg(long, value_delimiter = ',')]
    etcd_hosts: Vec<String>,
    #[arg(long, default_value_t = 30 * 86_400, value_parser = clap::value_parser!(i64).range(10..))]
    etcd_renew_seconds: i64,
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
    /// Serves /metrics and /healthz.
    #[arg(long, default_value_t = 8080)]
    http_port: u16,
    /// The Secret, in the operator's namespace, that holds its root key. It is made if absent.
    #[arg(long)]
    root_key_secret: String,
    /// The Lease that the leader holds, and for how long.
    #[arg(long)]
    lease: String,
    #[arg(long, default_value_t = 15)]
    lease_seconds: u64,
    /// This replica's pod.
    #[arg(long, env = "POD_NAME")]
    pod: String,
    /// Log an object of JSON on each line.
    #[arg(long)]
    log_json: bool,
}

#[tokio::main]
async fn main() -> ExitCode {
    let arguments = Arguments::parse();
    let filter =
        EnvFilter::try_from_default_env().unwrap_or_else(|_| "info,kube_runtime=warn".into());
    let log = tracing_subscriber::fmt().with_env_filter(filter);
    if arguments.log_json {
        log.json().flatten_event(true).init()
    } else {
        log.init()
    }
    let Err(error) = run(&arguments).await else { return ExitCode::SUCCESS };
    tracing::error!("{error:#}");
    // Tasks may still be acting as the leader, so there is no time to wind them up.
    std::process::exit(1)
}

async fn run(arguments: &Arguments) -> anyhow::Result<()> {
    let client = connect().await.context("cannot find the cluster")?;
    let root = root_key::obtain(&client, &arguments.root_key_secret).await?;
    let (metrics, leading) = (Metrics::new()?, Leading::default());
    let http = tokio::spawn(http::serve(
        listen(arguments.http_port).await?,
        metrics.clone(),
        leading.clone(),
    ));
    let lasting = Duration::from_secs(arguments.lease_seconds);
    let election = Election::new(&client, &arguments.lease, &arguments.pod, lasting);
    let mut terminate = signal(SignalKind::terminate())?;
    tracing::info!(version = env!("CARGO_PKG_VERSION"), "started");
    let work = async {
        let term = election.win().await;
        tracing::info!(term, "leading");
        let control = listen(arguments.control_port).await?;
        tokio::select! {
            error = election.hold() => Err(error),
            outcome = lead(arguments, (client, root), (term, control), metrics, &leading) => outcome,
        }
    };
    tokio::select! {
        outcome = work => outcome,
        served = http => served?.context("cannot serve HTTP"),
        // Nothing needs saving: all that agents were told is in etcd already.
        _ = terminate.recv() => {
            election.resign().await;
            Ok(())
        }
    }
}

/// kube alone would wait for ever on an API server that has died, and that job with it. The limit
/// is on an answer's start, so watches last.
async fn connect() -> anyhow::Result<kube::Client> {
    shoal_transport::tls::set_default_provider();
    let builder = ClientBuilder::try_from(kube::Config::infer().await?)?;
    Ok(builder.with_layer(&TimeoutLayer::new(ANSWER_WITHIN)).build())
}

async fn lead(
    arguments: &Arguments,
    (client, root): (kube::Client, Key),
    (term, control): (i64, TcpListener),
    metrics: Metrics,
    leading: &Leading,
) -> anyhow::Result<()> {
    let source = match (arguments.etcd_secret.clone(), arguments.etcd_tls.clone()) {
        (Some(secret), _) => Source::Issued {
            client: client.clone(),
            root: root.clone(),
            hosts: arguments.etcd_hosts.clone(),
            renew_seconds: arguments.etcd_renew_seconds,
            secret,
        },
        (None, folder) => folder.map_or(Source::None, Source::Folder),
    };
    let etcd = Arc::new(
        Etcd::new(&arguments.etcd, &source, &arguments.etcd_prefix, term, metrics.clone()).await?,
    );
    let plane = ControlPlane::new(root, etcd.clone());
    let site = Site {
        image: Image {
            name: arguments.image.clone(),
            pull_secrets: arguments.image_pull_secrets.clone(),
        },
        pull_policy: arguments.image_pull_policy.clone(),
        control: ControlAddress {
            address: arguments.control_address.clone(),
            public_key: plane.public_key().to_string(),
        },
    };
    let (operator, mut tasks) = Operator::start(
        client,
        plane.clone(),
        etcd.clone(),
        (site, &arguments.namespaces),
        metrics,
    );
    let _ = leading.set(operator);
    tasks.spawn(plane.serve(control));
    tasks.spawn(async move { etcd.renew(&source).await });
    anyhow::bail!("a task has stopped: {:?}", tasks.join_next().await)
}

/// Listens on both address families, or on IPv4 where the kernel has no other.
async fn listen(port: u16) -> anyhow::Result<TcpListener> {
    let addresses: [SocketAddr; 2] =
        [(Ipv6Addr::UNSPECIFIED, port).into(), (Ipv4Addr::UNSPECIFIED, port).into()];
    TcpListener::bind(&addresses[..]).await.with_context(|| format!("cannot listen on port {port}"))
}
