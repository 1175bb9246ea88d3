//! What the servers do between stages. Each of them does the same, and comes to the same state.

use std::sync::Arc;

use shoal_collective::{Error, World};
use shoal_core::Metrics;
use shoal_core::env::StorageSettings;
use shoal_storage::Bytes;

use super::desk::Offer;
use super::{Server, units};
use crate::Weights;
use crate::messages::{Encoding, Kind, Terms, Weighting, digest};
use crate::rounds::{Attempt, Outcome, Stage};
use crate::scalars::power_of_two;
use crate::settings::Source;
use crate::state::{History, State};

/// The pause after a second failure in a row. It doubles up to the second number.
const BACKOFF_MS: (u64, u64) = (100, 30_000);

/// An iteration's result, before it is published.
pub struct Draft {
    state: State,
    updates: usize,
    metrics: Metrics,
}

impl Server {
    /// Begins whatever is due, under the newest settings.
    pub(super) fn begin(&mut self, world: &mut World) -> Result<(), Error> {
        (self.settings, self.draft) = (self.desk.board.read().settings.clone(), None);
        let (settings, ledger) = (self.settings.clone(), &self.state.ledger);
        if self.state.model.tensors.is_empty() {
            if let Some(source) = &settings.model {
                return self.seed(world, read(source)?);
            }
            self.open(Stage::Seeding(None, 1000 * settings.cohort.update_window_seconds), None);
            return Ok(());
        }
        let (done, now) = (ledger.iteration(), self.desk.board.read().rounds.now);
        let is_over = done >= settings.iterations
            || settings.privacy.is_some_and(|it| !it.affords_another(ledger.spent));
        if let Some(privacy) = settings.privacy.filter(|it| !it.affords_another(0.0)) {
            let epsilon = privacy.epsilon(privacy.cost());
            return Err(Error::Invalid(format!(
                "one iteration has an epsilon of {epsilon:.3}, which is past maxEpsilon; raise noiseMultiplier"
            )));
        }
        let is_due = settings
            .evaluation
            .is_some_and(|it| is_over || done.is_multiple_of(it.every_iterations));
        let kind = match is_due && ledger.evaluated < done {
            true => Kind::Evaluate,
            false if is_over => Kind::Final,
            false => Kind::Train,
        };
        let (offer, owed) = (self.offer(kind, &self.state.model)?, self.owed.take());
        let stage = if kind == Kind::Final {
            let patience = 1000 * settings.cohort.update_window_seconds;
            let known = &mut self.desk.board.write().rounds.known;
            known.extend(settings.inside.iter().cloned());
            let is_owed = |client: &String| owed.as_ref().is_none_or(|owed| owed.contains(client));
            known.retain(|client| is_owed(client) && !settings.revoked.contains(client));
            Stage::Finished(offer.terms.clone(), now + patience)
        } else {
            let failures = self.failure.as_ref().map_or(0, |(_, count)| *count);
            let pause = failures
                .checked_sub(2)
                .map_or(0, |more| BACKOFF_MS.1.min(BACKOFF_MS.0 << more.min(20)));
            let not_before = if settings.suspend { u64::MAX } else { now + pause };
            self.sums.start(&offer, &settings.strategy);
            let neighbours = settings.secure_aggregation.neighbours;
            Stage::Attempt(
                Attempt::new(offer.terms.clone(), settings.cohort, neighbours, not_before).into(),
            )
        };
        self.open(stage, Some(offer));
        Ok(())
    }

