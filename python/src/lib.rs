//! `shoal._native`. It turns Python's arrays into slices and Rust's errors into exceptions, and
//! leaves the wording of the API to the Python package around it.

mod array;
mod buffer;
mod bundle;
mod device;
mod federated;
mod group;
mod heap;
mod pool;
mod tables;
mod threads;
mod training;
mod world;

use std::ffi::OsString;
use std::path::PathBuf;

use pyo3::exceptions::{PyRuntimeError, PySystemExit, PyValueError};
use pyo3::prelude::*;
use shoal_collective::Error as RustError;

pyo3::create_exception!(shoal, Error, PyRuntimeError, "A call of Shoal's failed.");
pyo3::create_exception!(shoal, MembershipChanged, Error, "Workers have died, joined or left.");
pyo3::create_exception!(shoal, Mismatch, Error, "The ranks made different calls.");
pyo3::create_exception!(shoal, JobFailed, Error, "A job of a parallel map raised an exception.");

fn exception(error: RustError) -> PyErr {
    let text = error.to_string();
    match error {
        RustError::MembershipChanged(_) => MembershipChanged::new_err(text),
        RustError::Mismatch(_) => Mismatch::new_err(text),
        RustError::Dismissed => PySystemExit::new_err(0),
        RustError::Job { index, .. } => Python::attach(|py| {
            let error = JobFailed::new_err(text);
            error.value(py).setattr("index", index).err().unwrap_or(error)
        }),
        RustError::Invalid(_) => PyValueError::new_err(text),
        RustError::Failed(_) | RustError::Cancelled | RustError::System(_) => Error::new_err(text),
    }
}

/// The `shoal` command. `program` is the script that runs it.
#[pyfunction]
fn command(py: Python<'_>, arguments: Vec<OsString>, program: PathBuf) -> u8 {
    py.detach(|| shoal::main(arguments, &program))
}

#[pymodule]
mod _native {
    #[pymodule_export]
    const STACK_FILE: &str = shoal_core::env::STACK_FILE;
    #[pymodule_export]
    const STACK_SIGNAL: i32 = shoal_core::env::STACK_SIGNAL;
    #[pymodule_export]
    const FATAL_EXIT: i32 = shoal_core::env::FATAL_EXIT;
    #[pymodule_export]
    const ALIASES: &str = shoal_collective::ALIASES;
    #[pymodule_export]
    use super::buffer::Buffer;
    #[pymodule_export]
    use super::bundle::{pack, unpack};
    #[pymodule_export]
    use super::device::own_gpu;
    #[pymodule_export]
    use super::federated::Client;
    #[pymodule_export]
    use super::group::{Group, Pending};
    #[pymodule_export]
    use super::heap::keep_freed_memory;
    #[pymodule_export]
    use super::pool::{Map, Pool};
    #[pymodule_export]
    use super::tables::{Table, Tables};
    #[pymodule_export]
    use super::threads::after_fork;
    #[pymodule_export]
    use super::training::{Plan, Session};
    #[pymodule_export]
    use super::world::{Invitation, World};
    #[pymodule_export]
    use super::{Error, JobFailed, MembershipChanged, Mismatch, command};

    #[pymodule_init]
    fn init(module: &pyo3::Bound<'_, pyo3::types::PyModule>) -> pyo3::PyResult<()> {
        use pyo3::prelude::*;
        shoal_collective::cuda::look_in(
            module.py().import("sys")?.getattr("path")?.extract().unwrap_or_default(),
        );
        shoal_collective::cancel_when(super::threads::was_signalled);
        Ok(())
    }
}
