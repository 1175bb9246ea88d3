//! Living beside the interpreter: the GIL, Ctrl-C and `fork`.

use std::cell::{Cell, RefCell};
use std::mem::ManuallyDrop;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use pyo3::prelude::*;
use shoal_collective::Error;

thread_local! {
    /// Python called this thread into Rust. Shoal's own threads never touch the interpreter.
    static IS_PYTHONS: Cell<bool> = const { Cell::new(false) };
    /// What a signal handler or a callback raised during the current call.
    static RAISED: RefCell<Option<PyErr>> = const { RefCell::new(None) };
}

/// Runs `work` without the GIL. If a signal handler raises meanwhile, that ends its waits.
#[inline]
pub fn blocking<T: Send>(
    py: Python<'_>,
    work: impl FnOnce() -> Result<T, Error> + Send,
) -> PyResult<T> {
    IS_PYTHONS.set(true);
    let result = py.detach(work);
    RAISED.take().map_or_else(|| result.map_err(crate::exception), Err)
}

/// Calls Python from within [`blocking`], which then raises whatever that does.
pub fn call_back<T>(call: impl FnOnce(Python<'_>) -> PyResult<T>) -> Result<T, Error> {
    Python::attach(call).map_err(|raised| {
        RAISED.set(Some(raised));
        Error::Cancelled
    })
}

pub fn was_signalled() -> bool {
    IS_PYTHONS.get()
        && (RAISED.with_borrow(Option::is_some)
            || Python::attach(|py| py.check_signals())
                .map_err(|raised| RAISED.set(Some(raised)))
                .is_err())
}

static FORKS: AtomicU64 = AtomicU64::new(0);

#[pyfunction]
pub fn after_fork() {
    FORKS.fetch_add(1, Relaxed);
}

/// A value that a forked child can neither use nor drop. Its sockets and memory are still the
/// parent's, and dropping it would shut them for both.
pub struct ParentOnly<T> {
    value: ManuallyDrop<T>,
    forks: u64,
}

impl<T> ParentOnly<T> {
    pub fn new(value: T) -> Self {
        Self { value: ManuallyDrop::new(value), forks: FORKS.load(Relaxed) }
    }

    #[inline]
    pub fn get(&self) -> PyResult<&T> {
        match self.forks == FORKS.load(Relaxed) {
            true => Ok(&self.value),
            false => Err(crate::Error::new_err("a forked process cannot use its parent's group")),
        }
    }
}

impl<T> Drop for ParentOnly<T> {
    fn drop(&mut self) {
        if self.forks == FORKS.load(Relaxed) {
            // SAFETY: the value is never used again.
            unsafe { ManuallyDrop::drop(&mut self.value) }
        }
    }
}
