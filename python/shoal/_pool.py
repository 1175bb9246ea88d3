"""The parallel map, as its driver sees it."""

import io
import pickle
import sys
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import cloudpickle  # type: ignore[import-untyped]
import numpy

from shoal import _native
from shoal._jobs import Form, Layout, Rows, Worker, flatten, split
from shoal._state import decode_model, encode_model
from shoal._world import World, init

T = TypeVar("T")


class Pool:
    """The workers of a job, at the service of one of them."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._pool = _native.Pool(world._world, Worker())

    @property
    def size(self) -> int:
        return self._world.size

    def map_rect(self, f: Callable[[Any, Any, Any], Any], data: Iterable[Any]) -> "Map":
        """A job for each item of `data`, which travels once. A call runs `f(shared, params[j], data[j])`."""
        items = [_pickled(item) for item in data]
        return Map(self._pool, self._pool.map(_pickled(f), items), len(items))

    def checkpoint(self, state: Any) -> None:
        """Keeps `state` for the worker that runs `main` again if this one is lost."""
        self._pool.checkpoint(_native.pack(encode_model(state)))

    def load_checkpoint(self) -> tuple[int, Any]:
        """The number of checkpoints so far, and the last: `(0, None)` at first."""
        version, state, _ = self._world._world.load_checkpoint()
        return version, decode_model(state)

    def report(self, **metrics: float) -> None:
        self._world.report(**metrics)


class Map:
    def __init__(self, pool: _native.Pool, jobs: _native.Map, count: int) -> None:
        self._pool, self._jobs, self._count = pool, jobs, count

    def __len__(self) -> int:
        return self._count

    def __call__(self, shared: Any = None, params: Any = None) -> list[Any]:
        """Each job's output, flattened, in job order. `params` has an array for each job.

        If either argument is made of tensors, so are the outputs, and gradients flow to both.
        """
        if isinstance(shared, dict):
            raise TypeError("shared is one array of numbers, not a dict")
        is_list = isinstance(params, list | tuple)
        torch = sys.modules.get("torch")
        if torch and any(
            torch.is_tensor(it) for it in (shared, *(params if is_list else [params]))
        ):
            from shoal.torch._map import call

            return call(self, shared, params)
        shared = None if shared is None else numpy.asarray(shared)
        params, rows = flatten(numpy, params, self._count)
        return split(*self.run(Form(False, False, Layout.of(shared), rows), shared, params))

    def run(self, form: Form, shared: Any, params: Rows) -> Rows:
        values = numpy.ascontiguousarray(() if shared is None else shared, numpy.float64)
        rows = numpy.ascontiguousarray(params[0], numpy.float64), params[1]
        outputs, ends = self._pool.call(self._jobs, pickle.dumps(form), values, rows)
        return numpy.frombuffer(outputs), numpy.frombuffer(ends, numpy.int64)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        torch = sys.modules.get("torch")
        # A slice of a tensor would take all the rest with it.
        if torch and type(value) is torch.Tensor and value._is_view():
            return value.detach().clone().__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        return super().reducer_override(value)


def _pickled(value: Any) -> bytes:
    _Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


def run_pool(main: Callable[[Pool], T]) -> T:
    """Runs `main` on one worker. The others serve its maps, and exit when it returns.

    If that worker is lost, another runs `main` from the start.
    """
    pool = Pool(world := init())
    if not world._world.is_supervised():
        pool._pool.serve()
        return main(pool)
    world._finishes_at_exit = False
    while pool._pool.serve():
        try:
            result = main(pool)
            pool._pool.finish()
            return result
        except _native.MembershipChanged:
            pass  # This worker was out of touch, and another has taken over.
    sys.exit(0)
