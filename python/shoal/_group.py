"""Groups of ranks, and their collectives."""

import functools
import math
import pickle
import sys
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, Literal, TypeVar

from shoal import _native
from shoal._objects import dumps

T = TypeVar("T")
Array = Any
"""A contiguous NumPy, PyTorch or DLPack array, in host memory or on a GPU."""
Parts = Sequence[Array] | None
"""An array for each rank. Only the root needs them."""
Op = Literal["sum", "mean", "product", "min", "max", "and", "or", "xor"]


class Pending:
    """A call that goes on in the background. Leave its arrays alone until it is over."""

    def __init__(self, pending: _native.Pending) -> None:
        self._pending = pending

    def done(self) -> bool:
        return self._pending.settle(timedelta(0))

    def wait(self) -> int | None:
        """Raises the call's error, if it had one. For a message, returns the other rank."""
        return self._pending.wait()


def _started(pending: _native.Pending | None) -> Pending | None:
    return None if pending is None else Pending(pending)


class Group:
    """Ranks that make the same collective calls in the same order.

    With `async_op=True`, a call returns a `Pending` at once. Roots and peers are ranks within the
    group. A list of `parts` has an array for each rank, and their sizes may differ.
    """

    def __init__(self, group: _native.Group) -> None:
        self._group = group

    @property
    def rank(self) -> int:
        return self._group.rank()

    @property
    def size(self) -> int:
        return self._group.size()

    @property
    def local_rank(self) -> int:
        """This rank's number among the neighbouring ranks that it shares memory with."""
        return self._group.local_rank()

    @property
    def host(self) -> str:
        """The name of this rank's pod or, outside Shoal, of its machine."""
        return self._group.host(self.rank) or ""

    def world_rank(self, rank: int) -> int:
        """The rank in the whole job of this group's `rank`."""
        if (found := self._group.world_rank(rank)) is None:
            raise ValueError(f"rank {rank} is not among {self.size} ranks")
        return found

    def empty(self, shape: int | Sequence[int], dtype: Any = "float32") -> Array:
        """An array that this group's ranks in one pod work on without copying, when all pass one.

        It is a tensor if `dtype` is PyTorch's, and otherwise a NumPy array.
        """
        import numpy

        torch = sys.modules.get("torch")
        shape = (shape,) if isinstance(shape, int | numpy.integer) else tuple(shape)
        count = math.prod(shape)
        if torch and isinstance(dtype, torch.dtype):
            memory = self._group.empty(max(count, 1) * dtype.itemsize)
            return torch.frombuffer(memory, dtype=dtype)[:count].view(shape)
        buffer: Any = self._group.empty(count * numpy.dtype(dtype).itemsize)
        return numpy.frombuffer(buffer, dtype).reshape(shape)

    def allreduce(
        self,
        array: Array,
        op: Op = "sum",
        *,
        prepare: Callable[[Array], object] | None = None,
        async_op: bool = False,
    ) -> Pending | None:
        """Combines the ranks' arrays in place. Every rank gets the same bits.

        `prepare` fills the array first, unless the group has already failed.
        """
        if prepare is not None:
            self._group.check()
            prepare(array)
        pending = self._group.allreduce(array, op, async_op)
        return None if pending is None else Pending(pending)

    def reduce(
        self, array: Array, op: Op = "sum", root: int = 0, *, async_op: bool = False
    ) -> Pending | None:
        """Combines the ranks' arrays into the root's. The others' are left as they were."""
        return _started(self._group.reduce(array, op, root, async_op))

    def reduce_scatter(
        self, parts: Sequence[Array], out: Array, op: Op = "sum", *, async_op: bool = False
    ) -> Pending | None:
        """Combines every rank's `parts[r]` into the `out` of rank `r`."""
        return _started(self._group.reduce_scatter(list(parts), out, op, async_op))

    def broadcast(self, array: Array, root: int = 0, *, async_op: bool = False) -> Pending | None:
        return _started(self._group.broadcast(array, root, async_op))

    def allgather(self, array: Array) -> Array:
        """Every rank's array, all of one shape, stacked in rank order."""
        import numpy

        if hasattr(array, "new_empty"):
            out = array.new_empty((self.size, *array.shape))
        elif hasattr(array, "__cuda_array_interface__"):
            raise TypeError("allgather cannot make such an array; use allgather_into")
        else:
            like = numpy.from_dlpack(array) if not hasattr(array, "__array__") else array
            out = numpy.empty((self.size, *like.shape), like.dtype)
        self._group.allgather(array, out, False)
        return out

    def allgather_into(
        self, array: Array, parts: Sequence[Array], *, async_op: bool = False
    ) -> Pending | None:
        """Fills `parts` with each rank's array."""
        return _started(self._group.allgather_into(array, list(parts), async_op))

    def gather(
        self, array: Array, parts: Parts = None, root: int = 0, *, async_op: bool = False
    ) -> Pending | None:
        """Fills the root's `parts` with each rank's array."""
        return _started(self._group.gather(array, self._own(parts, root), root, async_op))

    def scatter(
        self, out: Array, parts: Parts = None, root: int = 0, *, async_op: bool = False
    ) -> Pending | None:
        """Fills each rank's `out` with its one of the root's `parts`."""
        return _started(self._group.scatter(self._own(parts, root), out, root, async_op))

    def _own(self, parts: Parts, root: int) -> list[Array]:
        return list(parts) if root == self.rank and parts is not None else []

    def all_to_all(
        self, send: Sequence[Array], receive: Sequence[Array], *, async_op: bool = False
    ) -> Pending | None:
        """Gives `send[r]` to each rank `r`, and fills `receive[r]` from it."""
        return _started(self._group.all_to_all(list(send), list(receive), async_op))

    def barrier(self, *, async_op: bool = False) -> Pending | None:
        return _started(self._group.barrier(async_op))

    def broadcast_bytes(self, data: bytes | None = None, root: int = 0) -> bytes:
        """The root's bytes, whose length the others need not know."""
        return self._group.broadcast_bytes(data or b"", root)

    def allgather_object(self, own: T) -> list[T]:
        """Every rank's object, by way of pickle."""
        return [pickle.loads(data) for data in self._group.allgather_bytes(dumps(own))]

    def allreduce_object(self, own: T, combine: Callable[[T, T], T]) -> T:
        """Combines the ranks' objects in rank order. Every rank does the combining."""
        return functools.reduce(combine, self.allgather_object(own))

    def send(self, array: Array, to: int, tag: int = 0) -> None:
        """Returns once the array may change. Above 256 KiB, that takes a matching receive."""
        self.isend(array, to, tag).wait()

    def recv(self, out: Array, source: int | None = None, tag: int = 0) -> int:
        """Fills `out` from the rank `source`, or from any. Returns the sender's rank."""
        return self.irecv(out, source, tag).wait() or 0

    def isend(self, array: Array, to: int, tag: int = 0) -> Pending:
        return Pending(self._group.send(array, to, tag))

    def irecv(self, out: Array, source: int | None = None, tag: int = 0) -> Pending:
        return Pending(self._group.recv(out, source, tag))

    def create_group(self, name: str, ranks: Sequence[int]) -> "Group | None":
        """A group of `ranks`, in that order. A job's are rebuilt when its membership changes.

        Every rank must call it alike. Those that are not listed get None.
        """
        group = self._group.create_group(name, list(ranks))
        return None if group is None else Group(group)

    def group(self, name: str) -> "Group | None":
        """The group of that name, if this rank is in it now."""
        group = self._group.group(name)
        return None if group is None else Group(group)

    def destroy(self) -> None:
        """Lets the calls that were started end, and refuses later ones."""
        self._group.destroy()
