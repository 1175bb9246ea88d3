//! The tables as the world's companion: across epochs, and into and out of durable checkpoints.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;
use shoal_collective::{Companion, Error, Group, Stored, Writing};
use shoal_core::{Epoch, TableReport};
use shoal_member::Reporter;
use shoal_storage::{Archive, Error as StorageError};
use shoal_transport::waiting;

use super::tick::{garbled, json};
use super::{Shared, State};
use crate::buffer::Buffer;
use crate::catalog::{Catalog, Part};
use crate::ledger::{Ledger, Mark, Position};
use crate::remote::{Links, Manner, Mover, Placement, refused};
use crate::shards::{SHARDS, Shards, Slice};
use crate::store::{Floors, Keeper, Parcel, Refusal};
use crate::wire::{Answer, Task};

/// A checkpoint's URI and its catalog. Nothing stands for no rows.
pub(super) type Source = Option<(String, Catalog)>;

/// What an epoch is about to open from.
pub(super) struct Prepared {
    epoch: Epoch,
    ledger: Ledger,
    rows: Rows,
}

enum Rows {
    Here(Arc<Keeper>),
    OnServers(Placement),
    ToRestore(Source),
}

#[derive(Default)]
pub(super) struct Saving {
    pub is_under_way: bool,
    /// What this worker wrote last, if the tables descend from it.
    last: Option<Catalog>,
}

impl Companion for Shared {
    fn join(&self, group: &Group, reporter: Reporter) {
        let _ = self.state.set(Mutex::new(State {
            gpu: None,
            written_back: Mark::ORIGIN,
            ledger: Ledger::default(),
            open: HashMap::new(),
            applied: Ledger::default(),
            at: Position::default(),
            attempts: 0,
            group: group.clone(),
            links: Links::new(Arc::new(group.caller()), reporter, Manner::Open),
            keeper: None,
            budget: self.budget,
            archive: self.archive.clone(),
            mover: Mover::default(),
            prefetcher: None,
            prepared: None,
            source: None,
            is_restored: false,
            saving: Arc::default(),
        }));
    }

    fn is_in_use(&self) -> bool {
        self.state().applied.mark != Mark::ORIGIN
    }

    fn is_ahead(&self) -> bool {
        let state = self.state();
        state.ledger.mark != state.applied.mark
    }

    fn prepare_from_donor(&self, donor: usize) -> Result<bool, Error> {
        self.with(|state| {
            state.write_back_all()?;
            let own = (state.applied.clone(), state.links.placement.clone());
            let (ledger, placement): (Ledger, _) = state.hear_from(donor, own)?;
            ledger.check().map_err(|_| garbled())?;
            let rows = match state.has_servers() {
                true => state.survey(ledger.mark, placement)?.map(Rows::OnServers),
                false => state.copy_rows(donor, &ledger)?.map(Rows::Here),
            };
            if rows.is_none() && state.group.rank() == 0 {
                eprintln!("shoal: some of the tables' rows are lost, so the job goes back to its last durable checkpoint");
            }
            state.prepared = rows.map(|rows| Prepared { epoch: state.group.epoch(), ledger, rows });
            Ok(state.prepared.is_some())
        })
    }

    fn prepare_from_storage(&self, stored: Option<Stored>) -> Result<(), Error> {
        self.with(|state| {
            let own = stored
                .map(|Stored { uri, file }| Catalog::decode(&file).map(|catalog| (uri, catalog)));
            let (source, epoch): (Source, _) =
                (state.hear_from(0, own.transpose()?)?, state.group.epoch());
            state.prepared = source.map(|(uri, catalog)| {
                // Whatever a server still has of this tick may be from another history.
                let ledger = Ledger {
                    mark: Mark { epoch, ..catalog.ledger.mark },
                    ..catalog.ledger.clone()
                };
                Prepared { epoch, ledger, rows: Rows::ToRestore(Some((uri, catalog))) }
            });
            Ok(())
        })
    }

    fn install(&self) {
        let state = &mut *self.state();
        let epoch = state.group.epoch();
        let Prepared { ledger, rows, .. } =
            (state.prepared.take().filter(|prepared| prepared.epoch == epoch)).unwrap_or(
                Prepared { epoch, ledger: Ledger::default(), rows: Rows::ToRestore(None) },
            );
        let mark = ledger.mark;
        (state.at, state.attempts) = (Position { epoch, opening: mark, base: mark, mark }, 0);
        (state.applied, state.ledger) = (ledger.clone(), ledger);
        for open in state.open.values_mut() {
            open.discard();
            open.unborn = Default::default();
            open.empty_cache(state.gpu.as_ref());
        }
        state.written_back = Mark::ORIGIN;
        state.mover.forget();
        state.links.reporter.tables(|report| *report = TableReport::default());
        if state.group.rank() > 0 || matches!(rows, Rows::ToRestore(_)) {
            state.saving = Arc::default();
        }
        (state.source, state.is_restored) = (None, false);
        match rows {
            Rows::Here(keeper) => state.keeper = Some(keeper),
            Rows::OnServers(placement) => state.links.place(Arc::new(placement)),
            Rows::ToRestore(source) => {
                state.links.place(Arc::default());
                state.source = Some(source);
            }
        }
    }

