"""A DDP loop for recovery.py, which prints its steps as shoal-probe does.

Usage: torch_worker.py ddp|trainer | torch_worker.py torchft HEARTBEAT_MS TIMEOUT_S
"""

import os
import sys
import time
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

STEPS, CHECKPOINT_EVERY = 100_000, 50

torch.manual_seed(0)
model = nn.Sequential(
    nn.Linear(128, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 1)
)
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)


def state() -> dict[str, Any]:
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}


def restore(saved: dict[str, Any]) -> None:
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])


def backward(module: nn.Module, x: torch.Tensor) -> None:
    loss = module(x).square().mean()
    time.sleep(0.015)  # Stands in for an accelerator, so that three workers fit on two cores.
    loss.backward()


def train_step(ddp: nn.Module, stepper: torch.optim.Optimizer) -> float:
    """Returns when the step began."""
    began = time.monotonic()
    stepper.zero_grad()
    backward(ddp, torch.randn(32, 128))
    stepper.step()
    return began


def record(step: int, size: int, began: float) -> None:
    line = f"step {step} of {size} by {os.getpid()} from {began} to {time.monotonic()}\n"
    os.write(1, line.encode())


def with_ddp() -> None:
    # torchrun's store outlives a restart, and Gloo would read the dead workers' addresses from it.
    store, rank, size = next(dist.rendezvous("env://"))
    store = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    done = 0
    if os.path.exists("checkpoint"):
        saved = torch.load("checkpoint")
        restore(saved)
        done = saved["step"]
    ddp = nn.parallel.DistributedDataParallel(model)
    for step in range(done + 1, STEPS):
        record(step, size, train_step(ddp, optimizer))
        if step % CHECKPOINT_EVERY == 0 and rank == 0:
            torch.save({**state(), "step": step}, "checkpoint.new")
            os.replace("checkpoint.new", "checkpoint")


def with_trainer() -> None:
    import shoal

    # Two survivors each take their larger share in one piece, and so sleep once as torchft's do.
    trainer = shoal.torch.Trainer(model, optimizer)
    for x in trainer.batches(
        lambda _, start, stop: torch.randn(stop - start, 128), 96, micro_batch_size=48
    ):
        began = time.monotonic()
        backward(model, x)
        if trainer.step():
            record(trainer.steps, trainer.world.size, began)


def with_torchft(heartbeat_ms: str, timeout_s: str) -> None:
    import torchft  # type: ignore[import-not-found]

    def reduce(manager: Any, bucket: Any) -> Any:
        # torchft 0.2.0's own hook fails an assertion when Gloo fails, and the survivors exit.
        manager.allreduce(bucket.buffer()).wait()
        done: torch.futures.Future[torch.Tensor] = torch.futures.Future()
        done.set_result(bucket.buffer())
        return done

    reduce.__annotations__.clear()  # DDP insists on its own annotations, or none.
    torchft.DistributedDataParallel._comm_hook = staticmethod(reduce)
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    manager = torchft.Manager(
        torchft.ProcessGroupGloo(timeout=timedelta(seconds=float(timeout_s))),
        restore,
        state,
        min_replica_size=2,
        rank=0,
        world_size=1,
        store_addr="127.0.0.1",
        store_port=store.port,
        hostname="127.0.0.1",
        replica_id=f"worker{os.getpid()}",
        heartbeat_interval=timedelta(milliseconds=int(heartbeat_ms)),
    )
    ddp = torchft.DistributedDataParallel(manager, model)
    guarded = torchft.Optimizer(manager, optimizer)
    for _ in range(STEPS):
        before, began = manager.current_step(), train_step(ddp, guarded)
        if manager.current_step() > before and not manager.errored():
            record(manager.current_step(), manager.num_participants(), began)


if sys.argv[1] == "ddp":
    with_ddp()
elif sys.argv[1] == "trainer":
    with_trainer()
else:
    with_torchft(*sys.argv[2:])
