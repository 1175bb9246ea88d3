//! What has happened, and the promises about it.

use std::collections::{BTreeMap, HashMap};

use shoal_core::{Epoch, WorkerId};

/// A version and its state, which is a hash of every step and of the epoch that made it.
pub type Model = (u64, u64);

#[derive(Default)]
pub struct History {
    /// The states that some worker has seen become final.
    finals: BTreeMap<u64, u64>,
    /// What each worker took as each epoch's opening state.
    openings: HashMap<(Epoch, WorkerId), Model>,
    /// Epochs before this one belong to a past that the job has given up.
    since: Epoch,
    pub stored: Model,
    pub rollbacks: u64,
}

impl History {
    pub fn made_final(&mut self, epoch: Epoch, (version, state): Model) {
        if epoch >= self.since {
            let known = *self.finals.entry(version).or_insert(state);
            assert_eq!(known, state, "step {version} became final twice, with different results");
        }
    }

    pub fn opened(&mut self, epoch: Epoch, worker: WorkerId, model: Model) {
        self.openings.insert((epoch, worker), model);
    }

    /// `holder_lives` says that an unexpelled member of the last started epoch has lived until now,
    /// and `had_holder` that one is among these `members`.
    pub fn started(
        &mut self,
        epoch: Epoch,
        members: &[WorkerId],
        holder_lives: bool,
        had_holder: bool,
    ) {
        let openings: Vec<_> = members.iter().map(|&id| self.openings[&(epoch, id)]).collect();
        let model = openings[0];
        assert!(openings.iter().all(|&other| other == model), "epoch {epoch} starts divided");
        let last_final = self.finals.keys().next_back().copied().unwrap_or(0);
        if had_holder {
            assert!(model.0 >= last_final, "epoch {epoch} lost final step {last_final}");
        } else if model.0 < last_final || self.finals.get(&model.0).is_some_and(|&it| it != model.1)
        {
            assert!(!holder_lives, "epoch {epoch} went back although a holder lives");
            self.rollbacks += 1;
        }
        if !had_holder {
            (self.finals, self.since) = (BTreeMap::new(), epoch);
        }
        self.made_final(epoch, model);
    }
}
