//! Messages outside the order of the collectives: tagged sends, and word of a failure.
//!
//! A sender has a connection and a writing thread for each rank that it sends to, and the receiver
//! a reading thread. So messages move while the program computes. A large message is first offered,
//! and travels once a receive is waiting for it, straight into that buffer.
//!
//! A message that cannot be delivered is dropped, and the group's alarm says why.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use shoal_core::{Epoch, WorkerId};

use super::connect::{Endpoint, Purpose, spawn};
use super::pipe::Pipe;
use super::writer::{Letter, Writer};
use crate::Notice;

/// Up to this size a message is sent at once, and kept until it is asked for.
pub(super) const EAGER_BYTES: usize = 256 << 10;
/// How long a rank's background thread has to answer a question.
const ANSWER_WITHIN: Duration = Duration::from_secs(2);
const QUESTIONS_AT_ONCE: usize = 64;

pub trait Outbound: Send {
    fn bytes(&self) -> &[u8];
    fn sent(self: Box<Self>);
}

pub trait Inbound: Send {
    fn bytes(&mut self) -> &mut [u8];
    fn received(self: Box<Self>, from: usize);
}

/// What a send and its receive must agree on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Label {
    pub tag: u64,
    /// The element type.
    pub kind: u64,
    pub len: u64,
}

#[derive(PartialEq)]
pub enum Silence {
    Finished,
    /// Its port is closed.
    Gone,
}

// A header is five words: one of these, an id, and a label.
const EAGER: u64 = 0;
const OFFER: u64 = 1;
const ACCEPT: u64 = 2;
const BULK: u64 = 3;
/// Asks how many calls the rank has begun. Its payload, if any, is a notice.
const QUESTION: u64 = 4;

/// Set in an answer once the rank will send no more, and has let go of what it sent.
const SILENT: u64 = 1 << 63;

/// One epoch's post office.
pub struct Post {
    endpoint: Arc<Endpoint>,
    epoch: Epoch,
    /// Each rank, and whether it is on this host.
    peers: Vec<(WorkerId, SocketAddr, bool)>,
    me: usize,
    describe: fn(Label) -> String,
    calls: AtomicU64,
    /// Absent once closed.
    state: Mutex<Option<State>>,
}

#[derive(Default)]
struct State {
    writers: HashMap<usize, Writer>,
    /// Writing threads that have yet to end.
    writing: usize,
    has_finished: bool,
    /// By rank, how many of its connections are being read.
    readers: HashMap<usize, usize>,
    sockets: Vec<TcpStream>,
    next_id: u64,
    offered: HashMap<u64, Box<dyn Outbound>>,
    accepted: HashMap<(usize, u64), Box<dyn Inbound>>,
    /// By tag, in order: messages with no receive yet, and receives with no message.
    early: HashMap<u64, VecDeque<Arrived>>,
    waiting: HashMap<u64, VecDeque<Receive>>,
}

struct Arrived {
    from: usize,
    label: Label,
    /// The bytes, or the id of their offer.
    content: Result<Vec<u8>, u64>,
}

struct Receive {
    from: Option<usize>,
    label: Label,
    into: Box<dyn Inbound>,
}

impl Post {
    pub(super) fn new(
        endpoint: Arc<Endpoint>,
        epoch: Epoch,
        peers: Vec<(WorkerId, SocketAddr, bool)>,
        me: usize,
        describe: fn(Label) -> String,
    ) -> Self {
        Self {
            endpoint,
            epoch,
            peers,
            me,
            describe,
            calls: AtomicU64::new(0),
            state: Mutex::new(Some(State::default())),
        }
    }

    /// Only one thread at a time may count.
    #[inline]
    pub fn count_call(&self) {
        self.calls.store(self.calls.load(Relaxed) + 1, Relaxed);
    }

    pub fn send(self: &Arc<Self>, to: usize, label: Label, message: Box<dyn Outbound>) {
        let Some(state) = &mut *self.state.lock() else { return };
        if label.len as usize <= EAGER_BYTES {
            return self.queue(state, to, Letter::new(header(EAGER, 0, label), Some(message)));
        }
        state.next_id += 1;
        state.offered.insert(state.next_id, message);
        self.queue(state, to, Letter::new(header(OFFER, state.next_id, label), None));
    }

    pub fn receive(self: &Arc<Self>, from: Option<usize>, label: Label, into: Box<dyn Inbound>) {
        let Some(state) = &mut *self.state.lock() else { return };
        let receive = Receive { from, label, into };
        match take(&mut state.early, label.tag, |arrived| {
            from.is_none_or(|from| from == arrived.from)
        }) {
            Some(arrived) => self.pair(state, arrived, receive),
            None => state.waiting.entry(label.tag).or_default().push_back(receive),
        }
    }

    /// Drops every message and receive, and ends the threads.
    pub fn close(&self) {
        let state = self.state.lock().take();
        state
            .iter()
            .flat_map(|state| &state.sockets)
            .for_each(|socket| drop(socket.shutdown(Shutdown::Both)));
    }

