"""A Trainer's work on embedding tables: stepping them with the model, and fetching rows ahead."""

import contextlib
import itertools
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves

from shoal import _native
from shoal.embedding._table import Table, as_ids, step_together
from shoal.torch._embedding import MODULES, Hooks
from shoal.torch._loading import Loader, Piece

AHEAD = 16


class Tables:
    """Those of every embedding module that the program has, for one attempt at a step."""

    def __init__(self) -> None:
        self._modules = sorted(MODULES, key=lambda module: list(module._settings))
        self.has_overflowed = False
        self.discard()

    def __bool__(self) -> bool:
        return bool(self._modules)

    def load(self) -> None:
        # The work that follows then fails too, and is done again.
        with contextlib.suppress(_native.MembershipChanged):
            for module in self._modules:
                module._load()

    def push(self, factor: float, may_overflow: bool) -> None:
        for module in self._modules:
            self.has_overflowed |= not module._push(factor, may_overflow)

    def step(self, factor: float) -> None:
        tables = {name: it for module in self._modules for name, it in module.tables.items()}
        step_together([tables[name] for name in sorted(tables)], factor)

    def discard(self) -> None:
        for module in self._modules:
            module._gradients.clear()
            module._has_trainer, module.rows.grad = True, None
            for table in module.tables.values():
                table._table.discard()


class _View(NamedTuple):
    """Where in a batch a table's ids were."""

    table: Table
    leaf: int
    part: tuple[Any, ...] | None
    """The leaf's shape and strides, and the view's with its offset. Nothing for all of the leaf."""

    def ids(self, leaves: list[Any]) -> Any:
        leaf = leaves[self.leaf] if self.leaf < len(leaves) else None
        if not isinstance(leaf, torch.Tensor) or leaf.is_floating_point():
            return None
        if self.part is None:
            return leaf
        layout, shape, strides, offset = self.part
        fits = layout == (leaf.shape, leaf.stride())
        return leaf.as_strided(shape, strides, leaf.storage_offset() + offset) if fits else None


class Lookahead:
    """Loads batches early if a table has a cache, and prefetches the ids in them.

    It learns where those are by watching which of a batch's tensors the modules are given.
    """

    def __init__(self, loader: Loader) -> None:
        self._loader = loader
        self._pieces: Iterator[Piece] = iter(())
        self._waiting: deque[tuple[Piece, Any]] = deque()
        self._leaves: list[Any] = []
        self._views: list[_View] = []

    def load(self, piece: Piece, onward: Callable[[], Iterator[Piece]]) -> Any:
        views, self._views = self._views, []
        if self._waiting and self._waiting[0][0] == piece:
            batch = self._waiting.popleft()[1]
        else:
            self._waiting.clear()
            batch = self._loader.load(piece, onward)
            self._pieces = itertools.islice(itertools.dropwhile(piece.__ne__, onward()), 1, None)
        # Two at a time, so that no one step pays for them all.
        for _ in range(min(2, AHEAD - len(self._waiting)) if views else 0):
            if (later := next(self._pieces, None)) is not None:
                self._waiting.append((later, self._loader.load(later, onward)))
                _prefetch(views, tree_leaves(self._waiting[-1][1]))
        if any(table.cache_rows for module in MODULES for table in module.tables.values()):
            self._leaves, Hooks.watch = tree_leaves(batch), self._watch
        return batch

    def _watch(self, table: Table, ids: Any) -> None:
        if not isinstance(ids, torch.Tensor) or not ids.numel():
            return
        for index, leaf in enumerate(self._leaves):
            if (
                not isinstance(leaf, torch.Tensor)
                or leaf.dtype != ids.dtype
                or not leaf.is_contiguous()
            ):
                continue
            offset = (ids.data_ptr() - leaf.data_ptr()) // ids.element_size()
            last = offset + sum(
                (size - 1) * stride for size, stride in zip(ids.shape, ids.stride(), strict=True)
            )
            if offset >= 0 and last < leaf.numel():
                is_whole = ids.numel() == leaf.numel() and ids.is_contiguous()
                part = (leaf.shape, leaf.stride()), ids.shape, ids.stride(), offset
                return self._views.append(_View(table, index, None if is_whole else part))


def _prefetch(views: list[_View], leaves: list[Any]) -> None:
    queries = [
        view.table._query(as_ids(ids)) for view in views if (ids := view.ids(leaves)) is not None
    ]
    # An id that is wrong is for its own step to report.
    with contextlib.suppress(ValueError):
        views[0].table._tables.prefetch(queries)
