"""PyTorch on a GPU: the Trainer, the backend, checkpoints and federated clients."""

import os

import pytest
import shoal
import torch
import torch.distributed as dist
from gpus import IS_SIMULATED, gpu
from shoal import embedding as e
from torch import nn
from torch.utils.data import TensorDataset


class Model(nn.Module):
    def __init__(self, is_random):
        super().__init__()
        self.items = shoal.torch.Embedding("items", 4, e.Adagrad(0.05, eps=0.01), cache_rows=40)
        self.scale = nn.Parameter(torch.ones(()))
        middle = [nn.BatchNorm1d(2600), nn.Dropout(0.5 * is_random)]
        # The second layer is a bucket by itself.
        self.layers = nn.Sequential(
            nn.Linear(4, 2600), *middle, nn.Linear(2600, 2600), nn.Tanh(), nn.Linear(2600, 1)
        )

    def forward(self, ids):
        return self.layers(self.items(ids)) * self.scale


def train(out, is_on_gpu, is_random):
    device = gpu() if is_on_gpu else "cpu"
    torch.manual_seed(0)
    ids = (torch.rand(96) ** 2 * 100).long()
    data, model = TensorDataset(ids, ids[:, None].sin().to(device)), Model(is_random).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001, momentum=0.9)
    scaler = torch.amp.GradScaler(torch.device(device).type, 256)
    trainer = shoal.torch.Trainer(model, optimizer, scaler=scaler, clip_norm=1)
    for x, y in trainer.batches(data, 24, epochs=2):
        loss = (model(x) - y).square().mean()
        scaler.scale(loss).backward()
        trainer.report(loss=loss)
        if trainer.step():
            trainer.state["last"] = model.scale.detach().clone()
    scores = torch.cat(trainer.evaluate(lambda batch: model(batch[0]), data, 20))
    assert scores.is_cuda == trainer.state["last"].is_cuda == is_on_gpu
    trainer.once(
        lambda: torch.save([it.cpu() for it in [scores, *model.state_dict().values()]], out)
    )


def test_the_trainer_matches_the_cpu_and_three_workers_on_one_gpu_survive_kills(on_gpu):
    def results(*names):
        return [torch.load(on_gpu.folder / name) for name in names]

    on_gpu.env["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    on_gpu.passes("-n 3", train, "cpu", False, False)
    on_gpu.passes("-n 3", train, "gpu", True, False)
    torch.testing.assert_close(*results("gpu", "cpu"), rtol=1e-3, atol=1e-4)
    on_gpu.env["CUDA_VISIBLE_DEVICES"] = os.getenv("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    assert "share one GPU" in on_gpu.passes("-n 3", train, "calm", True, True)
    on_gpu.survives(
        "-n 3", "rank=0,step=3,call=4;rank=2,step=6,call=9", train, "stormy", True, True
    )
    torch.testing.assert_close(*results("stormy", "calm"), rtol=0, atol=0)


def with_the_backend():
    device = gpu()
    dist.init_process_group("shoal")
    rank, size = dist.get_rank(), dist.get_world_size()
    own = torch.full((2, 3), rank + 1.0, device=device)
    dist.all_reduce(total := own.clone())
    dist.all_reduce((mean := own.bfloat16()).t(), dist.ReduceOp.AVG, async_op=True).wait()
    dist.all_gather_into_tensor(stacked := own.new_empty(2 * size, 3), own)
    dist.reduce_scatter_tensor(part := torch.empty_like(own), stacked)
    dist.all_to_all_single(traded := torch.empty_like(stacked), stacked)
    dist.broadcast(first := own.clone(), 0)
    dist.isend(own, 1 - rank).wait()
    dist.recv(theirs := torch.empty_like(own), 1 - rank)
    dist.all_gather_object(names := [None] * size, str(rank))
    dist.barrier()
    found = [it.unique().tolist() for it in (total, mean, stacked, part, traded, first, theirs)]
    assert found == [[3], [1.5], [1, 2], [2 * rank + 2], [rank + 1], [1], [2 - rank]] and names == [
        "0",
        "1",
    ]
    # DistributedDataParallel times itself with CUDA's runtime, which is not simulated.
    model = nn.Linear(3, 1).to("cpu" if IS_SIMULATED else device)
    wrapped = nn.parallel.DistributedDataParallel(model)
    for _ in range(3):
        wrapped(own.to(model.weight)).sum().backward()
    assert model.weight.grad.tolist() == [[9] * 3]
    dist.destroy_process_group()


def test_the_backend_takes_cuda_tensors(on_gpu):
    on_gpu.passes("-n 2", with_the_backend)


def on_a_busy_stream():
    device, world = gpu(), shoal.init()
    table = e.Table("t", 8, e.SGD(1.0), e.Constant(0), cache_rows=9)
    with torch.cuda.stream(torch.cuda.Stream()):
        for step in range(4):
            ids, values = (
                torch.zeros(1, dtype=torch.long, device=device),
                torch.zeros(1, 8, device=device),
            )
            torch.cuda._sleep(10**8)
            world.allreduce(values.add_(1), async_op=True).wait()
            torch.cuda._sleep(10**8)
            assert table.lookup(ids.add_(5)).sum() == -8 * step * world.size**2
            torch.cuda._sleep(10**8)
            table.push(ids, values.clone())
            table.step()


if os.getenv("SHOAL_E2E_GPU"):

    def test_calls_take_their_place_in_the_callers_stream(on_gpu):
        on_gpu.passes("-n 2", on_a_busy_stream)


def keep_a_tensor():
    device = gpu()

    def steps(world):
        version, state, _ = world.load_checkpoint()
        state = state or {"w": torch.zeros(2, 3, device=device).t(), "count": torch.zeros(())}
        for _ in range(version, 4):
            world.allreduce(one := torch.ones(3, 2, device=device))
            state["w"] += one
            world.checkpoint(state)
        assert state["w"].is_cuda and state["count"].is_cpu and state["w"].tolist() == [[8, 8]] * 3

    shoal.run(steps)
    with pytest.raises(ValueError, match="on one GPU, not on cuda:0 and meta"):
        shoal.torch.Trainer(
            nn.Sequential(nn.Linear(1, 1).to(device), nn.Linear(1, 1, device="meta")), None
        )


def test_a_checkpoint_comes_back_on_the_workers_own_gpu(on_gpu):
    on_gpu.survives("-n 2", "rank=1,step=3", keep_a_tensor)


def site():
    device, number = gpu(), int(os.environ["SHOAL_INDEX"])
    model = nn.Linear(2, 1, bias=False).to(device)
    nn.init.zeros_(model.weight)
    for task in shoal.federated.connect(initial=model if number else {"weight": model.weight.data}):
        assert task.weights["weight"].is_cuda
        task.kind == "final" or task.submit({"weight": task.weights["weight"] + number})
    print("final", task.weights["weight"].tolist())


def test_federated_clients_train_on_a_gpu(on_gpu, instance):
    container = {"name": "main", "command": instance.command(site)}
    instance.env = on_gpu.env
    instance.start(3, 2, clients={"replicas": 3, "template": {"spec": {"containers": [container]}}})
    assert instance.process.wait(200) == 0 and instance.log().count("final [[2.0, 2.0]]") == 3
