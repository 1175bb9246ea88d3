//! `shoal federate`: one of an instance's servers. Together they are an elastic job.
//!
//! In each *tick* they pool the events that their clients brought, and apply them in one order. After
//! a server is lost, the rest go on from the last checkpoint with a new attempt, under new keys.

mod desk;
pub mod fuzzing;
mod inspector;
mod listener;
mod report;
mod requests;
mod stages;
mod staging;
mod sums;
mod units;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use shoal_collective::{Error, Faults, Op, World};
use shoal_storage::Bytes;

use self::desk::{Cargo, Desk, Pending};
use self::stages::Draft;
use self::sums::Sums;
use crate::messages::{decode, encode};
use crate::rounds::{Event, Rounds, Stage, What};
use crate::settings::Settings;
use crate::state::State;

/// Between ticks: alone, with others while clients are busy, and with others otherwise.
const PAUSES: [Duration; 3] =
    [Duration::from_millis(50), Duration::from_micros(500), Duration::from_millis(10)];
const BUSY_FOR: Duration = Duration::from_millis(200);

/// What a server brings to a tick. Only rank 0's time, number and settings count.
#[derive(Deserialize, Serialize)]
struct Bulletin {
    events: Vec<Event>,
    now: u64,
    random: u64,
    /// If they have changed.
    settings: Option<String>,
}

struct Server {
    desk: Arc<Desk>,
    faults: Option<(Faults, usize)>,
    /// As last heard, and as they were when this stage began.
    heard: String,
    settings: Arc<Settings>,
    state: State,
    sums: Sums,
    draft: Option<Draft>,
    /// The clients that had yet to take the final model, if the servers regrouped while it was on offer.
    owed: Option<BTreeSet<String>>,
    /// The least that the ledger must say has been spent of the privacy budget.
    spent: f64,
    /// Why the last attempt failed, and how many have in a row.
    failure: Option<(String, u32)>,
    random: u64,
    started: Instant,
    last_event: Instant,
}

/// Serves until the instance has finished, or lets this pod go.
pub fn serve() -> Result<(), Error> {
    shoal_storage::share_one_heap();
    let Some(mut world) = World::init()? else { return Ok(()) };
    let settings = parse(&world.reporter().membership().settings)?;
    let (desk, own) = (Arc::new(Desk::default()), world.settings());
    desk.board.write().settings = settings.clone();
    let runtime =
        listener::listen(own.ip, settings.port, &crate::server_key(&own.key), desk.clone());
    let runtime = runtime
        .map_err(|error| Error::System(format!("listen on port {}: {error}", settings.port)))?;
    let mut server = Server {
        desk,
        faults: Faults::of_pod()?,
        heard: String::new(),
        settings,
        state: State::default(),
        sums: Sums::default(),
        draft: None,
        owed: None,
        spent: 0.0,
        failure: None,
        random: 0,
        started: Instant::now(),
        last_event: Instant::now(),
    };
    let served = world.run(|world| server.run(world));
    runtime.shutdown_background();
    served.map(drop)
}

fn parse(settings: &str) -> Result<Arc<Settings>, Error> {
    let parsed = serde_json::from_str(settings).map(Arc::new);
    parsed.map_err(|error| {
        Error::Invalid(format!("Shoal starts these servers itself, for an FLInstance: {error}"))
    })
}

impl Server {
    /// Entered again after each change of membership.
    fn run(&mut self, world: &mut World) -> Result<(), Error> {
        self.recover(world)?;
        loop {
            if self.desk.board.read().rounds.is_at_rest() {
                world.regroup_if_due()?;
            }
            let model = self.tick(world)?;
            let (ended, is_outdated) = {
                let board = &mut *self.desk.board.write();
                let is_outdated = !Arc::ptr_eq(&board.settings, &self.settings);
                let may_change = board.settings.suspend || board.rounds.is_at_rest();
                let now = board.rounds.now;
                (board.rounds.advance(now), is_outdated && may_change)
            };
            match (model, ended) {
                (Some(file), _) => self.take_model(world, &file)?,
                (_, Some((stage @ Stage::Finished(..), _))) => {
                    self.desk.board.write().rounds.stage = stage;
                    self.report(world);
                    return Ok(());
                }
                (_, Some((stage, outcome))) => self.conclude(world, stage, outcome)?,
                _ if is_outdated
                    && !matches!(self.desk.board.read().rounds.stage, Stage::Finished(..)) =>
                {
                    self.begin(world)?
                }
                _ => {}
            }
            self.report(world);
            self.desk.announce();
        }
    }

