"""One rank of training.py. Usage: training_rank.py step|pause|map|mpi4py"""

import gc
import json
import os
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import numpy as np
import shoal

JOBS = 1000
JOB_SECONDS = {"10 µs": (10e-6, 60), "1 ms": (1e-3, 4)}
"""With the number of calls to time."""


def show(name: str, seconds: float) -> None:
    print(json.dumps({"op": name, "median_us": seconds * 1e6}), flush=True)


def contest(
    trainer: Any, own: Any, make: Callable[[], Any], loss: Callable[[Any], Any]
) -> dict[str, float]:
    """The seconds of a step, on rank 0. `own` is the trainer's model, which `make` makes again.

    The contenders take turns at every step, and the slowest rank sets its time.
    """
    import torch
    import torch.distributed as dist

    def fresh() -> Any:
        torch.manual_seed(0)
        return make()

    def plain_step(model: Any, optimizer: torch.optim.Optimizer) -> None:
        optimizer.zero_grad()
        loss(model).backward()
        optimizer.step()

    def trainer_step() -> None:
        next(batches)
        loss(own).backward()
        trainer.step()

    def schedule(name: str) -> None:
        policy = os.SCHED_BATCH if "Gloo" in name else os.SCHED_OTHER
        os.sched_setscheduler(0, policy, os.sched_param(0))

    models, world = {"no DDP": fresh()}, trainer.world
    for name in ["Gloo", "Shoal"]:
        schedule(name)  # For the threads that it starts.
        models[f"DDP on {name}"] = torch.nn.parallel.DistributedDataParallel(
            fresh(),
            gradient_as_bucket_view=True,
            process_group=dist.new_group(backend=name.lower()),
        )
    steps: dict[str, Callable[[], None]] = {
        name: partial(plain_step, model, torch.optim.SGD(model.parameters(), lr=0.01))
        for name, model in models.items()
    }
    batches = iter(trainer.batches(lambda *_: None, 12 * world.size, steps=23))
    times = defaultdict(list)
    for name, one_step in 23 * [*steps.items(), ("Trainer", trainer_step)]:
        schedule(name)
        world.barrier()
        start = time.perf_counter()
        one_step()
        times[name].append(time.perf_counter() - start)
    assert not list(batches)
    theirs = [*models["DDP on Gloo"].parameters()]
    torch.testing.assert_close([*own.parameters()], theirs, atol=1e-3, rtol=1e-3)
    slowest = np.array([each[3:] for each in times.values()])
    world.allreduce(slowest, "max")
    models.clear(), steps.clear(), gc.collect()  # type: ignore[func-returns-value]
    return dict(zip(times, np.median(slowest, 1), strict=True)) if world.rank == 0 else {}


def step() -> None:
    import torch
    import torch.distributed as dist
    from torch import nn

    def mlp() -> nn.Module:
        layers = [[nn.Linear(inputs, 2048), nn.ReLU()] for inputs in (1024, 2048, 2048)]
        return nn.Sequential(*(it for layer in layers for it in layer), nn.Linear(2048, 10))

    dist.init_process_group("gloo")
    torch.manual_seed(0)
    trainer = shoal.torch.Trainer(own := mlp(), torch.optim.SGD(own.parameters(), lr=0.01))
    torch.manual_seed(trainer.world.rank)
    x, y = torch.randn(32, 1024), torch.randint(10, (32,))
    times = contest(trainer, own, mlp, lambda model: nn.functional.cross_entropy(model(x), y))
    for name, seconds in times.items():
        show(name, seconds)
    dist.destroy_process_group()


def pause() -> None:
    import torch

    model = torch.nn.ParameterList(
        torch.nn.Parameter(torch.rand(1_000_000), False) for _ in range(100)
    )
    model.append(torch.nn.Parameter(torch.zeros(1)))
    trainer = shoal.torch.Trainer(model, torch.optim.SGD([model[-1]]))
    saves, ends = [], []
    for _ in range(3 * (trainer.world.rank == 0)):
        start = time.perf_counter()
        with open("rival.pt", "wb") as file:
            torch.save(model.state_dict(), file)
            file.flush()
            os.fsync(file.fileno())
        saves.append(time.perf_counter() - start)
    for _ in trainer.batches(lambda *_: None, 2, steps=1100):
        model[-1].sum().backward()
        time.sleep(0.01)  # Stands in for an accelerator.
        trainer.step()
        ends.append(time.perf_counter())
    if trainer.world.rank == 0:
        gaps = sorted(np.diff(ends))
        show("torch.save with fsync", median(saves))
        show("Trainer's pause", gaps[-2] - median(gaps))  # The middle one of three.


def job(shared: Any, own: Any, data: Any) -> Any:
    end = time.perf_counter() + shared[0]
    output = own * data
    while time.perf_counter() < end:
        pass
    return output


def time_calls(name: str, call: Callable[[Any, Any], Any], is_root: bool) -> None:
    params = np.random.default_rng(0).random((JOBS, 4))
    for label, (seconds, count) in JOB_SECONDS.items():
        times = []
        for _ in range(count):
            start = time.perf_counter()
            outputs = call(np.array([seconds]), params)
            times.append(time.perf_counter() - start)
        if is_root:
            assert np.array_equal(outputs, 2 * params)
            show(f"{label} jobs, {name}", median(times[1:]))


def with_pool(pool: Any) -> None:
    time_calls(f"Shoal on {pool.size}", pool.map_rect(job, np.full((JOBS, 4), 2.0)), True)


def with_mpi4py() -> None:
    """Typed buffers, with the data in place and the outputs' lengths known beforehand."""
    import mpi4py  # type: ignore[import-not-found]

    mpi4py.rc.thread_level = "single"
    from mpi4py import MPI

    comm = MPI.COMM_WORLD
    data = list(np.full((JOBS // comm.size, 4), 2.0))

    def call(shared: Any, params: Any) -> Any:
        comm.Bcast(shared)
        comm.Scatter(params, own := np.empty((len(data), 4)))
        outputs = np.array([job(shared, *pair) for pair in zip(own, data, strict=True)])
        comm.Gather(outputs, whole := np.empty_like(params))
        return list(whole)

    time_calls("mpi4py on 2", call, comm.rank == 0)


CASES: dict[str, Callable[[], object]] = {
    "step": step,
    "pause": pause,
    "map": lambda: shoal.run_pool(with_pool),
    "mpi4py": with_mpi4py,
}
if __name__ == "__main__":
    CASES[sys.argv[1]]()
