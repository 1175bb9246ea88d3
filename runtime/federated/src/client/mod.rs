//! A client: it follows the servers' instructions, as far as they are safe to follow.

mod connection;
mod link;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use shoal_collective::Faults;
use shoal_core::Metrics;
use shoal_storage::Bytes;
use shoal_transport::waiting;

pub use self::link::Link;
use crate::masking::{Mask, Member};
use crate::messages::{
    Digest, Encoding, Instruction, Kind, LONGEST_ABSENCE_SECONDS, Message, Refusal, Terms,
};
use crate::rounds::Round;
use crate::update::{self, Unfit, Update};
use crate::{Credentials, Error, Weights};

#[derive(Clone)]
pub struct Task {
    pub kind: Kind,
    pub iteration: u64,
    pub weights: Weights,
    /// The instance's `clientConfig`.
    pub config: BTreeMap<String, String>,
    /// Under FedMeta, a client submits its parameters' gradients in their place.
    pub wants_gradients: bool,
    /// Whether the client goes on reading the weights' memory.
    pub is_shared: bool,
}

pub struct Client {
    credentials: Credentials,
    link: Link,
    initial: Option<Weights>,
    /// The last that was fetched. Without its id, it has only the values that an update needs.
    model: Option<(Option<Digest>, Weights)>,
    part: Option<Part>,
    /// What it is to say next, if not just that it waits.
    message: Option<Message>,
    /// The badges that it has checked.
    trusted: BTreeSet<Digest>,
    faults: Option<(Faults, usize)>,
    /// It has said that it is waiting for a place.
    was_put_off: bool,
}

/// This client's part in one attempt.
struct Part {
    terms: Terms,
    member: Option<Member>,
    masks: Vec<Mask>,
    progress: Progress,
}

#[derive(Clone, Copy, PartialEq)]
enum Progress {
    Joined,
    Working,
    Done,
}

impl Client {
    /// An instance that has no model yet takes some client's `initial` weights.
    pub fn new(credentials: Credentials, initial: Option<Weights>) -> Result<Self, Error> {
        initial
            .as_ref()
            .map(Weights::scales)
            .transpose()
            .map_err(|why| Error::Invalid(format!("the initial weights: {why}")))?;
        let link = Link::new(&credentials)?;
        // An earlier process of this client may have joined an attempt.
        Ok(Self {
            credentials,
            link,
            initial,
            model: None,
            part: None,
            message: Some(Message::Leave),
            trusted: BTreeSet::new(),
            was_put_off: false,
            faults: Faults::of_pod().map_err(|error| Error::Invalid(error.to_string()))?,
        })
    }

    /// Waits for a task, and gives up the last if it was not answered. Nothing after the final one.
    pub fn next_task(&mut self) -> Result<Option<Task>, Error> {
        if self.part.as_ref().is_some_and(|part| part.terms.kind == Kind::Final) {
            self.close();
            return Ok(None);
        }
        if let Some(part) = self.part.take_if(|part| part.progress == Progress::Working) {
            if part.terms.kind == Kind::Retrain {
                return Err(Error::Invalid(
                    "the owner's worker must submit weights for each task".into(),
                ));
            }
            self.message = Some(Message::Leave);
        }
        loop {
            let message = self.message.take().unwrap_or(Message::Wait {
                can_seed: self.initial.is_some(),
                was_put_off: self.was_put_off,
            });
            let attempt = self.part.as_ref().map_or(0, |part| part.terms.attempt);
            match self.link.say(attempt, &message).and_then(|instruction| self.follow(instruction))
            {
                Ok(None) | Err(Error::Refused(Refusal::Late(_))) => {}
                Err(error) => {
                    (self.part, self.message) = (None, Some(Message::Leave));
                    return Err(error);
                }
                task => return task,
            }
        }
    }

    /// Tells the servers not to wait for this client. Dropping it does too.
    pub fn close(&mut self) {
        match self.part.as_mut() {
            Some(Part { terms: Terms { kind: Kind::Final, .. }, progress, .. }) => {
                if std::mem::replace(progress, Progress::Done) != Progress::Done {
                    self.link.mention(&Message::Goodbye);
                }
            }
            None if self.message.is_none() => {}
            _ => {
                self.link.mention(&Message::Leave);
                (self.part, self.message) = (None, None);
            }
        }
    }

