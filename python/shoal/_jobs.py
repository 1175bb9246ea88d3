"""Running a worker's share of a map's jobs. All numbers travel as rows of float64."""

import functools
import itertools
import pickle
import time
import traceback
from collections.abc import Callable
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
    if len(ends) and ends[0] and (numpy.diff(ends) == ends[0]).all():
        return list(values.reshape(len(ends), -1))
    return [values[start:end] for start, end in itertools.pairwise([0, *ends.tolist()])]


class Worker:
    def __init__(self) -> None:
        self._maps: dict[int, _Cache] = {}

    def keep(self, name: int, dropped: list[int], f: bytes, data: list[tuple[int, bytes]]) -> None:
        for each in dropped:
            self._maps.pop(each, None)
        self._maps.setdefault(name, _Cache()).pickled.update([*data, (_FUNCTION, f)] if f else data)

    def run(self, name: int, context: bytes, shared: Any, jobs: list[int], params: Rows) -> Any:
        """The outputs' values and ends, and each job's seconds. Or else a job, and why it failed."""
        cache, form, job = self._maps[name], pickle.loads(context), 0
        outputs, clock, array = [], time.perf_counter, numpy.array
        try:
            rows = numpy.frombuffer(params[0]), numpy.frombuffer(params[1], numpy.int64)
            f, each = _prepare(form, cache[_FUNCTION], numpy.frombuffer(shared), rows)
            data = [cache[(job := it)] for it in jobs]
            times = [clock()]
            for job, own, item in zip(jobs, each, data, strict=True):  # noqa: B007
                if (output := f(own, item)) is None:
                    raise TypeError("it returned None, and not numbers")
                outputs.append(array(output, numpy.float64))
                times.append(clock())
        except Exception as error:  # noqa: BLE001
            where = "".join(traceback.format_tb(error.__traceback__)[1:])
            return job, f"{type(error).__name__}: {error}\n{where}".rstrip()
        values = numpy.concatenate([(), *outputs], axis=None)
        return (
            values,
            numpy.cumsum([it.size for it in outputs], dtype=numpy.int64),
            numpy.diff(times),
        )


_FUNCTION = -1


class _Cache(dict[int, Any]):
    """A map's function and data, unpickled on first use so that a failure is some job's."""

    def __init__(self) -> None:
        self.pickled: dict[int, bytes] = {}

    def __missing__(self, job: int) -> Any:
        self[job] = pickle.loads(self.pickled[job])
        del self.pickled[job]
        return self[job]


def _prepare(form: Form, f: Any, shared: Any, rows: Rows) -> tuple[Callable[[Any, Any], Any], Any]:
    """What to call for each job, and each job's first argument."""
    if form.is_torch:
        from shoal.torch._map import job

        return job(form, f, shared), split(*rows)
    shared = form.shared and _fixed(shared, form.shared).reshape(form.shared.shape)
    each: Any = [None] * len(rows[1])
    if form.params and form.params.shape is None:
        each = split(_fixed(rows[0], form.params), rows[1])
    elif form.params:
        each = _fixed(rows[0], form.params).reshape(len(each), *form.params.shape or ())
    return functools.partial(f, shared), each


def _fixed(values: Any, layout: Layout) -> Any:
    """Read-only, since a job that changed them would reach only the jobs of its own worker."""
    values = values.astype(layout.dtype, copy=False)
    values.flags.writeable = False
    return values
