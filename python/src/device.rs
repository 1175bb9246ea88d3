//! Arrays on a GPU: where they are, and which stream their owner works on.

use std::ffi::c_void;
use std::ops::Range;

use pyo3::exceptions::PyValueError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{IntoPyDict, PyCapsule};
use shoal_collective::DType;
use shoal_collective::cuda::{self, Device, Stream};

#[derive(Clone, Copy)]
pub struct Place {
    pub device: &'static Device,
    stream: usize,
}

impl Place {
    pub fn of_tensor(tensor: &Bound<'_, PyAny>) -> PyResult<Self> {
        static PLACE_OF: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        let py = tensor.py();
        let place_of = PLACE_OF.import(py, "shoal.torch._device", "place_of")?;
        let (ordinal, stream) = place_of.call1((tensor,))?.extract()?;
        Ok(Self { device: Device::get(ordinal).map_err(error)?, stream })
    }

    pub fn stream(self) -> Stream {
        // SAFETY: it is the default stream or one of PyTorch's, which are never destroyed.
        unsafe { Stream::borrowed(self.device, self.stream) }
    }
}

pub fn error(error: cuda::Error) -> PyErr {
    crate::exception(error.into())
}

/// The one place of all of a call's arrays.
pub fn check_together(places: impl IntoIterator<Item = Option<Place>>) -> PyResult<Option<Place>> {
    let name = |place: Option<Place>| place.map_or("the host".into(), |it| it.device.to_string());
    let mut places = places.into_iter();
    let first = places.next().flatten();
    match places.find(|place| place.map(|it| it.device) != first.map(|it| it.device)) {
        Some(other) => Err(PyValueError::new_err(format!(
            "the call works on {}, and an array is on {}",
            name(first),
            name(other)
        ))),
        None => Ok(first),
    }
}

/// DLPack's `DLTensor`, with which its managed tensor starts.
#[repr(C)]
struct Described {
    data: *mut c_void,
    device: [i32; 2],
    dimensions: i32,
    kind: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    offset: u64,
}

pub struct Unpacked {
    pub place: Place,
    /// With whether it is complex. Nothing if Shoal has no such type.
    pub dtype: Option<(DType, bool)>,
    /// Nothing if its elements are not one after another.
    pub addresses: Option<Range<usize>>,
    /// It has not been consumed, so dropping it lets the array go.
    pub capsule: Py<PyCapsule>,
}

/// Nothing unless it is in CUDA's device memory.
pub fn unpack(array: &Bound<'_, PyAny>) -> PyResult<Option<Unpacked>> {
    const CUDA: i32 = 2;
    const DEFAULT_STREAM: i32 = 1;
    let py = array.py();
    let (CUDA, ordinal) = array.call_method0(intern!(py, "__dlpack_device__"))?.extract()? else {
        return Ok(None);
    };
    let place = Place { device: Device::get(ordinal).map_err(error)?, stream: 0 };
    // The owner has that stream wait for its own.
    let stream = [("stream", DEFAULT_STREAM)].into_py_dict(py)?;
    let capsule = array
        .call_method(intern!(py, "__dlpack__"), (), Some(&stream))?
        .cast_into::<PyCapsule>()?;
    // SAFETY: a capsule of that name points to such a tensor, whose lists have a number for each dimension.
    let (it, shape, strides) = unsafe {
        let it = capsule.pointer_checked(Some(c"dltensor"))?.cast::<Described>().as_ref();
        let list = |start: *const i64| {
            if start.is_null() {
                &[][..]
            } else {
                std::slice::from_raw_parts(start, it.dimensions as usize)
            }
        };
        (it, list(it.shape), list(it.strides))
    };
    let (is_complex, mut count, mut is_dense) = (it.kind == 5, 1, true);
    let name = match it.kind {
        0 | 1 | 2 | 4 => {
            format!("{}{}", ["int", "uint", "float", "", "bfloat"][it.kind as usize], it.bits)
        }
        5 => format!("float{}", it.bits / 2),
        6 => "bool".into(),
        _ => String::new(),
    };
    let dtype = DType::ALL.iter().find(|dtype| dtype.name() == name && it.lanes == 1);
    for (at, &len) in shape.iter().enumerate().rev() {
        is_dense &= len == 1 || strides.get(at).is_none_or(|&stride| stride == count);
        count *= len;
    }
    let start = it.data.addr() + it.offset as usize;
    let addresses =
        (is_dense || count == 0).then(|| start..start + count as usize * usize::from(it.bits / 8));
    Ok(Some(Unpacked {
        place,
        dtype: dtype.map(|&it| (it, is_complex)),
        addresses,
        capsule: capsule.unbind(),
    }))
}

/// The GPU for this process's local rank. The error names what is missing.
#[pyfunction]
pub fn own_gpu() -> PyResult<usize> {
    Device::own_ordinal().map_err(error)
}
