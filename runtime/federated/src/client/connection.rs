//! One connection to the servers: TCP, perhaps through a proxy, then TLS, then HTTP/1.1 or HTTP/2.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use http_body_util::combinators::BoxBody;
use hyper::body::Incoming;
use hyper::client::conn::{http1, http2};
use hyper::{Method, Request, Response, Uri};
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::connect::proxy::Tunnel;
use hyper_util::client::proxy::matcher::{Intercept, Matcher};
use hyper_util::rt::{TokioExecutor, TokioIo};
use shoal_storage::Bytes;
use shoal_transport::tls;
use socket2::{SockRef, TcpKeepalive};
use tokio::net::{TcpSocket, TcpStream};
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::pki_types::ServerName;
use tower::ServiceExt;

use crate::messages::{BADGE, encode};
use crate::{Credentials, Error};

const BUFFER_BYTES: usize = 64 << 10;
const HANDSHAKE: Duration = Duration::from_secs(10);
const PROBES: Duration = Duration::from_secs(15);

pub type Body = BoxBody<Bytes, Infallible>;
pub type Fault = Box<dyn std::error::Error + Send + Sync>;

pub struct Dialler {
    /// With its port.
    pub host: String,
    uri: Uri,
    /// A load balancer may route by it.
    name: ServerName<'static>,
    proxy: Option<Intercept>,
    tls: TlsConnector,
    is_second: bool,
    badge: String,
}

pub enum Connection {
    First(http1::SendRequest<Body>),
    Second(http2::SendRequest<Body>),
}

impl Dialler {
    /// It speaks HTTP/1.1, unless `SHOAL_HTTP` is 2.
    pub fn new(credentials: &Credentials) -> Result<Self, Error> {
        let address = || {
            let uri = credentials
                .url
                .parse::<Uri>()
                .ok()
                .filter(|it| it.scheme_str() == Some("https"))?;
            let name = ServerName::try_from(uri.host()?.trim_matches(['[', ']']).to_owned());
            Some((uri.authority()?.to_string(), name.ok()?, uri))
        };
        let (host, name, uri) = address().ok_or_else(|| {
            Error::Invalid(format!("{:?} is not https://HOST:PORT", credentials.url))
        })?;
        let mut tls = Arc::unwrap_or_clone(tls::client(&credentials.key, credentials.servers));
        let is_second = std::env::var("SHOAL_HTTP").is_ok_and(|version| version == "2");
        tls.alpn_protocols = vec![if is_second { b"h2".into() } else { b"http/1.1".into() }];
        let proxy = Matcher::from_env().intercept(&uri).filter(|_| !credentials.is_inside);
        let badge = hex::encode(encode(&credentials.badge()));
        Ok(Self { host, uri, name, proxy, tls: Arc::new(tls).into(), is_second, badge })
    }

    pub async fn connect(&self) -> Result<Connection, Fault> {
        let secured = async {
            // rustls asks for 4 KiB at a time.
            let socket = tokio::io::BufReader::with_capacity(BUFFER_BYTES, self.socket().await?);
            Ok::<_, Fault>(TokioIo::new(self.tls.connect(self.name.clone(), socket).await?))
        };
        let stream = tokio::time::timeout(HANDSHAKE, secured).await??;
        Ok(if self.is_second {
            let mut builder = http2::Builder::new(TokioExecutor::new());
            let (sender, driver) = builder.adaptive_window(true).handshake(stream).await?;
            tokio::spawn(driver);
            Connection::Second(sender)
        } else {
            let mut builder = http1::Builder::new();
            let (sender, driver) = builder.max_buf_size(2 * BUFFER_BYTES).handshake(stream).await?;
            tokio::spawn(driver);
            Connection::First(sender)
        })
    }

    async fn socket(&self) -> Result<TcpStream, Fault> {
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_connect_timeout(Some(HANDSHAKE));
        let local = self.host.parse().ok().filter(|it: &SocketAddr| it.ip().is_loopback());
        let socket = match (&self.proxy, local) {
            (Some(proxy), _) => {
                let tunnel = Tunnel::new(proxy.uri().clone(), tcp);
                let tunnel =
                    proxy.basic_auth().cloned().into_iter().fold(tunnel, Tunnel::with_auth);
                tunnel.oneshot(self.uri.clone()).await?.into_inner()
            }
            (None, Some(address)) => {
                let socket =
                    if address.is_ipv4() { TcpSocket::new_v4()? } else { TcpSocket::new_v6()? };
                shoal_transport::tcp::unpace(&socket, address.ip());
                socket.connect(address).await?
            }
            (None, None) => tcp.oneshot(self.uri.clone()).await?.into_inner(),
        };
        let options = SockRef::from(&socket);
        options.set_tcp_nodelay(true)?;
        options.set_tcp_keepalive(&TcpKeepalive::new().with_time(PROBES).with_interval(PROBES))?;
        // The connection works without it.
        let _ = options.set_tcp_user_timeout(Some(2 * PROBES));
        Ok(socket)
    }

    /// The connection may have another request once the response has been read.
    pub async fn send(
        &self,
        connection: &mut Connection,
        (method, path): (Method, &str),
        body: Body,
    ) -> Result<Response<Incoming>, Fault> {
        let (request, host) =
            (Request::builder().method(method).header(BADGE, &self.badge), &self.host);
        Ok(match connection {
            Connection::First(sender) => {
                sender.ready().await?;
                let request = request.uri(format!("/v1/{path}")).header("host", host);
                sender.send_request(request.body(body)?).await?
            }
            Connection::Second(sender) => {
                sender
                    .send_request(request.uri(format!("https://{host}/v1/{path}")).body(body)?)
                    .await?
            }
        })
    }
}
