//! What `shoal.embedding` stands on.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use shoal_collective::DType;
use shoal_embedding::{self as rust, Bags, DeviceBags, DeviceQuery, Figure, Query};

use crate::array::{Array, Typed};
use crate::buffer::Buffer;
use crate::device::Place;
use crate::threads::{ParentOnly, blocking};

type Any<'py> = Bound<'py, PyAny>;
/// A table, its ids, and for bags their offsets, their weights and whether to average.
type Form<'py> = (Bound<'py, Table>, Any<'py>, Option<Any<'py>>, Option<Any<'py>>, bool);

struct Held {
    table: rust::Table,
    ids: Typed<i64>,
    offsets: Option<Typed<i64>>,
    weights: Option<Typed<f32>>,
    mean: bool,
}

impl Held {
    fn of((table, ids, offsets, weights, mean): Form<'_>) -> PyResult<Self> {
        Ok(Self {
            table: table.get().0.get()?.clone(),
            ids: Array::expect(&ids)?,
            offsets: offsets.as_ref().map(Array::expect).transpose()?,
            weights: weights.as_ref().map(Array::expect).transpose()?,
            mean,
        })
    }

    fn query(&self) -> Query<'_> {
        let (weights, mean) = (self.weights.as_deref(), self.mean);
        let bags = self.offsets.as_deref().map(|offsets| Bags {
            offsets: bytemuck::cast_slice(offsets),
            weights,
            mean,
        });
        Query { table: &self.table, ids: bytemuck::cast_slice(&self.ids), bags }
    }
}

/// A query on a GPU, with its rows or their gradients.
struct OnDevice {
    table: rust::Table,
    place: Place,
    values: Array,
    ids: Array,
    offsets: Option<Array>,
    weights: Option<Array>,
    mean: bool,
}

impl OnDevice {
    fn of((table, ids, offsets, weights, mean): Form<'_>, values: &Any<'_>) -> PyResult<Self> {
        let place = Array::readable(values)?
            .place
            .ok_or_else(|| PyValueError::new_err("the rows are not on a GPU"))?;
        let array = |object: &Any<'_>, dtype| Array::exactly(object, dtype, Some(place));
        Ok(Self {
            table: table.get().0.get()?.clone(),
            values: array(values, DType::F32)?,
            ids: array(&ids, DType::I64)?,
            offsets: offsets.map(|it| array(&it, DType::I64)).transpose()?,
            weights: weights.map(|it| array(&it, DType::F32)).transpose()?,
            place,
            mean,
        })
    }

    fn query(&self) -> DeviceQuery<'_> {
        let (weights, mean) = (self.weights.as_ref().map(Array::span), self.mean);
        let bags = self.offsets.as_ref().map(|offsets| DeviceBags {
            offsets: offsets.span(),
            weights,
            mean,
        });
        DeviceQuery { table: &self.table, ids: self.ids.span(), bags }
    }
}

#[pyclass(frozen)]
pub struct Tables(ParentOnly<rust::Tables>);

impl From<rust::Tables> for Tables {
    fn from(tables: rust::Tables) -> Self {
        Self(ParentOnly::new(tables))
    }
}

