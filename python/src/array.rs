//! NumPy, PyTorch and DLPack arrays as slices, without a copy. Whatever cannot be read exactly as
//! it is laid out is refused.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut, Range};
use std::sync::Arc;

use pyo3::buffer::PyUntypedBuffer;
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyList, PyTuple};
use pyo3::{ffi, intern};
use shoal_collective::cuda::Span;
use shoal_collective::{DType, Element, Op};

use crate::device::{self, Place};

const STRIDED: &str =
    "the array's elements are not one after another in row order; pass a contiguous copy";

#[derive(Clone)]
pub struct Array {
    addresses: Range<usize>,
    /// A complex number counts as two of its parts.
    pub dtype: DType,
    is_complex: bool,
    /// Nothing in host memory.
    pub place: Option<Place>,
    /// Keeps the memory alive.
    _owner: Arc<dyn Send + Sync>,
}

impl Array {
    pub fn readable(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        Self::of(object, false)
    }

    pub fn writable(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        Self::of(object, true)
    }

    /// The arrays of a list, or else one array cut into `ranks` equal parts.
    pub fn parts(object: &Bound<'_, PyAny>, ranks: usize, writable: bool) -> PyResult<Vec<Self>> {
        if object.is_instance_of::<PyList>() || object.is_instance_of::<PyTuple>() {
            return object.try_iter()?.map(|part| Self::of(&part?, writable)).collect();
        }
        let whole = Self::of(object, writable)?;
        let count = whole.bytes() / (whole.dtype.bytes() << usize::from(whole.is_complex));
        if count % ranks != 0 {
            let text = format!("{count} elements do not divide among {ranks} ranks");
            return Err(PyValueError::new_err(text));
        }
        let at = |rank: usize| whole.addresses.start + whole.bytes() / ranks * rank;
        Ok((0..ranks)
            .map(|rank| Self { addresses: at(rank)..at(rank + 1), ..whole.clone() })
            .collect())
    }

    fn of(object: &Bound<'_, PyAny>, writable: bool) -> PyResult<Self> {
        let py = object.py();
        // SAFETY: the pointer is a live object's.
        let array = if unsafe { ffi::PyObject_CheckBuffer(object.as_ptr()) } == 1 {
            Self::of_buffer(object, writable)?
        } else if object.hasattr(intern!(py, "data_ptr"))? {
            Self::of_tensor(object)?
        } else if object.hasattr(intern!(py, "__dlpack__"))? {
            Self::of_dlpack(object, writable)?
        } else {
            let kind = object.get_type().name()?;
            return Err(PyTypeError::new_err(format!(
                "expected a NumPy, PyTorch or DLPack array, not {kind}"
            )));
        };
        let Range { start, end } = array.addresses;
        if start != end && (start == 0 || start % array.dtype.bytes() != 0) {
            return Err(PyValueError::new_err(
                "the array has no memory of its own, or that is not aligned",
            ));
        }
        Ok(array)
    }

    fn of_buffer(object: &Bound<'_, PyAny>, writable: bool) -> PyResult<Self> {
        let buffer = PyUntypedBuffer::get(object).or_else(|error| {
            // Indexing a scalar makes a copy, and a result written to that would be lost.
            if writable && object.is_instance(&object.py().import("numpy")?.getattr("generic")?)? {
                return Err(PyTypeError::new_err(
                    "a NumPy scalar cannot change; pass numpy.array(it)",
                ));
            }
            // An array of no dimensions has no shape to give, and PyO3 insists on one.
            object
                .call_method1("__getitem__", (None::<()>,))
                .and_then(|row| PyUntypedBuffer::get(&row))
                .or(Err(error))
        })?;
        if writable && buffer.readonly() {
            return Err(PyValueError::new_err(
                "the array is read-only, and this call writes to it",
            ));
        }
        if !buffer.is_c_contiguous() {
            return Err(PyValueError::new_err(STRIDED));
        }
        let format = buffer.format().to_bytes();
        let code = format
            .strip_prefix(b"<")
            .or(format.strip_prefix(b"="))
            .or(format.strip_prefix(b"@"))
            .unwrap_or(format);
        let by_size = |dtypes: [DType; 4]| {
            dtypes.into_iter().find(|dtype| dtype.bytes() == buffer.item_size())
        };
        let dtype = match code {
            b"B" | b"H" | b"I" | b"L" | b"Q" => {
                by_size([DType::U8, DType::U16, DType::U32, DType::U64])
            }
            b"b" | b"h" | b"i" | b"l" | b"q" => {
                by_size([DType::I8, DType::I16, DType::I32, DType::I64])
            }
            b"e" => Some(DType::F16),
            b"f" | b"Zf" => Some(DType::F32),
            b"d" | b"Zd" => Some(DType::F64),
            b"?" => Some(DType::Bool),
            _ => None,
        };
        let dtype = dtype.ok_or_else(|| unsupported(object))?;
        let (start, is_complex) = (buffer.buf_ptr().expose_provenance(), code[0] == b'Z');
        Ok(Self {
            addresses: start..start + buffer.len_bytes(),
            dtype,
            is_complex,
            place: None,
            _owner: Arc::new(buffer),
        })
    }

