import json
import math
import sys
from typing import Any, NamedTuple

import numpy

from shoal._world import init as join
from shoal.embedding._settings import Init, Normal, Optimizer

DEFAULT_INIT = Normal(std=0.01)


class Stats(NamedTuple):
    """This worker's use of a table. Rows count once in each lookup."""

    lookups: int
    device_hits: int
    host_hits: int
    misses: int
    swaps: int
    lookup_seconds: float
    wait_seconds: float
    """Spent waiting for servers, in lookups and, for what is being prefetched, in steps."""


class Table:
    """Rows of `dim` numbers by id, on the job's servers or, with none, in every worker.

    Making one joins the job. A table of the same name is the same table, and only the learning rate
    and `cache_rows` may differ from what it was made with.
    """

    def __init__(
        self,
        name: str,
        dim: int,
        optimizer: Optimizer,
        init: Init = DEFAULT_INIT,
        seed: int = 0,
        cache_rows: int = 0,
        *,
        vocabulary: int | None = None,
        dtype: Any = "float32",
        admit_after: int = 1,
        expire_after: int | None = None,
        dense: bool = False,
    ) -> None:
        check_kinds(name, optimizer, init)
        kind = getattr(dtype, "__name__", str(dtype)).removeprefix("torch.")
        if kind not in ("float32", "float16", "f32", "f16"):
            raise ValueError(f"a table's dtype is float32 or float16, not {kind}")
        if cache_rows < 0:
            raise ValueError("cache_rows must not be negative")
        settings = {
            "name": name,
            "dim": dim,
            "optimizer": optimizer.describe(),
            "init": init.describe(),
            "seed": seed,
            "vocabulary": vocabulary,
            "dense": dense,
            "half": kind.endswith("16"),
            "admit_after": admit_after,
            "expire_after": expire_after,
        }
        self.name, self.dim, self.optimizer, self.cache_rows = name, dim, optimizer, cache_rows
        self._tables = join()._tables
        self._table = self._tables.open(json.dumps(settings, default=_plain), cache_rows)

    def lookup(self, ids: Any, insert: bool = True) -> Any:
        """A float32 row for each id, as a tensor if `ids` is one, and on its device.

        An unseen id gets its first values, which the next step stores. Without `insert` it reads as zeros.
        """
        [rows] = look_up([self], [self._query(as_ids(ids, gpu_of(ids)))], insert)
        torch = sys.modules.get("torch")
        return torch.as_tensor(rows) if torch and torch.is_tensor(ids) else rows

    def prefetch(self, ids: Any) -> None:
        """Has the cache fetch rows for a later lookup of the same ids. With no cache it does nothing."""
        self._tables.prefetch([self._query(as_ids(ids))])

    def push(self, ids: Any, gradients: Any) -> None:
        """Adds a row of `gradients` for each id to those of the next step."""
        own = as_ids(ids, gpu := gpu_of(gradients))
        rows = self._rows(own, as_floats(gradients, gpu), "gradients")
        self._tables.push([(self._query(own), rows)], 1.0, False)

    def step(self) -> None:
        """Sums all the workers' pushes, and updates each row once. Every worker calls it."""
        step_together([self], 1.0)

    def load(self, ids: Any, rows: Any) -> bool:
        """Sets rows, such as pretrained ones. Every worker calls it, with its share or with all.

        Once a checkpoint holds the table it does nothing and returns False, so that a program that
        starts again can make the same call.
        """
        own = as_ids(ids)
        return self._table.load(own, self._rows(own, as_floats(rows), "rows"))

    @property
    def steps(self) -> int:
        return self._table.steps() or 0

    def stats(self) -> Stats:
        lookups, device, host, misses, swaps, total, waiting = self._table.figures()
        return Stats(lookups, device, host, misses, swaps, total / 1e6, waiting / 1e6)

    def __len__(self) -> int:
        return self._table.count()

    def __bool__(self) -> bool:
        return True

    def _query(self, ids: Any, offsets: Any = None, weights: Any = None, mean: bool = False) -> Any:
        return self._table, ids, offsets, weights, mean

    def _rows(self, ids: Any, array: Any, what: str) -> Any:
        shape, count, wanted = tuple(array.shape), math.prod(ids.shape), (*ids.shape, self.dim)
        if shape not in (wanted, (count, self.dim)) and (count or math.prod(shape)):
            raise ValueError(f'table "{self.name}": the {what} have shape {shape}, not {wanted}')
        return array


