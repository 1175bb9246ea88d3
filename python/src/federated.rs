//! A federated client.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use parking_lot::Mutex;
use pyo3::prelude::*;
use shoal_collective::{Bundle, Error};
use shoal_federated::{Credentials, Error as Failure, Metrics, Task, Weights};

use crate::bundle::{self, Outgoing};
use crate::threads::{ParentOnly, blocking};

/// Its kind, iteration, weights, buffers and config, whether it wants gradients, and whether the weights must be copied.
type Fields = (String, u64, Outgoing, BTreeSet<String>, BTreeMap<String, String>, bool, bool);

#[pyclass(frozen)]
pub struct Client(ParentOnly<Mutex<shoal_federated::Client>>);

#[pymethods]
impl Client {
    #[new]
    fn new(
        py: Python<'_>,
        path: Option<PathBuf>,
        initial: Option<Bound<'_, PyAny>>,
        buffers: BTreeSet<String>,
    ) -> PyResult<Self> {
        let initial = weights(initial)?.map(|weights| Weights { buffers, ..weights });
        let open = || {
            shoal_federated::Client::new(
                path.as_deref().map_or_else(Credentials::from_env, Credentials::read)?,
                initial,
            )
        };
        blocking(py, || open().map_err(error)).map(|client| Self(ParentOnly::new(client.into())))
    }

    fn next_task(&self, py: Python<'_>) -> PyResult<Option<Fields>> {
        let fields = |Task { kind, iteration, weights, config, wants_gradients, is_shared }| {
            let arrays =
                bundle::to_python(Bundle { tensors: weights.tensors, ..Bundle::default() });
            (
                format!("{kind:?}").to_lowercase(),
                iteration,
                arrays,
                weights.buffers,
                config,
                wants_gradients,
                is_shared,
            )
        };
        Ok(self.with(py, shoal_federated::Client::next_task)?.map(fields))
    }

    fn answer(
        &self,
        py: Python<'_>,
        own: Option<Bound<'_, PyAny>>,
        samples: u64,
        metrics: Metrics,
    ) -> PyResult<bool> {
        let own = weights(own)?;
        self.with(py, |client| match &own {
            Some(own) => client.submit(own, samples, &metrics),
            None => client.report(samples, &metrics),
        })
    }

    fn close(&self, py: Python<'_>) {
        // A forked child has no say for its parent.
        self.0.get().into_iter().for_each(|client| py.detach(|| client.lock().close()));
    }
}

impl Client {
    fn with<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&mut shoal_federated::Client) -> Result<T, Failure> + Send,
    ) -> PyResult<T> {
        let client = self.0.get()?;
        blocking(py, || work(&mut client.lock()).map_err(error))
    }
}

fn weights(form: Option<Bound<'_, PyAny>>) -> PyResult<Option<Weights>> {
    form.map(|form| {
        Ok(Weights { tensors: bundle::from_python(&form)?.tensors, ..Weights::default() })
    })
    .transpose()
}

fn error(failure: Failure) -> Error {
    match failure {
        Failure::Invalid(why) => Error::Invalid(why),
        Failure::Cancelled => Error::Cancelled,
        Failure::System(what) => Error::System(what),
        failure => Error::System(format!("go on: {failure}")),
    }
}
