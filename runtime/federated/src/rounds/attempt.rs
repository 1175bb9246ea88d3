//! One attempt at an iteration, or at an evaluation.

use std::collections::HashMap;

use bytes::Bytes;

use crate::masking::{self, Graph, Mask, SEALED_BYTES, SHARE_BYTES};
use crate::messages::{
    ByHolder, Card, Digest, Encoding, Instruction, Message, Refusal, Scalars, Terms, digest,
};
use crate::settings::Cohort;

/// Without masking there are only the first and the third.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum Round {
    /// Clients give their keys.
    Join,
    /// They get their neighbours' keys, and share their secrets.
    Shares,
    /// They get their neighbours' shares, and upload.
    Update,
    /// They sign the list of survivors.
    Vouch,
    Reveal,
}

impl Round {
    pub fn of(instruction: &Instruction) -> Option<Self> {
        Some(match instruction {
            Instruction::Invite(_) => Self::Join,
            Instruction::Roster(..) => Self::Shares,
            Instruction::Work(_) => Self::Update,
            Instruction::Survivors(_) => Self::Vouch,
            Instruction::Unmask(..) => Self::Reveal,
            _ => return None,
        })
    }

    pub fn name(self) -> &'static str {
        ["join", "shares", "update", "vouch", "reveal"][self as usize]
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Outcome {
    Summed,
    Failed(String),
    /// An update needed so many more bits than it had.
    TooLarge(u16),
}

#[derive(Clone)]
pub struct Attempt {
    pub terms: Terms,
    pub cohort: Cohort,
    pub round: Round,
    /// In milliseconds, as all times here. The join window opens with the first to join.
    pub deadline: Option<u64>,
    /// When it had its cohort.
    pub began: u64,
    not_before: u64,
    neighbours: Option<usize>,
    members: Vec<Member>,
    numbers: HashMap<String, usize>,
    cards: Vec<Digest>,
    context: Digest,
    threshold: usize,
    too_large: Option<u16>,
}

#[derive(Clone, Default)]
struct Member {
    name: String,
    card: Option<Box<Card>>,
    holders: Vec<u32>,
    shares: Option<ByHolder>,
    scalars: Option<Scalars>,
    voucher: Option<Bytes>,
    revealed: Option<ByHolder>,
    has_left: bool,
}

impl Attempt {
    pub fn new(terms: Terms, cohort: Cohort, neighbours: Option<usize>, not_before: u64) -> Self {
        Self {
            terms,
            cohort,
            round: Round::Join,
            deadline: None,
            began: 0,
            not_before,
            neighbours,
            members: Vec::new(),
            numbers: HashMap::new(),
            cards: Vec::new(),
            context: Digest::default(),
            threshold: 0,
            too_large: None,
        }
    }

    pub fn is_masked(&self) -> bool {
        matches!(self.terms.encoding, Encoding::Masked(_))
    }

    pub fn has(&self, name: &str) -> bool {
        self.numbers.contains_key(name)
    }

    /// Whether the client is surplus, late or gone.
    pub fn goes_without(&self, name: &str) -> bool {
        let has_part = |it: &Member| {
            it.scalars.is_some() && !it.has_left
                || self.is_awaited(it)
                || self.round == Round::Shares && !it.has_left
        };
        self.round != Round::Join
            && !self.numbers.get(name).is_some_and(|&number| has_part(&self.members[number]))
    }

    pub fn hear(&mut self, name: &str, attempt: u64, message: Message) -> Result<(), Refusal> {
        let invalid = |what: &str| Err(Refusal::Invalid(format!("its {what} have the wrong form")));
        match message {
            Message::Wait { .. } | Message::Goodbye => return Ok(()),
            Message::Leave => {
                self.leave(name);
                return Ok(());
            }
            Message::Join(card) => return self.join(name, attempt, card),
            _ => {}
        }
        let (number, round) = (self.member(name, attempt)?, self.round);
        let member = &mut self.members[number];
        let fits = |all: &ByHolder, bytes| {
            all.len() == member.holders.len() && all.iter().flatten().all(|it| it.len() == bytes)
        };
        match message {
            Message::Shares(shares) if round == Round::Shares => {
                let are_all_there = shares
                    .iter()
                    .zip(&member.holders)
                    .all(|(it, &holder)| it.is_some() || holder == number as u32);
                if !fits(&shares, SEALED_BYTES) || !are_all_there {
                    return invalid("shares");
                }
                member.shares.get_or_insert(shares);
            }
            Message::Shares(_) if member.shares.is_some() => {}
            Message::TooLarge(bits) if round == Round::Update && member.shares.is_some() => {
                self.too_large = Some(bits)
            }
            Message::Vouch(signature) if round >= Round::Vouch && member.scalars.is_some() => {
                if signature.len() != 64 {
                    return invalid("signature's bytes");
                }
                member.voucher.get_or_insert(signature);
            }
            Message::Reveal(shares) if round == Round::Reveal && member.scalars.is_some() => {
                if !fits(&shares, SHARE_BYTES) {
                    return invalid("shares");
                }
                member.revealed.get_or_insert(shares);
            }
            _ => return Err(self.closed()),
        }
        Ok(())
    }

