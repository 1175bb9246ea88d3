"""Collectives on a GPU's memory, and a communicator's life."""

import json
import os
import re

import numpy as np
import pytest
import shoal
from conftest import SHOAL
from gpus import Array

TYPES = [
    "int8",
    "uint8",
    "int16",
    "int32",
    "uint32",
    "int64",
    "uint64",
    "float16",
    "float32",
    "float64",
    "bool",
    "complex64",
]


def both(call, *arrays):
    """Makes the call on the host and on the GPU, and compares every array afterwards."""
    on_host, on_gpu = [it.copy() for it in arrays], [Array(it) for it in arrays]
    call(*on_host)
    call(*on_gpu)
    for expected, found in zip(on_host, on_gpu, strict=True):
        np.testing.assert_allclose(
            found.get(), expected, rtol=2e-3 if expected.itemsize == 2 else 1e-6
        )


def every_collective():
    world = shoal.init()
    rank, size, last = world.rank, world.size, world.size - 1

    def values(count, dtype="float32"):
        return np.random.default_rng([rank, count]).integers(4, size=count).astype(dtype)

    def cut(array, lengths):
        ends = np.cumsum(lengths).tolist()
        return [array[end - length : end] for end, length in zip(ends, lengths, strict=True)]

    for dtype in TYPES:
        ops = {"f": ["product", "min", "max", "mean"], "c": []}.get(
            np.dtype(dtype).kind, ["product", "max", "xor", "and"]
        )
        for op in ["sum", *ops]:
            both(lambda it, op=op: world.allreduce(it, op), values(37, dtype))
    for count in [0, 1, 2_300_001]:
        both(world.allreduce, values(count))
        both(lambda it: world.reduce(it, "max", last), values(count))
        both(lambda it: world.broadcast(it, last, async_op=True).wait(), values(count))
    for lengths in [[5] * size, list(range(size))]:
        own, whole = values(lengths[rank]), values(sum(lengths))
        for call in [
            lambda own, parts: world.allgather_into(own, parts),
            lambda own, parts: world.allgather_into(parts[rank], parts),
            lambda own, parts: world.gather(own, parts, last),
            lambda own, parts: world.scatter(own, parts, last),
            lambda own, parts: world.reduce_scatter(parts, own),
            lambda own, parts: world.reduce_scatter(parts, parts[rank]),
        ]:
            both(lambda own, whole, call=call, at=lengths: call(own, cut(whole, at)), own, whole)
    # Only some ranks' parts lie in order, or overlap what they give.
    five, whole = [5] * size, values(5 * size)
    both(
        lambda own, it: world.allgather_into(own, cut(it, five)[:: 1 if rank else -1]),
        values(5),
        whole,
    )
    both(lambda it: world.reduce_scatter(cut(it, five), it[0:5]), whole)
    both(lambda it: world.all_to_all(cut(it, five), cut(it, five)), whole)
    both(
        lambda own, it: world.all_to_all(cut(own, range(size)), cut(it, [rank] * size)),
        values(size * last // 2),
        values(rank * size),
    )

    def pass_on(own, theirs):
        sending = world.isend(own, (rank + 1) % size)
        assert world.recv(theirs) == (rank - 1) % size and sending.wait() is not None

    both(pass_on, values(100_000), np.zeros(100_000, np.float32))
    with pytest.raises(ValueError, match="works on cuda:0, and an array is on the host"):
        world.allgather_into(Array(values(5)), cut(whole, five))
    with pytest.raises(ValueError, match="not one after another"):
        world.allreduce(Array(values(6).reshape(2, 3).T))
    both(world.allreduce, values(3))


@pytest.mark.parametrize("ranks", [1, 3])
def test_every_collective_gives_the_hosts_result(on_gpu, ranks):
    # A lone rank uses NCCL only if that is named.
    on_gpu.env.setdefault("SHOAL_NCCL", "libnccl.so.2")
    output = on_gpu.passes(f"-n {ranks}", every_collective)
    assert "over NCCL" in output or (ranks > 1 and "share one GPU" in output), output


def test_simulated_gpus_of_their_own_give_the_hosts_result_over_nccl(simulated):
    simulated.env["SIMULATED_GPUS"] = "3"
    assert "go over NCCL 2." in simulated.passes("-n 3 --transport=tcp", every_collective)
    simulated.env |= {"SIMULATED_GPUS": "1", "SHOAL_NCCL": "off"}
    simulated.passes("-n 1", every_collective)


def count_up(steps=4):
    def train(world):
        version, total, _ = world.load_checkpoint()
        for step in range(version, steps):
            world.allreduce(
                share := Array(np.full(1000, (step + 1) * (world.rank + 1), np.float32))
            )
            total = (0 if total is None else total) + share.get()
            world.checkpoint(total)
        assert (total == sum(range(steps + 1)) * sum(range(world.size + 1))).all()

    shoal.run(train)


def communicators(job):
    """The number that were opened, once each that an epoch outlived is seen to have been aborted."""
    lines = [it.split() for it in (job.folder / "nccl.log").read_text().splitlines()]
    ids = list(dict.fromkeys(it[1] for it in lines))
    assert all(["abort", old, "0"] in lines for old in ids[:-1]), lines
    return len(ids)


@pytest.mark.parametrize(
    ("fault", "opened", "words"),
    [
        ("die 1 0 1", 2, "over NCCL"),
        ("die 1 3 1", 2, "over NCCL"),
        ("fail 1 3 1", 2, "over NCCL"),
        ("hang 2 3 1", 2, "over NCCL"),
        ("fail 1 2 9", 3, "rank 1 has no NCCL: it failed 3 times running (NCCL"),
        ("hang 1 0 1", 1, "rank 0 could not open a communicator: NCCL did not finish within 2 s"),
        ("fail 0 0 1", 1, "remote error"),
        ("wrong 2 1 1", 1, "it got a known sum wrong"),
    ],
)
def test_a_simulated_communicator_that_fails_is_replaced_or_given_up(
    simulated, fault, opened, words
):
    # With the usual limit, only the abort of an epoch can free a rank in time.
    limit = {"SHOAL_NCCL_TIMEOUT": "2"} if fault.startswith(("hang", "fail 0")) else {}
    simulated.env |= {"SIMULATED_GPUS": "3", "SIMULATED_FAULT": fault, **limit}
    output, status = simulated.run("-n 3", count_up)
    assert (status["phase"], status["restarts"]) == ("Succeeded", fault.count("die")), output
    assert words in output and communicators(simulated) == opened, output


@pytest.mark.parametrize(
    ("env", "words"),
    [
        ({"SHOAL_NCCL": "libabsent.so"}, "rank 0 has no NCCL: libabsent.so cannot be loaded"),
        ({"SHOAL_NCCL": "libm.so.6"}, "libm.so.6 is not NCCL 2.26 or later"),
        ({"SIMULATED_NCCL_VERSION": "22501"}, "NCCL 2.25.1 is older than 2.26"),
        ({"NCCL_COMM_BLOCKING": "1"}, "with NCCL_COMM_BLOCKING=1"),
        # PyTorch's own, which has every call that Shoal makes, and finds no real driver.
        (
            {"SHOAL_NCCL": "libnccl.so.2"},
            r"could not open a communicator: NCCL 2\.\d+\.\d+: unhandled cuda",
        ),
    ],
)
def test_simulated_gpus_without_a_working_nccl_go_through_the_host(simulated, env, words):
    simulated.env |= {"SIMULATED_GPUS": "2", **env}
    output = simulated.passes("-n 2", count_up)
    assert re.search(f"through pinned memory and the host, since .*{words}", output), output


def disagree(how):
    world = shoal.init()
    values = np.ones(3 + (world.rank and how == "size"), np.float32)
    world.allreduce(values if world.rank and how == "place" else Array(values))


@pytest.mark.parametrize(
    ("how", "words"), [("size", "4 × float32, sum, on a GPU"), ("place", "(on a GPU)")]
)
def test_ranks_that_disagree_hear_so(on_gpu, how, words):
    on_gpu.env |= {"SIMULATED_GPUS": "2"} if "SIMULATED_GPUS" in on_gpu.env else {}
    output, status = on_gpu.run("-n 2 --max-restarts=0", disagree, how)
    assert status["phase"] == "Failed" and "different calls" in output and words in output, output


def on_two_gpus():
    world = shoal.init()
    world.allreduce(Array([1.0]))
    with pytest.raises(ValueError, match="group works on cuda:0, and the array is on cuda:1"):
        world.allreduce(Array([1.0], 1))
    print("sees", os.environ["CUDA_VISIBLE_DEVICES"], shoal._native.own_gpu())


def test_a_local_rank_picks_a_simulated_gpu_that_no_other_has(simulated):
    simulated.env |= {"SIMULATED_GPUS": "4", "SHOAL_NCCL": "off"}
    workers = {"replicas": 2, "processesPerPod": 2}
    output, status = simulated.apply({"workers": workers}, on_two_gpus)
    seen = [names.split(",")[int(own)] for names, own in re.findall(r"sees (\S+) (\d)", output)]
    assert status["phase"] == "Succeeded" and sorted(seen) == list("0123"), output


@pytest.mark.parametrize("collective", ["allreduce", "allgather", "gather", "reduce-scatter"])
def test_bench_checks_its_results(on_gpu, collective):
    output = on_gpu.shoal(f"bench {collective} --device cuda --sizes 8,256K --sample-ms 1 --json")
    assert [json.loads(it)["bytes"] for it in output.splitlines() if it[0] == "{"] == [8, 1 << 18]


def wants_cuda():
    shoal.torch.device("cuda")


def test_without_a_driver_or_a_simulated_gpu_a_sentence_names_what_is_missing(job, simulation):
    for env, words in [
        ({}, "there is no NVIDIA driver"),
        (simulation | {"SIMULATED_GPUS": "0"}, "the NVIDIA driver sees no GPU"),
    ]:
        job.env |= env
        for command in [[SHOAL, "bench", "allreduce", "--device=cuda"], job.command(wants_cuda)]:
            done = job.launch(command)
            assert done.returncode == 1 and len(done.stdout.splitlines()) == 1, done.stdout
            assert done.stdout.startswith(f"error: cannot use CUDA: {words}")