    fn follow(&mut self, instruction: Instruction) -> Result<Option<Task>, Error> {
        if let (Some((faults, index)), Some(round)) = (&self.faults, Round::of(&instruction)) {
            faults.in_client(*index, round.name());
        }
        let out_of_turn = || Error::Distrusted("they gave an instruction out of turn".into());
        let member =
            self.part.as_mut().and_then(|part| part.member.as_mut()).ok_or_else(out_of_turn);
        self.message = match instruction {
            Instruction::Later { seconds, why } => {
                if !why.is_empty() && !std::mem::replace(&mut self.was_put_off, true) {
                    eprintln!("shoal: {:.200}", why.escape_debug());
                }
                let until =
                    Instant::now() + Duration::from_secs(seconds.min(LONGEST_ABSENCE_SECONDS));
                while Instant::now() < until {
                    std::thread::sleep(waiting::NAP);
                    waiting::may_go_on().then_some(()).ok_or(Error::Cancelled)?;
                }
                None
            }
            Instruction::Seed => {
                let initial = self.initial.as_ref().ok_or_else(out_of_turn)?;
                self.put_model(0, initial, &Metrics::new()).map(|()| None)?
            }
            Instruction::Invite(terms) => Some(self.join(terms)?),
            Instruction::Roster(all, cards) => Some(Message::Shares(
                member?.share(&all, cards, &mut self.trusted).map_err(Error::Distrusted)?,
            )),
            Instruction::Survivors(all) => {
                Some(Message::Vouch(member?.vouch(all).map_err(Error::Distrusted)?))
            }
            Instruction::Unmask(all, vouchers) => {
                Some(Message::Reveal(member?.reveal(all, &vouchers).map_err(Error::Distrusted)?))
            }
            Instruction::Work(sealed) => {
                // Two uploads under one mask would show their difference.
                let part = self
                    .part
                    .as_mut()
                    .filter(|part| part.progress == Progress::Joined)
                    .ok_or_else(out_of_turn)?;
                part.masks = part
                    .member
                    .as_mut()
                    .map_or(Ok(Vec::new()), |it| it.masks(&sealed))
                    .map_err(Error::Distrusted)?;
                return self.start().map(Some);
            }
            Instruction::Direct(terms) => {
                // A site that pushed whole weights would be pushing them unmasked.
                let is_owner = self.credentials.client == shoal_core::OWNER;
                if !(terms.kind == Kind::Final || (terms.kind == Kind::Retrain && is_owner)) {
                    return Err(out_of_turn());
                }
                self.part = Some(Part {
                    terms,
                    member: None,
                    masks: Vec::new(),
                    progress: Progress::Joined,
                });
                return self.start().inspect_err(|_| self.part = None).map(Some);
            }
        };
        Ok(None)
    }

    fn join(&mut self, terms: Terms) -> Result<Message, Error> {
        let is_masked = matches!(terms.encoding, Encoding::Masked(_));
        if is_masked != self.credentials.masking.is_some()
            || !matches!(terms.kind, Kind::Train | Kind::Evaluate)
        {
            return Err(Error::Distrusted(
                "their secure aggregation is not as this client was enrolled for".into(),
            ));
        }
        let member = self
            .credentials
            .masking
            .map(|safeguards| Member::new(&self.credentials, safeguards, &terms));
        let card = member.as_ref().map(|member| member.card.clone().into());
        self.part = Some(Part { terms, member, masks: Vec::new(), progress: Progress::Joined });
        Ok(Message::Join(card))
    }