impl Tables {
    fn ask<T: Send>(
        &self,
        py: Python<'_>,
        forms: Vec<Form<'_>>,
        call: impl FnOnce(&rust::Tables, &[Query<'_>]) -> Result<T, shoal_collective::Error> + Send,
    ) -> PyResult<T> {
        let (tables, held) =
            (self.0.get()?, forms.into_iter().map(Held::of).collect::<PyResult<Vec<_>>>()?);
        let queries: Vec<_> = held.iter().map(Held::query).collect();
        blocking(py, || call(tables, &queries))
    }
}

#[pymethods]
impl Tables {
    /// `settings` is JSON.
    fn open(&self, py: Python<'_>, settings: &str, cache_rows: usize) -> PyResult<Table> {
        let settings = serde_json::from_str::<serde_json::Value>(settings);
        let settings =
            settings.map_err(|_| PyValueError::new_err("a table's settings must be finite"))?;
        let settings = serde_path_to_error::deserialize(settings)
            .map_err(|error| PyValueError::new_err(error.to_string()))?;
        let tables = self.0.get()?;
        blocking(py, || tables.open(settings, cache_rows)).map(ParentOnly::new).map(Table)
    }

    fn lookup(
        &self,
        py: Python<'_>,
        queries: Vec<Form<'_>>,
        insert: bool,
    ) -> PyResult<Vec<Buffer>> {
        let rows = self.ask(py, queries, |tables, queries| tables.lookup(queries, insert))?;
        Ok(rows.into_iter().map(Into::into).collect())
    }

    /// Fills an array on a GPU for each query.
    fn lookup_into(
        &self,
        py: Python<'_>,
        queries: Vec<Form<'_>>,
        rows: Vec<Any<'_>>,
        insert: bool,
    ) -> PyResult<()> {
        let held = queries.into_iter().zip(&rows).map(|(query, rows)| OnDevice::of(query, rows));
        let (tables, held) = (self.0.get()?, held.collect::<PyResult<Vec<_>>>()?);
        let Some(place) = crate::device::check_together(held.iter().map(|it| Some(it.place)))?
        else {
            return Ok(());
        };
        let queries: Vec<_> = held.iter().map(|it| (it.query(), it.values.span())).collect();
        blocking(py, || tables.lookup_on_device(&queries, insert, &place.stream()))
    }

    fn prefetch(&self, py: Python<'_>, queries: Vec<Form<'_>>) -> PyResult<()> {
        self.ask(py, queries, rust::Tables::prefetch)
    }

    /// With `may_overflow`, a gradient that is not finite gives false instead of an error.
    fn push(
        &self,
        py: Python<'_>,
        pushes: Vec<(Form<'_>, Any<'_>)>,
        factor: f32,
        may_overflow: bool,
    ) -> PyResult<bool> {
        let (mut queries, mut rows, mut unsound) = (Vec::new(), Vec::new(), None);
        for (query, gradients) in pushes {
            let array = Array::readable(&gradients)?;
            if array.place.is_none() {
                queries.push(query);
                rows.push(array.require(&gradients, DType::F32, None)?.typed::<f32>());
                continue;
            }
            let (tables, it) = (self.0.get()?, OnDevice::of(query, &gradients)?);
            let is_finite = blocking(py, || {
                tables.try_push_on_device(&it.query(), it.values.span(), factor, &it.place.stream())
            })?;
            unsound = unsound.or((!is_finite).then(|| it.table.not_finite()));
        }
        let rows = Vec::from_iter(rows.iter().map(|rows| &**rows));
        let on_host = self.ask(py, queries, |tables, queries| {
            let pushes = Vec::from_iter(queries.iter().copied().zip(rows));
            Ok(tables.try_push(&pushes, factor)?.map(rust::Table::not_finite))
        })?;
        match unsound.or(on_host) {
            Some(error) if !may_overflow => Err(crate::exception(error)),
            unsound => Ok(unsound.is_none()),
        }
    }

    fn step(
        &self,
        py: Python<'_>,
        rates: Vec<(Bound<'_, Table>, f64)>,
        factor: f32,
    ) -> PyResult<()> {
        let mut stepped = Vec::new();
        for (table, rate) in rates {
            stepped.push_mut(table.get().0.get()?.clone()).rate = rate;
        }
        let tables = self.0.get()?;
        blocking(py, || tables.step(&stepped.iter().collect::<Vec<_>>(), factor))
    }
}

#[pyclass(frozen)]
pub struct Table(ParentOnly<rust::Table>);

impl Table {
    fn with<T: Send>(
        &self,
        py: Python<'_>,
        call: impl FnOnce(&rust::Table) -> Result<T, shoal_collective::Error> + Send,
    ) -> PyResult<T> {
        let table = self.0.get()?;
        blocking(py, || call(table))
    }
}

#[pymethods]
impl Table {
    fn load(&self, py: Python<'_>, ids: Any<'_>, rows: Any<'_>) -> PyResult<bool> {
        let (ids, rows) = (&*Array::expect::<i64>(&ids)?, &*Array::expect(&rows)?);
        self.with(py, |table| table.load(bytemuck::cast_slice(ids), rows))
    }

    fn count(&self, py: Python<'_>) -> PyResult<u64> {
        self.with(py, rust::Table::count)
    }

    fn steps(&self, py: Python<'_>) -> PyResult<Option<u32>> {
        self.with(py, |table| Ok(table.steps()))
    }

    fn discard(&self, py: Python<'_>) -> PyResult<()> {
        self.with(py, |table| {
            table.discard();
            Ok(())
        })
    }

    /// In the order of `shoal.embedding.Stats`.
    fn figures(&self, py: Python<'_>) -> PyResult<[u64; 7]> {
        use Figure::*;
        let figures = self.with(py, |table| Ok(table.figures()))?;
        Ok([Lookups, DeviceHits, HostHits, Misses, Swaps, LookupMicros, WaitMicros]
            .map(|it| figures[it]))
    }
}
