//! A client's requests. Each is tried again until the servers answer, however long they are away.

use std::convert::Infallible;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use http_body_util::{BodyExt, Full};
use hyper::Method;
use hyper::body::{Body as _, Frame, Incoming, SizeHint};
use parking_lot::Mutex;
use shoal_storage::Bytes;
use shoal_transport::waiting::{self, NAP};
use tokio_rustls::rustls;

use super::connection::{Body, Connection, Dialler, Fault};
use crate::messages::{Instruction, Message, Refusal, decode, encode};
use crate::{Credentials, Error};

const RETRY: (Duration, Duration) = (Duration::from_millis(20), Duration::from_secs(2));
/// A longer outage is worth a line on standard error.
const NOTABLE: Duration = Duration::from_secs(5);
/// A client that the instance runs gives up then, and is replaced unless the instance has ended.
const HOPELESS: Duration = Duration::from_secs(300);
/// Servers close a connection that is idle for a little longer.
const IDLE: Duration = Duration::from_secs(25);
/// A frozen server's machine still answers TCP's probes, so a reply may be silent only so long.
const SILENCE: Duration = Duration::from_secs(60);
const LARGE_BYTES: u64 = 1 << 20;
const REPLY_BYTES: u64 = 64 << 30;
/// More than this is asked for only as it arrives.
const RESERVED_BYTES: u64 = 1 << 30;

pub struct Link {
    runtime: tokio::runtime::Runtime,
    dialler: Dialler,
    /// With the time of its last use.
    idle: Mutex<Option<(Connection, Instant)>>,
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

impl<Cause: Into<Fault>> From<Cause> for Failure {
    fn from(cause: Cause) -> Self {
        let fault = cause.into();
        let inner = fault.downcast_ref().and_then(std::io::Error::get_ref);
        if let Some(rustls::Error::InvalidCertificate(_)) = inner.and_then(|it| it.downcast_ref()) {
            return Self::Stranger;
        }
        let causes =
            std::iter::successors(Some(&*fault as &dyn std::error::Error), |it| it.source());
        Self::Broken(causes.last().map(ToString::to_string).unwrap_or_default())
    }
}

impl Link {
    pub fn new(credentials: &Credentials) -> Result<Self, Error> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        Ok(Self {
            runtime: runtime.map_err(|it| Error::System(format!("make a connection: {it}")))?,
            dialler: Dialler::new(credentials)?,
            idle: Mutex::default(),
            downloads: Mutex::default(),
            is_inside: credentials.is_inside,
        })
    }

    pub fn say(&self, attempt: u64, message: &Message) -> Result<Instruction, Error> {
        let reply = self.ask(Method::POST, &format!("message/{attempt}"), &|| body_of(message))?;
        decode(&reply).ok_or(Error::Distrusted(
            "their reply makes no sense; they may be of another release".into(),
        ))
    }

    /// For a last word, which is not worth a wait.
    pub fn mention(&self, message: &Message) {
        let twice = async {
            for _ in 0..2 {
                if self.once(Method::POST, "message/0", body_of(message)).await.is_ok() {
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
        self.ask(Method::PUT, path, &|| Body::new(Upload(Box::new(pieces()), len as u64))).map(drop)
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
                        self.dialler.host
                    )));
                }
            };
            if since.get_or_insert_with(Instant::now).elapsed() > NOTABLE
                && !std::mem::replace(&mut has_told, true)
            {
                eprintln!(
                    "shoal: cannot reach {} ({why}); trying again until it answers",
                    self.dialler.host
                );
            }
            if self.is_inside && since.is_some_and(|since| since.elapsed() > HOPELESS) {
                return Err(Error::System(format!("reach {}: {why}", self.dialler.host)));
            }
            tokio::time::sleep(pause.mul_f64(0.5 + rand::random::<f64>())).await;
            pause = RETRY.1.min(pause * 2);
        }
    }

    async fn once(&self, method: Method, path: &str, body: Body) -> Result<Bytes, Failure> {
        let idle = self.idle.lock().take().filter(|(_, since)| since.elapsed() < IDLE);
        let mut connection = match idle {
            Some((connection, _)) => connection,
            None => self.dialler.connect().await?,
        };
        // An upload's time has no bound.
        let patience = if method == Method::PUT { Duration::MAX } else { SILENCE };
        let response = self.dialler.send(&mut connection, (method, path), body);
        let (head, body) = tokio::time::timeout(patience, response).await??.into_parts();
        let reply = self.read(body).await?;
        *self.idle.lock() = Some((connection, Instant::now()));
        let why = || format!("{:.500}", String::from_utf8_lossy(&reply));
        match head.status.is_success() {
            true => Ok(reply),
            false => Err(Failure::Refused(Refusal::of(head.status.as_u16(), why()))),
        }
    }

    async fn read(&self, mut body: Incoming) -> Result<Bytes, Failure> {
        let Some(len) = body.size_hint().exact().filter(|&len| len <= REPLY_BYTES) else {
            let why = format!("their reply must state its length, of up to {REPLY_BYTES} bytes");
            return Err(Failure::Refused(Refusal::Invalid(why)));
        };
        let mut reply = if len < LARGE_BYTES { <_>::default() } else { self.spare() };
        reply.reserve(len.min(RESERVED_BYTES) as usize);
        while let Some(frame) = tokio::time::timeout(SILENCE, body.frame()).await? {
            reply.extend_from_slice(&frame?.into_data().unwrap_or_default());
        }
        let (reply, downloads) = (reply.freeze(), &mut *self.downloads.lock());
        if len >= LARGE_BYTES {
            *downloads = [std::mem::take(&mut downloads[1]), reply.clone()];
        }
        Ok(reply)
    }

    fn spare(&self) -> bytes::BytesMut {
        let downloads = &mut *self.downloads.lock();
        if downloads[1].is_unique() {
            downloads.swap(0, 1);
        }
        let mut spare = std::mem::take(&mut downloads[0]).try_into_mut().unwrap_or_default();
        spare.clear();
        spare
    }
}

fn body_of(message: &Message) -> Body {
    Body::new(Full::from(encode(message)))
}
