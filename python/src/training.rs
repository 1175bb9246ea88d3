//! What `shoal.torch.Trainer` stands on.

use std::sync::Arc;

use parking_lot::Mutex;
use pyo3::prelude::*;
use shoal_collective::training::{self as rust, Model, Step, Turn};
use shoal_collective::{Bundle, Error};

use crate::bundle;
use crate::threads::call_back;
use crate::world::World;

/// A rank's index among those that share a call, and their number.
type Share = (usize, usize);

#[pyclass(frozen)]
pub struct Plan(rust::Plan);

#[pymethods]
impl Plan {
    #[new]
    fn new(
        rows: Option<u64>,
        batch: u64,
        seed: u64,
        shuffle: bool,
        epochs: Option<u64>,
        steps: Option<u64>,
    ) -> Self {
        Self(rust::Plan { rows, batch, seed, shuffle, epochs, steps })
    }

    fn total_steps(&self) -> u64 {
        self.0.total_steps()
    }

    fn batch_len(&self, done: u64) -> u64 {
        self.0.batch_len(done)
    }

    fn pieces(&self, done: u64, rank: u64, size: u64, most: u64) -> Vec<(u64, u64)> {
        self.0
            .pieces(done, rank, size, most)
            .into_iter()
            .map(|piece| (piece.start, piece.end))
            .collect()
    }

    fn rows_at(&self, first: u64, done: u64, start: u64, stop: u64) -> Vec<u64> {
        self.0.rows_at(first, done, start..stop).collect()
    }
}

/// An object with `save()` and `load(state)`.
struct Callbacks(Py<PyAny>);

impl Model for Callbacks {
    fn save(&self) -> Result<Bundle, Error> {
        call_back(|py| bundle::from_python(&self.0.bind(py).call_method0("save")?))
    }

    fn load(&self, state: Bundle) -> Result<(), Error> {
        call_back(|py| self.0.call_method1(py, "load", (bundle::to_python(state),)).map(drop))
    }
}

#[pyclass(frozen)]
pub struct Session {
    world: Py<World>,
    session: Mutex<rust::Session>,
}

impl Session {
    fn with<T: Send>(
        &self,
        py: Python<'_>,
        call: impl FnOnce(&mut rust::Session, &mut shoal_collective::World) -> Result<T, Error> + Send,
    ) -> PyResult<T> {
        self.world.get().with(py, |world| call(&mut self.session.lock(), world))
    }
}

#[pymethods]
impl Session {
    #[new]
    fn new(py: Python<'_>, world: Py<World>, model: Py<PyAny>) -> PyResult<Self> {
        let session =
            world.get().with(py, |world| rust::Session::new(world, Arc::new(Callbacks(model))))?;
        Ok(Self { world, session: session.into() })
    }

    fn steps(&self, py: Python<'_>) -> PyResult<u64> {
        self.with(py, |session, _| Ok(session.steps()))
    }

    fn next_step(&self, py: Python<'_>, plan: &Plan) -> PyResult<Option<(u64, u64, u64)>> {
        let step = self.with(py, |session, world| session.next_step(world, &plan.0))?;
        Ok(step.map(|Step { first, done, first_size }| (first, done, first_size)))
    }

    fn leave_loop(&self, py: Python<'_>) -> PyResult<()> {
        self.with(py, |session, _| {
            session.leave_loop();
            Ok(())
        })
    }

    fn commit(&self, py: Python<'_>, is_seen: bool) -> PyResult<bool> {
        self.with(py, |session, world| session.commit(world, is_seen))
    }

    fn abandon(&self, py: Python<'_>, is_seen: bool) -> PyResult<bool> {
        self.with(py, |session, world| session.abandon(world, is_seen))
    }

    /// This rank's share, or else the record of a call that it missed.
    fn begin_call(
        &self,
        py: Python<'_>,
        name: &str,
        needs_model: bool,
    ) -> PyResult<(Option<Share>, Vec<u8>)> {
        Ok(match self.with(py, |session, world| session.begin_call(world, name, needs_model))? {
            Turn::Share { index, count } => (Some((index, count)), Vec::new()),
            Turn::Missed(record) => (None, record.into()),
        })
    }

    fn end_call(&self, py: Python<'_>, share: &[u8]) -> PyResult<Option<Vec<Vec<u8>>>> {
        self.with(py, |session, world| session.end_call(world, share))
    }

    fn close_call(&self, py: Python<'_>, record: &[u8]) -> PyResult<()> {
        self.with(py, |session, _| {
            session.close_call(record);
            Ok(())
        })
    }

    fn finish(&self, py: Python<'_>) -> PyResult<()> {
        self.with(py, |session, world| session.finish(world))
    }
}
