"""Tables on a GPU, beside the same tables on the host."""

import ctypes
import importlib
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy
import shoal
import torch
from gpus import HERE, IS_SIMULATED, Array, driver, gpu
from shoal import embedding as e
from test_tables import REFERENCES, table


def same(found, expected):
    assert found.is_cuda and found.cpu().numpy().tobytes() == np.asarray(expected).tobytes()


def batch(step, count=200, ids=300):
    """Gradients are multiples of 1/64, so that their sums are exact in any order."""
    random = np.random.default_rng(step)
    own = (random.random(count) ** 3 * ids).astype(np.int64) * 0x1234567_89ABCDEF
    return own, lambda dim: random.integers(-99, 99, (count, dim)).astype(np.float32) / 64


def twins(name, dim, optimizer, cache_rows, **options):
    """New rows depend on a table's name, unless they are constant."""
    init = e.Constant(0.3)
    return [
        e.Table(name + it, dim, optimizer, init, cache_rows=cache_rows, **options) for it in "ab"
    ]


def optimisers():
    device = gpu()
    for number, (optimizer, _) in enumerate(REFERENCES):
        for dim, dtype in [(1, "float32"), (37, "float16"), (200, "float32")]:
            host, ours = twins(f"{number}-{dim}", dim, optimizer, 1000, dtype=dtype)
            for step in range(5):
                ids, make = batch(step)
                same(ours.lookup(torch.tensor(ids, device=device)), host.lookup(ids))
                host.push(ids, gradients := make(dim))
                ours.push(ids, torch.tensor(gradients, device=device))
                host.step(), ours.step()
            assert ours.stats().device_hits > 100
            np.testing.assert_array_equal(ours.lookup(ids), host.lookup(ids))


@pytest.mark.parametrize("architecture", ["80", "90"])
def test_kernels_compile_and_each_optimiser_gives_the_hosts_bits(on_gpu, architecture):
    on_gpu.env["SIMULATED_ARCHITECTURE"] = architecture
    on_gpu.passes("-n 1", optimisers)


def with_late_input():
    device, own = gpu(), e.Table("t", 2, e.SGD(1.0), e.Constant(0), cache_rows=9)
    sources = [np.array([5]), np.array([[1, 2]], np.float32)]
    ids, gradients = late = [torch.tensor(0 * it, device=device) for it in sources]
    for tensor, source in zip(late, sources, strict=True):
        place = Array(source, address=ctypes.c_void_p(tensor.data_ptr()))
        place.call(
            "cuMemcpyHtoDAsync_v2",
            place.address,
            source.ctypes,
            ctypes.c_size_t(source.nbytes),
            None,
        )
    # The simulation finishes the stream before each of PyTorch's operations, so none may come first.
    own._tables.push([(own._query(ids), gradients)], 1.0, False)
    own.step()
    assert own.lookup([5]).tolist() == [[-1, -2]]


def test_a_table_waits_for_the_callers_stream(on_gpu):
    on_gpu.passes("-n 1", with_late_input)


def whatever_the_cache():
    device, world = gpu(), shoal.init()
    cases = [
        (0, {}),
        (7, {}),
        (120, {}),
        (120, {"admit_after": 2, "expire_after": 3}),
        (900, {"expire_after": 2}),
    ]
    pairs = [
        twins(f"t{at}", 5, e.Adam(0.1), rows, **options) for at, (rows, options) in enumerate(cases)
    ]
    for step in range(40):
        for host, ours in pairs:
            ids, make = batch(step * world.size + world.rank)
            ours.prefetch(batch((step + 2) * world.size + world.rank)[0])
            same(
                ours.lookup(torch.tensor(ids, device=device), step % 4 > 0),
                host.lookup(ids, step % 4 > 0),
            )
            for part in np.array_split(np.arange(len(ids)), [1, 2, 11][step % 3]):
                host.push(ids[part], gradients := make(5)[part])
                is_on_host = step % 7 == 6 and part[0] == 0
                ours.push(
                    ids[part], gradients if is_on_host else torch.tensor(gradients, device=device)
                )
            host.step(), ours.step()
            if step % 9 == 8:
                assert len(ours) == len(host)
        if step % 5 == 4:
            world.checkpoint(step)
    assert pairs[2][1].stats().swaps > 500 and pairs[2][1].stats().device_hits > 500


@pytest.mark.parametrize("flags", ["-n 1", "-n 2", "-n 1 --servers 1"])
def test_no_bit_depends_on_the_cache_or_on_where_the_rows_are(on_gpu, flags):
    on_gpu.passes(flags, whatever_the_cache)


def sums_and_bags():
    device, random = gpu(), torch.Generator().manual_seed(0)
    ids = (torch.rand(5000, generator=random) ** 6 * 50).long()
    gradients = torch.randn(5000, 9, generator=random) * 10.0 ** (ids[:, None] - 30)
    exact, results = torch.zeros(50, 9).double().index_add(0, ids, gradients.double()), []
    for order in [torch.arange(5000), torch.randperm(5000)]:
        ours = table(e.SGD(1.0), 9, init=e.Constant(0))
        ours.push(ids[order], gradients[order].to(device))
        ours.step()
        results.append(-ours.lookup(torch.arange(50)))
    assert torch.equal(*results)
    torch.testing.assert_close(results[0].double(), exact, rtol=1e-7, atol=0)

    offsets, weights = torch.tensor([0, 0, 3, 40, 100]), torch.rand(100, generator=random)
    for mode, extra in [
        ("sum", [weights]),
        ("mean", []),
        ("sum", [weights.clone().requires_grad_()]),
    ]:
        outputs = []
        for place in ["cpu", device]:
            name, rows = (
                f"{mode}{len(extra)}{any(it.requires_grad for it in extra)}{place}",
                torch.arange(150.0).view(50, 3).sin(),
            )
            bags = shoal.torch.EmbeddingBags(
                {name: 3}, e.SGD(0.1), mode, pretrained={name: rows}, cache_rows=9, dtype="float16"
            ).to(place)
            for _ in range(3):
                out = bags({name: (ids[:100], offsets.to(place), *extra)})[name]
                out.square().mean().backward()
                bags.step()
            outputs.append(out.detach().cpu())
        torch.testing.assert_close(*outputs, rtol=2e-3, atol=2e-3)


