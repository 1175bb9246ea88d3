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
use prost::Message;
use prost::bytes::Bytes;
use shoal_core::limits::MESSAGE_BYTES;
use shoal_proto::control_server::{Control, ControlServer};
use shoal_proto::{Heartbeat, KNOWN, Piece, required};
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
const PIECE_BYTES: usize = 8000;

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
        let service = ControlServer::new(Service(job)).max_decoding_message_size(MESSAGE_BYTES);
        let connection = hyper::server::conn::http2::Builder::new(TokioExecutor::new())
            .timer(TokioTimer::new())
            .keep_alive_interval(KEEP_ALIVE)
            .max_concurrent_streams(1)
            .max_send_buf_size(PIECE_BYTES)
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
        request: Request<Streaming<Heartbeat>>,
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
        let pieces = |mut left: Bytes| {
            stream::iter(std::iter::from_fn(move || {
                let data = left.split_to(left.len().min(PIECE_BYTES));
                (!data.is_empty())
                    .then(|| Ok(Piece { data: data.into(), is_last: left.is_empty() }))
            }))
        };
        Ok(Response::new(Box::pin(orders.flat_map(pieces))))
    }
}

async fn listen(job: Arc<Job>, mut heartbeats: Streaming<Heartbeat>) {
    static STREAMS: AtomicU64 = AtomicU64::new(0);
    let stream = STREAMS.fetch_add(1, Ordering::Relaxed);
    let mut name = None;
    while let Ok(Some(heartbeat)) = heartbeats.message().await {
        let (bytes, Heartbeat { pod, report, remembered }) = (heartbeat.encoded_len(), heartbeat);
        let pod = name.get_or_insert(pod);
        match (required(report, "report"), remembered.map(TryInto::try_into).transpose()) {
            (Ok(report), Ok(remembered)) => job.hear(pod, stream, report, remembered),
            (Err(error), _) | (_, Err(error)) => {
                tracing::warn!(pod, %error, "ignoring an agent");
                break;
            }
        }
        job.allowance.spend(bytes).await;
    }
    if let Some(pod) = name {
        job.hang_up(&pod, stream);
    }
}
