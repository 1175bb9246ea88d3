"""What a checkpoint can hold, and the loop around it."""

import collections
import dataclasses
import enum
import json
import random
import time
from typing import NamedTuple

import numpy as np
import pytest
import shoal
from shoal import _native, _state


class Point(NamedTuple):
    x: int


@dataclasses.dataclass(frozen=True, slots=True)
class Settings:
    rate: float


class Phase(enum.Enum):
    WARM = "warm"


class Model:
    def __init__(self):
        raise AssertionError("loading must not call this")


def again(value):
    return _state.decode_model(_native.unpack(_native.pack(_state.encode_model(value))))


def test_plain_data_comes_back_as_it_was():
    value = {
        "numbers": [None, True, 2**70, -0.0, float("inf"), 1j, np.float32(3), np.str_("é")],
        ("a", 1): ({1}, frozenset(), b"\xff", bytearray(), collections.deque([1], 3)),
        1: collections.Counter({30: 1}),
        "1": [Point(1), Settings(0.1), Phase.WARM, collections.OrderedDict(b=1, a=2)],
    }
    assert repr(again(value)) == repr(value)
    model = object.__new__(Model)
    model.generators = np.random.default_rng(1), random.Random(1)
    assert [it.random() for it in again(model).generators] == [
        it.random() for it in model.generators
    ]


def test_arrays_keep_their_types_shapes_and_layouts():
    import torch

    arrays = [np.ones((0, 2)), np.array(1.5), np.arange(6).reshape(2, 3).T, np.ones(2, ">i2")]
    for old, new in zip(arrays := [*arrays, np.ones(2, complex)], again(arrays), strict=True):
        assert (new.dtype, new.shape, new.tolist()) == (old.dtype, old.shape, old.tolist())
    picture = torch.rand(2, 3, 4, 5).to(memory_format=torch.channels_last)
    tensors = [picture, picture, torch.tensor(True), torch.ones(0), torch.ones(3).bfloat16()]
    torch.testing.assert_close(again(tensors), tensors, rtol=0, atol=0, check_stride=True)
    torch.testing.assert_close(again(picture.to_sparse()), picture.to_sparse())


def test_what_would_take_code_to_load_is_refused_both_ways():
    import torch

    for value, words in [
        ({"f": [print]}, "model.f.0 is a builtin_function"),
        (np.array([None]), "ndarray"),
        (torch.nn.ReLU(), "its state_dict"),
    ]:
        with pytest.raises(TypeError, match=words):
            again(value)
    for forged in [
        {"object": ["subprocess", "Popen", {"dict": []}]},
        {"object": ["os", "system", []]},
        {"array": ["a", "O", [1]]},
    ]:
        text = {"shoal.tree": json.dumps([1, {"model": forged}])}
        with pytest.raises(ValueError, match="the checkpoint has"):
            _state.decode_model((text, {"a": ("U8", [8], bytes(8))}))


def with_locals():
    def train(world):
        version, total, local = world.load_checkpoint()
        assert version == world.version and (
            version == 0 or local == {"seen": version * world.rank}
        )
        for step in range(version, 20):
            world.allreduce(share := np.array([world.rank + 1]))
            total = share + (0 if total is None else total)
            world.checkpoint(total, local={"seen": (step + 1) * world.rank})
        world.print("total", *total)

    shoal.run(train)


def test_per_rank_checkpoints_outlive_two_ranks_at_once_and_the_whole_job(job):
    status = job.survives("-n 3 --transport=tcp", "rank=0,step=5;rank=1,step=5", with_locals)
    assert status["lostSteps"] <= 1
    assert job.passes("-n 3 --resume", with_locals).count("] total 120\n") == 3


def lazily():
    encode, calls = _state.encode_model, []
    _state.encode_model = lambda model: calls.append(1) or encode(model)
    own = {"total": np.zeros(1)}

    def train(world):
        version, model, _ = world.load_checkpoint()
        own.update(model or {})
        for _ in range(version, 200):
            world.allreduce(share := np.array([1 / world.size]))
            own["total"] += share
            world.checkpoint(own, lazy=True)

    shoal.run(train)
    assert own["total"] == 200 and len(calls) < 10


def test_a_lazy_checkpoint_is_serialised_only_on_need(job):
    job.survives("-n 2", "rank=0,step=50,call=2;rank=1,step=100", lazily)


def with_a_kept_group():
    world = shoal.init()
    if world.version == 0:
        world.create_group("gone", [0, 1]) and world.group("gone").destroy()
    pair = world.create_group("pair", [2, 0])
    while world.version < 20:
        try:
            assert world.group("gone") is None and (pair is None) == (world.rank == 1)
            assert pair is None or pair.allgather(np.array(world.rank)).tolist() == [2, 0]
            world.checkpoint(None)
        except shoal.MembershipChanged:
            world.recover()


def test_named_groups_are_rebuilt_and_their_handles_go_on_working(job):
    job.survives("-n 3", "rank=2,step=5;rank=1,step=10", with_a_kept_group)


def stuck_in_the_loader():
    time.sleep(1000)


def hanging():
    def train(world):
        for step in range(world.version, 5):
            if step == 2 and world.rank == 1:
                stuck_in_the_loader()
            world.barrier()
            world.checkpoint(step)

    shoal.run(train)


def test_a_hung_worker_is_named_with_its_stack(job):
    policy = {"maxRestarts": 1, "hangTimeoutSeconds": 2}
    output, status = job.apply({"workers": {"replicas": 2}, "failurePolicy": policy}, hanging)
    assert "pod job-1-" in status["message"] and status["restarts"] == 1, output
    assert "made no progress for 2 s after step 2" in status["message"]
    assert status["message"].endswith("in stuck_in_the_loader")
    assert status["lastFailure"]["log"][-2].endswith("in train")
