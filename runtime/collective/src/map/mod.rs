//! A parallel map. One rank drives, and all run its jobs.
//!
//! ```
//! use shoal_collective::map::{Ragged, run_pool};
//!
//! let scaled = run_pool(&[("scale", |shared, _, data| Ok(data.iter().map(|x| x * shared[0]).collect()))], |pool, world| {
//!     let data: Ragged = [&[1.0, 2.0][..], &[3.0]].into_iter().collect();
//!     let mut map = pool.map_rect("scale", &data); // Each job's data travels once.
//!     pool.call(world, &mut map, &[10.0], &Ragged::blank(2))
//! })?;
//! assert_eq!(scaled.unwrap().row(1), [30.0]);
//! # Ok::<(), shoal_collective::Error>(())
//! ```
//!
//! Nothing is summed on the way, so results do not depend on the ranks. After a failure the call is
//! made again on those that are left.

mod balance;
mod functions;
#[doc(hidden)]
pub mod fuzzing;
mod ledger;
mod ragged;
mod wire;

use std::sync::Arc;

use parking_lot::Mutex;
use shoal_storage::Bytes;

pub use self::functions::{Function, run_pool};
pub use self::ledger::Map;
pub use self::ragged::Ragged;
pub use self::wire::{Answer, Share};
use crate::group::zeroed;
use crate::{Error, World};

// The first word of an order. Each rank's share's length follows.
const CALL: u64 = 0;
const CHECKPOINT: u64 = 1;
const FINISH: u64 = 2;

/// Runs jobs, and keeps the functions and data that it is sent.
pub trait Worker: Send {
    /// A job's failure belongs in the answer. An error ends this rank's part in the pool.
    fn run(&mut self, share: Share) -> Result<Answer, Error>;
}

pub struct Pool {
    worker: Box<dyn Worker>,
    /// Nothing until this epoch's is known.
    driver: Option<usize>,
    is_driving: bool,
    dropped: Arc<Mutex<Vec<u64>>>,
}

impl Pool {
    pub fn new(worker: Box<dyn Worker>) -> Self {
        Self { worker, driver: None, is_driving: false, dropped: Arc::default() }
    }

    /// Runs other ranks' jobs. True once this rank is to drive, and false if the job has finished.
    pub fn serve(&mut self, world: &mut World) -> Result<bool, Error> {
        self.is_driving = false;
        let served = self.persist(world, |pool, world, driver| {
            while driver != world.rank() {
                let mut order = vec![0; 1 + world.size()];
                world.broadcast(&mut order, driver)?;
                match order[0] {
                    CALL => pool.answer(world, driver, order[1 + world.rank()])?,
                    CHECKPOINT => checkpoint(world, Vec::new(), driver)?,
                    _ => return world.finish().map(|()| false),
                }
            }
            Ok(true)
        });
        self.is_driving = matches!(served, Ok(true));
        served
    }

    /// A job for each of `data`. The [`Worker`] gives those bytes and `function` their meaning.
    pub fn map(&self, function: Bytes, data: Vec<Bytes>) -> Map {
        Map::new(function, data, self.dropped.clone())
    }

    /// Runs every job of `map`, each with its row of `params`, and returns a row for each.
    pub fn call(
        &mut self,
        world: &mut World,
        map: &mut Map,
        shared: &[f64],
        params: &Ragged,
    ) -> Result<Ragged, Error> {
        self.call_with(world, map, &Bytes::new(), shared, params)
    }

    /// Like [`Self::call`], with a `context` for the [`Worker`].
    pub fn call_with(
        &mut self,
        world: &mut World,
        map: &mut Map,
        context: &Bytes,
        shared: &[f64],
        params: &Ragged,
    ) -> Result<Ragged, Error> {
        if params.rows().len() != map.jobs() {
            let text = format!(
                "the map has {} jobs, but there are parameters for {}",
                map.jobs(),
                params.rows().len()
            );
            return Err(Error::Invalid(text));
        }
        let mut outputs = None;
        self.persist(world, |pool, world, _| {
            if outputs.is_none() {
                let (workers, dropped) =
                    (world.workers(), std::mem::take(&mut *pool.dropped.lock()));
                let mut shares = map.shares(&workers, params);
                for share in &mut shares {
                    (share.dropped, share.context, share.shared) =
                        (dropped.clone(), context.clone(), shared.into());
                }
                let jobs: Vec<_> = shares.iter().map(|share| share.jobs.clone()).collect();
                outputs = Some(map.collect(&workers, &jobs, &pool.ask(world, shares)?));
                world.regroup_if_due()?;
            }
            Ok(())
        })?;
        outputs.expect("the call was made")
    }