    fn of_dlpack(object: &Bound<'_, PyAny>, writable: bool) -> PyResult<Self> {
        let Some(it) = device::unpack(object)? else {
            return Self::of_buffer(
                &object.py().import("numpy")?.call_method1("from_dlpack", (object,))?,
                writable,
            );
        };
        let (dtype, is_complex) = it.dtype.ok_or_else(|| unsupported(object))?;
        let addresses = it.addresses.ok_or_else(|| PyValueError::new_err(STRIDED))?;
        Ok(Self {
            addresses,
            dtype,
            is_complex,
            place: Some(it.place),
            _owner: Arc::new(it.capsule),
        })
    }

    fn of_tensor(tensor: &Bound<'_, PyAny>) -> PyResult<Self> {
        static DTYPES: PyOnceLock<Vec<(Py<PyAny>, DType, bool)>> = PyOnceLock::new();
        let py = tensor.py();
        let dtypes = DTYPES.get_or_try_init(py, || {
            let torch = py.import("torch")?;
            let complex =
                [("complex32", DType::F16), ("complex64", DType::F32), ("complex128", DType::F64)];
            let names = DType::ALL.iter().map(|&dtype| (dtype.name(), dtype)).chain(complex);
            let known = |(name, dtype): (&str, _)| {
                Some((torch.getattr(name).ok()?.unbind(), dtype, name.starts_with('c')))
            };
            PyResult::Ok(names.filter_map(known).collect())
        })?;
        let own = tensor.getattr(intern!(py, "dtype"))?;
        let &(_, dtype, is_complex) =
            dtypes.iter().find(|(known, ..)| own.is(known)).ok_or_else(|| unsupported(tensor))?;
        let holds = |method| tensor.call_method0(method)?.is_truthy();
        let is_on_host = tensor.getattr(intern!(py, "is_cpu"))?.is_truthy()?;
        let place = (!is_on_host).then(|| Place::of_tensor(tensor)).transpose()?;
        if !holds(intern!(py, "is_contiguous")).unwrap_or(false) {
            if tensor.getattr("layout")?.to_string() != "torch.strided" {
                return Err(PyValueError::new_err("the tensor is sparse; pass a dense one"));
            }
            return Err(PyValueError::new_err(STRIDED));
        }
        if holds(intern!(py, "is_neg"))? || (is_complex && holds(intern!(py, "is_conj"))?) {
            return Err(PyValueError::new_err(
                "the tensor is a negated or conjugated view; resolve it first",
            ));
        }
        let start: usize = tensor.call_method0(intern!(py, "data_ptr"))?.extract()?;
        let end = start + tensor.getattr(intern!(py, "nbytes"))?.extract::<usize>()?;
        Ok(Self {
            addresses: start..end,
            dtype,
            is_complex,
            place,
            _owner: Arc::new(tensor.clone().unbind()),
        })
    }

    pub fn op(&self, name: &str) -> PyResult<Op> {
        let op = Op::ALL.iter().copied().find(|op| op.name() == name).ok_or_else(|| {
            let names: Vec<_> = Op::ALL.iter().map(|op| op.name()).collect();
            PyValueError::new_err(format!("{name:?} is not one of {}", names.join(", ")))
        })?;
        match self.is_complex && !matches!(op, Op::Sum | Op::Mean) {
            true => {
                Err(PyValueError::new_err(format!("complex numbers cannot be reduced with {op}")))
            }
            false => Ok(op),
        }
    }

    pub fn bytes(&self) -> usize {
        self.addresses.len()
    }

    pub fn typed<T: Element>(self) -> Typed<T> {
        assert!(T::DTYPE == self.dtype && self.place.is_none());
        Typed(self, PhantomData)
    }

