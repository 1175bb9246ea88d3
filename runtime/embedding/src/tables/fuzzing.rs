//! A real worker whose servers, or whose fellow rank, send damaged bytes, for `shoal-fuzz`.

use std::sync::{Arc, mpsc};
use std::thread::scope;

use parking_lot::Mutex;
use shoal_collective::{Companion, Damage, Error, Group, Op};
use shoal_core::{Contact, Epoch, Member, Membership, Server, Servers, WorkerId};
use shoal_member::Admission;
use shoal_storage::Bytes;
use shoal_transport::tcp::{self, Service};

use super::exchange::exchange;
use super::tick::{Card, Vote, json, terms};
use super::{Table, Tables};
use crate::batch::Batch;
use crate::buffer::Buffer;
use crate::change::Change;
use crate::ledger::{Account, Ledger, Mark};
use crate::remote::{Manner, Placement};
use crate::rules::Head;
use crate::server::fuzzing::Liar;
use crate::shards::{SHARDS, shard_of};
use crate::{Optimizer, Settings};

const IDS: [u64; 4] = [5, 6, 7, 8];

fn settings() -> Settings {
    Settings { half: true, expire_after: Some(3), ..Settings::new("t", 2, Optimizer::ADAM) }
}

fn member(id: WorkerId, contact: Contact) -> Member {
    Member { id, pod: String::new(), contact }
}

/// The first list of `count` servers, each of which is to have every shard.
fn servers(members: &[Member]) -> Servers {
    let server = |(member, index): (&Member, u32)| Server {
        member: member.clone(),
        index,
        node: String::new(),
        is_leaving: false,
    };
    let (list, count) = (members.iter().zip(0..).map(server).collect(), members.len() as u32);
    Servers { revision: count.into(), wanted: count, copies: count, list }
}

struct Worker {
    group: Group,
    member: shoal_member::Member,
    settings: tcp::Settings,
    host: u64,
}

impl Worker {
    fn new() -> Self {
        let admission = Admission::obtain().expect("a lone process is admitted");
        let (settings, host) = (admission.settings.clone(), admission.host);
        let group = Group::open(settings.clone(), host).expect("loopback has a port");
        let member = admission.join(group.contact(), group.alarm().clone());
        Self { group, member: member.expect("it has no agent"), settings, host }
    }

    /// For another process of its job.
    fn settings_of(&self, id: u64) -> tcp::Settings {
        tcp::Settings { me: WorkerId(id), ..self.settings.clone() }
    }

    fn new_tables(&self) -> Tables {
        let tables = Tables::new().expect("the environment is empty");
        tables.0.join(&self.group, self.member.reporter());
        tables
    }
}

fn train(table: &Table) -> Result<(), Error> {
    table.prefetch(&IDS[..2])?;
    table.lookup(&IDS[..2], true)?;
    table.lookup(&IDS, true)?;
    table.push(&IDS, &[0.5; 8]).and_then(|()| table.step())
}

/// A worker trains without a cache and with one, while a second server comes and copies a shard.
pub fn replies() -> impl FnMut(Damage<'_>) -> bool {
    let (worker, (answered, lines)) = (Worker::new(), mpsc::channel());
    worker.group.regroup(&worker.member.membership()).expect("it is alone");
    let services = [0, 1].map(|index| {
        let service = Service::open(worker.settings_of(index as u64), worker.host);
        let (service, answered) = (service.expect("loopback has a port"), answered.clone());
        service.serve(move |line| drop(answered.send(Some((index, line)))));
        service
    });
    let lines = Mutex::new(lines);
    move |damage| {
        let members = [0, 1].map(|at| member(WorkerId(at as u64), services[at].contact));
        let (tables, damage) = (worker.new_tables(), Mutex::new(damage));
        let liars = [(); 2].map(|()| Liar::new(tables.state().links.twin(Manner::Brief)));
        let work = || {
            worker.member.assume(servers(&members[..1]));
            tables.0.install();
            tables.0.start(false).ok()?;
            train(&tables.open(settings(), 0).ok()?).ok()?;
            worker.member.assume(servers(&members));
            tables.state().is_restored = true; // So that the cache warms up.
            let table = tables.open(settings(), 2).ok()?;
            (0..2).try_for_each(|_| train(&table)).and_then(|()| table.count()).ok()?;
            let (at, mut links) = {
                let state = tables.state();
                (state.at, state.links.twin(Manner::Brief))
            };
            liars[1].copy(&mut links, &at, shard_of(IDS[0])).ok()
        };
        scope(|scope| {
            scope.spawn(|| {
                while let Ok(Some((index, line))) = lines.lock().recv() {
                    let (liar, damage) = (&liars[index], &damage);
                    scope.spawn(move || liar.converse(line, damage));
                }
            });
            let is_done = scope.spawn(work).join().is_ok_and(|done| done.is_some());
            // The servers' threads end when its lines close.
            let state = &mut *tables.state();
            let _ = state.prefetcher.take().map(|it| it.wait(|| false));
            state.links.place(Arc::default());
            let _ = answered.send(None);
            is_done
        })
    }
}