    fn offer(&self, kind: Kind, model: &Weights) -> Result<Offer, Error> {
        let (settings, ledger) = (&self.settings, &self.state.ledger);
        let is_masked =
            settings.secure_aggregation.enabled && matches!(kind, Kind::Train | Kind::Evaluate);
        let terms = Terms {
            attempt: self.random,
            iteration: ledger.iteration() + u64::from(matches!(kind, Kind::Train | Kind::Retrain)),
            kind,
            model: if is_masked { model.digest() } else { digest(&self.random) },
            config: settings.config(),
            weighting: settings.weighting(),
            encoding: match settings.compression.as_deref() {
                _ if is_masked => Encoding::Masked(units::choose(ledger, settings.privacy)),
                Some("int8") => Encoding::Int8,
                _ => Encoding::Floats,
            },
        };
        Ok(Offer {
            terms,
            model: model.clone(),
            file: model.to_parts(&Metrics::new()).map_err(Error::Invalid)?,
        })
    }

    fn open(&self, stage: Stage, offer: Option<Offer>) {
        let board = &mut *self.desk.board.write();
        (board.rounds.stage, board.offer) = (stage, offer.map(Arc::new));
    }

    /// The first model, or the owner's in place of a draft's. The server that took it has checked it.
    pub(super) fn take_model(&mut self, world: &mut World, file: &Bytes) -> Result<(), Error> {
        let (model, metrics) = Weights::with_metrics(file).map_err(Error::Invalid)?;
        let Some(mut draft) = self.draft.take() else { return self.seed(world, model) };
        draft.state.model.tensors = model.tensors;
        draft.metrics.extend(metrics);
        self.publish(world, draft)
    }

    fn seed(&mut self, world: &mut World, model: Weights) -> Result<(), Error> {
        let mut state = State { model, ..self.state.clone() };
        state.ledger.scales = state
            .model
            .scales()
            .map_err(|why| Error::Invalid(format!("the first model: {why}")))?;
        state.ledger.usual_weight =
            if self.settings.weighting() == Weighting::Samples { 64.0 } else { 1.0 };
        self.save(world, state).and_then(|()| self.begin(world))
    }

    pub(super) fn conclude(
        &mut self,
        world: &mut World,
        stage: Stage,
        outcome: Outcome,
    ) -> Result<(), Error> {
        let is_evaluation =
            matches!(&stage, Stage::Attempt(attempt) if attempt.terms.kind == Kind::Evaluate);
        let result = match (stage, outcome) {
            (_, Outcome::Failed(why)) => Err(why),
            (_, Outcome::TooLarge(bits)) => {
                let usual = &mut self.state.ledger.usual_weight;
                *usual = (*usual * power_of_two(bits.into())).min(1e100);
                Err("an update was too large for the units of masking, which are now coarser"
                    .into())
            }
            (Stage::Attempt(attempt), Outcome::Summed) => self.sum(world, &attempt)?,
            (_, Outcome::Summed) => return self.begin(world),
        };
        let ledger = &mut self.state.ledger;
        match result {
            // It is not tried again, since training need not wait for it.
            _ if is_evaluation => {
                ledger.evaluated = ledger.iteration();
                let (line, mut state) =
                    (format!("evaluation of iteration {}", ledger.evaluated), self.state.clone());
                match result {
                    Ok(Draft { metrics, updates, .. }) => {
                        let metrics: Metrics = metrics
                            .into_iter()
                            .map(|(name, value)| (format!("eval_{name}"), value))
                            .collect();
                        state
                            .ledger
                            .history
                            .last_mut()
                            .into_iter()
                            .for_each(|last| last.metrics.extend(metrics.clone()));
                        self.tell(world, &format!("{line} on {updates} clients"), &metrics);
                    }
                    Err(why) => self.tell(world, &format!("{line} failed: {why}"), &Metrics::new()),
                }
                // The next iteration's checkpoint will hold it, if there is to be one.
                match state.ledger.iteration() >= self.settings.iterations {
                    true => self.save(world, state)?,
                    false => self.state = state,
                }
            }
            Err(why) => self.fail(world, why),
            Ok(draft) => {
                let Some(hybrid) = self.settings.hybrid else { return self.publish(world, draft) };
                let (offer, now) = (
                    self.offer(Kind::Retrain, &draft.state.model)?,
                    self.desk.board.read().rounds.now,
                );
                self.open(
                    Stage::Retraining(offer.terms.clone(), now + 1000 * hybrid.window_seconds),
                    Some(offer),
                );
                self.draft = Some(draft);
                return Ok(());
            }
        }
        self.begin(world)
    }

