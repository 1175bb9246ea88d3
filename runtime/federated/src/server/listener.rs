//! The clients' port: TLS 1.3, and then HTTP/1.1 or HTTP/2.

use std::convert::Infallible;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto::Builder;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use shoal_transport::{Key, tls};
use tokio::net::{TcpSocket, TcpStream};
use tokio::runtime::Runtime;
use tokio_rustls::TlsAcceptor;

use super::desk::Desk;
use super::requests::Caller;

const HANDSHAKE: Duration = Duration::from_secs(30);
/// What a connection may hold of an upload.
const WINDOW_BYTES: usize = 256 << 10;
const BUFFER_BYTES: usize = 32 << 10;
const MOST_THREADS: usize = 8;

/// Serves until the runtime is dropped. The servers of a local run share one port.
pub fn listen(ip: IpAddr, port: u16, key: &Key, desk: Arc<Desk>) -> io::Result<Runtime> {
    // Each client takes a socket, and its upload may take a file.
    let most = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most });
    let threads = std::thread::available_parallelism().map_or(1, usize::from).min(MOST_THREADS);
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(threads).enable_all().build()?;
    let _inside = runtime.enter();
    // `kubectl port-forward` comes by way of a pod's loopback.
    let (socket, any) = match ip {
        IpAddr::V4(_) => (TcpSocket::new_v4()?, IpAddr::from([0; 4])),
        IpAddr::V6(_) => (TcpSocket::new_v6()?, IpAddr::from([0; 16])),
    };
    socket.set_reuseport(true)?;
    socket.set_keepalive(true)?;
    shoal_transport::tcp::unpace(&socket, ip);
    socket.bind(SocketAddr::new(if ip.is_loopback() { ip } else { any }, port))?;
    let listener = socket.listen(4096)?;
    // Any key may connect, and each request then shows the badge for it.
    let mut config = Arc::unwrap_or_clone(tls::server(key, |_| true));
    config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    let acceptor = TlsAcceptor::from(Arc::new(config));
    runtime.spawn(async move {
        loop {
            match listener.accept().await {
                Ok((socket, _)) => {
                    drop(tokio::spawn(converse(socket, acceptor.clone(), desk.clone())))
                }
                Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
            }
        }
    });
    Ok(runtime)
}

async fn converse(socket: TcpStream, acceptor: TlsAcceptor, desk: Arc<Desk>) -> Option<()> {
    socket.set_nodelay(true).ok()?;
    // rustls asks for 4 KiB at a time.
    let socket = tokio::io::BufReader::with_capacity(BUFFER_BYTES, socket);
    let stream = tokio::time::timeout(HANDSHAKE, acceptor.accept(socket)).await.ok()?.ok()?;
    let caller = Arc::new(Caller::new(tls::peer_key(stream.get_ref().1)?, desk));
    let service = service_fn(|request| {
        let caller = caller.clone();
        async move { Ok::<_, Infallible>(caller.answer(request).await) }
    });
    let mut builder = Builder::new(TokioExecutor::new());
    builder.http1().timer(TokioTimer::new()).max_buf_size(BUFFER_BYTES);
    builder.http2().max_concurrent_streams(8).initial_stream_window_size(WINDOW_BYTES as u32);
    let mut serving = std::pin::pin!(builder.serve_connection(TokioIo::new(stream), service));
    match tokio::time::timeout(HANDSHAKE, &mut serving).await {
        Err(_) if caller.is_known() => serving.await.ok(),
        _ => None,
    }
}
