"""One contestant of the tables suite: looks up a batch of ids and applies Adagrad, again and again.

The ids follow Zipf's law with exponent 1.05 over ten million rows. Each makes two passes over 100
batches, of which the first inserts the rows, and is timed on the best quarter of the second.
"""

import ctypes
import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

ROWS, FIELDS, IDS, BATCHES = 10_000_000, 26, 4096 * 26, 100
# Steps after which a contestant has its buffers, so that what it grows by is rows.
WARM = 5
RATE, EPS, FIRST = 0.01, 1e-8, 0.1
Contestant = tuple[Callable[[int], object], Callable[[Any], Any], Callable[[], int]]
"""A step on the batch of that number, the rows of some ranks, and the table's resident bytes."""


def draw_ranks() -> Any:
    """The first contestant leaves them for the others."""
    kept = Path(os.environ["BENCH_SCRATCH"], "ranks.npy")
    if not kept.exists():
        odds = np.cumsum(np.arange(1, ROWS + 1) ** -1.05)
        np.save(
            kept, np.searchsorted(odds, np.random.default_rng(1).random((BATCHES, IDS)) * odds[-1])
        )
    return np.load(kept)


def scattered(ranks: Any) -> Any:
    """Places in a table of fixed size, with the hot rows apart."""
    return ranks * 6_180_339 % ROWS


def hashed(ranks: Any) -> Any:
    return (ranks + 1) * -7046029254386353131


def resident(pid: object = "self") -> int:
    ctypes.CDLL(None).malloc_trim(0)
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * 4096


def servers() -> list[str]:
    """The suite has a process namespace of its own, so these are this job's."""
    commands = Path("/proc").glob("[0-9]*/cmdline")
    return [
        it.parent.name
        for it in commands
        if it.read_bytes().endswith(b"\0serve\0") and b"agent" not in it.read_bytes()
    ]


def open_table(dim: int, cache_rows: int = 0) -> Any:
    from shoal.embedding import Adagrad, Constant, Table

    optimizer = Adagrad(RATE, eps=EPS, initial_accumulator_value=FIRST)
    return Table("bench", dim, optimizer, Constant(0), cache_rows=cache_rows)


def with_shoal(ranks: Any, gradient: Any) -> Contestant:
    import shoal

    table, ids, world = open_table(gradient.shape[1]), hashed(ranks), shoal.init()

    def step(batch: int) -> None:
        table.lookup(ids[batch])
        table.push(ids[batch], gradient)
        table.step()
        world.checkpoint(None)

    return (
        step,
        lambda some: table.lookup(hashed(some)),
        lambda: resident(next(iter(servers()), "self")),
    )


def fbgemm_tables(rows: list[int], dim: int, **options: Any) -> Any:
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as ops

    tables = ops.SplitTableBatchedEmbeddingBagsCodegen(
        [(count, dim, ops.EmbeddingLocation.HOST, ops.ComputeDevice.CPU) for count in rows],
        optimizer=ops.OptimType.EXACT_ADAGRAD,
        learning_rate=RATE,
        eps=EPS,
        stochastic_rounding=False,
        bounds_check_mode=ops.BoundsCheckMode.NONE,
        device="cpu",
        **options,
    )
    for weights, state in zip(
        tables.split_embedding_weights(), tables.split_optimizer_states(), strict=True
    ):
        weights.zero_()
        state[0].fill_(FIRST)
    return tables


