use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;
use std::ops::Range;
use std::sync::Arc;

use rustix::event::{PollFd, PollFlags};
use shoal_core::{Epoch, WorkerId};

use super::connect::{Arrival, Connector, Settings};
use super::frame::Tag;
use super::link::{Fault, Incoming, Link, Outgoing};
use super::post::{Label, Post};
use crate::waiting::Patience;
use crate::{Alarm, Error, Signature};

const SPINS: u32 = 30;

/// Combines received bytes, on the right, into the buffer.
pub type Fold<'a> = &'a dyn Fn(&mut [u8], &[u8]);

/// One message out and one in, at once. Each names a peer and a range of its buffer. Within one
/// buffer, the ranges are the same or do not overlap.
#[derive(Default)]
pub struct Exchange<'a> {
    pub send: Option<(usize, Range<usize>)>,
    pub receive: Option<(usize, Range<usize>)>,
    /// Without it, received bytes replace the buffer's.
    pub fold: Option<Fold<'a>>,
}

pub enum Buffers<'a> {
    One(&'a mut [u8]),
    /// To send from, and to receive into.
    Two(&'a [u8], &'a mut [u8]),
}

impl Buffers<'_> {
    #[inline]
    fn source(&self) -> &[u8] {
        match self {
            Self::One(data) => data,
            Self::Two(data, _) => data,
        }
    }

    #[inline]
    fn target(&mut self) -> &mut [u8] {
        let (Self::One(data) | Self::Two(_, data)) = self;
        data
    }

    #[inline]
    fn overlap(&self, exchange: &Exchange<'_>) -> bool {
        matches!((self, &exchange.send, &exchange.receive), (Self::One(_), Some((_, a)), Some((_, b))) if a == b)
    }
}

/// A worker's links to the peers of its epoch.
pub struct Mesh {
    connector: Connector,
    peers: Vec<Peer>,
    tag: Tag,
    links_from: Epoch,
    spins: u32,
    lending: bool,
}

struct Peer {
    id: WorkerId,
    address: SocketAddr,
    dialling: bool,
    link: Option<Link>,
}

impl Mesh {
    pub fn listen(settings: Settings, alarm: Arc<Alarm>) -> io::Result<Self> {
        Ok(Self {
            connector: Connector::listen(settings, alarm)?,
            peers: Vec::new(),
            tag: Tag { epoch: 0, sequence: 0, signature: [0; 2] },
            links_from: Epoch::NONE,
            spins: 0,
            lending: false,
        })
    }

    pub fn address(&self) -> SocketAddr {
        self.connector.address
    }

    /// Begins an epoch among `workers`, keeping the links to those who stay unless they are older
    /// than `links_from`. With `crowded`, this machine has more workers than cores.
    pub fn regroup(
        &mut self,
        epoch: Epoch,
        links_from: Epoch,
        workers: &[(WorkerId, SocketAddr)],
        crowded: bool,
    ) {
        let trusted = links_from == self.links_from;
        let mut known: HashMap<_, _> =
            self.peers.drain(..).filter(|_| trusted).map(|peer| (peer.id, peer)).collect();
        self.peers.extend(workers.iter().map(|&(id, address)| {
            known.remove(&id).unwrap_or(Peer { id, address, dialling: false, link: None })
        }));
        self.tag = Tag { epoch: epoch.0, sequence: 0, ..self.tag };
        (self.links_from, self.spins) = (links_from, if crowded { 0 } else { SPINS });
    }

    /// Opens the post office of the current epoch. `local` are the peers on this host, and
    /// `describe` puts a message's label into words.
    pub fn open_post(
        &self,
        me: usize,
        local: Range<usize>,
        describe: fn(Label) -> String,
    ) -> Arc<Post> {
        let (endpoint, epoch) = (&self.connector.endpoint, Epoch(self.tag.epoch));
        let peers = self
            .peers
            .iter()
            .zip(0..)
            .map(|(peer, at)| (peer.id, peer.address, local.contains(&at)));
        let post = Arc::new(Post::new(endpoint.clone(), epoch, peers.collect(), me, describe));
        *endpoint.post.lock() = Arc::downgrade(&post);
        post
    }

    pub fn hang_up(&mut self) {
        self.peers.iter_mut().for_each(|peer| peer.link = None);
    }

    /// Names the call that the next exchanges belong to.
    #[inline]
    pub fn begin(&mut self, signature: Signature) {
        self.tag = Tag { sequence: self.tag.sequence.wrapping_add(1), signature, ..self.tag };
    }

    /// Whether [`Self::lend`] saves anything. It is the same for all of a job's workers.
    #[inline]
    pub fn can_lend(&self) -> bool {
        !self.connector.endpoint.settings.encrypt
    }

    /// Within `work`, what is sent is not copied, unless an exchange receives into the same range.
    /// It may be read at any time until the peer has it, and must not change before then.
    pub fn lend<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> T {
        self.lending = true;
        let result = work(self);
        self.lending = false;
        result
    }

