//! The two ways into a group: joining a job, and meeting through a store.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use pyo3::prelude::*;
use shoal_collective::{self as rust, Error};

use crate::bundle::{self, Outgoing};
use crate::group::Group;
use crate::tables::Tables;
use crate::threads::{ParentOnly, blocking, call_back};

#[pyclass(frozen)]
pub struct World(ParentOnly<Mutex<rust::World>>);

impl World {
    pub fn with<T: Send>(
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
    fn join(py: Python<'_>) -> PyResult<Option<(Self, Tables)>> {
        let joined = blocking(py, shoal_embedding::init)?;
        Ok(joined.map(|(world, tables)| (Self(ParentOnly::new(Mutex::new(world))), tables.into())))
    }

    fn group(&self, py: Python<'_>) -> PyResult<Group> {
        self.with(py, |world| Ok(rust::Group::clone(world).into()))
    }

    /// The version, the state unless the program's own is current, and this rank's own state.
    fn load_checkpoint(
        &self,
        py: Python<'_>,
    ) -> PyResult<(u64, Option<Outgoing>, Option<Outgoing>)> {
        let (version, states) = self.with(py, |world| {
            Ok((world.version(), [world.state().cloned(), world.load_local().cloned()]))
        })?;
        let [state, local] = states.map(|state| state.as_ref().map(bundle::parse).transpose());
        Ok((version, state?, local?))
    }

    fn version(&self, py: Python<'_>) -> PyResult<u64> {
        self.with(py, |world| Ok(world.version()))
    }

    fn take_orphans(&self, py: Python<'_>) -> PyResult<Vec<(usize, Outgoing)>> {
        let orphans = self.with(py, |world| Ok(world.take_orphans()))?;
        orphans.iter().map(|(rank, state)| Ok((*rank, bundle::parse(state)?))).collect()
    }

    fn checkpoint(
        &self,
        py: Python<'_>,
        state: &Bound<'_, PyAny>,
        local: Option<&[u8]>,
    ) -> PyResult<()> {
        let parts = bundle::parts(state)?;
        let parts: Vec<_> = parts.iter().map(|part| &part[..]).collect();
        self.with(py, |world| world.checkpoint_parts(&parts, local))
    }

    fn checkpoint_lazy(&self, py: Python<'_>, save: Py<PyAny>) -> PyResult<()> {
        let state = Arc::new(move || call_back(|py| bundle::parts(&save.bind(py).call0()?)));
        self.with(py, |world| world.checkpoint_lazy(state))
    }

    fn is_supervised(&self, py: Python<'_>) -> PyResult<bool> {
        self.with(py, |world| Ok(world.is_supervised()))
    }

    /// Does nothing while another thread is in one of the world's calls.
    fn leave(&self) -> PyResult<()> {
        self.0.get()?.try_lock().iter_mut().for_each(|world| world.leave());
        Ok(())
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
