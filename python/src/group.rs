//! Groups. With `start`, a call returns a [`Pending`] at once instead of waiting.

use std::time::Duration;

use parking_lot::Mutex;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use shoal_collective::cuda::Lane;
use shoal_collective::{self as rust, Error, Pattern, with_dtype};

use crate::array::{Arguments, Array};
use crate::buffer::Buffer;
use crate::threads::{ParentOnly, blocking};
use crate::{device, exception};

type Any<'py> = Bound<'py, PyAny>;
type Started = PyResult<Option<Pending>>;

#[pyclass(frozen)]
pub struct Group(ParentOnly<rust::Group>);

impl From<rust::Group> for Group {
    fn from(group: rust::Group) -> Self {
        Self(ParentOnly::new(group))
    }
}

fn input(array: &Any<'_>) -> PyResult<Vec<Array>> {
    Ok(vec![Array::readable(array)?])
}

fn output(array: &Any<'_>) -> PyResult<Vec<Array>> {
    Ok(vec![Array::writable(array)?])
}

impl Group {
    fn inputs(&self, parts: &Any<'_>) -> PyResult<Vec<Array>> {
        Array::parts(parts, self.size()?, false)
    }

    fn outputs(&self, parts: &Any<'_>) -> PyResult<Vec<Array>> {
        Array::parts(parts, self.size()?, true)
    }

    #[inline]
    fn run(
        &self,
        py: Python<'_>,
        start: bool,
        call: impl FnOnce(&rust::Group) -> Result<(), Error> + Send + 'static,
    ) -> Started {
        let group = self.0.get()?;
        match start {
            true => Ok(Some(Pending::new(group.start(call), |()| Ok(None)))),
            false => blocking(py, || call(group)).map(|()| None),
        }
    }

    fn perform(
        &self,
        py: Python<'_>,
        pattern: Pattern,
        arguments: Arguments,
        start: bool,
    ) -> Started {
        let Some(place) = arguments.place else {
            return self.run(py, start, move |group| {
                with_dtype!(arguments.dtype, T => arguments.apply::<T, _>(|inputs, outputs| group.perform(pattern, inputs, outputs)))
            });
        };
        let ready = place.stream().mark().map_err(device::error)?;
        self.run(py, start, move |group| {
            let [inputs, outputs] = [&arguments.inputs, &arguments.outputs]
                .map(|arrays| Vec::from_iter(arrays.iter().map(Array::span)));
            group.perform_on_device(pattern, arguments.dtype, (&inputs, &outputs), &ready)
        })
    }

    fn in_place(&self, py: Python<'_>, pattern: Pattern, array: Array, start: bool) -> Started {
        if array.place.is_some() {
            return self.perform(py, pattern, Arguments::new(Vec::new(), vec![array])?, start);
        }
        self.run(py, start, move |group| with_dtype!(array.dtype, T => group.perform(pattern, &[], &mut [&mut array.typed::<T>()])))
    }
}

/// Messages go by way of the host, on a lane that has waited for `ready`.
fn with_lane<T>(
    ready: &rust::cuda::Event,
    work: impl FnOnce(&mut Lane) -> Result<T, rust::cuda::Error>,
) -> Result<T, Error> {
    static LANE: Mutex<Option<Lane>> = Mutex::new(None);
    let mut kept = LANE.lock();
    let lane = kept.take().filter(|lane| lane.device() == ready.device());
    let lane = kept.insert(lane.map_or_else(|| Lane::new(ready.device()), Ok)?);
    let result = lane.follow(ready).and_then(|()| work(lane))?;
    lane.synchronize().map(|()| result).map_err(Into::into)
}

#[pymethods]
impl Group {
    fn rank(&self) -> PyResult<usize> {
        Ok(self.0.get()?.rank())
    }

    fn size(&self) -> PyResult<usize> {
        Ok(self.0.get()?.size())
    }

    fn local_rank(&self) -> PyResult<usize> {
        Ok(self.0.get()?.local_rank())
    }

    /// Whether a thread of its own would make a call end sooner, when each rank keeps `threads` busy.
    fn can_overlap(&self, threads: usize) -> PyResult<bool> {
        let (group, cores) =
            (self.0.get()?, std::thread::available_parallelism().map_or(1, usize::from));
        Ok(group.local_size() < group.size()
            || (2..cores.div_ceil(threads.max(1))).contains(&group.size()))
    }

    fn host(&self, rank: usize) -> PyResult<Option<String>> {
        Ok(self.0.get()?.host(rank))
    }

