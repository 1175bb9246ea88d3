//! From one epoch to the next: agreeing on a state, and bringing it to whoever lacks it.

use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use shoal_core::{Epoch, Membership};
use shoal_member::Next;
use shoal_transport::Error as Fault;
use shoal_transport::waiting::NAP;

use super::durable::{Durable, Found, RETRY};
use super::locals::Slots;
use super::{Held, World, waiting_failed};
use crate::Error;
use crate::faults::Phase;
use crate::recovery::{self, Claim, Resume};

/// What each rank shows the others.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Card {
    claim: Claim,
    has_locals: u64,
    has_groups: u64,
    has_companion: u64,
    /// Since a durable checkpoint was last due.
    unsaved_ms: u64,
}

/// A state that a rank is about to take.
#[derive(Default)]
struct Opening {
    /// Absent if it has it already.
    state: Option<Held>,
    locals: Slots,
}

impl World {
    /// False means that the job no longer needs this worker.
    pub(super) fn await_epoch(&mut self) -> Result<bool, Error> {
        // The last resting epoch and its per-rank checkpoints, until its state is saved.
        let mut rest = None;
        loop {
            let Some(membership) = self.next_epoch(rest.take())? else { return Ok(false) };
            let opened = self.open_epoch(&membership).and_then(|()| match membership.resting {
                true => self.locals[0].gathered(&self.group).map(Some),
                false => Ok(None),
            });
            match opened {
                Ok(None) => return Ok(true),
                Ok(Some(locals)) => rest = (self.rank() == 0).then_some((membership.epoch, locals)),
                Err(Error::MembershipChanged(_)) => {}
                Err(error) => return Err(error),
            }
        }
    }

    fn next_epoch(
        &mut self,
        mut rest: Option<(Epoch, Slots)>,
    ) -> Result<Option<std::sync::Arc<Membership>>, Error> {
        let Self { member, durable, held, replica, .. } = self;
        let (reporter, version) = (member.reporter(), replica.version());
        durable.iter().filter(|_| rest.is_some()).for_each(Durable::forgive);
        let mut has_tried = false;
        let mut save = || {
            let Some(((epoch, locals), durable)) = rest.as_ref().zip(durable.as_mut()) else {
                return;
            };
            let (epoch, has_failed) = (*epoch, durable.has_failed());
            let saved = if version == 0 {
                Ok(true)
            } else {
                durable.insist(version, held, locals, &mut false)
            };
            if let Ok(true) = saved {
                reporter.saving(|saving| (saving.tried, saving.rested) = (epoch, epoch));
                rest = None;
            } else if (has_failed || saved.is_err()) && !std::mem::replace(&mut has_tried, true) {
                reporter.saving(|saving| saving.tried = epoch);
            }
        };
        save();
        Ok(match member.next_epoch(save).map_err(waiting_failed)? {
            Next::Enter(membership) => Some(membership),
            Next::Leave => None,
        })
    }

