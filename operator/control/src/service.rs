//! The gRPC service. A caller without the key of a current job gets no further than the handshake.

use std::collections::VecDeque;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use futures::{Stream, StreamExt, stream};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use shoal_proto::control_server::{Control, ControlServer};
use shoal_proto::{Heartbeat, KNOWN, Piece, pieces, required};
use shoal_transport::tls;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinHandle;
use tokio_rustls::TlsAcceptor;
use tonic::{Request, Response, Status, Streaming};

use crate::announced::Announced;
use crate::{ControlPlane, Job};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// Past this many unfinished handshakes, the oldest is dropped.
const HANDSHAKES: usize = 4096;
/// Only frees the connections of dead machines. Heartbeats decide who is alive.
const KEEP_ALIVE: Duration = Duration::from_secs(60);
/// What a connection may have unread, and a message may have without waiting for its turn.
const WINDOW: u32 = 128 << 10;
/// How long a sender that has the turn may keep it.
const LONG_MESSAGE_TIMEOUT: Duration = Duration::from_secs(2);

impl ControlPlane {
    /// Serves agents for ever.
    pub async fn serve(self: Arc<Self>, listener: TcpListener) {
        let plane = self.clone();
        let known = move |key: &_| plane.job_with_key(key).is_some();
        let acceptor = TlsAcceptor::from(tls::server(&self.own_key(), known));
        let mut unfinished = VecDeque::<JoinHandle<_>>::new();
        loop {
            let Ok((socket, _)) = listener.accept().await else {
                tokio::time::sleep(Duration::from_millis(10)).await; // Out of descriptors, most likely.
                continue;
            };
            unfinished.retain(|handshake| !handshake.is_finished());
            if unfinished.len() >= HANDSHAKES {
                unfinished.pop_front().inspect(|oldest| oldest.abort());
            }
            unfinished.push_back(tokio::spawn(self.clone().admit(acceptor.clone(), socket)));
        }
    }

    async fn admit(self: Arc<Self>, acceptor: TlsAcceptor, socket: TcpStream) -> io::Result<()> {
        socket.set_nodelay(true)?;
        let stream = tokio::time::timeout(HANDSHAKE_TIMEOUT, acceptor.accept(socket)).await??;
        let job = tls::peer_key(stream.get_ref().1).and_then(|key| self.job_with_key(&key));
        let job = job.ok_or(io::ErrorKind::NotFound)?;
        let permit = job.allowance.connect().ok_or(io::ErrorKind::QuotaExceeded)?;
        let service = ControlServer::new(Service(job)).max_decoding_message_size(pieces::BYTES);
        let connection = hyper::server::conn::http2::Builder::new(TokioExecutor::new())
            .timer(TokioTimer::new())
            .keep_alive_interval(KEEP_ALIVE)
            .max_concurrent_streams(1)
            .max_send_buf_size(pieces::BYTES)
            .initial_stream_window_size(WINDOW)
            .serve_connection(TokioIo::new(stream), TowerToHyperService::new(service));
        tokio::spawn(async move { (connection.await, permit) });
        Ok(())
    }
}

/// Serves the one job whose key the connection proved.
struct Service(Arc<Job>);

#[tonic::async_trait]
impl Control for Service {
    type AttachStream = Pin<Box<dyn Stream<Item = Result<Piece, Status>> + Send>>;

    async fn attach(
        &self,
        request: Request<Streaming<Piece>>,
    ) -> Result<Response<Self::AttachStream>, Status> {
        let orders = self.0.orders.subscribe();
        if orders.borrow().is_none() {
            return Err(Status::unavailable("the job's record is not loaded yet"));
        }
        let known = request.metadata().get(KNOWN).and_then(|it| it.to_str().ok()?.parse().ok());
        self.0.allowance.spend(0).await;
        tokio::spawn(listen(self.0.clone(), request.into_inner()));
        let start = (self.0.clone(), orders, known.unwrap_or(0), true);
        let orders = stream::unfold(start, async |(job, mut orders, known, is_first)| {
            let is_due = |it: &Option<Announced>| {
                is_first || it.as_ref().is_none_or(|it| it.digest() != known)
            };
            let next = orders.wait_for(is_due).await.ok()?.as_ref()?.after(known);
            if is_first {
                // Whole orders cost far less than heartbeats of their size.
                job.allowance.spend(next.bytes.len() / 16).await;
            }
            Some((next.bytes, (job, orders, next.digest, false)))
        });
        Ok(Response::new(Box::pin(
            orders.flat_map(|bytes| stream::iter(pieces::cut(bytes).map(Ok))),
        )))
    }
}

async fn listen(job: Arc<Job>, mut heartbeats: Streaming<Piece>) {
    static STREAMS: AtomicU64 = AtomicU64::new(0);
    let stream = STREAMS.fetch_add(1, Ordering::Relaxed);
    let mut name = None;
    while let Some(bytes) = assemble(&job, &mut heartbeats).await {
        let heard = pieces::heartbeat(&bytes).and_then(|Heartbeat { pod, report, remembered }| {
            let pod = name.get_or_insert_with(|| pod[..pod.floor_char_boundary(253)].to_owned());
            job.hear(
                pod,
                stream,
                required(report, "report")?,
                remembered.map(TryInto::try_into).transpose()?,
            );
            Ok(())
        });
        let length = { bytes }.len();
        job.allowance.spend(length).await;
        if let Err(error) = heard {
            tracing::warn!(pod = name, %error, "ignoring an agent");
            break;
        }
    }
    if let Some(pod) = name {
        job.hang_up(&pod, stream);
    }
}

async fn assemble(job: &Job, stream: &mut Streaming<Piece>) -> Option<Vec<u8>> {
    let mut whole = Vec::new();
    while whole.len() <= WINDOW as usize {
        if pieces::join(&mut whole, stream.message().await.ok()??).ok()? {
            return Some(whole);
        }
    }
    let _turn = job.allowance.long_messages.acquire().await.ok()?;
    let rest = async {
        while !pieces::join(&mut whole, stream.message().await.ok()??).ok()? {}
        Some(whole)
    };
    tokio::time::timeout(LONG_MESSAGE_TIMEOUT, rest).await.ok()?
}
