//! Making links. Handshakes run on threads of their own, so neither a dead peer nor a stranger
//! holds up the worker, and a peer can connect while the worker computes.

use std::collections::VecDeque;
use std::io::{self, Read, Write};
use std::net::{IpAddr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, OnceLock, Weak};
use std::thread;
use std::time::Duration;

use parking_lot::Mutex;
use rustls::{ClientConfig, ClientConnection, ServerConfig, ServerConnection, Stream};
use shoal_core::{Epoch, WorkerId};
use socket2::{Domain, Socket, Type};

use super::link::Link;
use super::pipe::{Pipe, Quiet, unpace};
use super::post::Post;
use crate::{Alarm, Key, tls};

/// Changes whenever the frames or the algorithms that use them do.
const PROTOCOL: u64 = u64::from_le_bytes(*b"shoal\0\0\x02");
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

#[derive(Clone, Copy)]
pub enum Purpose {
    Collectives,
    /// Messages, or requests to a service. Within a host they need no encryption.
    Post {
        is_local: bool,
    },
}

/// Accepts connections until it is dropped.
pub struct Connector {
    pub address: SocketAddr,
    listener: TcpListener,
    pub endpoint: Arc<Endpoint>,
}

pub struct Endpoint {
    pub settings: Settings,
    pub alarm: Arc<Alarm>,
    pub arrivals: Mutex<Vec<Arrival>>,
    pub post: Mutex<Weak<Post>>,
    /// Takes the connections that no post does.
    pub service: OnceLock<Box<dyn Fn(Pipe) + Send + Sync>>,
    client: Arc<ClientConfig>,
    server: Arc<ServerConfig>,
}

impl Connector {
    pub fn listen(settings: Settings, alarm: Arc<Alarm>) -> io::Result<Self> {
        let listener = TcpListener::bind((settings.ip, 0))?;
        unpace(&listener, settings.ip);
        let endpoint = Arc::new(Endpoint::new(settings, alarm));
        let (accepting, for_thread) = (listener.try_clone()?, endpoint.clone());
        spawn(move || accept(&accepting, &for_thread))?;
        Ok(Self { address: listener.local_addr()?, listener, endpoint })
    }

    pub fn dial(&self, peer: WorkerId, address: SocketAddr, epoch: Epoch) -> io::Result<()> {
        let endpoint = self.endpoint.clone();
        spawn(move || {
            let pipe = endpoint.call(
                peer,
                address,
                epoch,
                Purpose::Collectives,
                endpoint.settings.timeout,
            );
            endpoint.deliver(Arrival { peer, epoch, link: pipe.map(Link::new) });
        })
    }
}

impl Drop for Connector {
    fn drop(&mut self) {
        let _ = rustix::net::shutdown(&self.listener, rustix::net::Shutdown::Read);
    }
}

pub fn spawn(work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    thread::Builder::new().name("shoal-connect".into()).spawn(work).map(drop)
}

fn accept(listener: &TcpListener, endpoint: &Arc<Endpoint>) {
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
        let endpoint = endpoint.clone();
        // A caller that fails here is dropped without a word. If it is a peer, it reports that.
        let _ = spawn(move || drop(endpoint.answer(socket)));
    }
}

// The caller sends a greeting and the answerer one byte, both under TLS. Without encryption the
// caller then sends one bare byte, so that no later byte can be mistaken for a TLS record.
impl Endpoint {
    pub fn new(settings: Settings, alarm: Arc<Alarm>) -> Self {
        let public = settings.key.public();
        Self {
            client: tls::client(&settings.key, public),
            server: tls::server(&settings.key, move |key| *key == public),
            arrivals: Mutex::default(),
            post: Mutex::default(),
            service: OnceLock::new(),
            settings,
            alarm,
        }
    }

    pub fn call(
        &self,
        peer: WorkerId,
        address: SocketAddr,
        epoch: Epoch,
        purpose: Purpose,
        timeout: Duration,
    ) -> io::Result<Pipe> {
        let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
        unpace(&socket, address.ip());
        socket.connect_timeout(&address.into(), timeout)?;
        let socket = TcpStream::from(socket);
        let mut bare = prepare(&socket, timeout)?;
        let mut tls = ClientConnection::new(self.client.clone(), tls::server_name())
            .map_err(io::Error::other)?;
        let mut stream = Stream::new(&mut tls, &mut bare);
        let encrypt = self.settings.encrypt && !matches!(purpose, Purpose::Post { is_local: true });
        let is_post = matches!(purpose, Purpose::Post { .. });
        let greeting =
            [PROTOCOL, self.settings.me.0, peer.0, epoch.0, is_post.into(), encrypt.into()];
        stream.write_all(bytemuck::bytes_of(&greeting.map(u64::to_le)))?;
        stream.read_exact(&mut [0])?;
        if !encrypt {
            bare.write_all(&[0])?;
        }
        Pipe::new(socket, encrypt.then(|| tls.into()), self.settings.timeout)
    }

    fn answer(&self, socket: Arc<TcpStream>) -> io::Result<()> {
        let mut bare = prepare(&socket, self.settings.timeout)?;
        let mut tls = ServerConnection::new(self.server.clone()).map_err(io::Error::other)?;
        let mut stream = Stream::new(&mut tls, &mut bare);
        let mut greeting = [0u64; 6];
        stream.read_exact(bytemuck::bytes_of_mut(&mut greeting))?;
        let [protocol, from, to, epoch, is_post, encrypt] = greeting.map(u64::from_le);
        if (protocol, to) != (PROTOCOL, self.settings.me.0) {
            return Err(io::ErrorKind::ConnectionRefused.into());
        }
        stream.write_all(&[0])?;
        stream.flush()?;
        if encrypt == 0 {
            bare.read_exact(&mut [0])?;
        }
        let pipe = Pipe::new(
            socket.try_clone()?,
            (encrypt != 0).then(|| tls.into()),
            self.settings.timeout,
        );
        drop(socket); // The handshake is finished.
        let (peer, epoch, post) = (WorkerId(from), Epoch(epoch), self.post.lock().upgrade());
        if is_post == 0 {
            self.deliver(Arrival { peer, epoch, link: pipe.map(Link::new) });
        } else if let Some(post) = post {
            post.serve(peer, epoch, pipe?);
        } else if let Some(service) = self.service.get() {
            service(pipe?);
        }
        Ok(())
    }

    fn deliver(&self, arrival: Arrival) {
        self.arrivals.lock().push(arrival);
        self.alarm.nudge();
    }
}

fn prepare(socket: &TcpStream, timeout: Duration) -> io::Result<Quiet<'_>> {
    socket.set_nodelay(true)?;
    socket.set_read_timeout(Some(timeout))?;
    socket.set_write_timeout(Some(timeout))?;
    Ok(Quiet(socket))
}

impl Read for Quiet<'_> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.0.read(into)
    }
}
