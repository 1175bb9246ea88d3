//! The agent's connection to the control plane, made again whenever it breaks.

use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use hyper_util::rt::TokioIo;
use shoal_core::env::{PodSettings, heartbeat_interval};
use shoal_core::limits::MESSAGE_BYTES;
use shoal_core::{Orders, PodReport};
use shoal_proto::Heartbeat;
use shoal_proto::control_client::ControlClient;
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
        let mut client = ControlClient::new(channel).max_decoding_message_size(MESSAGE_BYTES);
        let (heartbeats, outgoing) = mpsc::channel(1);
        let listen = async {
            let mut stream = client.attach(ReceiverStream::new(outgoing)).await?.into_inner();
            loop {
                let orders: Orders = stream.message().await?.ok_or("it hung up")?.try_into()?;
                self.heard.send_modify(|heard| {
                    (heard.connected, heard.trouble) = (true, None);
                    // Older orders come from a control plane that has yet to learn what it lost.
                    if orders.revision >= heard.orders.revision {
                        heard.orders = Arc::new(orders);
                    }
                });
            }
        };
        tokio::select! {
            failure = listen => failure,
            () = self.beat(heartbeats) => Err("it stopped listening".into()),
        }
    }

    async fn connect(&self) -> std::io::Result<tokio_rustls::client::TlsStream<TcpStream>> {
        let socket = TcpStream::connect(&self.pod.control.address).await?;
        socket.set_nodelay(true)?;
        self.tls.connect(tls::server_name(), socket).await
    }

    async fn beat(&self, heartbeats: mpsc::Sender<Heartbeat>) {
        let mut report = self.report.clone();
        let mut remembered = Some((&*self.heard.borrow().orders).into());
        while let Ok(permit) = heartbeats.reserve().await {
            permit.send(Heartbeat {
                pod: self.pod.pod.clone(),
                report: Some((&*report.borrow_and_update()).into()),
                remembered: remembered.take(),
            });
            let interval = heartbeat_interval(self.pod.heartbeat_timeout);
            if let Ok(Err(_)) = timeout(interval, report.changed()).await {
                return;
            }
        }
    }
}
