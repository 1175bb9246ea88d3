//! Servers that get damaged requests, or give damaged replies, for `shoal-fuzz`.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use parking_lot::Mutex;
use serde::Serialize;
use shoal_collective::Damage;
use shoal_core::env::{Budget, StorageSettings};
use shoal_core::{Epoch, Member};
use shoal_member::Admission;
use shoal_storage::Bytes;
use shoal_transport::tcp::{Caller, Line, Service};

use super::{Arrivals, Server};
use crate::buffer::Buffer;
use crate::ledger::{Mark, Position};
use crate::remote::{Links, Manner};
use crate::rules::Order;
use crate::shards::{Shards, Slice, shard_of};
use crate::store::{Keeper, Refusal, Share};
use crate::wire::{self, Answer, Request, Task};
use crate::{Optimizer, Settings};

/// Each call has a new server, whose requests' heads and blobs pass through its argument and then
/// over loopback. True if all were granted.
pub fn conversation() -> impl FnMut(Damage<'_>) -> bool {
    let admission = Admission::obtain().expect("a lone process is admitted");
    let (settings, host) = (admission.settings.clone(), admission.host);
    let service = Service::open(settings.clone(), host).expect("loopback has a port");
    let server = Member { id: settings.me, pod: String::new(), contact: service.contact };
    let member = admission.join(service.contact, service.alarm.clone()).expect("it has no agent");
    let caller = Arc::new(Caller::new(settings, host, service.alarm.clone()));
    let links = Links::new(caller.clone(), member.reporter(), Manner::Brief);
    let ((answered, lines), requests) = (mpsc::channel(), requests());
    service.serve(move |line| drop(answered.send(line)));
    move |damage| {
        let (_open, mut sent) = (&service, Vec::new());
        for (request, blobs) in &requests {
            sent.extend(message(request, blobs, damage));
        }
        let (mut near, granted) = (caller.dial(&server).expect("it listens"), requests.len());
        std::thread::scope(|scope| {
            scope.spawn(move || drop(near.write(&[&sent], &mut || true)));
            answer(lines.recv().expect("it was dialled"), links.twin(Manner::Brief)) == granted
        })
    }
}

/// As [`wire::send`] would write it, with the head and the blobs damaged apart.
fn message(head: &impl Serialize, blobs: &[Bytes], damage: Damage<'_>) -> Vec<u8> {
    let lens = Vec::from_iter(blobs.iter().map(Bytes::len));
    let head = damage(&serde_json::to_vec(&(head, lens)).expect("it is plain data"));
    let blobs = Some(blobs.concat()).filter(|all| !all.is_empty()).map(|all| damage(&all));
    [&(head.len() as u32).to_le_bytes()[..], &head, &blobs.unwrap_or_default()].concat()
}

fn receive(line: &mut Line) -> Option<(Request, Vec<Bytes>)> {
    let (request, incoming) =
        wire::receive(line, &mut || true).ok().map(|(it, rest)| (it, rest.rest()))?;
    Some((request, incoming.ok()?))
}

/// An empty server, whose replies are damaged. It is never told to copy shards by itself.
pub struct Liar {
    server: Arc<Server>,
    requests: AtomicUsize,
}

impl Liar {
    /// A damaged reply may set off requests without end.
    const MOST_REQUESTS: usize = 200;

    pub fn new(links: Links) -> Self {
        Self { server: empty(links), requests: AtomicUsize::new(0) }
    }

    pub fn converse(&self, mut line: Line, damage: &Mutex<Damage<'_>>) {
        while let Some((request, blobs)) = receive(&mut line) {
            let (is_silent, mut out) = (matches!(request.task, Task::Advance), Vec::new());
            let reply = match request.task {
                _ if self.requests.fetch_add(1, Relaxed) > Self::MOST_REQUESTS => {
                    Err(Refusal::Stale)
                }
                Task::Fetch(..) => Ok(Answer::Done),
                _ => self.server.answer(request, blobs, &mut None, &mut out),
            };
            if is_silent {
                continue;
            }
            let sent = message(&reply, &out, *damage.lock());
            // Its caller might wait for more of a damaged reply.
            if line.write(&[&sent], &mut || true).is_err()
                || sent != message(&reply, &out, &mut |it| it.into())
            {
                return;
            }
        }
    }

