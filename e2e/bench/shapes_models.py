"""The PyTorch programs of shapes.py. Usage: shapes_models.py meet|steps|loading|saving [CASE]"""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def emit(case: str, who: str, seconds: float) -> None:
    print(json.dumps({"op": case, "who": who, "ms": seconds * 1e3}), flush=True)


def timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def meet() -> None:
    dist.init_process_group("gloo")
    dist.destroy_process_group()


class Residual(nn.Sequential):
    def forward(self, input: torch.Tensor) -> Any:
        return input + super().forward(input) / 10


def convolutions() -> nn.Module:
    layers = [[nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16), nn.Tanh()] for _ in range(50)]
    return nn.Sequential(*(Residual(*layer) for layer in layers))


def transformer() -> nn.Module:
    layer = nn.TransformerEncoderLayer(256, 4, 1024, dropout=0, batch_first=True)
    return nn.TransformerEncoder(layer, 6)


MODELS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "One small layer": (lambda: nn.Linear(16, 16), (8, 16)),
    "2,000 tiny tensors": (lambda: nn.Sequential(*(nn.Linear(8, 8) for _ in range(1000))), (8, 8)),
    "50 convolutions with BatchNorm": (convolutions, (4, 16, 8, 8)),
    "A transformer of 4.7M parameters": (transformer, (2, 16, 256)),
}


def steps(wanted: str) -> None:
    """A job has one Trainer, so it holds all the models, and one is trained at a time."""
    import shoal
    from training_rank import contest

    dist.init_process_group("gloo")
    holder, stepper = nn.Sequential(), torch.optim.SGD([{"params": []}], lr=0.01)
    trainer = shoal.torch.Trainer(holder, stepper)
    for case, (make, shape) in MODELS.items():
        if wanted in case:
            torch.manual_seed(0)
            del holder[:]
            stepper.param_groups[0]["params"] = list(holder.append(make()).parameters())
            torch.manual_seed(1 + trainer.world.rank)
            loss = partial(lambda x, model: model(x).square().mean(), torch.randn(shape))
            for who, seconds in contest(trainer, holder, make, loss).items():
                emit(case, who, seconds)
    dist.destroy_process_group()


def loading(wanted: str) -> None:
    """The time of a batch of 256, with a step of one tiny parameter."""
    import shoal

    def each(batches: Iterable[Any], step: Callable[[], object]) -> float:
        ends = []
        for _ in batches:
            model(torch.ones(1)).backward()
            step()
            ends.append(time.perf_counter())
        return (ends[-1] - ends[9]) / (len(ends) - 10)

    def plain_step() -> None:
        plain.step()
        plain.zero_grad()

    tensors = TensorDataset(torch.randn(60_000, 784), torch.arange(60_000))
    cases: dict[str, tuple[Any, int]] = {
        "A TensorDataset": (tensors, 0),
        "A list of samples": (list(zip(*tensors.tensors, strict=True)), 0),
        "A list of samples, 2 processes": (list(zip(*tensors.tensors, strict=True)), 2),
        "The first 200 batches of 100 million rows": (range(10**8), 0),
    }
    for case, (data, workers) in cases.items():
        if wanted in case:
            model = nn.Linear(1, 1)
            plain = torch.optim.SGD(model.parameters())
            loader = iter(DataLoader(data, 256, shuffle=True, num_workers=workers))
            trainer = shoal.torch.Trainer(model, torch.optim.SGD(model.parameters()))
            for who, batches, step in [
                ("DataLoader", zip(range(200), loader, strict=False), plain_step),
                (
                    "Trainer",
                    trainer.batches(data, 256, steps=200, num_workers=workers),
                    trainer.step,
                ),
            ]:
                if "first" in case:
                    emit(case, who, timed(partial(each, batches, step)))
                else:
                    emit(case, who, each(batches, step))


STATES = {"400 MB": (100, 10**6), "4 GB": (100, 10**7), "20,000 tiny tensors": (20_000, 16)}


def state(case: str) -> dict[str, torch.Tensor]:
    count, size = STATES[case]
    return {str(number): torch.full((size,), float(number)) for number in range(count)}


def saving(wanted: str, command: str) -> None:
    """PyTorch's files here, and Shoal's checkpoints in a job that is run and then resumed."""
    for case in (it for it in STATES if wanted in it):
        tensors = state(case)
        with open("rival.pt", "wb") as file:
            save = timed(partial(torch.save, tensors, file))
            emit(f"Saving {case}", "PyTorch", save + timed(partial(os.fsync, file.fileno())))
        del tensors
        emit(f"Loading {case}", "PyTorch", timed(partial(torch.load, "rival.pt", mmap=False)))
        copy = ["sh", "-c", "cp rival.pt copy.pt && sync copy.pt"]
        emit(f"Exporting {case}", "cp and sync", timed(partial(subprocess.run, copy, check=True)))
        Path("copy.pt").unlink(), Path("rival.pt").unlink()  # type: ignore[func-returns-value]
        for flags in [[], ["--resume"]]:
            job = [command, "run", "-n1", "--name=it", *flags, "--", sys.executable, __file__]
            subprocess.run([*job, "save", case], check=True)
        export = [command, "export", "it", "--local", "--out", "out"]
        emit(f"Exporting {case}", "Shoal", timed(partial(subprocess.run, export, check=True)))
        subprocess.run(["rm", "-r", "out", ".shoal"], check=True)


def save(case: str) -> None:
    import shoal

    start = time.perf_counter()
    world = shoal.init()
    version, loaded, _ = world.load_checkpoint()
    if version:
        emit(f"Loading {case}", "Shoal", time.perf_counter() - start)
        assert all(float(tensor[-1]) == int(name) for name, tensor in loaded.items())
        return
    tensors, start = state(case), time.perf_counter()
    world.checkpoint(tensors)
    world.finish()
    emit(f"Saving {case}", "Shoal", time.perf_counter() - start)


PROGRAMS: list[Callable[..., None]] = [meet, steps, loading, saving, save]
{it.__name__: it for it in PROGRAMS}[sys.argv[1]](*sys.argv[2:])
