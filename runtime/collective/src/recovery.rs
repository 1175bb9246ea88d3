//! Which state a new epoch begins from. There is no I/O here.
//!
//! Every rank shows a [`Claim`], and all draw the same [`Resume`] from the claims.

use bytemuck::{Pod, Zeroable};
use shoal_core::{Epoch, Synced};

/// A worker's copy of the job's state.
#[derive(Default)]
pub struct Replica {
    /// The number of steps applied.
    version: u64,
    state: Vec<u8>,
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
    bytes: u64,
    begun: u64,
}

#[derive(Debug, PartialEq)]
pub struct Resume {
    pub version: u64,
    /// The rank to copy from and its state's length, unless all ranks have that state already.
    pub copy: Option<(usize, u64)>,
    begun: u64,
}

impl Replica {
    pub fn version(&self) -> u64 {
        self.version
    }

    pub fn state(&self) -> Option<&[u8]> {
        (self.version > 0).then_some(&self.state)
    }

    pub fn state_mut(&mut self) -> &mut [u8] {
        &mut self.state
    }

    /// Applies a step. The caller has completed that step's last collective.
    pub fn apply(&mut self, state: &[u8]) {
        self.version += 1;
        state.clone_into(&mut self.state);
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
        Claim {
            current: u64::from(self.lineage == started),
            version: self.version,
            bytes: self.state.len() as u64,
            begun: self.begun,
        }
    }

    /// Takes the opening state of `epoch`. `copied` is the donor's, if it came from another rank.
    pub fn install(
        &mut self,
        epoch: Epoch,
        started: Epoch,
        resume: &Resume,
        copied: Option<Vec<u8>>,
    ) -> Synced {
        if let Some(state) = copied {
            self.state = state;
        }
        (self.version, self.lineage, self.synced) = (resume.version, started, epoch);
        Synced { epoch, step: resume.version, begun: resume.begun }
    }

    /// The epoch has started, so what was lost before it has been counted.
    pub fn started(&mut self) {
        self.begun = 0;
    }
}

/// The highest version among those who may donate wins. With no donor, the job starts again.
pub fn resume(claims: &[Claim]) -> Resume {
    let donors = claims.iter().enumerate().rev().filter(|(_, claim)| claim.current == 1);
    let best = donors.max_by_key(|(_, claim)| claim.version);
    let version = best.map_or(0, |(_, claim)| claim.version);
    let all_have_it = claims.iter().all(|claim| claim.current == 1 && claim.version == version);
    Resume {
        version,
        copy: best.filter(|_| version > 0 && !all_have_it).map(|(rank, claim)| (rank, claim.bytes)),
        begun: claims.iter().map(|claim| claim.begun).max().unwrap_or(0),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A worker that opened `epoch` from nothing and then applied `steps` steps.
    fn after(epoch: u64, steps: u8) -> Replica {
        let mut replica = Replica::default();
        replica.install(Epoch(epoch), Epoch(epoch - 1), &resume(&[]), None);
        (1..=steps).for_each(|step| replica.apply(&[step]));
        replica
    }

    fn resume_after(started: u64, mut replicas: Vec<Replica>) -> (u64, Option<usize>) {
        let claims: Vec<_> = replicas.iter_mut().map(|r| r.claim(Epoch(started))).collect();
        let Resume { version, copy, .. } = resume(&claims);
        (version, copy.map(|(rank, _)| rank))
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
        let from_donor = Resume { version: 7, copy: Some((0, 1)), begun: 0 };
        newcomer.install(Epoch(2), Epoch(1), &from_donor, Some(vec![7]));
        assert_eq!(resume_after(1, vec![after(1, 6), newcomer]), (7, Some(1)));
    }
}
