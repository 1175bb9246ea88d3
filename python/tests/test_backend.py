"""The "shoal" backend of torch.distributed. Where Gloo can do the same, it is the reference."""

import os
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn


def calls(group):
    rank, size = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(rank)

    def new(*shape, dtype=torch.float32):
        return torch.randint(1, 4, shape).to(dtype)

    def after(call, tensor, *arguments, **options):
        if work := call(tensor, *arguments, group=group, **options):
            work.wait()
        return tensor

    for dtype in [torch.int8, torch.int64, torch.bfloat16, torch.float64]:
        for op in [dist.ReduceOp.SUM, dist.ReduceOp.PRODUCT, dist.ReduceOp.MIN]:
            yield after(dist.all_reduce, new(5, dtype=dtype), op, async_op=True)
    yield after(dist.all_reduce, new(3, dtype=torch.cfloat) * 1j)
    yield after(dist.all_reduce, new(300, 400).t())
    yield after(dist.all_reduce, (new(6, 2) - 1).to_sparse(1)).to_dense()
    yield after(dist.all_reduce_coalesced, [new(2), new(3)])
    yield after(dist.broadcast, new(4, 3).t(), 1, async_op=True)
    yield after(dist.reduce, new(4), 0)[: 4 * (rank == 0)]
    yield after(dist.all_gather, list(new(size, 2)), new(2))
    yield after(dist.all_gather_single, new(size * 2), new(2))
    yield after(dist.reduce_scatter_single, new(2), new(size * 2))
    yield after(dist.scatter, new(2), list(new(size, 2)) if rank == 1 else None, 1)
    gathered = list(new(size, 2)) if rank == 1 else None
    after(dist.gather, new(2), gathered, 1)
    yield gathered
    sent = [rank + to for to in range(size)]
    yield after(dist.all_to_all_single, new(sum(sent), 2), new(sum(sent), 2), sent, sent)
    received = new(3)
    ring = [(dist.isend, new(3), (rank + 1) % size), (dist.irecv, received, (rank - 1) % size)]
    for work in dist.batch_isend_irecv([dist.P2POp(*op, group) for op in ring]):
        work.wait()
    yield received
    objects = [None] * size
    dist.all_gather_object(objects, {"rank": [rank] * rank}, group)
    yield objects
    dist.monitored_barrier(group, timedelta(seconds=60))


def train(wrap):
    torch.manual_seed(0)
    model = wrap(
        nn.Sequential(nn.Linear(8, 300), nn.ReLU(), nn.Linear(300, 300), nn.Linear(300, 1))
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    data = torch.randn(24, 8, generator=torch.Generator().manual_seed(dist.get_rank()))
    for x in torch.utils.data.DataLoader(data, 4, num_workers=1, multiprocessing_context="fork"):
        loss = (model(x) - x[:, :1]).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield loss.item()


def beside_gloo():
    from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
    from torch.distributed.fsdp import fully_shard

    dist.init_process_group("shoal")
    gloo = dist.new_group(backend="gloo")
    with torch.autograd.profiler.profile() as profile:
        dist.all_reduce(torch.ones(1))
    assert [event.name for event in profile.function_events].count("shoal:all_reduce") == 1
    torch.testing.assert_close(list(calls(None)), list(calls(gloo)))
    ddp = nn.parallel.DistributedDataParallel
    expected = list(train(lambda model: ddp(model, process_group=gloo)))
    torch.testing.assert_close(list(train(ddp)), expected, rtol=1e-4, atol=0)
    mesh = DeviceMesh.from_group(dist.group.WORLD, "cpu")
    sharded = list(train(lambda model: fully_shard(model, mesh=mesh)))
    torch.testing.assert_close(sharded, expected, rtol=1e-4, atol=0)

    def dividing_by(factor, model):
        fully_shard(model, mesh=mesh).set_gradient_divide_factor(factor)
        return model

    # With any factor but the number of ranks, FSDP asks for PREMUL_SUM.
    nearly = list(train(lambda model: dividing_by(mesh.size() + 1e-6, model)))
    torch.testing.assert_close(nearly, expected, rtol=1e-4, atol=0)
    dist.all_reduce(halves := torch.ones(1), dist.ReduceOp.PREMUL_SUM(0.5))
    assert halves == mesh.size() / 2

    row = init_device_mesh("cpu", (1, dist.get_world_size()), mesh_dim_names=("a", "b"))["b"]
    pair, total = dist.new_group([0, 1]), torch.ones(1)
    dist.all_reduce(total, group=row.get_group())
    if dist.get_rank() < 2:
        dist.all_reduce(total, group=pair)
        assert total == 2 * dist.get_world_size() and dist.get_backend(pair) == "shoal"
    dist.destroy_process_group()


def test_it_gives_gloos_results_under_shoal_run_over_tcp(job):
    job.passes("-n 3 --transport=tcp", beside_gloo)


def test_it_gives_gloos_results_under_plain_torchrun(job):
    torchrun = "-m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node=2"
    done = job.launch([sys.executable, *torchrun.split(), "--no-python", *job.command(beside_gloo)])
    assert done.returncode == 0, done.stdout


def faults():
    dist.init_process_group("shoal")
    rank, groups = dist.get_rank(), [dist.new_group() for _ in range(3)]
    with pytest.raises(RuntimeError, match=r"(?=.*float32, sum)(?=.*float32, max).*rank 1"):
        op = dist.ReduceOp.MAX if rank == 1 else dist.ReduceOp.SUM
        dist.all_reduce(torch.ones(1), op, groups[0], async_op=True).get_future().wait()
    dist.set_timeout(timedelta(seconds=77), groups[1])
    assert groups[1]._get_backend(torch.device("cpu")).options._timeout.seconds == 77
    if rank != 2:
        with pytest.raises(RuntimeError, match="rank 2 never arrived"):
            dist.monitored_barrier(groups[1], timedelta(seconds=2))
    # Rank 0 starts before the others can.
    if rank != 0:
        dist.recv(torch.ones(1), 0)
    work = dist.all_reduce(total := torch.ones(1), async_op=True)
    for other in [1, 2] if rank == 0 else []:
        dist.send(torch.ones(1), other)
    work.block_current_stream()
    assert total == 3
    if rank == 1:
        os._exit(0)
    with pytest.raises(RuntimeError, match="lost rank 1"):
        dist.all_reduce(torch.ones(1), group=groups[2])


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_faults_raise_on_every_rank_and_name_the_cause(job, transport):
    job.passes(f"-n 3 --transport={transport}", faults)


def language_model():
    from transformers import AutoModelForCausalLM

    def losses(group):
        model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
        ddp = nn.parallel.DistributedDataParallel(model, process_group=group)
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
        tokens = torch.arange(16)[None] * 97 + dist.get_rank()
        for _ in range(3):
            optimizer.zero_grad()
            loss = ddp(tokens, labels=tokens).loss
            loss.backward()
            optimizer.step()
            yield loss.item()

    dist.init_process_group("shoal")
    ours, theirs = list(losses(None)), list(losses(dist.new_group(backend="gloo")))
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=0)
    assert ours[2] < ours[0]


def test_distilgpt2_has_gloos_losses(job):
    job.passes("-n 2", language_model)