    pub fn span(&self) -> Span<'_> {
        assert!(self.place.is_some());
        // SAFETY: the memory is a device's, and is kept alive.
        unsafe { Span::new(self.addresses.start as u64, self.bytes()) }
    }

    /// One of `dtype`, at `place`.
    pub fn exactly(
        object: &Bound<'_, PyAny>,
        dtype: DType,
        place: Option<Place>,
    ) -> PyResult<Self> {
        Self::readable(object)?.require(object, dtype, place)
    }

    /// [`Self::exactly`], for an array that has been read from `object`.
    pub fn require(
        self,
        object: &Bound<'_, PyAny>,
        dtype: DType,
        place: Option<Place>,
    ) -> PyResult<Self> {
        device::check_together([place, self.place])?;
        (self.dtype == dtype && !self.is_complex).then_some(self).ok_or_else(|| unsupported(object))
    }

    pub fn expect<T: Element>(object: &Bound<'_, PyAny>) -> PyResult<Typed<T>> {
        Self::exactly(object, T::DTYPE, None).map(Self::typed)
    }

    /// Copies this array to the byte `at` of `whole`, which may hold it there already.
    pub fn copy_into(&self, whole: &Self, at: usize) {
        assert!(at + self.bytes() <= whole.bytes() && self.place.or(whole.place).is_none());
        let (from, to) = (self.addresses.start, whole.addresses.start + at);
        if from != to && self.bytes() > 0 {
            // SAFETY: both ranges were checked, and `copy` allows them to overlap.
            unsafe { std::ptr::copy(from as *const u8, to as *mut u8, self.bytes()) }
        }
    }

    pub fn copied(&self) -> Self {
        let mut words = vec![0u64; self.bytes().div_ceil(8)];
        let start = words.as_mut_ptr().expose_provenance();
        let copy =
            Self { addresses: start..start + self.bytes(), _owner: Arc::new(words), ..*self };
        self.copy_into(&copy, 0);
        copy
    }
}

/// The arrays of one call, all of one type.
pub struct Arguments {
    pub dtype: DType,
    pub place: Option<Place>,
    pub inputs: Vec<Array>,
    pub outputs: Vec<Array>,
}

impl Arguments {
    pub fn new(inputs: Vec<Array>, outputs: Vec<Array>) -> PyResult<Self> {
        let mut dtypes = inputs.iter().chain(&outputs).map(|array| array.dtype);
        let dtype = dtypes.next().unwrap_or(DType::U8);
        if let Some(other) = dtypes.find(|&other| other != dtype) {
            return Err(PyTypeError::new_err(format!("one call cannot mix {dtype} and {other}")));
        }
        let mut written: Vec<_> = outputs
            .iter()
            .map(|array| &array.addresses)
            .filter(|range| !range.is_empty())
            .collect();
        written.sort_by_key(|range| range.start);
        if written.windows(2).any(|pair| pair[0].end > pair[1].start) {
            return Err(PyValueError::new_err("two of the arrays to fill share memory"));
        }
        let place = device::check_together(inputs.iter().chain(&outputs).map(|it| it.place))?;
        Ok(Self { dtype, place, inputs, outputs })
    }

    /// Gives `call` the slices. An input that shares memory with an output is copied first.
    pub fn apply<T: Element, R>(self, call: impl FnOnce(&[&[T]], &mut [&mut [T]]) -> R) -> R {
        let overlaps = |input: &Array| {
            let input = &input.addresses;
            self.outputs.iter().any(|output| {
                input.start < output.addresses.end && output.addresses.start < input.end
            })
        };
        let apart = |input: &Array| if overlaps(input) { input.copied() } else { input.clone() };
        let inputs: Vec<Typed<T>> = self.inputs.iter().map(|input| apart(input).typed()).collect();
        let mut outputs: Vec<Typed<T>> = self.outputs.into_iter().map(Array::typed).collect();
        let inputs: Vec<_> = inputs.iter().map(|input| &**input).collect();
        call(&inputs, &mut outputs.iter_mut().map(|output| &mut **output).collect::<Vec<_>>())
    }
}

pub struct Typed<T>(Array, PhantomData<T>);

impl<T> Typed<T> {
    fn raw(&self) -> *mut [T] {
        let start = if self.0.bytes() == 0 {
            std::ptr::dangling_mut()
        } else {
            self.0.addresses.start as *mut T
        };
        std::ptr::slice_from_raw_parts_mut(start, self.0.bytes() / size_of::<T>())
    }
}

impl<T> Deref for Typed<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the range is aligned, holds `T`s and is kept alive. As with NumPy's own calls, the
        // program must leave the array alone while a call has it.
        unsafe { &*self.raw() }
    }
}

impl AsRef<[u8]> for Typed<u8> {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl<T> DerefMut for Typed<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as above. Only writable arrays that overlap no other are passed to be written.
        unsafe { &mut *self.raw() }
    }
}

fn unsupported(array: &Bound<'_, PyAny>) -> PyErr {
    let dtype =
        array.getattr("dtype").map_or_else(|_| "this type".into(), |dtype| dtype.to_string());
    PyTypeError::new_err(format!("Shoal does not take arrays of {dtype}"))
}