    /// Says that this rank will send no more. What it has sent is still delivered.
    pub fn finish(&self) {
        if let Some(state) = &mut *self.state.lock() {
            state.has_finished = true;
            state.writers.clear();
        }
    }

    /// Why nothing more can come from `rank`, if that is so.
    pub fn silence(&self, rank: usize) -> Option<Silence> {
        let is_read =
            || self.state.lock().as_ref().is_some_and(|state| state.readers.get(&rank) > Some(&0));
        let silence = match (!is_read()).then(|| self.ask(rank, None))? {
            Ok(answer) if answer & SILENT != 0 => Silence::Finished,
            Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => Silence::Gone,
            _ => return None,
        };
        (!is_read()).then_some(silence)
    }

    /// The ranks that have not begun the call that this one is in, or do not answer.
    pub fn absent(&self) -> Vec<usize> {
        let (answers, own) = (self.ask_all(None), self.calls.load(Relaxed));
        answers
            .into_iter()
            .filter(|&(_, calls)| calls.map(|calls| calls & !SILENT) < Some(own))
            .map(|(rank, _)| rank)
            .collect()
    }

    /// Raises every other rank's alarm, and returns once that is done or cannot be.
    pub fn announce(&self, notice: &Notice) {
        self.ask_all(Some(notice));
    }

    fn ask_all(&self, notice: Option<&Notice>) -> Vec<(usize, Option<u64>)> {
        let others: Vec<_> = (0..self.peers.len()).filter(|&rank| rank != self.me).collect();
        let ask_some = |ranks: &[usize]| {
            std::thread::scope(|scope| {
                let ask = |&rank| {
                    (
                        rank,
                        std::thread::Builder::new()
                            .spawn_scoped(scope, move || self.ask(rank, notice)),
                    )
                };
                let asked: Vec<_> = ranks.iter().map(ask).collect();
                asked
                    .into_iter()
                    .map(|(rank, thread)| (rank, thread.ok().and_then(|t| t.join().ok()?.ok())))
                    .collect::<Vec<_>>()
            })
        };
        others.chunks(QUESTIONS_AT_ONCE).flat_map(ask_some).collect()
    }

    fn ask(&self, rank: usize, notice: Option<&Notice>) -> io::Result<u64> {
        let mut pipe = self.connect(rank, ANSWER_WITHIN)?;
        let text = notice
            .map_or("", |notice| &notice.text[..notice.text.floor_char_boundary(EAGER_BYTES)]);
        let label = Label {
            tag: 0,
            kind: notice.is_some_and(|notice| notice.is_mismatch).into(),
            len: text.len() as u64,
        };
        pipe.write_all(&header(QUESTION, 0, label), text.as_bytes())?;
        let mut answer = [0; 8];
        pipe.read_all(&mut answer, Some(ANSWER_WITHIN)).map(|()| u64::from_le_bytes(answer))
    }

    fn answer(&self) -> u64 {
        let is_silent =
            |state: &State| state.has_finished && state.writing == 0 && state.offered.is_empty();
        let silent = if self.state.lock().as_ref().is_some_and(is_silent) { SILENT } else { 0 };
        self.calls.load(Relaxed) | silent
    }

    fn connect(&self, rank: usize, timeout: Duration) -> io::Result<Pipe> {
        let (id, address, is_local) = self.peers[rank];
        self.endpoint.call(id, address, self.epoch, Purpose::Post { is_local }, timeout)
    }

    fn queue(self: &Arc<Self>, state: &mut State, to: usize, letter: Letter) {
        let writer = state.writers.entry(to).or_insert_with(|| {
            let ((writer, backlog), post) = (Writer::new(), self.clone());
            state.writing += 1;
            let started = spawn(move || {
                let pipe = post.connect(to, post.endpoint.settings.timeout);
                let pipe = pipe.and_then(|pipe| post.track(&pipe).map(|()| pipe));
                backlog.write_all(pipe, |error| post.lose(to, error));
                post.state.lock().iter_mut().for_each(|state| state.writing -= 1);
            });
            started.unwrap_or_else(|error| self.raise(to, &error));
            writer
        });
        writer.write(letter);
        if state.has_finished {
            state.writers.clear();
        }
    }