    /// Takes a shard from the servers of `links`, as a new server does.
    pub fn copy(&self, links: &mut Links, at: &Position, shard: usize) -> Result<(), Refusal> {
        let request = self.server.keeper.write_at(at)?.expect([shard].into_iter().collect())?;
        let floors = self.server.copy(links, at, request, shard, None)?;
        self.server.copy(links, at, request, shard, Some(floors)).map(drop)
    }
}

fn empty(links: Links) -> Arc<Server> {
    Arc::new(Server {
        keeper: Keeper::new(Budget { memory_mib: Some(64), disk_mib: Some(0) }, true),
        arrivals: Arrivals::new(links),
        storage: StorageSettings {
            uri: String::new(),
            s3: <_>::default(),
            every: Duration::MAX,
            keep: 1,
            resume_from: None,
            is_used: false,
        },
        faults: None,
        index: 0,
    })
}

/// Returns how many requests were granted.
fn answer(mut line: Line, links: Links) -> usize {
    let (server, mut pin, mut granted) = (empty(links), None, 0);
    while let Some((request, blobs)) = receive(&mut line) {
        // Damaged input must name no address to dial, and no file to open.
        if !matches!(request.task, Task::Fetch(..) | Task::Save { .. } | Task::Restore(_, Some(_)))
        {
            let mut out = Vec::new();
            granted += usize::from(server.answer(request, blobs, &mut pin, &mut out).is_ok());
            // It is mapped, and so escapes the count of the heap.
            assert!(out.iter().all(|blob| blob.len() < 16 << 20), "a reply is out of proportion");
        }
    }
    granted
}

/// Two steps, the second under a pin and then undone, and each way of reading the rows.
fn requests() -> Vec<(Request, Vec<Bytes>)> {
    let settings = Settings::new("t", 2, Optimizer::ADAM);
    let settings = Arc::new(Settings { half: true, expire_after: Some(3), ..settings });
    let (key, shards, mut ids) = (settings.key(), Shards::ALL, [5, 6, 7]);
    ids.sort_by_key(|&id| shard_of(id));
    let (shard, ids) = (Shards::from_iter([shard_of(ids[0])]), Buffer::copy_of(&ids));
    let mark = |tick| if tick == 0 { Mark::ORIGIN } else { Mark { epoch: Epoch(1), tick } };
    let at = |base, tick| Position {
        epoch: Epoch(1),
        opening: mark(0),
        base: mark(base),
        mark: mark(tick),
    };
    let stage = |tick| {
        let order =
            Order { settings: settings.clone(), clock: tick as u32, step: Some((tick, 0.1)) };
        Task::Stage(Share {
            mark: mark(tick),
            rank: 0,
            ranks: 1,
            keep: shards,
            orders: vec![order],
        })
    };
    let change = vec![ids.clone(), Buffer::copy_of(&[0.5f32; 6]), Buffer::copy_of(&[8u64])];
    let undone = Position { epoch: Epoch(2), opening: mark(1), ..at(1, 1) };
    let requests = [
        (at(0, 0), Task::Restore(shards, None), vec![]),
        (at(0, 0), Task::Read(shards, vec![(key, 1)]), vec![ids.clone()]),
        (at(0, 0), stage(1), change.clone()),
        (at(1, 1), Task::Pin, vec![]),
        (at(1, 1), stage(2), change),
        (at(1, 2), Task::Read(shards, vec![(key, 5)]), vec![ids]),
        (at(1, 2), Task::Newest { shards: shard, key, most: 2 }, vec![]),
        (at(1, 2), Task::Survey(mark(1)), vec![]),
        (undone, Task::Count { shards, key, oldest: 1 }, vec![]),
        (undone, Task::Give(shard, Some(Slice::WHOLE), Some([(key, 1)].into())), vec![]),
    ];
    requests.into_iter().map(|(at, task, blobs)| (Request { at, task }, blobs)).collect()
}
