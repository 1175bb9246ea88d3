//! Which state a new epoch begins from. There is no I/O here.
//!
//! Every rank shows a [`Claim`], and all draw the same [`Resume`] from the claims.

use bytemuck::{Pod, Zeroable};
use shoal_core::{Epoch, Synced};

/// Which of the job's states a worker holds.
#[derive(Clone, Default)]
pub struct Replica {
    /// The number of steps applied.
    version: u64,
    /// The started epoch that the state descends from.
    lineage: Epoch,
    /// The last epoch whose opening state this worker took, whether or not it then started.
    synced: Epoch,
    /// The highest step that this worker has worked on.
    begun: u64,
}

#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Claim {
    /// 1 if the worker may donate.
    current: u64,
    version: u64,
    begun: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Resume {
    pub version: u64,
    /// A rank that has that state. With none, the job goes back to a durable checkpoint.
    pub donor: Option<usize>,
    begun: u64,
}

impl Replica {
    pub fn version(&self) -> u64 {
        self.version
    }

    /// Applies a step. The caller has completed that step's last collective.
    pub fn apply(&mut self) {
        self.version += 1;
    }

    /// The step in flight was cut short.
    pub fn interrupted(&mut self) {
        self.begun = self.version + 1;
    }

    /// `started` is the last epoch that the store knows to have started.
    pub fn claim(&mut self, started: Epoch) -> Claim {
        // The epoch may have started without this worker hearing of it.
        if self.synced == started {
            self.lineage = started;
        }
        let current = self.lineage == started && (self.version > 0 || started > Epoch::NONE);
        Claim { current: current.into(), version: self.version, begun: self.begun }
    }

    /// The worker has taken the opening state of `epoch`.
    pub fn install(&mut self, epoch: Epoch, started: Epoch, resume: &Resume) -> Synced {
        (self.version, self.lineage, self.synced) = (resume.version, started, epoch);
        Synced { epoch, step: resume.version, begun: resume.begun }
    }

    /// The epoch has started, so what was lost before it has been counted.
    pub fn started(&mut self) {
        self.begun = 0;
    }
}

impl Claim {
    pub fn is_current(&self) -> bool {
        self.current == 1
    }

    /// Whether the worker has to be sent the state.
    pub fn lacks(&self, resume: &Resume) -> bool {
        !self.is_current() || self.version != resume.version || resume.donor.is_none()
    }
}

impl Resume {
    /// Goes on from a durable checkpoint's `version`, or 0 for none, whatever the workers hold.
    #[must_use]
    pub fn falling_back_to(self, version: u64) -> Self {
        Self { version, donor: None, ..self }
    }
}

/// The highest version among those who may donate wins.
pub fn resume(claims: &[Claim]) -> Resume {
    let donors = claims.iter().enumerate().rev().filter(|(_, claim)| claim.is_current());
    let best = donors.max_by_key(|(_, claim)| claim.version);
    Resume {
        version: best.map_or(0, |(_, claim)| claim.version),
        donor: best.map(|(rank, _)| rank),
        begun: claims.iter().map(|claim| claim.begun).max().unwrap_or(0),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A worker that opened `epoch` from nothing and then applied `steps` steps.
    fn after(epoch: u64, steps: u8) -> Replica {
        let mut replica = Replica::default();
        replica.install(Epoch(epoch), Epoch(epoch - 1), &resume(&[]));
        (1..=steps).for_each(|_| replica.apply());
        replica
    }

    fn resume_after(started: u64, mut replicas: Vec<Replica>) -> (u64, Option<usize>) {
        let claims: Vec<_> = replicas.iter_mut().map(|r| r.claim(Epoch(started))).collect();
        let resume = resume(&claims);
        (resume.version, resume.donor.filter(|_| claims.iter().any(|claim| claim.lacks(&resume))))
    }

    #[test]
    fn laggards_and_newcomers_copy_the_highest() {
        let ranks = vec![Replica::default(), after(1, 4), after(1, 5), after(1, 5)];
        assert_eq!(resume_after(1, ranks), (5, Some(2)));
    }

    #[test]
    fn equal_survivors_copy_nothing() {
        assert_eq!(resume_after(1, vec![after(1, 4), after(1, 4)]), (4, None));
    }

    #[test]
    fn a_worker_from_before_the_last_started_epoch_never_donates() {
        assert_eq!(resume_after(2, vec![after(1, 9), after(2, 8)]), (8, Some(1)));
        assert_eq!(resume_after(2, vec![after(1, 8), after(2, 8)]), (8, Some(1)));
        assert_eq!(resume_after(2, vec![after(1, 9), Replica::default()]), (0, None));
    }

    #[test]
    fn a_copy_made_in_an_epoch_that_never_started_may_be_donated() {
        let mut newcomer = Replica::default();
        let from_donor = Resume { version: 7, donor: Some(0), begun: 0 };
        newcomer.install(Epoch(2), Epoch(1), &from_donor);
        assert_eq!(resume_after(1, vec![after(1, 6), newcomer]), (7, Some(1)));
    }
}
