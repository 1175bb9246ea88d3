//! The parallel map.

use std::time::Instant;

use parking_lot::Mutex;
use pyo3::exceptions::{PyException, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyFloat};
use shoal_collective::map::{self as rust, Answer, Ragged, Share, Worker};
use shoal_collective::{Bytes, Error};

use crate::array::Array;
use crate::buffer::Buffer;
use crate::threads::call_back;
use crate::world::World;

type Any<'py> = Bound<'py, PyAny>;

/// The `Worker` of `shoal._jobs`.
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
            let mut job = 0;
            match run_jobs(self.0.bind(py), &share, &mut job) {
                Err(error) if error.is_instance_of::<PyException>(py) => {
                    Ok(Err((job, self.0.bind(py).call_method1("describe", (error,))?.extract()?)))
                }
                done => done.map(Ok),
            }
        })
    }
}

/// Leaves `job` at the one that failed.
fn run_jobs(worker: &Any<'_>, share: &Share, job: &mut u64) -> PyResult<(Ragged, Vec<f64>)> {
    let call =
        (share.map, &share.context[..], Buffer::copy_of(&share.shared), outgoing(&share.params));
    let (f, shared, params, data): (Any<'_>, Any<'_>, Any<'_>, Any<'_>) =
        worker.call_method1("prepare", call)?.extract()?;
    let py = worker.py();
    let plain = py.import("numpy")?.call_method1("zeros", (0,))?;
    let plain = (plain.get_type(), plain.getattr("dtype")?);
    let (mut outputs, mut seconds, mut last) = (Ragged::default(), Vec::new(), Instant::now());
    for (&next, own) in share.jobs.iter().zip(params.try_iter()?) {
        *job = next;
        let output = f.call1((&shared, own?, data.get_item(next)?))?;
        if let Ok(number) = output.cast::<PyFloat>() {
            outputs.push(&[number.value()]);
        } else if output.get_type().is(&plain.0)
            && output.getattr(intern!(py, "dtype"))?.is(&plain.1)
        {
            // For a new array, NumPy takes longer to describe its buffer than to copy a few numbers.
            let bytes = output.call_method0(intern!(py, "tobytes"))?.cast_into::<PyBytes>()?;
            outputs.push(bytemuck::cast_slice(bytes.as_bytes()));
        } else {
            outputs.push(&Array::expect(&worker.call_method1("convert", (output,))?)?);
        }
        let now = Instant::now();
        seconds.push((now - std::mem::replace(&mut last, now)).as_secs_f64());
    }
    Ok((outputs, seconds))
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
