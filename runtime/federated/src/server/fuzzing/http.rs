//! An enrolled client's requests to a real port, on loopback.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpStream};
use std::sync::Arc;
use std::time::Duration;

use shoal_core::Metrics;
use shoal_transport::{Key, tls};
use tokio::net::TcpSocket;
use tokio_rustls::rustls::{ClientConnection, StreamOwned};

use super::{Damage, model, terms};
use crate::Issuer;
use crate::messages::{BADGE, Encoding, Message, Weighting, encode};
use crate::server::desk::{Desk, Offer};
use crate::server::listener::listen;
use crate::settings::Settings;
use crate::update::Update;

/// For the reply to a whole request, and to a damaged one, which may be for a long poll or never end.
const PATIENCE: [Duration; 2] = [Duration::from_secs(30), Duration::from_millis(20)];

/// Each kind of request has its badge, its body and its head damaged apart. The rounds grant all
/// that reaches them.
pub fn requests() -> impl FnMut(Damage<'_>) -> bool {
    let issuer = Issuer::derive("uid", |purpose| Key::PUBLIC.derive(purpose));
    let (client, metrics) = (issuer.enroll("a", "", None), Metrics::new());
    let terms = terms(Weighting::Samples, Encoding::Floats);
    let update = Update::new(&terms, &model(60), Some(&model(61)), (9, &metrics), (3, &[]));
    let file = model(60).to_parts(&metrics).expect("it is a model");
    let requests = [
        (format!("GET /v1/model/{}", hex::encode(terms.model)), Vec::new()),
        ("POST /v1/message/7".into(), encode(&Message::Leave)),
        (
            "PUT /v1/update/7".into(),
            Vec::from_iter(Arc::new(update.expect("it fits")).pieces()).concat(),
        ),
        ("PUT /v1/model/7".into(), file.concat()),
    ];
    let desk = Arc::new(Desk::default());
    let authority = issuer.authority.public().to_string();
    desk.board.write().settings = Arc::new(Settings { authority, ..<_>::default() });
    desk.board.write().offer = Some(Arc::new(Offer { terms, model: model(60), file }));
    let (_held, address) = free_port().expect("loopback has a port");
    let key = crate::server_key(&Key::PUBLIC.derive("uid"));
    let runtime = listen(address.ip(), address.port(), &key, desk.clone()).expect("it is shared");
    let rounds = Arc::downgrade(&desk);
    std::thread::spawn(move || {
        while let Some(desk) = rounds.upgrade() {
            desk.take(PATIENCE[1]).into_iter().for_each(|it| drop(it.verdict.send(Ok(()))));
        }
    });

    let (config, badge) = (tls::client(&client.key, client.servers), encode(&client.badge()));
    move |damage| {
        let _serving = &runtime;
        requests.iter().all(|(start, body)| {
            let request = |damage: Damage<'_>| {
                let (badge, body) = (hex::encode(damage(&badge)), damage(body));
                let len = body.len();
                let head = format!(
                    "{start} HTTP/1.1\r\ncontent-length: {len}\r\n{BADGE}: {badge}\r\n\r\n"
                );
                [damage(head.as_bytes()), body].concat()
            };
            let (sent, mut status) = (request(damage), [0; 12]);
            let patience = PATIENCE[usize::from(sent != request(&mut |it| it.into()))];
            let mut socket = TcpStream::connect(address).expect("it listens");
            let mut tls =
                ClientConnection::new(config.clone(), tls::server_name()).expect("it is set up");
            socket
                .set_nodelay(true)
                .and_then(|()| tls.complete_io(&mut socket))
                .expect("any key may connect");
            socket.set_read_timeout(Some(patience)).expect("it is a socket");
            let mut stream = StreamOwned::new(tls, socket);
            let _ = stream.write_all(&sent).and_then(|()| stream.read_exact(&mut status));
            status.ends_with(b" 200")
        })
    }
}

/// The listener can share it.
fn free_port() -> std::io::Result<(TcpSocket, SocketAddr)> {
    let socket = TcpSocket::new_v4()?;
    socket.set_reuseport(true)?;
    socket.bind((Ipv4Addr::LOCALHOST, 0).into())?;
    socket.local_addr().map(|address| (socket, address))
}
