//! The two ways into a group: joining a job, and meeting through a store.

use std::time::Duration;

use parking_lot::Mutex;
use pyo3::prelude::*;
use shoal_collective::{self as rust, Error};

use crate::group::Group;
use crate::threads::{ParentOnly, blocking};

#[pyclass(frozen)]
pub struct World(ParentOnly<Mutex<rust::World>>);

impl World {
    fn with<T: Send>(
        &self,
        py: Python<'_>,
        call: impl FnOnce(&mut rust::World) -> Result<T, Error> + Send,
    ) -> PyResult<T> {
        let world = self.0.get()?;
        blocking(py, || call(&mut world.lock()))
    }
}

#[pymethods]
impl World {
    #[staticmethod]
    fn join(py: Python<'_>) -> PyResult<Option<Self>> {
        Ok(blocking(py, rust::World::init)?.map(|world| Self(ParentOnly::new(Mutex::new(world)))))
    }

    fn group(&self, py: Python<'_>) -> PyResult<Group> {
        self.with(py, |world| Ok(rust::Group::clone(world).into()))
    }

    fn load_checkpoint(&self, py: Python<'_>) -> PyResult<(u64, Option<Vec<u8>>)> {
        self.with(py, |world| {
            let (version, state) = world.load_checkpoint();
            Ok((version, state.map(Vec::from)))
        })
    }

    fn checkpoint(&self, py: Python<'_>, state: &[u8]) -> PyResult<()> {
        self.with(py, |world| world.checkpoint(state))
    }

    fn report(&self, py: Python<'_>, name: &str, value: f64) -> PyResult<()> {
        self.with(py, |world| world.report(name, value))
    }

    fn recover(&self, py: Python<'_>) -> PyResult<bool> {
        self.with(py, rust::World::recover)
    }

    fn finish(&self, py: Python<'_>) -> PyResult<()> {
        self.with(py, rust::World::finish)
    }

    fn has_finished(&self, py: Python<'_>) -> PyResult<bool> {
        self.with(py, |world| Ok(world.has_finished()))
    }
}

#[pyclass(frozen)]
pub struct Invitation(ParentOnly<rust::Invitation>);

#[pymethods]
impl Invitation {
    #[staticmethod]
    fn draw_secret() -> String {
        rust::Invitation::draw_secret()
    }

    #[new]
    fn new(py: Python<'_>, secret: &str) -> PyResult<Self> {
        blocking(py, || rust::Invitation::new(secret)).map(ParentOnly::new).map(Self)
    }

    fn card(&self) -> PyResult<Vec<u8>> {
        Ok(self.0.get()?.card())
    }

    fn accept(
        &self,
        py: Python<'_>,
        cards: Vec<Vec<u8>>,
        timeout: Option<Duration>,
    ) -> PyResult<Group> {
        let invitation = self.0.get()?;
        blocking(py, || invitation.accept(&cards, timeout)).map(Into::into)
    }
}
