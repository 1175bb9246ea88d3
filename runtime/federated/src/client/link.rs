//! A client's requests. Each is tried again until the servers answer, however long they are away.

use std::convert::Infallible;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use hyper::body::{Frame, SizeHint};
use parking_lot::Mutex;
use reqwest::{Body, Method};
use shoal_storage::Bytes;
use shoal_transport::tls;
use shoal_transport::waiting::{self, NAP};

use crate::messages::{BADGE, Instruction, Message, Refusal, decode, encode};
use crate::{Credentials, Error};

const RETRY: (Duration, Duration) = (Duration::from_millis(20), Duration::from_secs(2));
/// A longer outage is worth a line on standard error.
const NOTABLE: Duration = Duration::from_secs(5);
/// A client that the instance runs gives up then, and is replaced unless the instance has ended.
const HOPELESS: Duration = Duration::from_secs(300);
const REPLY_BYTES: u64 = 64 << 30;
/// More than this is asked for only as it arrives.
const RESERVED_BYTES: u64 = 1 << 30;

pub struct Link {
    runtime: tokio::runtime::Runtime,
    http: reqwest::Client,
    url: String,
    badge: String,
    /// The last two large replies. The next takes the memory of one that nobody still reads.
    downloads: Mutex<[Bytes; 2]>,
    is_inside: bool,
}

/// With its length.
struct Upload(Box<dyn Iterator<Item = Bytes> + Send + Sync>, u64);

impl hyper::body::Body for Upload {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        _: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        Poll::Ready(self.0.next().map(Frame::data).map(Ok))
    }

    fn size_hint(&self) -> SizeHint {
        SizeHint::with_exact(self.1)
    }
}

enum Failure {
    Refused(Refusal),
    Stranger,
    Broken(String),
}

impl Link {
    /// It speaks HTTP/1.1, unless `SHOAL_HTTP` is 2.
    pub fn new(credentials: &Credentials) -> Result<Self, Error> {
        let cannot =
            |error: &dyn std::fmt::Display| Error::System(format!("make a connection: {error}"));
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .map_err(|it| cannot(&it))?;
        let mut tls = Arc::unwrap_or_clone(tls::client(&credentials.key, credentials.servers));
        let is_second = std::env::var("SHOAL_HTTP").is_ok_and(|version| version == "2");
        tls.alpn_protocols = vec![if is_second { b"h2".into() } else { b"http/1.1".into() }];
        let mut builder =
            reqwest::Client::builder().tls_backend_preconfigured(tls).https_only(true);
        builder = builder
            .connect_timeout(Duration::from_secs(10))
            .redirect(reqwest::redirect::Policy::none());
        builder = builder.http2_adaptive_window(true).pool_idle_timeout(Duration::from_secs(25));
        let http = if credentials.is_inside { builder.no_proxy() } else { builder }
            .build()
            .map_err(|it| cannot(&it))?;
        let url = reqwest::Url::parse(&credentials.url).ok().filter(|url| url.scheme() == "https");
        let url = url.ok_or_else(|| {
            Error::Invalid(format!("{:?} is not https://HOST:PORT", credentials.url))
        })?;
        let url = url.as_str().trim_end_matches('/').into();
        Ok(Self {
            runtime,
            downloads: Mutex::default(),
            http,
            url,
            is_inside: credentials.is_inside,
            badge: hex::encode(encode(&credentials.badge())),
        })
    }

    pub fn say(&self, attempt: u64, message: &Message) -> Result<Instruction, Error> {
        let reply =
            self.ask(Method::POST, &format!("message/{attempt}"), &|| encode(message).into())?;
        decode(&reply).ok_or(Error::Distrusted(
            "their reply makes no sense; they may be of another release".into(),
        ))
    }

    /// For a last word, which is not worth a wait.
    pub fn mention(&self, message: &Message) {
        let twice = async {
            for _ in 0..2 {
                if self.once(Method::POST, "message/0", encode(message).into()).await.is_ok() {
                    break;
                }
            }
        };
        let _ = self.runtime.block_on(async { tokio::time::timeout(NOTABLE, twice).await });
    }

    pub fn get(&self, path: &str) -> Result<Bytes, Error> {
        self.ask(Method::GET, path, &Body::default)
    }

    pub fn put(&self, path: &str, body: Bytes) -> Result<(), Error> {
        self.put_pieces(path, body.len(), || [body.clone()].into_iter())
    }

