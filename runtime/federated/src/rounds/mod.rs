//! An instance's rounds, as a state machine with no I/O and no clock of its own. Every server gives
//! it the same events at the same times, so any of them can answer any client.

mod attempt;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use shoal_core::OWNER;

pub use self::attempt::{Attempt, Outcome, Round};
use crate::messages::{
    Instruction, Kind, LONGEST_ABSENCE_SECONDS, Message, Refusal, Scalars, Terms,
};

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Event {
    pub client: String,
    pub attempt: u64,
    pub what: What,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub enum What {
    Said(Message),
    /// It is about to upload an update or, with the scalars, has.
    Update(Option<Scalars>),
    /// It is about to upload a model or, if true, has.
    Model(bool),
}

#[derive(Default)]
pub enum Stage {
    /// The servers are at work between stages.
    #[default]
    Busy,
    /// With the client whose turn it is and its deadline, and the length of a turn.
    Seeding(Option<(String, u64)>, u64),
    Attempt(Box<Attempt>),
    /// With the deadline.
    Retraining(Terms, u64),
    /// Likewise.
    Finished(Terms, u64),
}

#[derive(Default)]
pub struct Rounds {
    pub stage: Stage,
    /// The clients that are owed the final model.
    pub known: BTreeSet<String>,
    pub now: u64,
    /// The last attempt that was summed, and whose updates, for those that missed the reply.
    counted: (u64, BTreeSet<String>),
    /// How long the last attempts to train and to evaluate took, once they had their cohorts.
    lengths: [u64; 2],
}

impl Rounds {
    pub fn new(known: BTreeSet<String>) -> Self {
        Self { known, ..Self::default() }
    }

    pub fn apply(&mut self, Event { client, attempt, what }: Event) -> Result<(), Refusal> {
        let late = || Err(Refusal::Late("that attempt is over".into()));
        if !self.known.contains(&client) && !matches!(self.stage, Stage::Finished(..)) {
            self.known.insert(client.clone());
        }
        match (&mut self.stage, what) {
            (_, What::Update(_))
                if self.counted.0 == attempt && self.counted.1.contains(&client) =>
            {
                return Err(Refusal::Repeated);
            }
            (Stage::Finished(..), What::Said(Message::Goodbye)) => drop(self.known.remove(&client)),
            (Stage::Seeding(turn, length), What::Said(message)) => {
                let has_left = |name: &String| *name == client && matches!(message, Message::Leave);
                turn.take_if(|(name, deadline)| has_left(name) || self.now >= *deadline);
                if matches!(message, Message::Wait { can_seed: true, .. }) {
                    turn.get_or_insert((client, self.now + *length));
                }
            }
            (Stage::Attempt(it), What::Said(message)) if client != OWNER => {
                it.hear(&client, attempt, message)?
            }
            (Stage::Attempt(it), What::Update(scalars)) => it.upload(&client, attempt, scalars)?,
            (_, What::Said(Message::Wait { .. } | Message::Leave | Message::Goodbye)) => {}
            (Stage::Seeding(..), What::Model(is_whole)) if attempt == 0 => {
                self.take_model(is_whole)
            }
            (Stage::Retraining(terms, _), What::Model(is_whole))
                if client == OWNER && terms.attempt == attempt =>
            {
                self.take_model(is_whole);
            }
            _ => return late(),
        }
        Ok(())
    }

    pub fn revoke(&mut self, client: &str) {
        self.known.remove(client);
        if let Stage::Attempt(attempt) = &mut self.stage {
            attempt.leave(client);
        }
    }

    fn take_model(&mut self, is_whole: bool) {
        if is_whole {
            self.stage = Stage::Busy;
        }
    }

    /// Moves on to `now`. Returns the stage and its outcome, if that ends it.
    pub fn advance(&mut self, now: u64) -> Option<(Stage, Outcome)> {
        self.now = now;
        let outcome = match &mut self.stage {
            Stage::Attempt(attempt) => attempt.advance(now)?,
            Stage::Retraining(_, deadline) if now >= *deadline => {
                Outcome::Failed("the owner's worker did not push a model within its window".into())
            }
            Stage::Finished(_, deadline) if now >= *deadline || self.known.is_empty() => {
                Outcome::Summed
            }
            _ => return None,
        };
        if let (Stage::Attempt(attempt), Outcome::Summed) = (&self.stage, &outcome) {
            self.counted = (attempt.terms.attempt, attempt.survivors().cloned().collect());
            self.lengths[usize::from(attempt.terms.kind == Kind::Evaluate)] = now - attempt.began;
        }
        Some((std::mem::take(&mut self.stage), outcome))
    }

    /// Nothing while the client is to wait.
    pub fn instruction(&self, client: &str) -> Option<Instruction> {
        match &self.stage {
            Stage::Seeding(Some((name, _)), _) if name == client => Some(Instruction::Seed),
            Stage::Attempt(attempt) if client != OWNER => attempt.instruction(client),
            Stage::Retraining(terms, _) if client == OWNER => {
                Some(Instruction::Direct(terms.clone()))
            }
            Stage::Finished(terms, ..) => Some(Instruction::Direct(terms.clone())),
            _ => None,
        }
    }

    /// For a client that has no part in the attempt under way. It is to be away for half of what is
    /// likely to be left, so that it is back for the next cohort.
    pub fn later(&self, client: &str) -> Option<Instruction> {
        let Stage::Attempt(it) = &self.stage else { return None };
        let left = it
            .deadline
            .filter(|_| it.goes_without(client) && client != OWNER)?
            .saturating_sub(self.now);
        let usual = self.lengths[usize::from(it.terms.kind == Kind::Evaluate)];
        let likely = (it.began + usual).saturating_sub(self.now).min(left);
        let seconds = LONGEST_ABSENCE_SECONDS.min(likely / 2000);
        let why = format!(
            "iteration {} goes on without this client, and its round ends within {} s; asking again in {seconds} s",
            it.terms.iteration,
            left.div_ceil(1000)
        );
        Some(Instruction::Later { seconds, why })
    }

    /// Changes whenever some client that waits may have an instruction.
    pub fn mark(&self) -> (u64, u8) {
        match &self.stage {
            Stage::Busy => (0, 0),
            Stage::Seeding(..) => (0, 1),
            Stage::Attempt(it) => (it.terms.attempt, it.round as u8),
            Stage::Retraining(terms, _) | Stage::Finished(terms, ..) => (terms.attempt, u8::MAX),
        }
    }

    /// Whether starting afresh would waste no client's work.
    pub fn is_at_rest(&self) -> bool {
        match &self.stage {
            Stage::Attempt(attempt) => attempt.round == Round::Join,
            Stage::Retraining(..) => false,
            _ => true,
        }
    }
}

/// The first few, for a message.
pub fn some_of<'a>(mut names: impl Iterator<Item = &'a String>) -> String {
    let first = names.by_ref().take(5).cloned().collect::<Vec<_>>().join(", ");
    match names.count() {
        0 => first,
        more => format!("{first} and {more} more"),
    }
}