    /// Keeps `state` on every rank, and in storage, for a driver that takes over. It counts as a step.
    pub fn checkpoint(&mut self, world: &mut World, state: &[u8]) -> Result<(), Error> {
        let next = world.version() + 1;
        self.persist(world, |_, world, driver| {
            if world.version() == next {
                return Ok(());
            }
            order(world, CHECKPOINT, &[]).and_then(|()| checkpoint(world, state.into(), driver))
        })
    }

    /// Lets the other ranks go, and ends the job.
    pub fn finish(&mut self, world: &mut World) -> Result<(), Error> {
        match self
            .persist(world, |_, world, _| order(world, FINISH, &[]).and_then(|()| world.finish()))
        {
            Err(Error::Dismissed) if world.has_finished() => Ok(()),
            finished => finished,
        }
    }

    /// Does `work`, given the driver's rank, and again after each change of membership. Only a
    /// driver that was out of touch, and has been replaced, gets [`Error::MembershipChanged`].
    fn persist<T>(
        &mut self,
        world: &mut World,
        mut work: impl FnMut(&mut Self, &mut World, usize) -> Result<T, Error>,
    ) -> Result<T, Error> {
        loop {
            world.between_steps = true;
            let driver = self.driver(world);
            if self.is_driving && driver.as_ref().is_ok_and(|&driver| driver != world.rank()) {
                return Err(Error::MembershipChanged("another worker drives the pool now".into()));
            }
            match driver.and_then(|driver| work(self, world, driver)) {
                Err(Error::MembershipChanged(_)) => {
                    (self.driver, world.between_steps) = (None, true);
                    world.recover()?.then_some(()).ok_or(Error::Dismissed)?;
                }
                done => return done,
            }
        }
    }

    /// The rank that is driving already, or else rank 0.
    fn driver(&mut self, world: &World) -> Result<usize, Error> {
        if let Some(driver) = self.driver {
            return Ok(driver);
        }
        let driving = world.allgather(&[u8::from(self.is_driving)])?;
        Ok(*self.driver.insert(driving.iter().position(|&flag| flag == 1).unwrap_or(0)))
    }

    fn ask(&mut self, world: &World, mut shares: Vec<Share>) -> Result<Vec<Answer>, Error> {
        let (rank, own) = (world.rank(), std::mem::take(&mut shares[world.rank()]));
        let mut sent: Vec<_> = shares.iter().map(Share::encode).collect();
        sent[rank].clear();
        let sent: Vec<_> = sent.iter().map(Vec::as_slice).collect();
        order(world, CALL, &sent)?;
        world.scatter(&sent, &mut [], rank)?;
        let mut own = Some(self.worker.run(own)?);
        let lengths = world.allgather(&[0u64])?;
        let mut answers = lengths.into_iter().map(zeroed).collect::<Result<Vec<Vec<u8>>, _>>()?;
        world.gather(
            &[],
            &mut answers.iter_mut().map(Vec::as_mut_slice).collect::<Vec<_>>(),
            rank,
        )?;
        let decode =
            |(from, bytes)| own.take_if(|_| from == rank).map_or_else(|| wire::decode(bytes), Ok);
        answers.into_iter().enumerate().map(decode).collect()
    }

    fn answer(&mut self, world: &mut World, driver: usize, len: u64) -> Result<(), Error> {
        let mut share = zeroed(len)?;
        world.scatter(&[], &mut share, driver)?;
        let answer = wire::encode(&self.worker.run(Share::decode(share)?)?);
        world.allgather(&[answer.len() as u64])?;
        world.gather(&answer, &mut [], driver)?;
        world.regroup_if_due()
    }
}

fn order(world: &World, kind: u64, shares: &[&[u8]]) -> Result<(), Error> {
    let mut order: Vec<_> =
        [kind].into_iter().chain(shares.iter().map(|it| it.len() as u64)).collect();
    order.resize(1 + world.size(), 0);
    world.broadcast(&mut order, world.rank())
}

fn checkpoint(world: &mut World, mut state: Vec<u8>, driver: usize) -> Result<(), Error> {
    world.broadcast_bytes(&mut state, driver)?;
    world.checkpoint(&state)
}