    fn open_epoch(&mut self, membership: &Membership) -> Result<(), Error> {
        let Membership { epoch, started, .. } = *membership;
        self.group.regroup(membership)?;
        self.enter(Phase::Opening(epoch));
        let card = Card {
            claim: self.replica.claim(started),
            has_locals: self.locals.iter().any(|slots| slots.count > 0).into(),
            has_groups: self.group.has_groups().into(),
            has_companion: self.companion.as_ref().is_some_and(|it| it.is_in_use()).into(),
            unsaved_ms: self.durable.as_ref().map_or(0, |durable| durable.age().as_millis() as u64),
        };
        let cards = self.group.allgather::<u64>(bytemuck::cast_slice(&[card]))?;
        let cards: &[Card] = bytemuck::cast_slice(&cards);
        let mut resume = recovery::resume(&cards.iter().map(|card| card.claim).collect::<Vec<_>>());
        let donor = resume.donor;
        let opening = match self.take_from_workers(cards, &resume)? {
            Some(opening) => opening,
            None => self.take_from_storage(&mut resume, started > Epoch::NONE)?,
        };
        if let Some(state) = opening.state {
            (self.held, self.has_arrived) = (state, resume.version > 0);
        }
        self.locals = [Slots { version: resume.version, ..opening.locals }, Slots::default()];
        let synced = self.replica.install(epoch, started, &resume);
        self.companion.as_ref().inspect(|companion| companion.install());
        if let Some(durable) = &mut self.durable {
            durable
                .set_age(Duration::from_millis(donor.map_or(0, |donor| cards[donor].unsaved_ms)));
            durable.set_blocking(false);
            if self.group.rank() > 0 {
                durable.forget();
            }
        }
        if !membership.resting && cards.iter().any(|card| card.has_groups > 0) {
            self.group.rebuild_groups(donor)?;
        }
        if !self.member.start(synced).map_err(waiting_failed)? {
            return Err(self.group.fail(Fault::Interrupted, &"joining"));
        }
        self.replica.started();
        if let Some(companion) = &self.companion
            && let Some(damage) = companion.start(membership.resting)?
        {
            self.durable.as_ref().inspect(|durable| durable.condemn(damage.clone()));
            return Err(self.group.abort_epoch(damage));
        }
        self.enter(Phase::Step(resume.version + 1));
        self.between_steps = false;
        Ok(())
    }

    /// Nothing if there is no donor, or a per-rank checkpoint has gone with all its copies.
    fn take_from_workers(&self, cards: &[Card], resume: &Resume) -> Result<Option<Opening>, Error> {
        let Some(donor) = resume.donor else { return Ok(None) };
        let own = cards[self.rank()].claim;
        let mut opening = Opening::default();
        if cards.iter().any(|card| card.has_locals > 0) {
            let is_right = |slots: &&Slots| own.is_current() && slots.version == resume.version;
            let slots = self.locals.iter().find(is_right).unwrap_or(&opening.locals);
            let Some(slots) = slots.placed(&self.group)? else {
                eprintln!("shoal: a per-rank checkpoint of step {} is lost", resume.version);
                return Ok(None);
            };
            opening.locals = slots;
        }
        if let Some(companion) = self.companion.as_ref().filter(|_| cards[donor].has_companion > 0)
            && !companion.prepare_from_donor(donor)?
        {
            return Ok(None);
        }
        if resume.version == 0 {
            opening.state = (self.version() > 0).then(Held::default);
        } else if cards.iter().any(|card| card.claim.lacks(resume)) {
            opening.state =
                self.held.hand_over(&self.group, donor, own.lacks(resume))?.map(Held::Bytes);
        }
        Ok(Some(opening))
    }

    /// Rank 0 reads, for as long as that takes, and hands the others what it finds.
    fn take_from_storage(&self, resume: &mut Resume, has_started: bool) -> Result<Opening, Error> {
        let afresh =
            Opening { state: (self.version() > 0).then(Held::default), ..Opening::default() };
        *resume = resume.falling_back_to(0);
        let Some(durable) = &self.durable else { return Ok(afresh) };
        durable.forget();
        let found = if self.rank() == 0 { self.read(durable, has_started)? } else { None };
        let Found { state, locals: slots, companion: stored } = found.unwrap_or_default();
        if let Some(companion) = &self.companion {
            companion.prepare_from_storage(stored)?;
        }
        let mut version = [slots.version];
        self.group.broadcast(&mut version, 0)?;
        *resume = resume.falling_back_to(version[0]);
        if resume.version == 0 {
            return Ok(afresh);
        }
        let state = state.hand_over(&self.group, 0, true)?.map_or(state, Held::Bytes);
        Ok(Opening { state: Some(state), locals: slots.placed(&self.group)?.unwrap_or_default() })
    }

    fn read(&self, durable: &Durable, has_started: bool) -> Result<Option<Found>, Error> {
        durable.set_blocking(true);
        loop {
            if let Ok(found) = durable.read(has_started)? {
                return Ok(found);
            }
            self.alarm().await_raising(RETRY);
            self.alarm()
                .check_wait(NAP)
                .map_err(|fault| self.fail(fault, &"reading a checkpoint"))?;
        }
    }
}
