"""Turning pieces of steps into batches, here or in worker processes that load ahead."""

import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset, default_collate


class Piece(NamedTuple):
    step: int
    """The job's steps before its own."""
    start: int
    stop: int
    rows: list[int]
    """Empty for a stream."""


def count_rows(data: Any) -> int | None:
    """Nothing for a stream."""
    if isinstance(data, DataLoader):
        raise TypeError("pass the DataLoader's dataset instead: the trainer does the batching")
    if not isinstance(data, IterableDataset):
        if hasattr(data, "__len__") and hasattr(data, "__getitem__"):
            return len(data)
        if callable(data):
            return None
    raise TypeError(
        f"a {type(data).__name__} cannot give a step's samples again after a failure. Pass a data set "
        "with __len__ and __getitem__ or, for a stream, a function (step, start, stop) -> batch"
    )


def seed_generators(*key: int) -> None:
    seed = hash(key) % 2**63
    torch.default_generator.manual_seed(seed % 2**32)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)
    random.seed(seed)
    numpy.random.seed(seed % 2**32)


class Source(Dataset[Any]):
    def __init__(self, data: Any, collate: Callable[[list[Any]], Any] | None, seed: int) -> None:
        self._data, self._collate, self._seed = data, collate, seed

    def __getitem__(self, piece: Piece) -> Any:
        data, rows = self._data, piece.rows
        if type(data) is TensorDataset and self._collate is None:
            index = torch.from_numpy(numpy.array(rows))
            return [tensor.index_select(0, index.to(tensor.device)) for tensor in data.tensors]
        seed_generators(self._seed, piece.step, piece.start, 1)
        if not rows:
            return data(piece.step, piece.start, piece.stop)
        many = getattr(data, "__getitems__", None)
        return (self._collate or default_collate)(
            many(rows) if many else [data[row] for row in rows]
        )


class Loader:
    def __init__(self, source: Source, workers: int) -> None:
        self._source, self._order = source, _Order()
        self._expected: Iterator[Piece] = iter(())
        self._batches: Iterator[Any] = iter(())
        self._loader: Iterable[Any] | None = None
        if workers:
            self._loader = DataLoader(
                source,
                batch_size=None,
                sampler=self._order,
                num_workers=workers,
                collate_fn=_unchanged,
                persistent_workers=True,
                generator=torch.Generator(),
            )

    def load(self, piece: Piece, onward: Callable[[], Iterator[Piece]]) -> Any:
        """`onward` gives this piece and those that will follow it, if nothing changes."""
        if self._loader is None:
            return self._source[piece]
        if next(self._expected, None) != piece:
            self._order.onward, self._expected = onward, onward()
            next(self._expected)
            self._batches = iter(self._loader)
        return next(self._batches)


class _Order:
    onward: Callable[[], Iterator[Piece]]

    def __iter__(self) -> Iterator[Piece]:
        return self.onward()


def _unchanged(batch: Any) -> Any:
    return batch