    /// `pieces` is called again for each try, and gives `len` bytes.
    pub fn put_pieces<Pieces: Iterator<Item = Bytes> + Send + Sync + 'static>(
        &self,
        path: &str,
        len: usize,
        pieces: impl Fn() -> Pieces,
    ) -> Result<(), Error> {
        self.ask(Method::PUT, path, &|| Body::wrap(Upload(Box::new(pieces()), len as u64)))
            .map(drop)
    }

    fn ask(&self, method: Method, path: &str, body: &dyn Fn() -> Body) -> Result<Bytes, Error> {
        self.runtime.block_on(async {
            let mut asking = std::pin::pin!(self.insist(method, path, body));
            loop {
                match tokio::time::timeout(NAP, &mut asking).await {
                    Ok(reply) => return reply,
                    Err(_) if !waiting::may_go_on() => return Err(Error::Cancelled),
                    Err(_) => {}
                }
            }
        })
    }

    async fn insist(
        &self,
        method: Method,
        path: &str,
        body: &dyn Fn() -> Body,
    ) -> Result<Bytes, Error> {
        let (mut pause, mut since, mut has_told) = (RETRY.0, None, false);
        loop {
            let attempt = async {
                // A server that will not have this client does not read its upload, and so cannot say why.
                if method == Method::PUT && since.is_some() {
                    self.once(Method::GET, "hello/", Body::default()).await?;
                }
                self.once(method.clone(), path, body()).await
            };
            let why = match attempt.await {
                Ok(reply) => return Ok(reply),
                Err(Failure::Refused(Refusal::Unavailable(why)) | Failure::Broken(why)) => why,
                Err(Failure::Refused(refusal)) => return Err(Error::Refused(refusal)),
                Err(Failure::Stranger) => {
                    let why = "it is another instance, or something in between ends TLS";
                    return Err(Error::Invalid(format!(
                        "{} lacks the key in this client's credentials: {why}",
                        self.url
                    )));
                }
            };
            if since.get_or_insert_with(Instant::now).elapsed() > NOTABLE
                && !std::mem::replace(&mut has_told, true)
            {
                eprintln!(
                    "shoal: cannot reach {} ({why}); trying again until it answers",
                    self.url
                );
            }
            if self.is_inside && since.is_some_and(|since| since.elapsed() > HOPELESS) {
                return Err(Error::System(format!("reach {}: {why}", self.url)));
            }
            tokio::time::sleep(pause.mul_f64(0.5 + rand::random::<f64>())).await;
            pause = RETRY.1.min(pause * 2);
        }
    }

    async fn once(&self, method: Method, path: &str, body: Body) -> Result<Bytes, Failure> {
        let mut request = self
            .http
            .request(method.clone(), format!("{}/v1/{path}", self.url))
            .header(BADGE, &self.badge)
            .body(body);
        // A frozen server's machine still answers TCP's probes. An upload's time has no bound.
        if method == Method::POST {
            request = request.timeout(Duration::from_secs(60));
        }
        let mut response = request.send().await.map_err(broken)?;
        let (status, len) = (response.status(), response.content_length().unwrap_or(0));
        if !status.is_success() || len < 1 << 20 {
            let reply = response.bytes().await.map_err(broken)?;
            let refusal = || {
                Refusal::of(status.as_u16(), format!("{:.500}", String::from_utf8_lossy(&reply)))
            };
            return if status.is_success() { Ok(reply) } else { Err(Failure::Refused(refusal())) };
        }
        if len > REPLY_BYTES {
            return Err(Failure::Refused(Refusal::Invalid(format!("their reply has {len} bytes"))));
        }
        let mut reply = {
            let downloads = &mut *self.downloads.lock();
            if downloads[1].is_unique() {
                downloads.swap(0, 1);
            }
            std::mem::take(&mut downloads[0]).try_into_mut().unwrap_or_default()
        };
        reply.clear();
        reply.reserve(len.min(RESERVED_BYTES) as usize);
        while let Some(chunk) = response.chunk().await.map_err(broken)? {
            reply.extend_from_slice(&chunk);
        }
        let downloads = &mut *self.downloads.lock();
        *downloads = [std::mem::take(&mut downloads[1]), reply.freeze()];
        Ok(downloads[1].clone())
    }
}

fn broken(error: reqwest::Error) -> Failure {
    let causes = std::iter::successors(Some(&error as &dyn std::error::Error), |it| it.source());
    let why = causes.last().map(ToString::to_string).unwrap_or_default();
    // The error comes wrapped so deeply that only its words are left.
    if why.contains("invalid peer certificate") { Failure::Stranger } else { Failure::Broken(why) }
}