    fn world_rank(&self, rank: usize) -> PyResult<Option<usize>> {
        Ok(self.0.get()?.world_rank(rank))
    }

    fn set_timeout(&self, timeout: Option<Duration>) -> PyResult<Option<Duration>> {
        Ok(self.0.get()?.set_timeout(timeout))
    }

    fn empty(&self, bytes: usize) -> PyResult<Buffer> {
        self.0.get()?.empty(bytes).map(Into::into).map_err(exception)
    }

    /// Raises what any call would, if the group has failed.
    fn check(&self, py: Python<'_>) -> PyResult<()> {
        let group = self.0.get()?;
        blocking(py, || group.ready())
    }

    /// Shows the agent that the program has not hung.
    fn note_progress(&self) {
        rust::note_activity();
    }

    fn allreduce(&self, py: Python<'_>, array: &Any<'_>, op: &str, start: bool) -> Started {
        let array = Array::writable(array)?;
        self.in_place(py, Pattern::Allreduce(array.op(op)?), array, start)
    }

    fn allreduce_weighted(
        &self,
        py: Python<'_>,
        array: &Any<'_>,
        factor: f64,
        start: bool,
    ) -> Started {
        let array = Array::writable(array)?;
        device::check_together([None, array.place])?;
        self.run(py, start, move |group| with_dtype!(array.dtype, T => group.allreduce_weighted(&mut array.typed::<T>(), factor)))
    }

    fn reduce(
        &self,
        py: Python<'_>,
        array: &Any<'_>,
        op: &str,
        root: usize,
        start: bool,
    ) -> Started {
        let array = Array::writable(array)?;
        self.in_place(py, Pattern::Reduce(array.op(op)?, root), array, start)
    }

    fn broadcast(&self, py: Python<'_>, array: &Any<'_>, root: usize, start: bool) -> Started {
        let array = match Array::writable(array) {
            Err(_) if root == self.rank()? => Array::readable(array)?.copied(),
            array => array?,
        };
        self.in_place(py, Pattern::Broadcast(root), array, start)
    }

    fn allgather(&self, py: Python<'_>, own: Any<'_>, all: Any<'_>, start: bool) -> Started {
        let Arguments { mut inputs, mut outputs, dtype, place } =
            Arguments::new(input(&own)?, output(&all)?)?;
        let size = self.size()?;
        if inputs[0].bytes() * size != outputs[0].bytes() {
            return Err(PyValueError::new_err(format!(
                "the output must be {size} times as large as the input"
            )));
        }
        if place.is_some() {
            return self.allgather_into(py, own, all, start);
        }
        let (own, all) = (inputs.remove(0), outputs.remove(0));
        self.run(py, start, move |group| {
            own.copy_into(&all, group.rank() * own.bytes());
            with_dtype!(dtype, T => group.allgather_in_place(&mut all.typed::<T>()))
        })
    }

    fn allgather_into(&self, py: Python<'_>, own: Any<'_>, parts: Any<'_>, start: bool) -> Started {
        self.perform(
            py,
            Pattern::Allgather,
            Arguments::new(input(&own)?, self.outputs(&parts)?)?,
            start,
        )
    }

    fn gather(
        &self,
        py: Python<'_>,
        own: Any<'_>,
        parts: Any<'_>,
        root: usize,
        start: bool,
    ) -> Started {
        self.perform(
            py,
            Pattern::Gather(root),
            Arguments::new(input(&own)?, self.outputs(&parts)?)?,
            start,
        )
    }

    fn scatter(
        &self,
        py: Python<'_>,
        parts: Any<'_>,
        own: Any<'_>,
        root: usize,
        start: bool,
    ) -> Started {
        self.perform(
            py,
            Pattern::Scatter(root),
            Arguments::new(self.inputs(&parts)?, output(&own)?)?,
            start,
        )
    }

    fn reduce_scatter(
        &self,
        py: Python<'_>,
        parts: Any<'_>,
        own: Any<'_>,
        op: &str,
        start: bool,
    ) -> Started {
        let arguments = Arguments::new(self.inputs(&parts)?, output(&own)?)?;
        self.perform(py, Pattern::ReduceScatter(arguments.outputs[0].op(op)?), arguments, start)
    }

    fn all_to_all(&self, py: Python<'_>, send: Any<'_>, receive: Any<'_>, start: bool) -> Started {
        self.perform(
            py,
            Pattern::AllToAll,
            Arguments::new(self.inputs(&send)?, self.outputs(&receive)?)?,
            start,
        )
    }

