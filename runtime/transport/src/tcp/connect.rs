//! Making links. Handshakes run on threads of their own, so neither a dead peer nor a stranger
//! holds up the worker, and a peer can connect while the worker computes.

use std::collections::VecDeque;
use std::io::{self, Read, Write};
use std::net::{IpAddr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Weak};
use std::thread;
use std::time::Duration;

use parking_lot::Mutex;
use rustls::{ClientConfig, ClientConnection, ServerConfig, ServerConnection, Stream};
use shoal_core::{Epoch, WorkerId};

use super::link::Link;
use super::pipe::{Pipe, Quiet};
use crate::{Alarm, Key, tls};

/// Changes whenever the frames or the algorithms that use them do.
const PROTOCOL: u64 = u64::from_le_bytes(*b"shoal\0\0\x01");
/// Past this many unfinished handshakes, the oldest is dropped.
const HANDSHAKES: usize = 128;

#[derive(Clone)]
pub struct Settings {
    pub me: WorkerId,
    pub ip: IpAddr,
    pub key: Key,
    pub encrypt: bool,
    /// How long a peer's machine may stay silent before the link to it counts as broken.
    pub timeout: Duration,
}

/// A link, or why there is none, with the epoch in which it was asked for.
pub struct Arrival {
    pub peer: WorkerId,
    pub epoch: Epoch,
    pub link: io::Result<Link>,
}

pub struct Connector {
    pub address: SocketAddr,
    listener: TcpListener,
    pub shared: Arc<Shared>,
}

pub struct Shared {
    pub settings: Settings,
    pub alarm: Arc<Alarm>,
    pub arrivals: Mutex<Vec<Arrival>>,
    client: Arc<ClientConfig>,
    server: Arc<ServerConfig>,
}

impl Connector {
    pub fn listen(settings: Settings, alarm: Arc<Alarm>) -> io::Result<Self> {
        let listener = TcpListener::bind((settings.ip, 0))?;
        let public = settings.key.public();
        let shared = Arc::new(Shared {
            client: tls::client(&settings.key, public),
            server: tls::server(&settings.key, move |key| *key == public),
            arrivals: Mutex::default(),
            settings,
            alarm,
        });
        let (accepting, for_thread) = (listener.try_clone()?, shared.clone());
        spawn(move || accept(&accepting, &for_thread))?;
        Ok(Self { address: listener.local_addr()?, listener, shared })
    }

    pub fn dial(&self, peer: WorkerId, address: SocketAddr, epoch: Epoch) -> io::Result<()> {
        let shared = self.shared.clone();
        spawn(move || {
            shared.deliver(Arrival { peer, epoch, link: shared.call(peer, address, epoch) })
        })
    }
}

impl Drop for Connector {
    fn drop(&mut self) {
        let _ = rustix::net::shutdown(&self.listener, rustix::net::Shutdown::Read);
    }
}

fn spawn(work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    thread::Builder::new().name("shoal-connect".into()).spawn(work).map(drop)
}

fn accept(listener: &TcpListener, shared: &Arc<Shared>) {
    let mut unfinished = VecDeque::<Weak<TcpStream>>::new();
    for socket in listener.incoming() {
        let socket = match socket {
            Ok(socket) => Arc::new(socket),
            Err(error) if error.kind() == io::ErrorKind::InvalidInput => return, // Shut down.
            Err(_) => {
                thread::sleep(Duration::from_millis(10)); // Out of descriptors, most likely.
                continue;
            }
        };
        unfinished.retain(|socket| socket.strong_count() > 0);
        if unfinished.len() >= HANDSHAKES
            && let Some(oldest) = unfinished.pop_front().and_then(|socket| socket.upgrade())
        {
            let _ = oldest.shutdown(Shutdown::Both);
        }
        unfinished.push_back(Arc::downgrade(&socket));
        let shared = shared.clone();
        // A caller that fails here is dropped without a word. If it is a peer, it reports that.
        let _ = spawn(move || {
            if let Ok(arrival) = shared.answer(&socket) {
                shared.deliver(arrival);
            }
        });
    }
}

// The caller sends a greeting and the answerer one byte, both under TLS. The caller then sends one
// bare byte, which tells the answerer that no later byte can be mistaken for a TLS record.
impl Shared {
    fn call(&self, peer: WorkerId, address: SocketAddr, epoch: Epoch) -> io::Result<Link> {
        let socket = TcpStream::connect_timeout(&address, self.settings.timeout)?;
        let mut bare = self.prepare(&socket)?;
        let mut tls = ClientConnection::new(self.client.clone(), tls::server_name())
            .map_err(io::Error::other)?;
        let mut stream = Stream::new(&mut tls, &mut bare);
        let greeting = [PROTOCOL, self.settings.me.0, peer.0, epoch.0].map(u64::to_le);
        stream.write_all(bytemuck::bytes_of(&greeting))?;
        stream.read_exact(&mut [0])?;
        if !self.settings.encrypt {
            bare.write_all(&[0])?;
        }
        self.link(socket, tls.into())
    }

    fn answer(&self, socket: &TcpStream) -> io::Result<Arrival> {
        let mut bare = self.prepare(socket)?;
        let mut tls = ServerConnection::new(self.server.clone()).map_err(io::Error::other)?;
        let mut stream = Stream::new(&mut tls, &mut bare);
        let mut greeting = [0u64; 4];
        stream.read_exact(bytemuck::bytes_of_mut(&mut greeting))?;
        let [protocol, from, to, epoch] = greeting.map(u64::from_le);
        if (protocol, to) != (PROTOCOL, self.settings.me.0) {
            return Err(io::ErrorKind::ConnectionRefused.into());
        }
        stream.write_all(&[0])?;
        stream.flush()?;
        if !self.settings.encrypt {
            bare.read_exact(&mut [0])?;
        }
        let link = self.link(socket.try_clone()?, tls.into());
        Ok(Arrival { peer: WorkerId(from), epoch: Epoch(epoch), link })
    }

    fn prepare<'a>(&self, socket: &'a TcpStream) -> io::Result<Quiet<'a>> {
        socket.set_nodelay(true)?;
        socket.set_read_timeout(Some(self.settings.timeout))?;
        socket.set_write_timeout(Some(self.settings.timeout))?;
        Ok(Quiet(socket))
    }

    fn link(&self, socket: TcpStream, tls: rustls::Connection) -> io::Result<Link> {
        Pipe::new(socket, self.settings.encrypt.then_some(tls), self.settings.timeout)
            .map(Link::new)
    }

    fn deliver(&self, arrival: Arrival) {
        self.arrivals.lock().push(arrival);
        self.alarm.nudge();
    }
}

impl Read for Quiet<'_> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.0.read(into)
    }
}