    fn start(&self, is_resting: bool) -> Result<Option<String>, Error> {
        self.with(|state| match state.source.take_if(|_| !is_resting) {
            Some(source) => {
                state.is_restored = source.is_some();
                if state.has_servers() {
                    state.restore_on_servers(&source)
                } else {
                    state.restore_here(&source)
                }
            }
            None => Ok(None),
        })
    }

    fn check(&self) -> Result<(), Error> {
        let state = self.state();
        state
            .open
            .values()
            .find(|open| !(open.pushes.is_empty() && open.device.pushes.is_empty()))
            .map_or(Ok(()), |open| {
                let table = &open.settings;
                Err(Error::Invalid(format!(
                    "{table} has pushes that no step has taken; call its step before checkpoint"
                )))
            })
    }

    fn apply(&self) {
        let state = &mut *self.state();
        if state.applied.mark != state.ledger.mark {
            state.applied = state.ledger.clone();
        }
    }

    fn make_final(&self) {
        let state = &mut *self.state();
        if std::mem::replace(&mut state.at.base, state.applied.mark) != state.applied.mark {
            state.hasten();
        }
    }

    fn snapshot(&self) -> Result<Option<Writing>, Error> {
        self.with(State::snapshot)
    }
}

impl State {
    fn has_servers(&self) -> bool {
        self.links.reporter.membership().servers.wanted > 0
    }

    /// The `root`'s value.
    fn hear_from<T: Serialize + DeserializeOwned>(&self, root: usize, own: T) -> Result<T, Error> {
        let mut bytes = if self.group.rank() == root { json(&own).into() } else { Vec::new() };
        self.group.broadcast_bytes(&mut bytes, root)?;
        serde_json::from_slice(&bytes).map_err(|_| garbled())
    }

    /// Rank 0 asks every server what it has at `mark`. Nothing if some shard is nowhere.
    fn survey(&mut self, mark: Mark, last: Arc<Placement>) -> Result<Option<Placement>, Error> {
        let mut found = None;
        if self.group.rank() == 0 {
            let servers = &self.links.reporter.membership().servers;
            self.links.place(Arc::new(last.among(servers)));
            let placement = found.insert(Placement::empty(servers));
            for (server, reply) in
                self.links.ask_all(&Position::default(), |_| Task::Survey(mark))?
            {
                match reply {
                    Ok(Answer::Holds(shards)) => placement.add(server, shards),
                    _ => placement.remove(server),
                }
            }
        }
        self.hear_from(0, found.filter(|placement| placement.least_copies() > 0))
    }

    /// A store that can be brought to the ledger's mark: this rank's own, or a copy of the donor's.
    fn copy_rows(&mut self, donor: usize, ledger: &Ledger) -> Result<Option<Arc<Keeper>>, Error> {
        let own =
            self.keeper.clone().filter(|keeper| keeper.read().reach(ledger.mark) == Shards::ALL);
        let have = self.group.allgather(&[u8::from(own.is_some())])?;
        if have[donor] == 0 || !have.contains(&0) {
            return Ok(own.filter(|_| have[donor] == 1));
        }
        let (mark, is_donor, lacks) = (ledger.mark, self.group.rank() == donor, own.is_none());
        let at = Position { epoch: self.group.epoch(), opening: mark, base: mark, mark };
        let keeper = own.unwrap_or_else(|| Keeper::new(self.budget, false));
        let refusal = |refusal| self.own_refusal(refusal);
        for (&key, account) in &ledger.tables {
            for shard in 0..SHARDS {
                let pack = || {
                    keeper.read_at(&at, Shards::ALL, true)?.shelves.pack(
                        key,
                        (shard, Slice::WHOLE),
                        false,
                        0,
                    )
                };
                let parcel = if is_donor { pack().map_err(refusal)? } else { Parcel::default() };
                let mut blobs = [parcel.heads, parcel.records].map(Vec::from);
                blobs.iter_mut().try_for_each(|blob| self.group.broadcast_bytes(blob, donor))?;
                if lacks {
                    let [heads, records] = blobs.map(|blob| Buffer::copy_of(&blob));
                    let mut store = keeper.write_at(&at).map_err(refusal)?;
                    store
                        .shelves
                        .unpack(&account.settings, account.clock, shard, &Parcel { heads, records })
                        .map_err(refusal)?;
                }
            }
        }
        if lacks {
            keeper.write_at(&at).map_err(refusal)?.held = Shards::ALL;
        }
        Ok(Some(keeper))
    }