def check_kinds(name: object, optimizer: object, init: object) -> None:
    if not isinstance(name, str):
        raise TypeError(f"a table has a name, not a size such as {name!r}: it grows as ids come")
    if not isinstance(optimizer, Optimizer) or not isinstance(init, Init):
        raise TypeError(
            "optimizer and init come from shoal.embedding, as Adagrad() and Normal() do"
        )


def step_together(tables: list[Table], factor: float) -> None:
    rates = [
        (it._table, float(lr(it.steps) if callable(lr := it.optimizer.lr) else lr)) for it in tables
    ]
    tables[0]._tables.step(rates, factor)


def look_up(tables: list[Table], queries: list[Any], insert: bool) -> list[Any]:
    """Each query's rows: NumPy arrays or, if the ids are on a GPU, tensors there."""
    if not queries:
        return []
    native, shapes = tables[0]._tables, row_shapes(tables, queries)
    if (gpu := gpu_of(queries[0][1])) is None:
        found: list[Any] = native.lookup(queries, insert)
        pairs = zip(found, shapes, strict=True)
        return [numpy.frombuffer(rows, numpy.float32).reshape(shape) for rows, shape in pairs]
    torch = sys.modules["torch"]
    rows = [torch.empty(shape, dtype=torch.float32, device=gpu) for shape in shapes]
    native.lookup_into(queries, rows, insert)
    return rows


def row_shapes(tables: list[Table], queries: list[Any]) -> list[tuple[int, ...]]:
    return [
        (*(ids.shape if offsets is None else [len(offsets)]), table.dim)
        for table, (_, ids, offsets, *_) in zip(tables, queries, strict=True)
    ]


def gpu_of(array: Any) -> Any:
    """The device of a tensor on a GPU, or else None."""
    return array.device if getattr(array, "is_cuda", False) else None


def as_ids(ids: Any, gpu: Any = None) -> Any:
    """On the host or on `gpu`. An id is its 64 bits, so -1 and 2**64 - 1 are the same."""
    if gpu is not None:
        torch = sys.modules["torch"]
        is_plain = torch.is_tensor(ids) and ids.dtype in (torch.int64, torch.int32)
        return (ids if is_plain else torch.tensor(as_ids(ids))).to(gpu, torch.int64).contiguous()
    array = numpy.asarray(ids.cpu().numpy() if hasattr(ids, "detach") else ids, order="C")
    if array.dtype.kind in "fO" and not hasattr(ids, "dtype"):
        # NumPy would round a list that has both small ids and ones from 2**63.
        items = numpy.asarray(ids, object)
        if all(isinstance(it, int | numpy.integer) and -(2**63) <= it < 2**64 for it in items.flat):
            array = numpy.array([int(it) % 2**64 for it in items.flat], numpy.uint64).reshape(
                items.shape
            )
    if array.dtype.kind not in "iu":
        raise TypeError(f"ids must be integers of up to 64 bits, not {array.dtype}")
    return (
        array.view(numpy.int64)
        if array.dtype == numpy.uint64
        else array.astype(numpy.int64, copy=False)
    )


def as_floats(values: Any, gpu: Any = None) -> Any:
    if gpu is not None:
        return sys.modules["torch"].as_tensor(values).detach().to(gpu).float().contiguous()
    if hasattr(values, "detach"):
        return numpy.asarray(values.float().numpy(force=True), order="C")
    array = numpy.asarray(values)
    if array.dtype.kind not in "fiu":
        raise TypeError(f"rows and gradients must be real numbers, not {array.dtype}")
    with numpy.errstate(over="ignore"):
        return numpy.asarray(array, numpy.float32, order="C")


def _plain(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError(f"{value!r} cannot be a table's setting")
    return value.tolist()
