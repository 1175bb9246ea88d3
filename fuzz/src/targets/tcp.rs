//! Greetings, frames and tagged messages, over loopback. The valid bytes are those that a real mesh sent.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::sync::{Arc, mpsc};
use std::thread::scope;
use std::time::{Duration, Instant};

use rustix::net::{self, AddressFamily, SocketType};
use shoal_core::{Contact, Epoch, Member, WorkerId};
use shoal_transport::shm::Memory;
use shoal_transport::tcp::{
    Buffers, Caller, Exchange, Fold, Inbound, Label, Mesh, Outbound, Post, Settings,
};
use shoal_transport::{Alarm, Key, Notice, tls};

use crate::{Damage, Target};

const IDS: [WorkerId; 2] = [WorkerId(1), WorkerId(2)];
const PATIENCE: Duration = Duration::from_secs(30);

/// A real mesh as rank 0, and a bare port as rank 1.
struct Pair {
    mesh: Mesh,
    alarm: Arc<Alarm>,
    settings: Settings,
    far: TcpListener,
}

impl Pair {
    fn new() -> Self {
        let (ip, key) = (Ipv4Addr::LOCALHOST.into(), Key::generate());
        let settings = Settings { me: IDS[0], ip, key, encrypt: false, timeout: PATIENCE };
        let alarm = Arc::new(Alarm::new(Memory::new(IDS[0]).unwrap()).unwrap());
        let mesh = Mesh::listen(settings.clone(), alarm.clone()).unwrap();
        Self { mesh, alarm, settings, far: TcpListener::bind((ip, 0)).unwrap() }
    }

    /// Rank 1 as a caller, and rank 0 as it would be at `address`.
    fn caller(&self, address: SocketAddr) -> (Caller, Member) {
        let settings = Settings { me: IDS[1], ..self.settings.clone() };
        let contact = Contact { address, memory: self.alarm.memory().address(0) };
        let near = Member { id: IDS[0], pod: String::new(), contact };
        (Caller::new(settings, 0, self.alarm.clone()), near)
    }

    /// Does `work`, which dials rank 1 once. That sends `bytes`, and returns what it is sent.
    fn talk<T>(&mut self, bytes: &[u8], work: impl FnOnce(&mut Mesh) -> T) -> (T, Vec<u8>) {
        scope(|scope| {
            let far = scope.spawn(|| {
                let (mut socket, mut heard) = (answer(&self.far, &self.settings.key).0, Vec::new());
                // The mesh hangs up on nonsense.
                let _ = socket.write_all(bytes).and_then(|()| socket.shutdown(Shutdown::Write));
                let _ = socket.read_to_end(&mut heard);
                heard
            });
            let outcome = work(&mut self.mesh);
            self.mesh.hang_up();
            (outcome, far.join().unwrap())
        })
    }
}

/// Takes a greeting, after which a link without encryption is bare.
fn answer(port: &TcpListener, key: &Key) -> (TcpStream, [u8; 48]) {
    let (mut socket, mut greeting) = (port.accept().unwrap().0, [0; 48]);
    socket.set_nodelay(true).unwrap();
    let mut tls = rustls::ServerConnection::new(tls::server(key, |_| true)).unwrap();
    let mut stream = rustls::Stream::new(&mut tls, &mut socket);
    stream.read_exact(&mut greeting).and_then(|()| stream.write_all(&[0])).unwrap();
    stream.flush().and_then(|()| socket.read_exact(&mut [0])).unwrap();
    (socket, greeting)
}

/// A port that is held but not listened on, so that a call to it fails at once.
fn closed_port() -> (OwnedFd, SocketAddr) {
    let socket = net::socket(AddressFamily::INET, SocketType::STREAM, None).unwrap();
    net::bind(&socket, &SocketAddr::from((Ipv4Addr::LOCALHOST, 0))).unwrap();
    let address = net::getsockname(&socket).unwrap().try_into().unwrap();
    (socket, address)
}

fn enter(mesh: &mut Mesh, epoch: u64, far: SocketAddr) {
    mesh.regroup(Epoch(epoch), Epoch::NONE, &[(IDS[0], mesh.address()), (IDS[1], far)], true);
}

