//! A worker's requests and a server that answers them, for `shoal-fuzz`.

use std::sync::{Arc, mpsc};
use std::time::Duration;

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
use crate::store::{Keeper, Share};
use crate::wire::{self, Request, Task};
use crate::{Optimizer, Settings};

type Damage<'a> = &'a mut dyn FnMut(&[u8]) -> Vec<u8>;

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
            let lens = Vec::from_iter(blobs.iter().map(Bytes::len));
            let head = damage(&serde_json::to_vec(&(request, lens)).expect("it is plain data"));
            let blobs = if blobs.is_empty() { Vec::new() } else { damage(&blobs.concat()) };
            sent.extend([&(head.len() as u32).to_le_bytes()[..], &head, &blobs].concat());
        }
        let (mut near, granted) = (caller.dial(&server).expect("it listens"), requests.len());
        std::thread::scope(|scope| {
            scope.spawn(move || drop(near.write(&[&sent], &mut || true)));
            answer(lines.recv().expect("it was dialled"), links.twin(Manner::Brief)) == granted
        })
    }
}

/// Returns how many requests were granted.
fn answer(mut line: Line, links: Links) -> usize {
    let server = Arc::new(Server {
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
    });
    let (mut pin, mut granted) = (None, 0);
    while let Ok((request, blobs)) = wire::receive::<Request>(&mut line, &mut || true)
        .and_then(|(request, incoming)| Ok((request, incoming.rest()?)))
    {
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