    fn barrier(&self, py: Python<'_>, start: bool) -> Started {
        self.run(py, start, rust::Group::barrier)
    }

    fn broadcast_bytes(&self, py: Python<'_>, bytes: &[u8], root: usize) -> PyResult<Vec<u8>> {
        let (group, mut bytes) = (self.0.get()?, bytes.to_vec());
        blocking(py, || group.broadcast_bytes(&mut bytes, root)).map(|()| bytes)
    }

    fn allgather_bytes(&self, py: Python<'_>, bytes: &[u8]) -> PyResult<Vec<Vec<u8>>> {
        let group = self.0.get()?;
        blocking(py, || group.allgather_uneven(bytes))
    }

    fn send(&self, py: Python<'_>, array: &Any<'_>, to: usize, tag: i64) -> PyResult<Pending> {
        let (group, array) = (self.0.get()?, Array::readable(array)?);
        with_dtype!(array.dtype, T => match array.place {
            None => Pending::message(group.start_send(array.typed::<T>(), to, tag as u64), |_| Ok(())),
            Some(place) => {
                let copy = blocking(py, || with_lane(&place.stream().mark()?, |lane| lane.to_vec::<T>(array.span())))?;
                Pending::message(group.start_send(copy, to, tag as u64), |_| Ok(()))
            }
        })
    }

    fn recv(&self, array: &Any<'_>, from: Option<usize>, tag: i64) -> PyResult<Pending> {
        let (group, array) = (self.0.get()?, Array::writable(array)?);
        with_dtype!(array.dtype, T => match array.place {
            None => Pending::message(group.start_recv(array.typed::<T>(), from, tag as u64), |_| Ok(())),
            Some(place) => {
                let (ready, room) = (place.stream().mark().map_err(device::error)?, bytemuck::zeroed_vec::<T>(array.bytes() / size_of::<T>()));
                let upload = move |copy: Vec<T>| with_lane(&ready, |lane| lane.upload(&copy, array.span()));
                Pending::message(group.start_recv(room, from, tag as u64), upload)
            }
        })
    }

    fn create_group(
        &self,
        py: Python<'_>,
        name: &str,
        ranks: Vec<usize>,
    ) -> PyResult<Option<Self>> {
        let group = self.0.get()?;
        Ok(blocking(py, || group.create_group(name, &ranks))?.map(Into::into))
    }

    fn group(&self, name: &str) -> PyResult<Option<Self>> {
        Ok(self.0.get()?.group(name).map(Into::into))
    }

    fn destroy(&self, py: Python<'_>) -> PyResult<()> {
        let Ok(group) = self.0.get() else { return Ok(()) };
        blocking(py, || {
            group.destroy();
            Ok(())
        })
    }

    fn abort(&self) -> PyResult<()> {
        self.0.get().map(rust::Group::abort)
    }
}

type Outcome = Result<Option<usize>, Error>;
type Settle = Box<dyn Fn(Option<Duration>) -> Option<Outcome> + Send + Sync>;

#[pyclass(frozen)]
pub struct Pending(ParentOnly<Settle>);

impl Pending {
    fn new<T: Send + 'static>(
        pending: rust::Pending<T>,
        finish: impl Fn(T) -> Outcome + Send + Sync + 'static,
    ) -> Self {
        // Python may ask for the result any number of times.
        let outcome = std::sync::OnceLock::new();
        Self(ParentOnly::new(Box::new(move |limit| {
            (pending.is_done() || pending.settle(limit))
                .then(|| outcome.get_or_init(|| pending.take().and_then(&finish)).clone())
        })))
    }

    fn message<B: Send + 'static>(
        started: Result<rust::Pending<(B, usize)>, Error>,
        finish: impl Fn(B) -> Result<(), Error> + Send + Sync + 'static,
    ) -> PyResult<Self> {
        started
            .map(|pending| {
                Self::new(pending, move |(data, peer)| finish(data).map(|()| Some(peer)))
            })
            .map_err(exception)
    }
}

#[pymethods]
impl Pending {
    /// Waits until the call is over, or for `limit`. True if it is over, however it ended.
    fn settle(&self, py: Python<'_>, limit: Option<Duration>) -> PyResult<bool> {
        let settle = self.0.get()?;
        blocking(py, || Ok(settle(limit).is_some()))
    }

    /// Returns the rank at the other end of a message.
    fn wait(&self, py: Python<'_>) -> PyResult<Option<usize>> {
        let settle = self.0.get()?;
        blocking(py, || settle(None).unwrap_or(Ok(None)))
    }
}
