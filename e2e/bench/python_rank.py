"""One rank of a Python benchmark. Usage: python_rank.py gloo|backend|arrays|mpi4py BYTES..."""

import atexit
import json
import os
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

WARM_UPS, LEAST, MOST, SECONDS = 2, 7, 2000, 0.15


class Library(NamedTuple):
    rank: int
    ranks: int
    barrier: Callable[[], object]
    reducer: Callable[[Any, str], Callable[[], object]]
    """Gives the call that reduces a NumPy array in place with "sum" or "max"."""


def with_torch(backend: str) -> Library:
    import torch
    import torch.distributed as dist

    if os.getenv("RANK_BATCH"):  # Gloo is faster when its threads do not preempt each other.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    dist.init_process_group(backend)
    atexit.register(dist.destroy_process_group)

    def reducer(array: Any, op: str) -> Callable[[], object]:
        return partial(dist.all_reduce, torch.from_numpy(array), getattr(dist.ReduceOp, op.upper()))

    return Library(dist.get_rank(), dist.get_world_size(), dist.barrier, reducer)


def with_arrays() -> Library:
    import shoal

    world = shoal.init()
    return Library(world.rank, world.size, world.barrier, partial(partial, world.allreduce))


def with_mpi4py() -> Library:
    import mpi4py  # type: ignore[import-not-found]

    mpi4py.rc.thread_level = "single"  # The default turns locking on.
    from mpi4py import MPI

    def reducer(array: Any, op: str) -> Callable[[], object]:
        typed = [array, MPI.FLOAT if array.dtype == np.float32 else MPI.DOUBLE]
        return partial(comm.Allreduce, MPI.IN_PLACE, typed, getattr(MPI, op.upper()))

    comm = MPI.COMM_WORLD
    return Library(comm.rank, comm.size, comm.Barrier, reducer)


def measure(library: Library, size: int) -> None:
    rank, ranks, barrier, reducer = library
    calls = 16 if size <= 4096 else 1
    pattern = (np.arange(size // 4, dtype=np.int32) & 255).astype(np.float32)
    expected = (ranks * pattern + ranks * (ranks + 1) // 2) * float(ranks) ** (calls - 1)
    data, times, start = np.empty_like(pattern), list[float](), time.perf_counter()
    call, done = reducer(data, "sum"), np.zeros(1)
    while not done[0]:
        np.add(pattern, rank + 1, out=data)
        barrier()
        began = time.perf_counter()
        for _ in range(calls):
            call()
        times.append((time.perf_counter() - began) / calls)
        barrier()
        assert np.array_equal(data, expected) or np.allclose(data, expected, rtol=1e-5)
        samples, late = len(times) - WARM_UPS, time.perf_counter() - start > SECONDS
        done[0] = samples >= MOST or (samples >= LEAST and late)
        reducer(done, "max")()
    slowest = np.array(times[WARM_UPS:])
    reducer(slowest, "max")()
    if rank == 0:
        row = {"op": "allreduce", "bytes": size, "median_us": np.median(slowest) * 1e6}
        print(json.dumps(row), flush=True)


LIBRARIES: dict[str, Callable[[], Library]] = {
    "gloo": partial(with_torch, "gloo"),
    "backend": partial(with_torch, "shoal"),
    "arrays": with_arrays,
    "mpi4py": with_mpi4py,
}
chosen = LIBRARIES[sys.argv[1]]()
for argument in sys.argv[2:]:
    measure(chosen, int(argument))
chosen.barrier()