/// Rank 1 takes the tables from rank 0, and the two make a step.
pub fn ticks() -> impl FnMut(Damage<'_>) -> bool {
    let worker = Worker::new();
    let donor = Group::open(worker.settings_of(0), worker.host).expect("loopback has a port");
    let members = vec![
        member(WorkerId(0), donor.contact()),
        member(worker.settings.me, worker.group.contact()),
    ];
    let mut membership = Membership { epoch: Epoch(1), members, ..<_>::default() };
    move |damage| {
        membership.epoch = membership.epoch.next();
        for group in [&donor, &worker.group] {
            group.alarm().set(false);
            group.regroup(&membership).expect("both are here");
        }
        let tables = worker.new_tables();
        let table = tables.open(settings(), 0).expect("the settings are sound");
        let work = || {
            tables.0.prepare_from_donor(0).ok()?.then(|| tables.0.install())?;
            train(&table).and_then(|()| table.count()).ok()
        };
        // With no servers in the job, nobody dials an address in it.
        let placement = Arc::new(Placement::target(&servers(&membership.members[..1])));
        scope(|scope| {
            scope.spawn(|| play_donor(&donor, &table, placement, damage));
            let is_done = scope.spawn(work).join().is_ok_and(|done| done.is_some());
            donor.alarm().set(true);
            is_done
        })
    }
}

/// Makes the calls of [`Companion::prepare_from_donor`], and those of a tick with a contested vote.
fn play_donor(
    group: &Group,
    table: &Table,
    placement: Arc<Placement>,
    damage: Damage<'_>,
) -> Result<(), Error> {
    let mut spoil = |blob: Bytes| if blob.is_empty() { Vec::new() } else { damage(&blob) };
    let account = Account { settings: table.settings.clone(), clock: 1, updates: 1 };
    let mark = Mark { epoch: Epoch(1), tick: 1 };
    let ledger = Ledger { mark, tables: [(table.key, account)].into() };
    group.broadcast_bytes(&mut spoil(json(&(ledger, Placement::default()))), 0)?;
    group.allgather(&[1u8])?;
    let row = [
        Buffer::copy_of(&[Head { id: IDS[0], stamp: 1, state: 1 }]),
        Buffer::copy_of(&vec![0.5f32; table.settings.width()]),
    ];
    for shard in 0..SHARDS {
        let parcel = if shard == shard_of(IDS[0]) { row.clone() } else { <_>::default() };
        parcel.into_iter().try_for_each(|blob| group.broadcast_bytes(&mut spoil(blob), 0))?;
    }

    let (ids, values) = (Batch::new(&IDS).distinct, Buffer::copy_of(&[0.25f32; 8]));
    let change = Change { ids: ids.clone(), values, births: ids };
    let (has_pushed, wants_all) = (vec![true], vec![true]);
    let card =
        Card { digest: terms(&[table], true), has_pushed, wants_all, placement: Some(placement) };
    for (shards, card) in [(SHARDS / 2..SHARDS, Some(json(&card))), (0..SHARDS / 2, None)] {
        let blobs = change.within(shards, 2).into_blobs().into_iter().chain(card);
        exchange(group, vec![blobs.map(|blob| spoil(blob).into()).collect(); 2])?;
    }
    group.allreduce(&mut [1u8], Op::Max)?;
    group.allgather_uneven(&spoil(json(&Vote::default()))).map(drop)
}