/// A stranger's first TLS record, and then the greetings of a caller that has the job's key.
pub fn greetings(damage: Damage<'_>) -> bool {
    let (mut pair, (_held, far)) = (Pair::new(), closed_port());
    let (key, address) = (pair.settings.key.clone(), pair.mesh.address());
    let for_post = scope(|scope| {
        let (caller, near) = pair.caller(pair.far.local_addr().unwrap());
        scope.spawn(move || caller.dial(&near).unwrap());
        answer(&pair.far, &key).1
    });
    let mut for_collectives = for_post;
    for_collectives[32] = 0;
    enter(&mut pair.mesh, 0, far);
    let post = open_post(&pair.mesh);
    let dial = || {
        let (socket, config) =
            (TcpStream::connect(address).unwrap(), tls::client(&key, key.public()));
        socket.set_nodelay(true).and_then(|()| socket.set_read_timeout(Some(PATIENCE))).unwrap();
        (socket, rustls::ClientConnection::new(config, tls::server_name()).unwrap())
    };

    let ((mut socket, mut tls), mut hello) = (dial(), Vec::new());
    tls.write_tls(&mut hello).unwrap();
    let _ = socket.write_all(&damage(&hello)).and_then(|()| socket.shutdown(Shutdown::Write));
    let _ = socket.read_to_end(&mut Vec::new());

    let are_answered = [for_post, for_collectives].map(|greeting| {
        let ((mut socket, mut tls), mut greeting) = (dial(), damage(&greeting));
        greeting.resize(greeting.len().max(48), 0); // Or both ends would wait.
        let mut stream = rustls::Stream::new(&mut tls, &mut socket);
        let answered = stream.write_all(&greeting).and_then(|()| stream.read_exact(&mut [0]));
        answered.and_then(|()| socket.write_all(&[0; 64])).is_ok()
    });
    let exchange = Exchange { receive: Some((1, 0..0)), ..<_>::default() };
    let _ = pair.mesh.exchange(Buffers::One(&mut []), &exchange);
    post.close();
    are_answered == [true; 2]
}

pub fn frames() -> Target {
    const LENS: [usize; 3] = [20, 0, 24];
    let mut pair = Pair::new();
    let far = pair.far.local_addr().unwrap();
    // The frames of the first epoch are stale by the time that they are read.
    let ((), sent) = pair.talk(&[], |mesh| {
        for epoch in [1, 2] {
            enter(mesh, epoch, far);
            for len in LENS {
                mesh.begin([7, len as u64]);
                let exchange = Exchange { send: Some((1, 0..len)), ..<_>::default() };
                mesh.exchange(Buffers::One(&mut [9; 24]), &exchange).unwrap();
            }
        }
    });
    Box::new(move |damage| {
        let fold: Fold<'_> = &|into, from| {
            assert_eq!(from.len() % 8, 0, "an element was split");
            into.copy_from_slice(from);
        };
        let receive = |mesh: &mut Mesh| {
            enter(mesh, 2, far);
            LENS.into_iter().all(|len| {
                mesh.begin([7, len as u64]);
                let (receive, fold) = (Some((1, 0..len)), (len % 8 == 0).then_some(fold));
                let exchange = Exchange { send: None, receive, fold };
                mesh.exchange(Buffers::One(&mut [0; 24]), &exchange).is_ok()
            })
        };
        pair.talk(&damage(&sent), receive).0
    })
}

struct Letter(Vec<u8>, mpsc::Sender<()>);

impl Outbound for Letter {
    fn bytes(&self) -> &[u8] {
        &self.0
    }

    fn sent(self: Box<Self>) {}
}

impl Inbound for Letter {
    fn bytes(&mut self) -> &mut [u8] {
        &mut self.0
    }

    fn received(self: Box<Self>, _: usize) {
        let _ = self.1.send(());
    }
}

fn open_post(mesh: &Mesh) -> Arc<Post> {
    mesh.open_post(0, 0..2, |label| format!("{label:?}"))
}

pub fn messages() -> Target {
    // One is sent at once, and the other is only offered.
    const LABELS: [Label; 2] =
        [Label { tag: 1, kind: 0, len: 16 }, Label { tag: 2, kind: 0, len: 300 << 10 }];
    let letter = |label: Label, done| Box::new(Letter(vec![0; label.len as usize], done));
    let mut pair = Pair::new();
    enter(&mut pair.mesh, 0, pair.far.local_addr().unwrap());
    let post = open_post(&pair.mesh);
    let notice = Notice { is_mismatch: false, text: "rank 1 lost rank 2".into(), is_news: true };
    let ((), question) = pair.talk(&[0; 8], |_| post.announce(&notice));
    let ((), sent) = pair.talk(&[], |_| {
        for label in LABELS {
            post.send(1, label, letter(label, mpsc::channel().0));
        }
        post.finish();
    });
    post.close();

    let closed = closed_port();
    let mut pair = Pair::new();
    let (caller, near) = pair.caller(pair.mesh.address());
    Box::new(move |damage| {
        let (_held, far) = &closed;
        enter(&mut pair.mesh, 0, *far);
        let (post, (done, received)) = (open_post(&pair.mesh), mpsc::channel());
        for label in LABELS {
            post.receive(None, label, letter(label, done.clone()));
        }
        // Once a question is answered, the line is being read. Silence then means that that is over.
        let mut line = caller.dial(&near).unwrap();
        line.write(&[&question], &mut || true).unwrap();
        line.read(&mut [0; 8], &mut || true).unwrap();
        let _ = line.write(&[&damage(&sent), &damage(&question)], &mut || false);
        drop(line);
        let start = Instant::now();
        while post.silence(1).is_none() {
            assert!(start.elapsed() < PATIENCE, "the reader has not ended");
            std::thread::sleep(Duration::from_micros(100));
        }
        post.close();
        received.try_recv().is_ok()
    })
}
