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

/// The socket keeps the port for the servers, which share it.
pub fn reserve(port: u16) -> anyhow::Result<TcpSocket> {
    let socket = TcpSocket::new_v4()?;
    // The system would give a port that is shared to the next run that asks for any.
    socket.set_reuseport(port > 0)?;
    socket
        .bind((Ipv4Addr::LOCALHOST, port).into())
        .with_context(|| format!("cannot have port {port} again"))?;
    socket.set_reuseport(true)?;
    Ok(socket)
}

pub fn keep(
    folder: &Path,
    job: &TrainingJob,
    root: Key,
    issuer: Issuer,
    port: u16,
) -> anyhow::Result<()> {
    let (path, text) =
        (path(folder, job)?, serde_json::to_string(&Keys { format: FORMAT, root, issuer, port })?);
    if !path.exists() {
        crate::enroll::write_secret(&path, &text)
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(())
}
