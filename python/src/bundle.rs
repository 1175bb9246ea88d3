//! A state as Python sees it: some text by name, and arrays as (type, shape, bytes) by name.

use std::collections::BTreeMap;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use shoal_collective::{Bundle, Bytes, Tensor};

use crate::array::Array;
use crate::buffer::Buffer;
use crate::exception;

type Form<Data> = (BTreeMap<String, String>, BTreeMap<String, (String, Vec<usize>, Data)>);
pub type Outgoing = Form<Buffer>;

/// The bundle's tensors are views of the arrays.
pub fn from_python(form: &Bound<'_, PyAny>) -> PyResult<Bundle> {
    let (text, arrays): Form<Bound<'_, PyAny>> = form.extract()?;
    let mut bundle = Bundle { text, ..Bundle::default() };
    for (name, (dtype, shape, data)) in arrays {
        let dtype = serde_json::from_value(dtype.into())
            .map_err(|error| PyValueError::new_err(error.to_string()))?;
        let data = Bytes::from_owner(Array::expect::<u8>(&data)?);
        bundle.tensors.insert(name, Tensor { dtype, shape, data });
    }
    Ok(bundle)
}

pub fn to_python(Bundle { text, tensors }: Bundle) -> Outgoing {
    let array =
        |(name, Tensor { dtype, shape, data })| (name, (dtype.to_string(), shape, data.into()));
    (text, tensors.into_iter().map(array).collect())
}

pub fn parts(form: &Bound<'_, PyAny>) -> PyResult<Vec<Bytes>> {
    from_python(form)?.into_parts().map_err(|error| exception(error.into()))
}

pub fn parse(file: &Bytes) -> PyResult<Outgoing> {
    Bundle::parse(file).map(to_python).map_err(|error| exception(error.into()))
}

#[pyfunction]
pub fn pack(form: &Bound<'_, PyAny>) -> PyResult<Vec<u8>> {
    Ok(parts(form)?.concat())
}

#[pyfunction]
pub fn unpack(file: &[u8]) -> PyResult<Outgoing> {
    parse(&Bytes::copy_from_slice(file))
}