    fn start(&mut self) -> Result<Task, Error> {
        let Part { terms, member, progress, .. } = self.part.as_mut().expect("it has joined");
        let weights = match self.model.take().filter(|(id, _)| *id == Some(terms.model)) {
            Some((_, weights)) => weights,
            None => {
                let file = self.link.get(&format!("model/{}", hex::encode(terms.model)))?;
                let (weights, _) = Weights::with_metrics(&file).map_err(Error::Distrusted)?;
                // Giving each client another model would let servers pick one's update out of the sum.
                if member.is_some() && weights.digest() != terms.model {
                    return Err(Error::Distrusted(
                        "their model is not the one that the cohort agreed on".into(),
                    ));
                }
                weights
            }
        };
        // The initial weights must not be offered again: by now they may have been trained in place.
        if let Some(initial) = self.initial.take() {
            initial.check_like(&weights, false).map_err(|why| {
                Error::Invalid(format!("this client's model is not the instance's: {why}"))
            })?;
        }
        self.was_put_off = false;
        let mut kept = weights.clone();
        let is_shared = !kept.tensors.values().any(|tensor| terms.takes_whole(tensor))
            || terms.kind != Kind::Train;
        for tensor in kept.tensors.values_mut().filter(|_| !is_shared) {
            let is_needed = !terms.takes_whole(tensor);
            tensor.data = if is_needed { tensor.data.to_vec().into() } else { Bytes::new() };
        }
        (self.model, *progress) =
            (Some((is_shared.then_some(terms.model), kept)), Progress::Working);
        let Terms { kind, iteration, ref config, weighting, .. } = *terms;
        let wants_gradients = kind == Kind::Train && weighting.takes_gradients();
        Ok(Task { kind, iteration, weights, config: config.clone(), wants_gradients, is_shared })
    }

    /// Answers a task of training with the `weights` after it. False if the servers did not take them,
    /// such as when it came too late. After an [`Error::Invalid`] it may be called again.
    pub fn submit(
        &mut self,
        weights: &Weights,
        samples: u64,
        metrics: &Metrics,
    ) -> Result<bool, Error> {
        self.answer(Some(weights), samples, metrics)
    }

    /// Like [`Self::submit`], for an evaluation.
    pub fn report(&mut self, samples: u64, metrics: &Metrics) -> Result<bool, Error> {
        self.answer(None, samples, metrics)
    }

    fn answer(
        &mut self,
        weights: Option<&Weights>,
        samples: u64,
        metrics: &Metrics,
    ) -> Result<bool, Error> {
        let open = self
            .part
            .as_ref()
            .filter(|part| part.progress == Progress::Working)
            .zip(self.model.as_ref());
        let (part, (_, model)) =
            open.ok_or(Error::Invalid("this task has been answered, or is over".into()))?;
        let sent = match (part.terms.kind, weights) {
            (Kind::Retrain, Some(weights)) => {
                let weights = update::check_metrics(metrics)
                    .and_then(|()| weights.cast_like(model))
                    .map_err(Error::Invalid)?;
                self.put_model(part.terms.attempt, &weights, metrics)
            }
            (Kind::Train, Some(_)) | (Kind::Evaluate, None) => {
                let masking =
                    (part.member.as_ref().map_or(1, Member::cohort_size), &part.masks[..]);
                match Update::new(&part.terms, model, weights, (samples, metrics), masking) {
                    Ok(update) => {
                        let (path, update) =
                            (format!("update/{}", part.terms.attempt), Arc::new(update));
                        self.link.put_pieces(&path, update.len, || update.clone().pieces())
                    }
                    Err(Unfit::Invalid(why)) => return Err(Error::Invalid(why)),
                    Err(Unfit::TooLarge(bits)) => {
                        self.message = Some(Message::TooLarge(bits));
                        Err(Error::Refused(Refusal::Late(
                            "the servers are to choose coarser units".into(),
                        )))
                    }
                }
            }
            (kind, _) => {
                let answer = ["takes submit", "takes report", "takes submit", "takes no answer"]
                    [kind as usize];
                return Err(Error::Invalid(format!("this task {answer}")));
            }
        };
        self.part.iter_mut().for_each(|part| part.progress = Progress::Done);
        match sent {
            // The reply to an earlier try was lost.
            Ok(()) | Err(Error::Refused(Refusal::Repeated)) => Ok(true),
            Err(Error::Refused(Refusal::Late(why))) => {
                eprintln!("shoal: this client's answer was not counted: {}", why.escape_debug());
                Ok(false)
            }
            Err(error) => {
                (self.part, self.message) = (None, Some(Message::Leave));
                Err(error)
            }
        }
    }

    fn put_model(&self, attempt: u64, model: &Weights, metrics: &Metrics) -> Result<(), Error> {
        let file = model.to_parts(metrics).map_err(Error::Invalid)?;
        let len = file.iter().map(Bytes::len).sum();
        self.link.put_pieces(&format!("model/{attempt}"), len, || file.clone().into_iter())
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        self.close();
    }
}