    /// Reads one connection until it closes. Between messages, that is only a rank that has finished.
    pub(super) fn serve(self: &Arc<Self>, from: WorkerId, epoch: Epoch, mut pipe: Pipe) {
        let from =
            self.peers.iter().position(|&(id, ..)| id == from).filter(|_| epoch == self.epoch);
        let Some(from) = from else { return };
        let count = |change: isize| {
            if let Some(state) = &mut *self.state.lock() {
                let readers = state.readers.entry(from).or_default();
                *readers = readers.saturating_add_signed(change);
            }
        };
        count(1);
        let (mut header, mut tracked) = ([0u64; 5], false);
        while pipe.read_all(bytemuck::bytes_of_mut(&mut header), None).is_ok() {
            let [kind, id, tag, element, len] = header.map(u64::from_le);
            let is_open = kind == QUESTION
                || std::mem::replace(&mut tracked, true)
                || self.track(&pipe).is_ok();
            let label = Label { tag, kind: element, len };
            if !is_open
                || self
                    .read(&mut pipe, from, kind, id, label)
                    .inspect_err(|error| self.lose(from, error))
                    .is_err()
            {
                break;
            }
        }
        count(-1);
    }

    fn read(
        self: &Arc<Self>,
        pipe: &mut Pipe,
        from: usize,
        kind: u64,
        id: u64,
        label: Label,
    ) -> io::Result<()> {
        let senseless = || io::Error::other("it sent a message that makes no sense");
        let mut small = Vec::new();
        if kind == EAGER || kind == QUESTION {
            small.resize(
                usize::try_from(label.len)
                    .ok()
                    .filter(|&len| len <= EAGER_BYTES)
                    .ok_or_else(senseless)?,
                0,
            );
            pipe.read_all(&mut small, None)?;
        }
        if kind == QUESTION {
            if !small.is_empty() {
                let text = String::from_utf8_lossy(&small).into();
                self.endpoint.alarm.give_notice(Notice {
                    is_mismatch: label.kind == 1,
                    text,
                    is_news: false,
                });
            }
            // An asker that has given up is no loss to this rank.
            let _ = pipe.write_all(&self.answer().to_le_bytes(), &[]);
            return Ok(());
        }
        let mut guard = self.state.lock();
        let Some(state) = &mut *guard else { return Ok(()) };
        match kind {
            EAGER | OFFER => {
                let arrived = Arrived {
                    from,
                    label,
                    content: if kind == EAGER { Ok(small) } else { Err(id) },
                };
                match take(&mut state.waiting, label.tag, |receive| {
                    receive.from.is_none_or(|rank| rank == from)
                }) {
                    Some(receive) => self.pair(state, arrived, receive),
                    None => state.early.entry(label.tag).or_default().push_back(arrived),
                }
            }
            ACCEPT => {
                let message = state.offered.remove(&id).ok_or_else(senseless)?;
                self.queue(state, from, Letter::new(header(BULK, id, label), Some(message)));
            }
            BULK => {
                let mut into = state.accepted.remove(&(from, id)).ok_or_else(senseless)?;
                drop(guard);
                pipe.read_all(into.bytes(), None).inspect_err(|error| self.lose(from, error))?;
                into.received(from);
            }
            _ => return Err(senseless()),
        }
        Ok(())
    }

    fn pair(
        self: &Arc<Self>,
        state: &mut State,
        Arrived { from, label, content }: Arrived,
        mut receive: Receive,
    ) {
        match content {
            _ if label != receive.label => {
                let [sent, expected] = [label, receive.label].map(self.describe);
                let text = format!(
                    "rank {from} called send({sent}), but rank {} called recv({expected})",
                    self.me
                );
                self.endpoint.alarm.give_notice(Notice { is_mismatch: true, text, is_news: true });
            }
            Ok(bytes) => {
                receive.into.bytes().copy_from_slice(&bytes);
                receive.into.received(from);
            }
            Err(id) => {
                state.accepted.insert((from, id), receive.into);
                self.queue(state, from, Letter::new(header(ACCEPT, id, label), None));
            }
        }
    }

    /// Lets [`Self::close`] end whatever waits on the pipe.
    fn track(&self, pipe: &Pipe) -> io::Result<()> {
        let mut state = self.state.lock();
        state.as_mut().ok_or(io::ErrorKind::NotConnected)?.sockets.push(pipe.socket().try_clone()?);
        Ok(())
    }

    fn lose(&self, rank: usize, error: &io::Error) {
        // After `close`, the alarm may already serve the next epoch.
        if let Some(_open) = &*self.state.lock() {
            self.raise(rank, error);
        }
    }

    fn raise(&self, rank: usize, error: &io::Error) {
        let text = format!("rank {} lost rank {rank}: {error}", self.me);
        self.endpoint.alarm.give_notice(Notice { is_mismatch: false, text, is_news: true });
    }
}

fn header(kind: u64, id: u64, label: Label) -> [u8; 40] {
    bytemuck::cast([kind, id, label.tag, label.kind, label.len].map(u64::to_le))
}

/// Removes the first item under `tag` that `fits`.
fn take<T>(
    queues: &mut HashMap<u64, VecDeque<T>>,
    tag: u64,
    fits: impl Fn(&T) -> bool,
) -> Option<T> {
    let queue = queues.get_mut(&tag)?;
    let item = queue.remove(queue.iter().position(fits)?);
    if queue.is_empty() {
        queues.remove(&tag);
    }
    item
}
