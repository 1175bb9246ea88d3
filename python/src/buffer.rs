//! Rust's memory, for `numpy.frombuffer` and `torch.frombuffer`.

use std::ffi::c_int;
use std::ops::Range;

use pyo3::ffi;
use pyo3::prelude::*;
use shoal_collective::{Bytes, SharedBuffer};

use crate::threads::ParentOnly;

#[pyclass(frozen)]
pub struct Buffer {
    addresses: Range<usize>,
    _owner: Box<dyn Send + Sync>,
}

impl Buffer {
    fn new(start: *const u8, len: usize, owner: impl Send + Sync + 'static) -> Self {
        let start = start.expose_provenance();
        Self { addresses: start..start + len, _owner: Box::new(owner) }
    }

    pub fn copy_of<T: bytemuck::Pod + Send + Sync>(values: &[T]) -> Self {
        let mut copy = values.to_vec();
        Self::new(copy.as_mut_ptr().cast(), size_of_val(values), copy)
    }
}

impl From<SharedBuffer<u8>> for Buffer {
    fn from(mut memory: SharedBuffer<u8>) -> Self {
        Self::new(memory.as_mut_ptr(), memory.len(), ParentOnly::new(memory))
    }
}

impl From<shoal_embedding::Buffer> for Buffer {
    fn from(mut rows: shoal_embedding::Buffer) -> Self {
        let bytes = rows.view_mut::<u8>();
        Self::new(bytes.as_mut_ptr(), bytes.len(), ParentOnly::new(rows))
    }
}

/// It is offered as writable, since PyTorch has no other kind. The package writes only to bytes
/// that Rust has said it will not read again.
impl From<Bytes> for Buffer {
    fn from(bytes: Bytes) -> Self {
        Self::new(bytes.as_ptr(), bytes.len(), bytes)
    }
}

#[pymethods]
impl Buffer {
    unsafe fn __getbuffer__(
        this: Bound<'_, Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        let addresses = &this.get().addresses;
        let (start, len) = (addresses.start as _, addresses.len() as _);
        // SAFETY: Python gave `view` to be filled, and the view keeps `this`, and so the memory, alive.
        let status = unsafe { ffi::PyBuffer_FillInfo(view, this.as_ptr(), start, len, 0, flags) };
        if status == 0 { Ok(()) } else { Err(PyErr::fetch(this.py())) }
    }
}