    pub fn exchange(
        &mut self,
        mut data: Buffers<'_>,
        exchange: &Exchange<'_>,
    ) -> Result<(), Error> {
        let Exchange { send, receive, .. } = exchange;
        let peers = send.iter().chain(receive).map(|&(peer, _)| peer);
        if peers.clone().any(|peer| self.peers[peer].link.is_none()) {
            self.connect(&peers.collect::<Vec<_>>())?;
        }
        let mut outgoing = Outgoing::new(self.lending && !data.overlap(exchange));
        let outcome = self.pump(&mut data, exchange, &mut outgoing);
        if let (Err(_), Some((peer, range))) = (&outcome, send) {
            let tag = self.tag;
            self.link(*peer).abandon(&outgoing, tag, &data.source()[range.clone()]);
        }
        if let Err(Error::Link { peer, .. }) = outcome {
            self.peers[peer].link = None;
        }
        outcome
    }

    #[inline]
    fn pump(
        &mut self,
        data: &mut Buffers<'_>,
        exchange: &Exchange<'_>,
        outgoing: &mut Outgoing,
    ) -> Result<(), Error> {
        let (Exchange { send, receive, fold }, tag) = (exchange, self.tag);
        let mut incoming = Incoming::default();
        let in_place = data.overlap(exchange);
        let mut patience = Patience::new(self.spins);
        loop {
            let mut moved = false;
            let (mut writing, mut reading) = (None, None);
            if let Some((peer, range)) = send.clone().filter(|_| !outgoing.done) {
                let sent = self.link(peer).send(outgoing, tag, &data.source()[range]);
                moved |= sent.map_err(|source| Error::Link { peer, source })?;
                writing = (!outgoing.done).then_some(peer);
            }
            if let Some((peer, range)) = receive.clone().filter(|_| !incoming.done) {
                // A byte must be sent before it is overwritten.
                let (free, total) =
                    (if in_place { outgoing.taken } else { range.len() }, range.len());
                let got = self.link(peer).receive(
                    &mut incoming,
                    tag,
                    &mut data.target()[range],
                    free,
                    *fold,
                );
                moved |= got.map_err(|fault| match fault {
                    Fault::Io(source) => Error::Link { peer, source },
                    Fault::Overtaken => Error::Interrupted,
                    Fault::Mismatch(theirs) => Error::Mismatch { peer, theirs },
                })?;
                reading = (!incoming.done && !incoming.is_held_back(free, total)).then_some(peer);
            }
            if writing.is_none() && reading.is_none() {
                return Ok(());
            }
            self.connector.endpoint.alarm.check()?;
            if moved {
                patience = Patience::new(self.spins);
            } else if !patience.pause() {
                self.connector.endpoint.alarm.check_wait(patience.waited())?;
                self.sleep([(writing, PollFlags::OUT), (reading, PollFlags::IN)])?;
            }
        }
    }

    #[cold]
    fn sleep(&self, awaited: [(Option<usize>, PollFlags); 2]) -> Result<(), Error> {
        let endpoint = &self.connector.endpoint;
        let mut sockets = Vec::with_capacity(3);
        for (peer, flags) in awaited.into_iter().filter_map(|(peer, flags)| Some((peer?, flags))) {
            let pipe = &self.peers[peer].link.as_ref().expect("`connect` made it").pipe;
            let answered = pipe.check_acknowledged(endpoint.settings.timeout);
            answered.map_err(|source| Error::Link { peer, source })?;
            sockets.push(PollFd::new(pipe.socket(), flags));
        }
        endpoint.alarm.nap(sockets);
        Ok(())
    }

    /// Of two workers, the one with the lower id dials and the other waits for it.
    #[cold]
    fn connect(&mut self, wanted: &[usize]) -> Result<(), Error> {
        let mut patience = Patience::new(0);
        loop {
            self.collect_arrivals()?;
            let mut missing = false;
            for &peer in wanted {
                let Peer { id, address, dialling, link: None } = &mut self.peers[peer] else {
                    continue;
                };
                missing = true;
                if !*dialling && self.connector.endpoint.settings.me < *id {
                    let dialled = self.connector.dial(*id, *address, Epoch(self.tag.epoch));
                    dialled.map_err(|source| Error::Link { peer, source })?;
                    *dialling = true;
                }
            }
            if !missing {
                return Ok(());
            }
            self.connector.endpoint.alarm.check_wait(patience.waited())?;
            self.connector.endpoint.alarm.nap(Vec::new());
        }
    }

    fn collect_arrivals(&mut self) -> Result<(), Error> {
        let now = Epoch(self.tag.epoch);
        let mut arrivals = self.connector.endpoint.arrivals.lock();
        for Arrival { peer: id, epoch, link } in arrivals.extract_if(.., |a| a.epoch <= now) {
            let peer = self.peers.iter().position(|peer| peer.id == id);
            let Some(peer) = peer.filter(|_| epoch >= self.links_from) else { continue };
            self.peers[peer].dialling = false;
            match link {
                Ok(link) => self.peers[peer].link = Some(link),
                Err(source) if epoch == now => return Err(Error::Link { peer, source }),
                Err(_) => {}
            }
        }
        Ok(())
    }

    #[inline]
    fn link(&mut self, peer: usize) -> &mut Link {
        self.peers[peer].link.as_mut().expect("`connect` made it")
    }
}
