"""One contestant of shapes.py: sums bags of rows through PyTorch, and applies Adagrad.

Usage: shapes_tables.py CONTESTANT CASE
"""

import json
import sys
import time
from collections.abc import Callable
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import torch
from tables_rank import EPS, FIRST, RATE

BATCHES = 12
Step = Callable[[int], Any]
"""Trains on the batch of that number, and returns the first table's sums."""


class Shape(NamedTuple):
    tables: int
    rows: int
    dim: int
    bags: int
    bag: int = 1
    is_uniform: bool = False


SHAPES = {
    "64 ids": Shape(1, 100_000, 16, 64),
    "100,000 uniform ids": Shape(1, 10_000_000, 16, 100_000, is_uniform=True),
    "A million ids": Shape(1, 10_000_000, 16, 1_000_000),
    "Rows of 1,024 values, 8,192 ids": Shape(1, 100_000, 1024, 8192),
    "300 tables, 256 ids each": Shape(300, 10_000, 32, 256),
    "26 tables, 2,048 bags of 20 each": Shape(26, 100_000, 64, 2048, 20),
}


def draw(shape: Shape) -> torch.Tensor:
    """By batch and table. The odds of an id fall as one over its rank, unless they are uniform."""
    uniform = np.random.default_rng(0).random((BATCHES, shape.tables, shape.bags * shape.bag))
    ranks = uniform * shape.rows if shape.is_uniform else shape.rows**uniform
    return torch.from_numpy(ranks.astype(np.int64) * 6_180_339 % shape.rows)


def with_shoal(case: str, shape: Shape, ids: torch.Tensor, pushed: torch.Tensor) -> Step:
    import shoal
    from shoal.embedding import Adagrad, Constant

    names = [f"{case} {number}" for number in range(shape.tables)]
    optimizer = Adagrad(RATE, eps=EPS, initial_accumulator_value=FIRST)
    bags = shoal.torch.EmbeddingBags(dict.fromkeys(names, shape.dim), optimizer, init=Constant(0))
    inputs = [
        dict(zip(names, batch.view(shape.tables, shape.bags, shape.bag), strict=True))
        for batch in ids
    ]
    world, gradients = shoal.init(), [it.contiguous() for it in pushed.split(shape.dim, 1)]

    def step(batch: int) -> Any:
        sums = list(bags(inputs[batch]).values())
        torch.autograd.backward(sums, gradients)
        bags.step()
        bags.zero_grad()
        world.checkpoint(None)
        return sums[0]

    return step


def with_fbgemm(_: str, shape: Shape, ids: torch.Tensor, pushed: torch.Tensor) -> Step:
    from tables_rank import fbgemm_tables

    tables = fbgemm_tables([shape.rows] * shape.tables, shape.dim)
    offsets = torch.arange(shape.tables * shape.bags + 1) * shape.bag

    def step(batch: int) -> Any:
        sums = tables(ids[batch].flatten(), offsets)
        sums.backward(pushed)
        return sums[:, : shape.dim]

    return step


def main(who: str, wanted: str) -> None:
    for case, shape in SHAPES.items():
        if wanted not in case:
            continue
        torch.manual_seed(0)
        pushed = torch.rand(shape.bags, shape.tables * shape.dim) / 100
        step = (with_shoal if "Shoal" in who else with_fbgemm)(case, shape, draw(shape), pushed)
        times = []
        for batch in [*range(BATCHES)] * 3:
            start = time.perf_counter()
            sums = step(batch)
            times.append(time.perf_counter() - start)
        figures = {"ms": median(times[BATCHES:]) * 1e3, "checksum": sums.double().sum().item()}
        print(json.dumps({"op": case, "who": who, **figures}), flush=True)


main(*sys.argv[1:])
