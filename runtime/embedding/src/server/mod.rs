//! `shoal serve`: a store behind a port. It does as the workers ask, and has no plans of its own.

mod arrivals;
pub mod fuzzing;

use std::sync::Arc;

use shoal_collective::{Error, Faults};
use shoal_core::env::{self, Budget, StorageSettings};
use shoal_member::Admission;
use shoal_storage::{Archive, Bytes};
use shoal_transport::tcp::{Caller, Line, Service};

use self::arrivals::Arrivals;
use crate::buffer::view;
use crate::change::Change;
use crate::remote::{Links, Manner};
use crate::shards::{Shards, shard_of};
use crate::store::{Keeper, Parcel, Pin, Refusal, Shelves};
use crate::wire::{self, Answer, Load, Request, Task};

struct Server {
    keeper: Arc<Keeper>,
    arrivals: Arrivals,
    storage: StorageSettings,
    faults: Option<Faults>,
    index: usize,
}

/// Serves until the job lets this pod go, or it is leaving and has handed all its shards on.
pub fn serve() -> Result<(), Error> {
    shoal_storage::share_one_heap();
    let cannot =
        |error: &dyn std::fmt::Display| Error::System(format!("be a server of a job: {error}"));
    let storage = StorageSettings::from_env().map_err(|error| cannot(&error))?;
    let storage =
        storage.ok_or_else(|| cannot(&"Shoal starts servers itself, for spec.embedding"))?;
    let keeper = Keeper::new(Budget::from_env().map_err(|error| cannot(&error))?, true);
    let admission = Admission::obtain().map_err(|error| cannot(&error))?;
    let (settings, host) = (admission.settings.clone(), admission.host);
    let service = Service::open(settings.clone(), host).map_err(|error| cannot(&error))?;
    let member =
        admission.join(service.contact, service.alarm.clone()).map_err(|error| cannot(&error))?;
    let (reporter, me) = (member.reporter(), settings.me);
    let links = Links::new(
        Arc::new(Caller::new(settings, host, service.alarm.clone())),
        reporter.clone(),
        Manner::Brief,
    );
    let index = env::read(env::INDEX).map_err(|error| cannot(&error))?;
    let server = Arc::new(Server {
        keeper: keeper.clone(),
        arrivals: Arrivals::new(links),
        storage,
        faults: Faults::from_env()?,
        index,
    });
    service.serve(move |line| drop(server.converse(line)));
    loop {
        reporter.await_news();
        let is_leaving = reporter.membership().servers.get(me).is_some_and(|me| me.is_leaving);
        if reporter.is_released() {
            return Ok(());
        }
        if let Some(store) = is_leaving.then(|| keeper.read()).filter(|store| store.held.is_empty())
        {
            // It stays locked, so that no shard can arrive now.
            std::mem::forget(store);
            return Ok(());
        }
    }
}

impl Server {
    fn converse(self: &Arc<Self>, mut line: Line) -> std::io::Result<()> {
        let mut pin = None;
        loop {
            let mut patience = || true;
            let (request, incoming) = wire::receive::<Request>(&mut line, &mut patience)?;
            let (blobs, is_silent) = (incoming.rest()?, matches!(request.task, Task::Advance));
            let mut out = Vec::new();
            let reply = self.answer(request, blobs, &mut pin, &mut out);
            if let Err(Refusal::Broken(what)) = &reply {
                eprintln!("error: cannot {what}");
                std::process::exit(1);
            }
            if !is_silent {
                let blobs: Vec<_> =
                    out.iter().filter(|_| reply.is_ok()).map(|blob| vec![&blob[..]]).collect();
                wire::send(&mut line, &reply, &blobs, &mut || true)?;
            }
        }
    }

