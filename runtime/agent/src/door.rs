//! The socket through which workers join.

use std::io;
use std::sync::{Arc, Weak};
use std::time::Duration;

use shoal_core::limits::MESSAGE_BYTES;
use shoal_core::{WorkerId, WorkerStatus};
use shoal_member::local;
use shoal_proto::{Hello, Notice, Welcome};
use shoal_transport::shm;
use tokio::io::AsyncWriteExt;
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::{mpsc, oneshot, watch};

const HELLO_BYTES: usize = 64;
const HELLO_TIMEOUT: Duration = Duration::from_secs(60);

pub enum Knock {
    /// From a guest or not. The answer is a refusal, or the notices to pass on.
    Hello(bool, oneshot::Sender<Result<watch::Receiver<Notice>, &'static str>>),
    Status(Box<WorkerStatus>),
    /// Its socket has closed, or it is dying.
    Gone,
}

pub type Knocks = mpsc::Sender<(WorkerId, Knock)>;

/// Starts listening, and returns the socket's name.
pub fn open(welcome: Welcome, knocks: Knocks) -> io::Result<String> {
    let name = format!("shoal-agent-{:016x}", shoal_transport::random_u64());
    let listener = std::os::unix::net::UnixListener::bind_addr(&local::address(&name)?)?;
    listener.set_nonblocking(true)?;
    let listener = UnixListener::from_std(listener)?;
    tokio::spawn(async move {
        loop {
            match listener.accept().await {
                Ok((socket, _)) => {
                    drop(tokio::spawn(serve(socket, welcome.clone(), knocks.clone())))
                }
                Err(_) => tokio::time::sleep(Duration::from_millis(10)).await,
            }
        }
    });
    Ok(name)
}

async fn serve(mut socket: UnixStream, welcome: Welcome, knocks: Knocks) -> anyhow::Result<()> {
    let (mut from, mut to) = socket.split();
    let hello = local::read_async::<Hello>(&mut from, HELLO_BYTES);
    let Hello { worker, as_guest } = tokio::time::timeout(HELLO_TIMEOUT, hello).await??;
    let id = WorkerId(worker);
    let (ask, answer) = oneshot::channel();
    knocks.send((id, Knock::Hello(as_guest, ask))).await?;
    let mut notices = match answer.await? {
        Ok(_) if as_guest => return Ok(to.write_all(&local::encode(&welcome)).await?),
        Ok(notices) => notices,
        Err(refusal) => {
            let refusal = Welcome { refusal: refusal.into(), ..Welcome::default() };
            return Ok(to.write_all(&local::encode(&refusal)).await?);
        }
    };
    let tell = async {
        to.write_all(&local::encode(&welcome)).await?;
        loop {
            let notice = local::encode(&*notices.borrow_and_update());
            to.write_all(&notice).await?;
            notices.changed().await?;
        }
    };
    let (mut death, connected) = (None, Arc::new(()));
    let hear = async {
        loop {
            let status: shoal_proto::WorkerStatus =
                local::read_async(&mut from, MESSAGE_BYTES).await?;
            let status = WorkerStatus::try_from(status)?;
            death.get_or_insert_with(|| {
                watch(id, &status, knocks.clone(), Arc::downgrade(&connected))
            });
            knocks.send((id, Knock::Status(Box::new(status)))).await?;
        }
    };
    // A worker's last words may still be unread when a write to it fails.
    let tell = async {
        let _: anyhow::Result<()> = tell.await;
        std::future::pending().await
    };
    let _: anyhow::Result<()> = tokio::select! { end = hear => end, end = tell => end };
    Ok(knocks.send((id, Knock::Gone)).await?)
}

/// If the worker's memory cannot be reached, its socket still tells of its death.
fn watch(id: WorkerId, status: &WorkerStatus, knocks: Knocks, connected: Weak<()>) {
    let address = status.contact.memory;
    let _ = std::thread::Builder::new().stack_size(128 << 10).spawn(move || {
        if let Ok(true) = shm::await_death(id, address, || connected.strong_count() > 0) {
            let _ = knocks.blocking_send((id, Knock::Gone));
        }
    });
}
