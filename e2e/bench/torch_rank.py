"""One rank of calls.py. Usage: torch_rank.py BACKEND CALL:BYTES...

BYTES is what one rank sends another. Results are checked after each sample.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist

WARM_UPS, LEAST, MOST, SECONDS = 2, 5, 500, 0.1
Case = tuple[Callable[[], object], torch.Tensor, torch.Tensor]
"""The call, the tensor that it fills, and each of that tensor's blocks' value afterwards."""


def case(name: str, size: int) -> Case:
    call, _, dtype_name = name.partition(" ")
    dtype = getattr(torch, dtype_name or "float32")
    rank, ranks, count = dist.get_rank(), dist.get_world_size(), size // dtype.itemsize
    own, each = rank + 1, torch.arange(1, ranks + 1)
    one = torch.full((count,), own, dtype=dtype)

    def many() -> torch.Tensor:
        return one.repeat(ranks)

    match call:
        case "all_reduce":
            return partial(dist.all_reduce, one), one, each.sum()
        case "broadcast":
            return partial(dist.broadcast, one, 0), one, each[0]
        case "reduce":
            return partial(dist.reduce, one, 0), one, each.sum()
        case "all_gather":
            return partial(dist.all_gather_single, out := many(), one), out, each
        case "reduce_scatter":
            return partial(dist.reduce_scatter_single, one, many()), one, each.sum()
        case "all_to_all":
            return partial(dist.all_to_all_single, out := many(), many()), out, each
        case "send":
            move = partial(dist.recv, one, rank - 1) if rank % 2 else partial(dist.send, one, own)
            return move, one, each[rank - rank % 2]
    raise ValueError(name)


def measure(name: str, size: int) -> None:
    call, filled, expected = case(name, size)
    times, start, done = list[float](), time.perf_counter(), torch.zeros(1)
    while not done:
        filled.fill_(dist.get_rank() + 1)
        dist.barrier()
        began = time.perf_counter()
        call()
        times.append(time.perf_counter() - began)
        dist.barrier()
        is_scratch = name == "reduce" and dist.get_rank() > 0  # Gloo works in it.
        assert is_scratch or (filled.view(expected.numel(), -1) == expected.view(-1, 1)).all()
        samples, late = len(times) - WARM_UPS, time.perf_counter() - start > SECONDS
        done[0] = samples >= MOST or (samples >= LEAST and late)
        dist.all_reduce(done)
    slowest = torch.tensor(times[WARM_UPS:])
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    if dist.get_rank() == 0:
        row = {"op": name, "bytes": size, "median_us": slowest.median().item() * 1e6}
        print(json.dumps(row), flush=True)


if os.getenv("RANK_BATCH"):
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
dist.init_process_group(sys.argv[1])
for argument in sys.argv[2:]:
    name, size = argument.split(":")
    measure(name, int(size))
dist.barrier()
dist.destroy_process_group()
