"""The API in a world of one, where no job is needed."""

import subprocess
import sys

import numpy as np
import pytest
import shoal
import torch


@pytest.fixture(scope="module")
def world():
    return shoal.init()


def test_plain_python_gets_a_world_of_one(world):
    assert (world.rank, world.size, world.local_rank) == (0, 1, 0)
    assert shoal.init() is world and world.host


def test_pytorch_is_not_imported_unless_asked_for():
    script = "import shoal, sys; shoal.init().empty(3); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_another_launchers_ranks_do_not_each_train_alone(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    script = [sys.executable, "-c", "import shoal; shoal.init()"]
    assert (
        "use `shoal run`"
        in subprocess.run(script, capture_output=True, text=True, check=False).stderr
    )


def read_only():
    array = np.ones(4)
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    ("array", "op", "error", "words"),
    [
        (read_only(), "sum", ValueError, "read-only"),
        (np.ones(8)[::2], "sum", ValueError, "contiguous"),
        (np.ones((2, 3)).T, "sum", ValueError, "contiguous"),
        (torch.ones(2, 3).t(), "sum", ValueError, "contiguous"),
        (torch.ones(1).expand(4), "sum", ValueError, "contiguous"),
        (torch.ones(2, dtype=torch.cfloat).conj(), "sum", ValueError, "conjugated"),
        (torch.ones(2, device="meta"), "sum", ValueError, "host memory"),
        (np.ones(9, np.uint8)[1:].view(np.float32), "sum", ValueError, "aligned"),
        (np.ones(2, ">f4"), "sum", TypeError, ">f4"),
        (np.array([object()]), "sum", TypeError, "object"),
        (np.array(["a"]), "sum", TypeError, "U1"),
        (np.ones(3).mean(), "sum", TypeError, "scalar cannot change"),
        (torch.ones(2).to_sparse(), "sum", ValueError, "sparse"),
        ([1.0], "sum", TypeError, "not list"),
        (np.ones(2, np.int32), "mean", ValueError, "int32 cannot be reduced with mean"),
        (np.ones(2, np.complex64), "product", ValueError, "complex"),
        (np.ones(2), "average", ValueError, "not one of sum"),
    ],
)
def test_what_cannot_be_read_exactly_is_refused(world, array, op, error, words):
    with pytest.raises(error, match=words):
        world.allreduce(array, op)
    world.barrier()


def test_a_read_only_array_may_be_sent_and_outputs_may_not_overlap(world):
    assert world.allgather(read_only()).tolist() == [[1] * 4]
    assert world.allgather(np.array(2.5)).tolist() == [2.5]
    world.broadcast(read_only(), root=0)
    both = np.ones(4)
    with pytest.raises(ValueError, match="share memory"):
        world.all_to_all([np.ones(3)], [both[:3], both[1:]])
    with pytest.raises(TypeError, match="mix"):
        world.all_to_all([np.ones(3)], [np.ones(3, np.int64)])


def test_a_shared_buffer_has_the_library_of_its_dtype(world):
    array, tensor = world.empty((2, 3), "int16"), world.empty(0, torch.bfloat16)
    assert (array.shape, array.dtype, array.flags.writeable) == ((2, 3), np.int16, True)
    assert (tensor.shape, tensor.dtype) == ((0,), torch.bfloat16)
