//! A worker's loop, as `World` runs it, one move at a time.

use std::collections::HashMap;

use rand::RngExt;
use rand::rngs::ChaCha8Rng;
use shoal_collective::recovery::{self, Claim, Replica};
use shoal_core::{
    Broken, Contact, Epoch, Membership, MemoryAddress, WorkerId, WorkerStatus, digest,
};

use crate::history::{History, Model};

pub const STEPS: u64 = 25;

/// What a rank brings to a collective.
#[derive(Clone, Copy)]
pub struct Offer {
    claim: Claim,
    model: Model,
    stored: Model,
    is_superseded: bool,
}

/// By epoch and call. A call can end on any rank once all have begun it, and may still fail there.
pub type Calls = HashMap<(Epoch, u64), HashMap<WorkerId, Offer>>;

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Waiting,
    Opening,
    Starting,
    Voting,
    Committing,
    Finishing,
    Finished,
}

pub struct Worker {
    pub id: WorkerId,
    pub status: WorkerStatus,
    pub has_exited: bool,
    phase: Phase,
    entered: Membership,
    call: u64,
    replica: Replica,
    state: u64,
}

pub struct Surroundings<'a> {
    pub heard: &'a Membership,
    pub is_dismissed: bool,
    pub is_cut_off: bool,
    pub calls: &'a mut Calls,
    pub history: &'a mut History,
    pub random: &'a mut ChaCha8Rng,
    pub is_dead: &'a dyn Fn(WorkerId) -> bool,
}

impl Worker {
    pub fn new(id: WorkerId) -> Self {
        let contact = Contact {
            address: ([10, 0, 0, 1], 1).into(),
            memory: MemoryAddress { host: 0, pid: 0, fd: 0 },
        };
        let (status, phase) = (WorkerStatus::new(contact), Phase::Waiting);
        Self {
            id,
            status,
            has_exited: false,
            phase,
            entered: <_>::default(),
            call: 0,
            replica: <_>::default(),
            state: 0,
        }
    }

    pub fn model(&self) -> Model {
        (self.replica.version(), self.state)
    }

    pub fn advance(&mut self, around: &mut Surroundings<'_>) {
        let (heard, epoch) = (around.heard, self.entered.epoch);
        self.status.heard_abort = heard.aborted;
        match self.phase {
            Phase::Waiting if around.is_dismissed || heard.finished => self.has_exited = true,
            Phase::Waiting if heard.is_open_to(self.id, epoch) => {
                (self.entered, self.call, self.phase) = (heard.clone(), 0, Phase::Opening);
            }
            Phase::Waiting => {}
            Phase::Finished => self.has_exited = heard.finished,
            Phase::Starting if heard.is_live(epoch) => {
                if heard.started == epoch {
                    self.start(around.history);
                }
            }
            Phase::Starting => self.fail(None),
            _ => self.make_call(around),
        }
    }

    fn start(&mut self, history: &mut History) {
        self.replica.started();
        if !self.entered.resting {
            return self.next_step();
        }
        self.phase = Phase::Waiting;
        if self.entered.members[0].id == self.id {
            history.stored = self.model();
            let saving = &mut self.status.saving;
            (saving.tried, saving.rested) = (self.entered.epoch, self.entered.epoch);
        }
    }

    fn make_call(&mut self, around: &mut Surroundings<'_>) {
        let (epoch, members) =
            (self.entered.epoch, self.entered.members.iter().map(|it| it.id).collect::<Vec<_>>());
        let offers = around.calls.entry((epoch, self.call)).or_default();
        if !around.is_cut_off && !offers.contains_key(&self.id) {
            let claim = if self.phase == Phase::Opening {
                self.replica.claim(self.entered.started)
            } else {
                Claim::default()
            };
            let is_superseded = around.heard.epoch > epoch;
            offers.insert(
                self.id,
                Offer { claim, model: self.model(), stored: around.history.stored, is_superseded },
            );
            return;
        }
        let all: Option<Vec<_>> = members.iter().map(|id| offers.get(id).copied()).collect();
        let dead = members.iter().copied().find(|&id| (around.is_dead)(id));
        let is_aborted = !around.heard.is_live(epoch);
        match all.filter(|_| !around.is_cut_off) {
            // An abort or a death need not stop a call that all have begun.
            Some(all) if !(is_aborted || dead.is_some()) || around.random.random() => {
                self.call += 1;
                self.complete(&all, around.history);
            }
            _ if is_aborted => self.fail(None),
            _ if dead.is_some() && around.random.random() => self.fail(dead),
            // A link between live workers breaks.
            _ if around.is_cut_off && around.random.random_ratio(1, 30) => {
                self.fail(members.into_iter().find(|&id| id != self.id));
            }
            _ => {}
        }
    }

    fn complete(&mut self, all: &[Offer], history: &mut History) {
        let Membership { epoch, started, .. } = self.entered;
        match self.phase {
            Phase::Opening => {
                let mut resume =
                    recovery::resume(&all.iter().map(|offer| offer.claim).collect::<Vec<_>>());
                let own = all[self.entered.rank_of(self.id).unwrap()].claim;
                match resume.donor {
                    Some(donor) if own.lacks(&resume) => self.state = all[donor].model.1,
                    Some(_) => {}
                    None => {
                        (resume, self.state) =
                            (resume.falling_back_to(all[0].stored.0), all[0].stored.1)
                    }
                }
                self.status.synced = self.replica.install(epoch, started, &resume);
                (self.status.step, self.phase) = (resume.version, Phase::Starting);
                history.opened(epoch, self.id, self.model());
            }
            Phase::Voting => {
                assert!(
                    all.iter().all(|offer| offer.model == self.model()),
                    "ranks differ in a step"
                );
                self.replica.apply();
                (self.state, self.phase) = (digest((self.state, epoch)), Phase::Committing);
            }
            Phase::Committing => {
                history.made_final(epoch, self.model());
                self.status.step = self.replica.version();
                if self.status.step.is_multiple_of(10) && self.entered.members[0].id == self.id {
                    history.stored = self.model();
                }
                if all.iter().any(|offer| offer.is_superseded) {
                    self.fail(None)
                } else {
                    self.next_step()
                }
            }
            _ => (self.status.finished, self.phase) = (true, Phase::Finished),
        }
    }

    fn next_step(&mut self) {
        self.phase = if self.replica.version() < STEPS { Phase::Voting } else { Phase::Finishing };
    }

    fn fail(&mut self, suspect: Option<WorkerId>) {
        if self.phase == Phase::Voting {
            self.replica.interrupted();
        }
        let is_planned =
            self.phase == Phase::Committing && self.status.step == self.replica.version();
        if !is_planned {
            self.status.broken = Some(Broken { epoch: self.entered.epoch, suspect });
        }
        self.phase = Phase::Waiting;
    }
}
