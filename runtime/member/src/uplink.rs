//! The agent's connection to the control plane, made again whenever it breaks.

use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use hyper_util::rt::TokioIo;
use prost::Message;
use shoal_core::env::{PodSettings, heartbeat_interval};
use shoal_core::{Orders, PodReport};
use shoal_proto::control_client::ControlClient;
use shoal_proto::{Heartbeat, KNOWN, Malformed, Piece, pieces};
use shoal_transport::{Key, PublicKey, tls};
use tokio::net::TcpStream;
use tokio::sync::{mpsc, watch};
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsConnector;
use tokio_stream::wrappers::ReceiverStream;
use tonic::transport::Endpoint;

type Failure = Box<dyn Error + Send + Sync>;

#[derive(Clone, Default)]
pub struct Heard {
    /// The newest orders, which stay in force while the control plane is away.
    pub orders: Arc<Orders>,
    digest: u64,
    pub connected: bool,
    /// Why the last connection failed or could not be made.
    pub trouble: Option<String>,
}

/// Sends `report` whenever it changes, and as a heartbeat when it does not.
pub fn spawn(
    pod: PodSettings,
    key: &Key,
    control_key: PublicKey,
    report: watch::Receiver<PodReport>,
) -> watch::Receiver<Heard> {
    let (heard, receiver) = watch::channel(Heard::default());
    let uplink = Uplink { tls: tls::client(key, control_key).into(), pod, report, heard };
    tokio::spawn(uplink.run());
    receiver
}

struct Uplink {
    pod: PodSettings,
    tls: TlsConnector,
    report: watch::Receiver<PodReport>,
    heard: watch::Sender<Heard>,
}

impl Uplink {
    async fn run(self) {
        const FIRST_PAUSE: Duration = Duration::from_millis(20);
        let mut pause = FIRST_PAUSE;
        loop {
            let Err(error) = self.attach().await;
            let root = std::iter::successors(Some(&*error as &dyn Error), |&error| error.source());
            let trouble = root.last().map(ToString::to_string);
            self.heard.send_modify(|heard| {
                pause = if heard.connected { FIRST_PAUSE } else { pause * 2 };
                (heard.connected, heard.trouble) = (false, trouble);
            });
            // A control plane that has just started waits one timeout for its pods, no longer.
            pause = pause.min(heartbeat_interval(self.pod.heartbeat_timeout));
            sleep(pause).await;
        }
    }

    async fn attach(&self) -> Result<std::convert::Infallible, Failure> {
        let patience = (self.pod.heartbeat_timeout / 2).max(Duration::from_secs(1));
        let mut socket = Some(timeout(patience, self.connect()).await??);
        // tonic gets this one connection. Left to reconnect, it would not resend what we remember.
        let connector = tower::service_fn(move |_| {
            std::future::ready(socket.take().map(TokioIo::new).ok_or("the connection was lost"))
        });
        let channel = Endpoint::from_static("http://control")
            .http2_keep_alive_interval(patience)
            .keep_alive_timeout(patience)
            .connect_with_connector(connector)
            .await?;
        let mut client = ControlClient::new(channel);
        let (heartbeats, outgoing) = mpsc::channel(1);
        let mut request = tonic::Request::new(ReceiverStream::new(outgoing));
        request.metadata_mut().insert(KNOWN, self.heard.borrow().digest.into());
        let mut stream = client.attach(request).await?.into_inner();
        let mut older = None;
        self.take(assemble(&mut stream).await?, &mut older)?;
        let remembered = older.is_some().then(|| (&*self.heard.borrow().orders).into());
        let listen = async {
            loop {
                self.take(assemble(&mut stream).await?, &mut older)?;
            }
        };
        tokio::select! {
            failure = listen => failure,
            () = self.beat(heartbeats, remembered) => Err("it stopped listening".into()),
        }
    }

    /// Orders that are `older` than the agent's come from a control plane that has yet to learn what
    /// it lost. They are kept only because its next message may be a change to them.
    fn take(
        &self,
        message: shoal_proto::Orders,
        older: &mut Option<(u64, Orders)>,
    ) -> Result<(), Malformed> {
        let (digest, base) = (message.digest, message.change.as_ref().map(|it| it.base_digest));
        let mut outcome = Ok(());
        self.heard.send_modify(|heard| {
            (heard.connected, heard.trouble) = (true, None);
            outcome = match older.take() {
                None if base == Some(heard.digest) => message
                    .apply_to(Arc::make_mut(&mut heard.orders))
                    .map(|()| heard.digest = digest),
                own if base.is_none() || base == own.as_ref().map(|it| it.0) => {
                    let mut orders = own.unwrap_or_default().1;
                    message.apply_to(&mut orders).map(|()| {
                        match orders.revision >= heard.orders.revision {
                            true => (heard.digest, heard.orders) = (digest, Arc::new(orders)),
                            false => *older = Some((digest, orders)),
                        }
                    })
                }
                _ => Err(Malformed("base")),
            };
        });
        outcome
    }

    async fn connect(&self) -> std::io::Result<tokio_rustls::client::TlsStream<TcpStream>> {
        let socket = TcpStream::connect(&self.pod.control.address).await?;
        socket.set_nodelay(true)?;
        self.tls.connect(tls::server_name(), socket).await
    }

    async fn beat(
        &self,
        heartbeats: mpsc::Sender<Piece>,
        mut remembered: Option<shoal_proto::Orders>,
    ) {
        let mut report = self.report.clone();
        while let Ok(permit) = heartbeats.reserve().await {
            drop(permit); // The report is read only once there is room, so that it is the newest.
            let heartbeat = Heartbeat {
                pod: self.pod.pod.clone(),
                report: Some((&*report.borrow_and_update()).into()),
                remembered: remembered.take(),
            };
            for piece in pieces::cut(heartbeat.encode_to_vec().into()) {
                let Ok(()) = heartbeats.send(piece).await else { return };
            }
            let interval = heartbeat_interval(self.pod.heartbeat_timeout);
            if let Ok(Err(_)) = timeout(interval, report.changed()).await {
                return;
            }
        }
    }
}

async fn assemble(stream: &mut tonic::Streaming<Piece>) -> Result<shoal_proto::Orders, Failure> {
    let mut whole = Vec::new();
    while !pieces::join(&mut whole, stream.message().await?.ok_or("it hung up")?)? {}
    Ok(Message::decode(&*whole)?)
}