def with_fbgemm(ranks: Any, gradient: Any) -> Contestant:
    import torch

    # It takes its ids field by field.
    ids = torch.from_numpy(scattered(ranks)).view(BATCHES, -1, FIELDS).transpose(1, 2).flatten(1)
    offsets, pushed = torch.arange(IDS + 1), torch.from_numpy(gradient).view(IDS // FIELDS, -1)
    table = fbgemm_tables([ROWS], gradient.shape[1], feature_table_map=[0] * FIELDS)
    weights = table.split_embedding_weights()[0]
    return (
        lambda batch: table(ids[batch], offsets).backward(pushed),
        lambda some: weights[scattered(some)],
        resident,
    )


SERVED: list[Any] = []


def rpc_create(dim: int) -> None:
    import torch

    SERVED[:] = torch.zeros(ROWS, dim), torch.full((ROWS, dim), FIRST)


def rpc_pull(ids: Any) -> Any:
    return SERVED[0].index_select(0, ids)


def rpc_push(all_ids: Any, sums: Any) -> None:
    # In pieces whose temporaries stay in cache.
    for ids, gradient in zip(all_ids.split(2048), sums.split(2048), strict=True):
        squares = SERVED[1].index_select(0, ids).addcmul_(gradient, gradient)
        SERVED[1].index_copy_(0, ids, squares)
        SERVED[0].index_copy_(
            0, ids, rpc_pull(ids).addcdiv_(gradient, squares.sqrt_().add_(EPS), value=-RATE)
        )


def rpc_join(rank: int) -> Any:
    from torch.distributed import rpc

    os.environ.update(TP_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
    options = rpc.TensorPipeRpcBackendOptions(
        init_method="tcp://127.0.0.1:29511",
        num_worker_threads=1,
        _transports=["uv"],
        _channels=["basic"],
    )
    rpc.init_rpc(str(rank), rank=rank, world_size=2, rpc_backend_options=options)
    return rpc


def with_rpc(ranks: Any, gradient: Any) -> Contestant:
    """A parameter server over TCP. The worker finds the distinct ids and sums their gradients."""
    import atexit
    import subprocess

    import pandas
    import torch

    server = subprocess.Popen([sys.executable, __file__, "rpc-server"])
    rpc, ids, pushed = rpc_join(0), scattered(ranks), torch.from_numpy(gradient)
    pending: list[Any] = []
    atexit.register(lambda: (rpc.shutdown(), server.wait()))
    rpc.rpc_sync("1", rpc_create, (gradient.shape[1],))
    out = torch.empty_like(pushed)

    def pull(some: Any) -> Any:
        while pending:
            pending.pop().wait()
        return rpc.rpc_sync("1", rpc_pull, (some,))

    def step(batch: int) -> None:
        places, distinct = map(torch.from_numpy, pandas.factorize(ids[batch]))
        torch.index_select(pull(distinct), 0, places, out=out)
        sums = torch.zeros(len(distinct), pushed.shape[1]).scatter_add_(
            0, places[:, None].expand_as(pushed), pushed
        )
        pending.append(rpc.rpc_async("1", rpc_push, (distinct, sums)))

    return step, lambda some: pull(torch.from_numpy(scattered(some))), lambda: resident(server.pid)


def is_right(rows: Any, ranks: Any, gradient: Any, passes: int) -> bool:
    """Against Adagrad in float64, for the first of the first batch's ids."""
    expected = np.zeros(rows.shape)
    for row, rank in zip(expected, ranks[0], strict=False):
        squares = FIRST
        for total in [gradient[batch == rank].sum(0, np.float64) for batch in ranks] * passes:
            squares = squares + total**2
            row -= RATE * total / (np.sqrt(squares) + EPS)
    return bool(np.linalg.norm(rows - expected) < 1e-5 * np.linalg.norm(expected))


def emit(**fields: object) -> None:
    print(json.dumps({"op": "tables", **fields}), flush=True)


def gradients(dim: int) -> Any:
    return np.random.default_rng(2).uniform(-0.01, 0.01, (IDS, dim)).astype(np.float32)


def throughput(name: str, dim: int) -> None:
    ranks, gradient = draw_ranks(), gradients(dim)
    step, read, memory = {"shoal": with_shoal, "fbgemm": with_fbgemm, "rpc": with_rpc}[name](
        ranks, gradient
    )
    times: list[float] = []
    sizes = []
    for batch in [*range(BATCHES)] * 2:
        if len(times) in (WARM, BATCHES + WARM):
            read(ranks[0, :1].copy())  # The last step may be applied only when it is needed.
            sizes.append(memory())
        start = time.perf_counter()
        step(batch)
        times.append(time.perf_counter() - start)
    first, second = np.reshape(times, (2, -1))
    added = np.count_nonzero(np.bincount(ranks.ravel())) - len(np.unique(ranks[:WARM]))
    emit(
        speed=IDS / second.reshape(4, -1).mean(1).min() / 1e6,
        inserting=IDS / first[WARM:].mean() / 1e6,
        row_bytes=(sizes[1] - sizes[0]) / added,
        correct=is_right(np.asarray(read(ranks[0, :16].copy())), ranks, gradient, 2),
    )


def cached(cache_rows: int, dim: int) -> None:
    """Each step sleeps for 20 ms, as if a device were computing."""
    ranks, gradient, table = draw_ranks(), gradients(dim), open_table(dim, cache_rows)
    ids, marks = hashed(ranks), []
    for step in range(2 * BATCHES):
        marks.append((time.perf_counter(), table.stats()))
        table.lookup(ids[step % BATCHES])
        table.prefetch(ids[(step + 4) % BATCHES])
        time.sleep(0.02)
        table.push(ids[step % BATCHES], gradient)
        table.step()
    (start, before), (end, after) = marks[BATCHES], marks[-1]
    each = 1e3 / (BATCHES - 1)
    emit(
        step_ms=(end - start) * each,
        lookup_ms=(after.lookup_seconds - before.lookup_seconds) * each,
        wait_ms=(after.wait_seconds - before.wait_seconds) * each,
        correct=is_right(table.lookup(ids[0, :16]), ranks, gradient, 2),
    )


def load(table: Any, rows: int) -> float:
    start, some = time.perf_counter(), np.zeros((1_000_000, table.dim), np.float32)
    for first in range(0, rows, len(some)):
        table.load(hashed(np.arange(first, first + len(some))), some)
    assert len(table) == rows
    return time.perf_counter() - start


def loading(rows: int) -> None:
    table = open_table(8)
    before = resident(servers()[0])
    emit(seconds=load(table, rows), row_bytes=(resident(servers()[0]) - before) / rows)


def resizing() -> None:
    import subprocess
    from concurrent.futures import ThreadPoolExecutor

    import shoal

    ranks, gradient = draw_ranks(), gradients(16)
    load(open_table(16), ROWS)
    step, read, _ = with_shoal(ranks, gradient)
    folder = os.environ["SHOAL_SCRATCH"]

    def resize(count: int) -> None:
        subprocess.run(
            ["shoal", "scale", "job", "--local", f"--servers={count}"],
            check=True,
            stdout=subprocess.DEVNULL,
        )
        has_moved = False
        while True:
            time.sleep(0.1)
            tables = json.loads(Path(folder, "job.json").read_text())["status"]["embedding"]
            has_moved |= tables["movingShards"] > 0
            if has_moved and tables["movingShards"] == 0 and len(servers()) == count:
                return

    done = 0
    with ThreadPoolExecutor() as pool:
        for change, work in [
            ("none", lambda: time.sleep(3)),
            ("2 → 3", lambda: resize(3)),
            ("3 → 2", lambda: resize(2)),
        ]:
            marks, changing = [time.perf_counter()], pool.submit(work)
            while not changing.done():
                step(done % BATCHES)
                done, marks = done + 1, [*marks, time.perf_counter()]
            changing.result()
            times = np.diff(marks)[5 * (change == "none") :] * 1e3
            emit(
                change=change,
                seconds=marks[-1] - marks[0],
                median_ms=np.median(times),
                most_ms=times.max(),
            )
    for batch in range(done % BATCHES, BATCHES):
        step(batch)
    emit(correct=is_right(read(ranks[0, :16]), ranks, gradient, shoal.init().version // BATCHES))


if __name__ == "__main__":
    case, numbers = sys.argv[1], [int(word) for word in sys.argv[2:]]
    if case == "rpc-server":
        rpc_join(1).shutdown()
    elif case in ("shoal", "fbgemm", "rpc"):
        throughput(case, *numbers)
    else:
        cases: list[Callable[..., None]] = [cached, loading, resizing]
        {it.__name__: it for it in cases}[case](*numbers)