    fn join(&mut self, name: &str, attempt: u64, card: Option<Box<Card>>) -> Result<(), Refusal> {
        if card
            .as_ref()
            .map_or(self.is_masked(), |card| !self.is_masked() || card.badge.name != name)
        {
            return Err(Refusal::Invalid("its keys are missing, or are another's".into()));
        }
        if attempt == self.terms.attempt && self.has(name) {
            return Ok(());
        }
        if attempt != self.terms.attempt
            || self.round != Round::Join
            || self.members.len() >= self.cohort.size
        {
            return Err(Refusal::Late("the cohort is full".into()));
        }
        self.numbers.insert(name.into(), self.members.len());
        self.members.push(Member { name: name.into(), card, ..Member::default() });
        Ok(())
    }

    pub fn leave(&mut self, name: &str) {
        let Some(&number) = self.numbers.get(name) else { return };
        self.members[number].has_left = true;
        if self.round == Round::Join {
            self.members.swap_remove(number);
            self.numbers.remove(name);
            self.members.get(number).map(|moved| self.numbers.insert(moved.name.clone(), number));
        }
    }

    fn member(&self, name: &str, attempt: u64) -> Result<usize, Refusal> {
        if attempt != self.terms.attempt {
            return Err(Refusal::Late("that attempt is over".into()));
        }
        self.numbers
            .get(name)
            .copied()
            .ok_or_else(|| Refusal::Late("this client is not in the cohort".into()))
    }

    fn closed(&self) -> Refusal {
        Refusal::Late(format!(
            "that round of iteration {} is not open to this client",
            self.terms.iteration
        ))
    }

    /// Whether the client may upload now and, with its `scalars`, that it has.
    pub fn upload(
        &mut self,
        name: &str,
        attempt: u64,
        scalars: Option<Scalars>,
    ) -> Result<(), Refusal> {
        let number = self.member(name, attempt)?;
        if self.members[number].scalars.is_some() {
            return Err(Refusal::Repeated);
        }
        if self.round != Round::Update || !self.is_awaited(&self.members[number]) {
            return Err(self.closed());
        }
        self.members[number].scalars = scalars;
        Ok(())
    }

    fn is_awaited(&self, member: &Member) -> bool {
        let has_uploaded = member.scalars.is_some();
        !member.has_left
            && match self.round {
                Round::Join => false,
                Round::Shares => member.shares.is_none(),
                Round::Update => !has_uploaded && (member.shares.is_some() || !self.is_masked()),
                Round::Vouch => has_uploaded && member.voucher.is_none(),
                Round::Reveal => has_uploaded && member.revealed.is_none(),
            }
    }

    pub fn awaited(&self) -> impl Iterator<Item = &String> {
        self.members.iter().filter(|member| self.is_awaited(member)).map(|member| &member.name)
    }

    /// Those that have done their part in this round.
    pub fn done(&self) -> usize {
        let is_done = |member: &&Member| match self.round {
            Round::Join => true,
            Round::Shares => member.shares.is_some(),
            Round::Update => member.scalars.is_some(),
            Round::Vouch => member.voucher.is_some(),
            Round::Reveal => member.revealed.is_some(),
        };
        self.members.iter().filter(is_done).count()
    }

    /// Closes the round if it is time to.
    pub fn advance(&mut self, now: u64) -> Option<Outcome> {
        if let Some(bits) = self.too_large {
            return Some(Outcome::TooLarge(bits));
        }
        let (cohort, done) = (self.cohort, self.done());
        if self.round == Round::Join {
            self.deadline = (done > 0)
                .then(|| self.deadline.unwrap_or(now + 1000 * cohort.join_window_seconds));
            let is_enough =
                done >= cohort.min_updates && self.deadline.is_some_and(|deadline| now >= deadline);
            if (done >= cohort.size || is_enough) && now >= self.not_before {
                self.seal();
                self.began = now;
                self.open(if self.is_masked() { Round::Shares } else { Round::Update }, now);
            }
            return None;
        }
        let is_over = self.awaited().next().is_none()
            || self.deadline.is_some_and(|deadline| now >= deadline);
        let has_majority = |has: fn(&Member) -> bool, of: fn(&Member) -> bool| {
            let is_held = |it: &Member| {
                it.holders.iter().filter(|&&holder| has(&self.members[holder as usize])).count()
                    >= self.threshold
            };
            self.members.iter().filter(|member| of(member)).all(is_held)
        };
        let is_enough = match self.round {
            Round::Join | Round::Shares | Round::Update if !is_over => return None,
            Round::Join | Round::Shares => {
                done >= cohort.min_updates
                    && has_majority(|it| it.shares.is_some(), |it| it.shares.is_some())
            }
            Round::Update => {
                done >= cohort.min_updates
                    && has_majority(|it| it.scalars.is_some(), |it| it.shares.is_some())
            }
            Round::Vouch => has_majority(|it| it.voucher.is_some(), |it| it.scalars.is_some()),
            Round::Reveal => has_majority(|it| it.revealed.is_some(), |it| it.shares.is_some()),
        };
        match self.round {
            _ if !is_enough => return is_over.then(|| Outcome::Failed(self.shortfall())),
            Round::Shares => self.open(Round::Update, now),
            Round::Update if self.is_masked() => self.open(Round::Vouch, now),
            Round::Vouch => self.open(Round::Reveal, now),
            _ => return Some(Outcome::Summed),
        }
        None
    }

