"""Running a worker's share of a map's jobs. All numbers travel as rows of float64."""

import itertools
import pickle
import traceback
from typing import Any, NamedTuple

import numpy

Rows = tuple[Any, Any]
"""All the values, and where each row ends."""


class Layout(NamedTuple):
    """How to give a job its numbers in the form that the caller had them."""

    dtype: Any
    shape: tuple[int, ...] | None
    """Nothing for rows of different shapes, which a job gets flattened."""

    @staticmethod
    def of(array: Any, skip: int = 0) -> "Layout | None":
        if array is None:
            return None
        is_tensor = hasattr(array, "is_complex")
        if array.is_complex() if is_tensor else array.dtype.kind not in "biuf":
            raise TypeError(f"a map's parameters must be real numbers, not {array.dtype}")
        return Layout(array.dtype if is_tensor else array.dtype.str, tuple(array.shape[skip:]))


class Form(NamedTuple):
    is_torch: bool
    is_backward: bool
    shared: Layout | None
    params: Layout | None


def flatten(library: Any, params: Any, jobs: int) -> tuple[Rows, Layout | None]:
    """`library` is NumPy or PyTorch."""
    if params is None:
        return (library.zeros(0), numpy.zeros(jobs, numpy.int64)), None
    convert = getattr(library, "as_tensor", library.asarray)
    if not hasattr(params, "__len__") or getattr(params, "ndim", 1) == 0 or len(params) != jobs:
        raise ValueError(f"params must have an entry for each of the map's {jobs} jobs")
    if isinstance(params, list | tuple) and jobs:
        rows = [convert(row) for row in params]
        if any(row.shape != rows[0].shape for row in rows):
            rows = [row.reshape(-1) for row in rows]
            values = library.concatenate(rows)
            layout = Layout.of(values)
            return (values, numpy.cumsum([len(row) for row in rows])), layout and layout._replace(
                shape=None
            )
        params = library.stack(rows)
    values = (params := convert(params)).reshape(-1)
    return (values, numpy.arange(1, jobs + 1) * (len(values) // max(jobs, 1))), Layout.of(params, 1)


def split(values: Any, ends: Any) -> list[Any]:
    if len(ends) and ends[0] and (ends[1:] - ends[:-1] == ends[0]).all():
        return list(values.reshape(len(ends), -1))
    return [values[start:end] for start, end in itertools.pairwise([0, *ends.tolist()])]


class Worker:
    def __init__(self) -> None:
        self._maps: dict[int, _Cache] = {}

    def keep(self, name: int, dropped: list[int], f: bytes, data: list[tuple[int, bytes]]) -> None:
        for each in dropped:
            self._maps.pop(each, None)
        self._maps.setdefault(name, _Cache()).pickled.update([*data, (_FUNCTION, f)] if f else data)

    def prepare(self, name: int, context: bytes, shared: Any, params: Rows) -> tuple[Any, ...]:
        """The function, its first argument, each job's second, and the third by job."""
        cache, form = self._maps[name], pickle.loads(context)
        f, shared = cache[_FUNCTION], numpy.frombuffer(shared)
        values, ends = numpy.frombuffer(params[0]), numpy.frombuffer(params[1], numpy.int64)
        if form.is_torch:
            from shoal.torch._map import job

            return job(form, f), shared, split(values, ends), cache
        shared = form.shared and _fixed(shared, form.shared).reshape(form.shared.shape)
        if form.params is None:
            return f, shared, itertools.repeat(None), cache
        values, shape = _fixed(values, form.params), form.params.shape
        each = split(values, ends) if shape is None else values.reshape(len(ends), *shape)
        return f, shared, each, cache

    def convert(self, output: Any) -> Any:
        if (array := numpy.asarray(output)).dtype.kind not in "biuf":
            raise TypeError(f"it must return real numbers, not {output!r:.60}")
        return numpy.ascontiguousarray(array, numpy.float64)

    def describe(self, error: Exception) -> str:
        where = "".join(traceback.format_tb(error.__traceback__))
        return f"{type(error).__name__}: {error}\n{where}".rstrip()


_FUNCTION = -1


class _Cache(dict[int, Any]):
    """A map's function and data, unpickled on first use so that a failure is some job's."""

    def __init__(self) -> None:
        self.pickled: dict[int, bytes] = {}

    def __missing__(self, job: int) -> Any:
        self[job] = pickle.loads(self.pickled[job])
        del self.pickled[job]
        return self[job]


def _fixed(values: Any, layout: Layout) -> Any:
    """Read-only, since a job that changed them would reach only the jobs of its own worker."""
    values = values.astype(layout.dtype, copy=False)
    values.flags.writeable = False
    return values