    /// The inner error fails the attempt.
    fn sum(
        &mut self,
        world: &mut World,
        attempt: &Attempt,
    ) -> Result<Result<Draft, String>, Error> {
        let (offer, settings) = (
            self.desk.board.read().offer.clone().expect("an attempt has one"),
            self.settings.clone(),
        );
        if let Some(privacy) = settings.privacy {
            self.charge(world, self.state.ledger.spent + privacy.cost())?;
        }
        let totals = match self.sums.combine(world, &offer, attempt, &settings)? {
            Ok(totals) => totals,
            Err(why) => return Ok(Err(why)),
        };
        let updates = attempt.scalars().count();
        if attempt.terms.kind == Kind::Evaluate {
            return Ok(Ok(Draft { state: State::default(), updates, metrics: totals.metrics }));
        }
        if let (Encoding::Masked(units), None) = (&attempt.terms.encoding, settings.privacy)
            && let Some(name) = units::review(
                &mut self.state.ledger,
                &offer.model,
                units,
                self.sums.means(),
                &totals,
                updates,
            )
        {
            return Ok(Err(format!(
                "the units of masking were too coarse for {name:?}, and are now finer"
            )));
        }
        let state = settings.strategy.apply(&self.state, self.sums.means());
        let extras = Weights { tensors: state.extras.clone(), ..Weights::default() };
        let sound = state.model.scales().and_then(|_| {
            if extras.tensors.is_empty() { Ok(()) } else { extras.scales().map(drop) }
        });
        Ok(sound
            .map(|()| Draft { state, updates, metrics: totals.metrics })
            .map_err(|why| format!("in the new model, {why}")))
    }

    fn publish(
        &mut self,
        world: &mut World,
        Draft { mut state, updates, metrics }: Draft,
    ) -> Result<(), Error> {
        let (iteration, step) = (state.ledger.iteration() + 1, world.version() + 1);
        state.ledger.history.push(History { iteration, step, updates, metrics: metrics.clone() });
        self.save(world, state)?;
        self.failure = None;
        self.tell(
            world,
            &format!(
                "iteration {iteration} of {} from {updates} updates",
                self.settings.iterations
            ),
            &metrics,
        );
        self.begin(world)
    }

    pub(super) fn fail(&mut self, world: &World, why: String) {
        self.state.ledger.failed += 1;
        let why = format!(
            "Iteration {} failed, and is tried again: {why}",
            self.state.ledger.iteration() + 1
        );
        self.tell(world, &why, &Metrics::new());
        self.failure = Some((why, self.failure.take().map_or(1, |(_, count)| count + 1)));
    }
}

fn read(Source { uri, buffers }: &Source) -> Result<Weights, Error> {
    let s3 = StorageSettings::from_env().ok().flatten().map(|it| it.s3).unwrap_or_default();
    let file = match shoal_storage::read_file(uri, &s3) {
        Err(shoal_storage::Error::Unreachable(why)) => {
            return Err(Error::System(format!("read {uri}: {why}")));
        }
        file => file.map_err(|error| error.to_string()),
    };
    let model = file.and_then(|file| Weights::with_metrics(&file));
    let (mut model, _) =
        model.map_err(|why| Error::Invalid(format!("cannot read spec.model.uri, {uri}: {why}")))?;
    if let Some(name) = buffers.iter().find(|name| !model.tensors.contains_key(*name)) {
        return Err(Error::Invalid(format!(
            "spec.model.buffers has {name:?}, and the file has no such tensor"
        )));
    }
    let is_buffer = |name: &&String| {
        buffers.contains(*name) || name.ends_with("running_mean") || name.ends_with("running_var")
    };
    model.buffers.extend(model.tensors.keys().filter(is_buffer).cloned());
    Ok(model)
}