    fn recover(&mut self, world: &mut World) -> Result<(), Error> {
        let old = std::mem::take(&mut self.desk.board.write().rounds);
        // A stage that is over for the rounds, and that the servers are still at, was lost too.
        let was_cut_short =
            !old.is_at_rest() || (matches!(old.stage, Stage::Busy) && !self.heard.is_empty());
        if let Stage::Finished(..) = old.stage {
            self.owed = Some(old.known);
        }
        let (done, failed) = (self.state.ledger.iteration(), self.state.ledger.failed);
        self.load(world)?;
        // Any checkpoint that was found damaged may have been the charge for a draw of noise.
        let cost = self.settings.privacy.map_or(0.0, |privacy| privacy.cost());
        self.spent =
            self.spent.max(self.state.ledger.spent + world.take_passed_over() as f64 * cost);
        world.allreduce(std::slice::from_mut(&mut self.spent), Op::Max)?;
        let is_failure = was_cut_short && done == self.state.ledger.iteration();
        let mut counts = [failed.max(self.state.ledger.failed), is_failure.into()];
        world.allreduce(&mut counts, Op::Max)?;
        (self.state.ledger.failed, self.failure) = (counts[0], None);
        if counts[1] > 0 {
            self.fail(world, "a server was lost".into());
        }
        let all = world.allgather_uneven(&encode(&self.owed))?;
        self.owed = all.iter().filter_map(|bytes| decode(bytes)?).min_by_key(BTreeSet::len);
        world.await_storage()?;
        // The first tick brings the settings, and so begins a stage.
        (self.heard, self.started, self.draft) = (String::new(), Instant::now(), None);
        self.desk.board.write().rounds = Rounds::new(self.state.ledger.known.clone());
        if self.spent > self.state.ledger.spent {
            self.charge(world, self.spent)?;
        }
        Ok(())
    }

    fn load(&mut self, world: &World) -> Result<(), Error> {
        let foreign = || Error::Invalid("the checkpoint is not an FLInstance's".into());
        self.state = world
            .state()
            .map_or(Ok(State::default()), |file| State::parse(file)?.ok_or_else(foreign))?;
        Ok(())
    }

    /// Returns once storage has `state`, which is then the servers'.
    fn save(&mut self, world: &mut World, mut state: State) -> Result<(), Error> {
        state.ledger.known.clone_from(&self.desk.board.read().rounds.known);
        let parts = state.to_parts()?;
        self.during("publish");
        world.checkpoint_durably(&parts.iter().map(|part| &part[..]).collect::<Vec<_>>())?;
        self.load(world)
    }

    /// Returns once storage says that so much of the privacy budget is `spent`.
    fn charge(&mut self, world: &mut World, spent: f64) -> Result<(), Error> {
        let mut charged = self.state.clone();
        charged.ledger.spent = spent;
        self.save(world, charged)
    }

    /// Returns a model that a client has pushed, if one has.
    fn tick(&mut self, world: &World) -> Result<Option<Bytes>, Error> {
        let pause = if world.size() == 1 {
            0
        } else {
            1 + usize::from(self.last_event.elapsed() > BUSY_FOR)
        };
        let pending =
            if self.heard.is_empty() { Vec::new() } else { self.desk.take(PAUSES[pause]) };
        let (events, mut own): (_, Vec<_>) = pending
            .into_iter()
            .map(|Pending { event, cargo, verdict }| (event, (cargo, verdict)))
            .unzip();
        let settings = Some(world.reporter().membership())
            .filter(|it| world.rank() == 0 && it.settings != self.heard);
        let (now, random) =
            (self.started.elapsed().as_millis() as u64, shoal_transport::random_u64());
        let bulletin =
            Bulletin { events, now, random, settings: settings.map(|it| it.settings.clone()) };
        let all = world.allgather_uneven(&encode(&bulletin))?;
        let all = all.iter().map(|bytes| decode::<Bulletin>(bytes)).collect::<Option<Vec<_>>>();
        let mut all = all.ok_or(Error::Failed("a server sent events that make no sense".into()))?;

        let (mut board, mut cargoes, mut bearer) = (self.desk.board.write(), Vec::new(), None);
        (board.rounds.now, self.random) = (all[0].now, all[0].random);
        if let Some(settings) = all[0].settings.take() {
            (board.settings, self.heard) = (parse(&settings)?, settings);
            board.settings.clone().revoked.iter().for_each(|client| board.rounds.revoke(client));
        }
        for (rank, Bulletin { events, .. }) in all.into_iter().enumerate() {
            let mut own = if rank == world.rank() { std::mem::take(&mut own) } else { Vec::new() }
                .into_iter();
            for event in events {
                let is_model = matches!(event.what, What::Model(true));
                let outcome = match board.settings.revoked.contains(&event.client) {
                    true => Err(requests::revoked(&event.client)),
                    false => board.rounds.apply(event),
                };
                (bearer, self.last_event) =
                    (bearer.or((is_model && outcome.is_ok()).then_some(rank)), Instant::now());
                if let Some((cargo, verdict)) = own.next() {
                    cargoes.extend(outcome.is_ok().then_some(cargo));
                    let _ = verdict.send(outcome);
                }
            }
        }
        let round = if let Stage::Attempt(attempt) = &board.rounds.stage {
            Some(attempt.round.name())
        } else {
            None
        };
        let (offer, mut model) = (board.offer.clone(), Vec::new());
        drop(board);
        for cargo in cargoes {
            round.inspect(|round| self.during(round));
            match (cargo, &offer) {
                (Cargo::Update(staged, weight), Some(offer)) => {
                    self.sums.add(offer, staged, weight)?
                }
                (Cargo::Model(file), _) => model = file.into(),
                _ => {}
            }
        }
        bearer
            .map(|rank| world.broadcast_bytes(&mut model, rank).map(|()| model.into()))
            .transpose()
    }

    fn during(&self, what: &'static str) {
        self.faults.as_ref().inspect(|(faults, index)| faults.during(*index, what));
    }
}