def test_sums_are_exact_in_any_order_and_bags_match_the_hosts(on_gpu):
    on_gpu.passes("-n 1", sums_and_bags)


def refusals():
    device = gpu()
    ours, ids = (
        table(e.SGD(1.0), 2, init=e.Constant(0), vocabulary=9, cache_rows=9),
        torch.tensor([1, 1, 2], device=device),
    )
    bags = shoal.torch.EmbeddingBags({"bags": 2}, e.SGD(1.0)).to(device)
    ones = torch.ones(3, 2, device=device)
    ours.push(ids, ones)
    for call, words in [
        (lambda: ours.lookup(ids + 7), "id 9 is outside its vocabulary"),
        (lambda: ours.push(ids - 2, ones), "id -1 is outside its vocabulary"),
        (lambda: ours.push(ids, ones * torch.nan), "a gradient is not finite"),
        (lambda: ours.push(ids, ones * 3e38), "a gradient is not finite"),
        (lambda: ours.push(ids, ones[:2]), r"have shape \(2, 2\)"),
        (lambda: bags({"bags": (ids, torch.tensor([0, 9, 1]))}), "offsets must begin at 0"),
        (lambda: bags({"bags": (ids, torch.tensor([0]), ones[:, 0] / 0)}), "one finite weight"),
        (lambda: shoal.torch.Embedding("host", 2, e.SGD(1.0))(ids), "the ids are on cuda:0, and"),
    ]:
        with pytest.raises(ValueError, match=words):
            call()
    with pytest.raises(shoal.Error, match='cache of table "huge".*out of memory; lower cache_rows'):
        e.Table("huge", 4096, e.SGD(1.0), cache_rows=10**9).lookup(ids)
    ours.step()
    for step in range(2, 6):
        same(ours.lookup(ids), np.repeat([[2], [2], [1]], 2, 1).astype(np.float32) * (1 - step))
        ours.push(ids, ones)
        if IS_SIMULATED:
            driver().simulated_leave_room(ctypes.c_longlong(0))
            with pytest.raises(shoal.Error, match="on cuda:0: out of memory"):
                ours.push(ids.repeat(10**step), ones.repeat(10**step, 1))
        ours.step()
    assert ours.lookup([1, 2]).tolist() == [[-10, -10], [-5, -5]]


def test_bad_input_and_a_lack_of_memory_are_refused_and_lose_no_update(on_gpu):
    on_gpu.passes("-n 1", refusals)


def steps_with_setbacks(is_on_gpu, grows):
    """A lone worker's updates are on its GPU only, while it goes back, saves, and is joined by another."""
    device, setbacks = gpu() if is_on_gpu else "cpu", {7, 12, 19}

    def train(world):
        tables = [e.Table(name, 4, e.Adagrad(0.1), cache_rows=150) for name in "ab"]
        for step in range(world.version, 24):
            for turn in range(1 + 2 * (step % 6 == 1)):
                for own in tables[: 1 + (step % 4 == 3)]:
                    ids, make = batch(9 * step + turn)
                    own.lookup(torch.tensor(ids, device=device))
                    own.push(ids, torch.tensor(make(4) * (world.rank == 0), device=device))
                    own.step()
            if step in setbacks and world.size == 1:
                setbacks.remove(step)
                raise shoal.MembershipChanged("the step is to be done again")
            world.checkpoint(step)
            if step == 20 and world.size == 1 and grows:
                subprocess.run(["shoal", "scale", "job", "--local", "--workers", "2"], check=True)
        while grows and world.size == 1:
            world.checkpoint(None)
        if world.rank == world.size - 1:
            ids = np.arange(300) * 0x1234567_89ABCDEF
            np.save(
                "rows", [it.lookup(torch.tensor(ids, device=device), False).cpu() for it in tables]
            )

    shoal.run(train)


@pytest.mark.parametrize("grows", [False, True])
def test_a_lone_workers_updates_survive_going_back_a_newcomer_and_a_checkpoint(on_gpu, grows):
    def exported(is_on_gpu):
        on_gpu.passes("-n 1 --min 1", steps_with_setbacks, is_on_gpu, grows)
        on_gpu.shoal(f"export job --local --out {is_on_gpu}")
        saved = safetensors.numpy.load_file(on_gpu.folder / f"{is_on_gpu}/tables.safetensors")
        return saved | {"rows": np.load(on_gpu.folder / "rows.npy")}

    np.testing.assert_equal(exported(True), exported(False))


def small_benchmark():
    sys.path.insert(0, str(HERE / "../../e2e/bench"))
    importlib.import_module("gpu").main(gpu(), torch.device("cpu"), shrink=2000)


def test_the_benchmark_agrees_with_pytorch_on_a_simulated_gpu(simulated):
    assert simulated.passes("-n 1", small_benchmark).count("×)") == 5