    /// Returns what is wrong with the checkpoint, if anything is.
    fn restore_here(&mut self, source: &Source) -> Result<Option<String>, Error> {
        let keeper = self.keeper.insert(Keeper::new(self.budget, false)).clone();
        let Some(((uri, catalog), archive)) = source.as_ref().zip(self.archive.as_ref()) else {
            return keeper
                .restore(&self.at, Shards::ALL, None)
                .map(|()| None)
                .map_err(|it| self.own_refusal(it));
        };
        let damage = loop {
            match keeper.restore(&self.at, Shards::ALL, Some((&archive.around(uri), catalog))) {
                Ok(()) => break String::new(),
                Err(Refusal::Damaged(why)) => break why,
                Err(Refusal::Storage(why)) => self.await_storage(&why)?,
                Err(refusal) => return Err(self.own_refusal(refusal)),
            }
        };
        let all = self.group.allgather_uneven(damage.as_bytes())?;
        Ok(all.iter().find(|why| !why.is_empty()).map(|why| String::from_utf8_lossy(why).into()))
    }

    fn restore_on_servers(&mut self, source: &Source) -> Result<Option<String>, Error> {
        let outcome =
            if self.group.rank() == 0 { self.place_afresh(source)? } else { Err(String::new()) };
        Ok(self.hear_from(0, outcome)?.map(|placement| self.links.place(placement)).err())
    }

    /// Waits for all the servers, and has each take its shards. The inner error is a checkpoint's damage.
    fn place_afresh(&mut self, source: &Source) -> Result<Result<Arc<Placement>, String>, Error> {
        loop {
            let servers = &self.links.reporter.membership().servers;
            if !servers.are_all_there() {
                self.pause()?;
                continue;
            }
            let target = Arc::new(Placement::target(servers));
            self.links.place(Arc::new(Placement::empty(servers)));
            let replies = self
                .links
                .ask_all(&self.at, |server| Task::Restore(target.on(server.id), source.clone()))?;
            match target
                .servers
                .iter()
                .zip(replies)
                .find_map(|(server, (_, reply))| Some((server, reply.err()?)))
            {
                None => return Ok(Ok(target)),
                Some((_, Refusal::Damaged(why))) => return Ok(Err(why)),
                Some((_, Refusal::Storage(why))) => self.await_storage(&why)?,
                Some((_, Refusal::Lacking)) => self.pause()?,
                Some((server, refusal)) => return Err(refused(&server.pod, refusal)),
            }
        }
    }

    fn await_storage(&self, why: &str) -> Result<(), Error> {
        let (reporter, text) =
            (&self.links.reporter, format!("Cannot read the tables to go on from: {why:.900}"));
        reporter.saving(|saving| (saving.trouble, saving.is_blocking) = (Some(text), true));
        let paused = (0..60).try_for_each(|_| self.pause());
        reporter.saving(|saving| (saving.trouble, saving.is_blocking) = (None, false));
        paused
    }

    fn pause(&self) -> Result<(), Error> {
        self.links.reporter.await_news();
        if self.links.reporter.is_released() {
            return Err(Error::Dismissed);
        }
        waiting::may_go_on().then_some(()).ok_or(Error::Cancelled).and_then(|()| self.group.ready())
    }

    fn snapshot(&mut self) -> Result<Option<Writing>, Error> {
        type Save = Box<dyn FnOnce(&Archive, &str, &Floors) -> Result<Vec<Part>, String> + Send>;
        if self.ledger.mark == Mark::ORIGIN {
            return Ok(None);
        }
        self.write_back_all()?;
        let at = self.at;
        let save: Save = match &self.keeper {
            Some(keeper) => {
                let pin = keeper.pin(&at).map_err(|refusal| self.own_refusal(refusal))?;
                Box::new(move |archive, annex, floors| {
                    pin.save(archive, annex, Shards::ALL, floors, || {})
                        .map_err(|it| it.to_string())
                })
            }
            None => {
                let mut links = self.links.twin(Manner::Open);
                links.ask_all(&at, |_| Task::Pin)?;
                links.manner = Manner::Quiet;
                Box::new(move |_, annex, floors| {
                    let task =
                        |shards| Task::Save { shards, annex: annex.into(), floors: floors.clone() };
                    let answers =
                        links.gather(&at, Shards::ALL, task).map_err(|error| error.to_string())?;
                    let parts = |(answer, _)| {
                        if let Answer::Saved(parts) = answer { parts } else { Vec::new() }
                    };
                    Ok(answers.into_iter().flat_map(parts).collect())
                })
            }
        };
        let (ledger, saving) = (self.ledger.clone(), self.saving.clone());
        saving.lock().is_under_way = true;
        Ok(Some(Box::new(move |archive| {
            let last = saving.lock().last.clone();
            let written = Catalog::write(archive, ledger, last, |annex, floors| {
                save(archive, annex, floors).map_err(StorageError::Unreachable)
            });
            let saving = &mut *saving.lock();
            saving.is_under_way = false;
            Ok(saving.last.insert(written?).encode())
        })))
    }
}