    fn open(&mut self, round: Round, now: u64) {
        let Cohort { update_window_seconds: long, masking_window_seconds: short, .. } = self.cohort;
        (self.round, self.deadline) =
            (round, Some(now + 1000 * if round == Round::Update { long } else { short }));
    }

    fn seal(&mut self) {
        if self.is_masked() {
            self.cards =
                self.members.iter().filter_map(|member| member.card.as_ref().map(digest)).collect();
            self.context = masking::context(&self.terms, &self.cards);
            let graph = Graph::new(&self.context, self.members.len(), self.neighbours);
            self.members
                .iter_mut()
                .zip(0..)
                .for_each(|(member, number)| member.holders = graph.holders(number));
            self.threshold = graph.threshold();
        }
    }

    fn shortfall(&self) -> String {
        let (done, least) = (self.done(), self.cohort.min_updates);
        let need = match self.round {
            Round::Shares | Round::Update if done < least => format!("minUpdates is {least}"),
            _ => "masking needs most of each one's neighbours".into(),
        };
        let missing =
            self.members.iter().filter(|it| it.has_left || self.is_awaited(it)).map(|it| &it.name);
        let (round, missing) = (self.round.name(), super::some_of(missing));
        format!(
            "{done} of {} clients finished the {round} round, and {need}; missing: {missing}",
            self.members.len()
        )
    }

    pub fn instruction(&self, name: &str) -> Option<Instruction> {
        let Some(&number) = self.numbers.get(name) else {
            let has_room = self.round == Round::Join && self.members.len() < self.cohort.size;
            return has_room.then(|| Instruction::Invite(self.terms.clone()));
        };
        let member = Some(&self.members[number]).filter(|member| self.is_awaited(member))?;
        let holders = member.holders.iter().map(|&holder| &self.members[holder as usize]);
        let survivors = || {
            (0..)
                .zip(&self.members)
                .filter(|(_, it)| it.scalars.is_some())
                .map(|(number, _)| number)
                .collect()
        };
        Some(match self.round {
            Round::Join => return None,
            Round::Shares => Instruction::Roster(
                self.cards.clone(),
                holders.filter_map(|it| it.card.as_deref().cloned()).collect(),
            ),
            Round::Update => {
                Instruction::Work(holders.map(|it| it.part(&it.shares, number)).collect())
            }
            Round::Vouch => Instruction::Survivors(survivors()),
            Round::Reveal => {
                Instruction::Unmask(survivors(), holders.map(|it| it.voucher.clone()).collect())
            }
        })
    }

    pub fn survivors(&self) -> impl Iterator<Item = &String> {
        self.members.iter().filter(|member| member.scalars.is_some()).map(|member| &member.name)
    }

    /// Each survivor's.
    pub fn scalars(&self) -> impl Iterator<Item = &Scalars> {
        self.members.iter().filter_map(|member| member.scalars.as_ref())
    }

    /// One server's part of the masks that take the rest out of the sum. Nothing if shares are wrong.
    pub fn leftover_masks(&self, rank: usize, size: usize) -> Option<Vec<Mask>> {
        let sharers = self.members.iter().enumerate().filter(|(_, member)| member.shares.is_some());
        let masks = sharers.skip(rank).step_by(size).map(|(number, member)| {
            let holders =
                || member.holders.iter().map(|&holder| (holder, &self.members[holder as usize]));
            let shares =
                holders().filter_map(|(_, it)| it.part(&it.revealed, number)).map(Vec::from);
            let survivors = holders().filter(|(_, it)| it.scalars.is_some());
            let others = survivors.filter_map(|(number, it)| Some((number, it.card.as_deref()?)));
            let (own, shares) =
                ((number as u32, member.card.as_deref()?), shares.take(self.threshold).collect());
            masking::leftover_masks(
                &self.context,
                own,
                shares,
                member.scalars.is_none().then_some(others),
            )
        });
        masks.collect::<Option<Vec<_>>>().map(|masks| masks.into_iter().flatten().collect())
    }
}

impl Member {
    /// What one of this member's lists has for `holder`.
    fn part(&self, all: &Option<ByHolder>, holder: usize) -> Option<Bytes> {
        all.as_ref()?.get(self.holders.binary_search(&(holder as u32)).ok()?)?.clone()
    }
}