    fn answer(
        self: &Arc<Self>,
        Request { at, task }: Request,
        blobs: Vec<Bytes>,
        pin: &mut Option<Pin>,
        out: &mut Vec<Bytes>,
    ) -> Result<Answer, Refusal> {
        let keeper = &self.keeper;
        let mut send = |Parcel { heads, records }| out.extend([heads, records]);
        match task {
            Task::Survey(mark) => return Ok(Answer::Holds(keeper.read().reach(mark))),
            Task::Restore(shards, from) => {
                from.iter()
                    .flat_map(|(_, catalog)| catalog.ledger.tables.values())
                    .try_for_each(|it| check(&it.settings))?;
                let archive = from.as_ref().map(|(uri, _)| self.archive().around(uri));
                keeper.restore(
                    &at,
                    shards,
                    archive.as_ref().zip(from.as_ref().map(|(_, catalog)| catalog)),
                )?;
            }
            Task::Advance => drop(keeper.read_at(&at, Shards::NONE, false)?),
            Task::Read(shards, wants) => {
                self.during("lookup");
                let store = keeper.read_at(&at, shards, true)?;
                let wants = wants.into_iter().zip(&blobs).map(|((key, words), ids)| {
                    let ids = view(ids);
                    ids.is_sorted_by_key(|&id| shard_of(id)).then_some((key, ids, words))
                });
                let wants: Option<Vec<_>> = wants.collect();
                for found in store.shelves.find_all(&wants.ok_or(Refusal::Malformed)?)? {
                    send(Parcel { heads: found.heads.freeze(), records: found.records.freeze() });
                }
            }
            Task::Newest { shards, key, most } => {
                keeper
                    .read_at(&at, shards, true)?
                    .shelves
                    .newest(key, shards, most)?
                    .into_iter()
                    .for_each(send);
            }
            Task::Count { shards, key, oldest } => {
                return keeper
                    .read_at(&at, shards, true)?
                    .shelves
                    .count(key, shards, oldest)
                    .map(Answer::Count);
            }
            Task::Stage(share) => {
                share.orders.iter().try_for_each(|order| check(&order.settings))?;
                let blobs = share.orders.iter().zip(blobs.as_chunks().0);
                let changes: Option<_> = blobs
                    .map(|(order, blobs)| Change::of_blobs(blobs.clone(), order.settings.dim))
                    .collect();
                keeper.stage(&at, share, changes.ok_or(Refusal::Malformed)?)?;
                self.during("push");
                return Ok(Answer::Staged(self.load()));
            }
            Task::Pin => *pin = Some(keeper.pin(&at)?),
            Task::Save { shards, annex, floors } => {
                let pin = pin.as_ref().ok_or(Refusal::Lacking)?;
                return pin
                    .save(&self.archive(), &annex, shards, &floors, || self.during("checkpoint"))
                    .map(Answer::Saved);
            }
            Task::Fetch(shards, placement) => self.fetch(at, shards, placement)?,
            Task::Adopt => return self.adopt(&at).map(Answer::Holds),
            Task::Give(shards, slice, floors) => {
                self.during("giving");
                let store = keeper.read_at(&at, shards, floors.is_some())?;
                let (tables, floors) = (store.shelves.contents(), floors.unwrap_or_default());
                let shard = shards.iter().next().ok_or(Refusal::Malformed)?;
                let slice = slice.unwrap_or_else(|| store.shelves.slice(shard));
                for key in tables.iter().map(|(settings, _)| settings.key()) {
                    send(store.shelves.pack(
                        key,
                        (shard, slice),
                        false,
                        floors.get(&key).copied().unwrap_or(0),
                    )?);
                }
                return Ok(Answer::Given(slice, tables));
            }
        }
        Ok(Answer::Done)
    }

    fn load(&self) -> Load {
        let (is_fetching, has_arrivals) = self.arrivals.progress();
        let store = self.keeper.read();
        let Shelves { usage, room, .. } = store.shelves;
        Load {
            usage,
            memory: room.memory,
            capacity: room.capacity(),
            shards: store.held.len(),
            is_fetching,
            has_arrivals,
        }
    }

    fn archive(&self) -> Archive {
        Archive::new(&self.storage.uri, &self.storage.s3)
    }

    fn during(&self, what: &'static str) {
        self.faults.as_ref().inspect(|faults| faults.during(self.index, what));
    }
}

fn check(settings: &crate::Settings) -> Result<(), Refusal> {
    settings.check().map_err(|_| Refusal::Malformed)
}
