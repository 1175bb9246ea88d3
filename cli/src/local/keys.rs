//! A local FLInstance's keys and port. They are kept with the run, so that credentials outlive `--resume`.

use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};

use anyhow::Context;
use serde::{Deserialize, Serialize};
use shoal_crds::TrainingJob;
use shoal_federated::Issuer;
use shoal_transport::Key;
use tokio::net::TcpSocket;

const FORMAT: u32 = 1;

#[derive(Deserialize, Serialize)]
pub struct Keys {
    format: u32,
    pub root: Key,
    pub issuer: Issuer,
    pub port: u16,
}

pub fn url(port: u16) -> String {
    format!("https://{}:{port}", Ipv4Addr::LOCALHOST)
}

fn path(root: &Path, job: &TrainingJob) -> anyhow::Result<PathBuf> {
    Ok(Path::new(&super::folders(root, job)?.scratch).join("keys.json"))
}

pub fn keys(root: &Path, job: &TrainingJob) -> anyhow::Result<Keys> {
    let path = path(root, job)?;
    let keys =
        std::fs::read(&path).ok().and_then(|bytes| serde_json::from_slice::<Keys>(&bytes).ok());
    keys.filter(|keys| keys.format == FORMAT)
        .with_context(|| format!("cannot read {}", path.display()))
}

/// What `shoal revoke` added to an earlier run, which the manifest does not have.
pub fn keep_revocations(root: &Path, job: &mut TrainingJob) -> anyhow::Result<()> {
    let Some(federation) = &mut job.spec.federation else { return Ok(()) };
    let runs =
        super::latest_runs(root)?.into_iter().filter(|run| run.metadata.name == job.metadata.name);
    let revoked = &mut federation.spec.revoked;
    revoked.extend(runs.filter_map(|run| run.spec.federation).flat_map(|it| it.spec.revoked));
    revoked.sort();
    revoked.dedup();
    Ok(())
}

/// Gives an instance its authority and its port, which the socket keeps for the servers to share.
pub fn settle(
    folder: &Path,
    job: &mut TrainingJob,
    root: Key,
    issuer: Issuer,
) -> anyhow::Result<Option<TcpSocket>> {
    let (path, port) = (path(folder, job)?, keys(folder, job).map_or(0, |keys| keys.port));
    let Some(federation) = &mut job.spec.federation else { return Ok(None) };
    let socket = TcpSocket::new_v4()?;
    // The system would give a port that is shared to the next run that asks for any.
    socket.set_reuseport(port > 0)?;
    socket
        .bind((Ipv4Addr::LOCALHOST, port).into())
        .with_context(|| format!("cannot have port {port} again"))?;
    socket.set_reuseport(true)?;
    let port = socket.local_addr()?.port();
    (federation.authority, federation.port) = (issuer.authority.public().to_string(), port);
    if !path.exists() {
        let text = serde_json::to_string(&Keys { format: FORMAT, root, issuer, port })?;
        crate::enroll::write_secret(&path, &text)
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(Some(socket))
}
