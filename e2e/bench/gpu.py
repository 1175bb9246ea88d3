"""One worker's table on a GPU, beside PyTorch's sparse Embedding with Adagrad.

Each contestant makes two passes over the same batches, and is timed on the second. Their rows must agree.
"""

import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import shoal
import torch
from common import figure, table
from tables_rank import EPS, FIRST, IDS, RATE, ROWS, scattered


class Case(NamedTuple):
    name: str
    dim: int
    ids: int
    exponent: float
    """Of Zipf's law. At 0 the ids are uniform."""
    batches: int
    is_all_cached: bool


CASES = [
    Case("All rows cached", 16, IDS, 1.05, 100, True),
    Case("All rows cached", 64, IDS, 1.05, 100, True),
    Case("All rows cached, 2M uniform ids", 128, 1 << 21, 0, 6, True),
    Case("A tenth cached", 16, IDS, 1.05, 100, False),
    Case("A tenth cached", 64, IDS, 1.05, 100, False),
]


def seconds_each(step: Callable[[int], object], count: int, device: torch.device) -> float:
    for _ in range(2):
        torch.zeros(1, device=device).item()
        start = time.perf_counter()
        for number in range(count):
            step(number)
        torch.zeros(1, device=device).item()
    return (time.perf_counter() - start) / count


def race(case: Case, shrink: int, device: torch.device, theirs_on: torch.device) -> list[float]:
    """The seconds a step of the rival's and of Shoal's takes, and the bytes that it has to move."""
    rows, count, world = ROWS // shrink, case.ids // shrink, shoal.init()
    odds = np.cumsum(np.arange(1, rows + 1) ** -float(case.exponent))
    draws = np.random.default_rng(1).random((case.batches, count))
    on_host = torch.from_numpy(scattered(np.searchsorted(odds, draws * odds[-1])) % rows)
    ids, gradient = on_host.to(device), (torch.rand(count, case.dim) / 1000).to(device)

    rival = torch.nn.Embedding.from_pretrained(
        torch.zeros(rows, case.dim, device=theirs_on), freeze=False, sparse=True
    )
    optimizer = torch.optim.Adagrad(rival.parameters(), RATE, 0, 0, FIRST, EPS)
    their_ids = on_host.to(theirs_on)

    def their_step(number: int) -> None:
        rival(their_ids[number]).to(device).backward(gradient)
        optimizer.step()
        optimizer.zero_grad()

    e = shoal.embedding
    rule = e.Adagrad(RATE, eps=EPS, initial_accumulator_value=FIRST)
    cache_rows = rows if case.is_all_cached else rows // 10
    ours = e.Table(repr(case), case.dim, rule, e.Constant(0), cache_rows=cache_rows)

    def our_step(number: int) -> None:
        ours.lookup(ids[number])
        ours.push(ids[number], gradient)
        ours.step()
        if not case.is_all_cached:
            ours.prefetch(on_host[(number + 1) % case.batches])
        world.checkpoint(None)

    # A row is made on the host in its first step, and reaches the GPU with its next lookup.
    ours.load(
        every := on_host.unique() if case.is_all_cached else torch.arange(rows),
        torch.zeros(len(every), case.dim),
    )
    times = [seconds_each(step, case.batches, device) for step in (their_step, our_step)]
    found, expected = ours.lookup(ids[0]).cpu(), rival(their_ids[0]).detach().cpu()
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-7)
    # Rows are read, written out and given gradients. Values and state are then read and written.
    return [*times, 4 * case.dim * (2 * count + 5 * len(on_host[0].unique()))]


def main(device: torch.device, rival: torch.device, shrink: int = 1) -> None:
    block = torch.empty((1 << 28) // shrink, device=device)
    peak = 2 * block.nbytes / seconds_each(lambda _: block.clone(), 10, device)
    lines = []
    for case in CASES:
        theirs, ours, moved = race(
            case, shrink, device, rival if case.is_all_cached else torch.device("cpu")
        )
        share = f"{moved / ours / peak:.0%}" if case.is_all_cached else ""
        cells = [figure(1e6 * theirs), f"{figure(1e6 * ours)} ({theirs / ours:.1f}×)", share]
        lines.append([case.name, str(case.dim), *cells])
    table(["Case", "Values a row", "PyTorch (µs)", "Shoal", "Of a copy's bandwidth"], lines)


if __name__ == "__main__":
    main(gpu := shoal.torch.device("cuda"), gpu)
