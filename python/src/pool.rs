//! The parallel map. Python runs a rank's whole share of a call at a time.

use parking_lot::Mutex;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use shoal_collective::map::{self as rust, Answer, Ragged, Share, Worker};
use shoal_collective::{Bytes, Error};

use crate::array::Array;
use crate::buffer::Buffer;
use crate::threads::call_back;
use crate::world::World;

type Any<'py> = Bound<'py, PyAny>;

/// An object with `keep(…)` and `run(…)`.
struct Callbacks(Py<PyAny>);

impl Worker for Callbacks {
    fn run(&mut self, share: Share) -> Result<Answer, Error> {
        call_back(|py| {
            let data: Vec<_> =
                share.data.iter().map(|(job, data)| (job, PyBytes::new(py, data))).collect();
            self.0.call_method1(
                py,
                "keep",
                (share.map, &share.dropped, &share.function[..], data),
            )?;
            let call = (
                share.map,
                &share.context[..],
                Buffer::copy_of(&share.shared),
                &share.jobs,
                outgoing(&share.params),
            );
            let answer = self.0.bind(py).call_method1("run", call)?;
            if let Ok(failure) = answer.extract() {
                return Ok(Err(failure));
            }
            let (values, ends, seconds): (Any<'_>, Any<'_>, Any<'_>) = answer.extract()?;
            Ok(Ok((incoming(&values, &ends)?, Array::expect::<f64>(&seconds)?.to_vec())))
        })
    }
}

fn outgoing(ragged: &Ragged) -> (Buffer, Buffer) {
    (Buffer::copy_of(ragged.values()), Buffer::copy_of(ragged.ends()))
}

fn incoming(values: &Any<'_>, ends: &Any<'_>) -> PyResult<Ragged> {
    let ends = Array::expect::<i64>(ends)?.iter().map(|&end| end as u64).collect();
    Ragged::new(Array::expect(values)?.to_vec(), ends)
        .ok_or_else(|| PyValueError::new_err("the rows do not fit"))
}

#[pyclass(frozen)]
pub struct Map(Mutex<rust::Map>);

#[pyclass(frozen)]
pub struct Pool {
    world: Py<World>,
    pool: Mutex<rust::Pool>,
}

#[pymethods]
impl Pool {
    #[new]
    fn new(world: Py<World>, worker: Py<PyAny>) -> Self {
        Self { world, pool: rust::Pool::new(Box::new(Callbacks(worker))).into() }
    }

    fn serve(&self, py: Python<'_>) -> PyResult<bool> {
        self.world.get().with(py, |world| self.pool.lock().serve(world))
    }

    fn map(&self, py: Python<'_>, function: Vec<u8>, data: Vec<Vec<u8>>) -> Map {
        py.detach(|| {
            Map(self
                .pool
                .lock()
                .map(function.into(), data.into_iter().map(Into::into).collect())
                .into())
        })
    }

    fn call(
        &self,
        py: Python<'_>,
        map: &Map,
        context: &[u8],
        shared: &Any<'_>,
        params: (Any<'_>, Any<'_>),
    ) -> PyResult<(Buffer, Buffer)> {
        let (context, shared, params) = (
            Bytes::copy_from_slice(context),
            Array::expect(shared)?,
            incoming(&params.0, &params.1)?,
        );
        let call = |world: &mut _| {
            self.pool.lock().call_with(world, &mut map.0.lock(), &context, &shared, &params)
        };
        self.world.get().with(py, call).map(|outputs| outgoing(&outputs))
    }

    fn checkpoint(&self, py: Python<'_>, state: &[u8]) -> PyResult<()> {
        self.world.get().with(py, |world| self.pool.lock().checkpoint(world, state))
    }

    fn finish(&self, py: Python<'_>) -> PyResult<()> {
        self.world.get().with(py, |world| self.pool.lock().finish(world))
    }
}
