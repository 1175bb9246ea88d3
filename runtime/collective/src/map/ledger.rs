//! The driver's account of one map: who runs each job, and who has its data. There is no I/O here.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use shoal_core::WorkerId;
use shoal_storage::Bytes;

use super::wire::senseless;
use super::{Answer, Ragged, Share, balance};
use crate::Error;

/// After the first few, calls between looks at the balance.
const BALANCE_EVERY: u64 = 16;

/// A function and its jobs' data. Dropping it frees the workers' copies, at the next call.
pub struct Map {
    id: u64,
    function: Bytes,
    data: Vec<Bytes>,
    /// A running mean of each job's time.
    seconds: Vec<f64>,
    runners: Vec<Option<WorkerId>>,
    /// For each worker that has the function, the jobs whose data it has.
    cached: HashMap<WorkerId, Vec<bool>>,
    calls: u64,
    dropped: Arc<Mutex<Vec<u64>>>,
}

impl Map {
    pub(super) fn new(function: Bytes, data: Vec<Bytes>, dropped: Arc<Mutex<Vec<u64>>>) -> Self {
        Self {
            id: shoal_transport::random_u64(),
            // Until jobs have been timed, their data's size is the best guess.
            seconds: data.iter().map(|data| 1e-9 * (data.len() + 1000) as f64).collect(),
            runners: vec![None; data.len()],
            cached: HashMap::new(),
            calls: 0,
            function,
            data,
            dropped,
        }
    }

    pub fn jobs(&self) -> usize {
        self.data.len()
    }

    /// Each worker's share of a call, lacking what all have in common.
    pub(super) fn shares(&mut self, workers: &[WorkerId], params: &Ragged) -> Vec<Share> {
        let ranks: HashMap<_, _> = workers.iter().copied().zip(0..).collect();
        let is_new_group = self.cached.len() != workers.len()
            || !workers.iter().all(|id| self.cached.contains_key(id));
        if is_new_group || self.calls <= 2 || self.calls.is_multiple_of(BALANCE_EVERY) {
            self.cached.retain(|id, _| ranks.contains_key(id));
            let current: Vec<_> =
                self.runners.iter().map(|id| ranks.get(id.as_ref()?).copied()).collect();
            if let Some(next) = balance::assign(&self.seconds, &current, workers.len()) {
                self.runners = next.into_iter().map(|rank| Some(workers[rank])).collect();
            }
        }
        let share = |id: &WorkerId| {
            let cached = self.cached.get(id);
            let function = if cached.is_some() { Bytes::new() } else { self.function.clone() };
            (Share { map: self.id, function, ..Share::default() }, cached)
        };
        let (mut shares, mut rank): (Vec<_>, _) = (workers.iter().map(share).collect(), 0);
        for (job, runner) in self.runners.iter().flatten().enumerate() {
            if workers[rank] != *runner {
                rank = ranks[runner];
            }
            let (share, cached) = &mut shares[rank];
            share.jobs.push(job as u64);
            share.params.push(params.row(job));
            if !cached.is_some_and(|cached| cached[job]) {
                share.data.push((job as u64, self.data[job].clone()));
            }
        }
        shares.into_iter().map(|(share, _)| share).collect()
    }

    /// The outputs in job order, or the failure of the first job that failed. `jobs` has each
    /// worker's, and every worker has taken in its share.
    pub(super) fn collect(
        &mut self,
        workers: &[WorkerId],
        jobs: &[Vec<u64>],
        answers: &[Answer],
    ) -> Result<Ragged, Error> {
        for (id, jobs) in workers.iter().zip(jobs) {
            let cached = self.cached.entry(*id).or_insert_with(|| vec![false; self.data.len()]);
            jobs.iter().for_each(|&job| cached[job as usize] = true);
        }
        if let Some((job, message)) =
            answers.iter().filter_map(|answer| answer.as_ref().err()).min()
        {
            return Err(Error::Job { index: *job as usize, message: message.clone() });
        }
        let (mut rows, weight) =
            (vec![&[][..]; self.jobs()], if self.calls < 2 { 1.0 } else { 0.25 });
        for (jobs, (outputs, seconds)) in jobs.iter().zip(answers.iter().flatten()) {
            if outputs.rows().len() != jobs.len() {
                return Err(senseless());
            }
            for ((&job, output), seconds) in jobs.iter().zip(outputs.rows()).zip(seconds) {
                rows[job as usize] = output;
                let mean = &mut self.seconds[job as usize];
                *mean += weight * (seconds.max(1e-9) - *mean);
            }
        }
        self.calls += 1;
        Ok(rows.into_iter().collect())
    }
}

impl Drop for Map {
    fn drop(&mut self) {
        self.dropped.lock().push(self.id);
    }
}
