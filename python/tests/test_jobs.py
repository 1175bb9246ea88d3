import os
import signal
import threading
import time

import numpy as np
import pytest
import shoal

LAYOUTS = ["-n 3", "-n 3 --transport=tcp"]


class Foreign:
    """An array that offers only DLPack."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def collectives():
    world = shoal.init()
    rank, ranks = world.rank, range(world.size)
    for array in [np.empty(5, "f2"), np.empty(70_000, "c8"), world.empty((300, 300), "i8")]:
        array[:] = rank + 1
        world.allreduce(array)
        assert (array == 6).all()
    array = np.full(3, float(rank))
    pending = world.allreduce(Foreign(array), "mean", async_op=True)
    assert world.allgather(np.array([rank, 7])).tolist() == [[r, 7] for r in ranks]
    assert pending.done() and pending.wait() is None and array.tolist() == [1] * 3

    world.allreduce(array, "max", prepare=lambda array: array.fill(rank))
    world.reduce(array, "product", root=1)
    world.broadcast(array, root=1)
    assert array.tolist() == [8] * 3
    parts, own = [np.full(r, rank + 1) for r in ranks], np.empty(rank, int)
    world.reduce_scatter(parts, own)
    assert own.tolist() == [6] * rank
    world.scatter(own, parts, root=1)
    world.gather(own + rank, parts if rank == 2 else (), root=2)
    assert rank != 2 or [part.tolist() for part in parts] == [[], [3], [4, 4]]
    square = np.arange(3) + 10 * rank
    world.all_to_all(square[:, None], square[:, None])
    assert square.tolist() == [rank + 10 * r for r in ranks]

    assert world.broadcast_bytes(b"x" * 9 * rank, root=2) == b"x" * 18
    assert world.allreduce_object([rank], lambda a, b: a + b) == [0, 1, 2]
    sending = world.isend(np.full(50_000, rank), (rank + 1) % 3, tag=4)
    received = np.empty(50_000, int)
    assert world.recv(received, tag=4) == received[-1] == (rank - 1) % 3
    sending.wait()
    if pair := world.create_group("pair", [2, 0]):
        assert pair.allgather_object(rank) == [2, 0] and pair.world_rank(pair.rank) == rank
        pair.destroy()
    assert (pair is None) == (rank == 1) and world.host == os.environ["SHOAL_POD"]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_collectives(job, layout):
    job.passes(layout, collectives)


def mismatch():
    world = shoal.init()
    with pytest.raises(shoal.Mismatch, match=r"(?=.*4 × float64)(?=.*5 × float64).*rank 2"):
        world.allreduce(np.ones(5 if world.rank == 2 else 4))
    print("named")
    open(f"named-{world.rank}", "w").close()
    while len(os.listdir(".")) < 5:
        time.sleep(0.01)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_mismatch_raises_on_every_rank(job, layout):
    output, _ = job.run(f"{layout} --max-restarts=0", mismatch)
    assert output.count("] named") == 3, output


def unanswered(tag):
    world = shoal.init()
    if world.rank == 1:
        return world.send(np.ones(2), 0, tag=1)
    world.recv(np.ones(2), 1, tag=tag)


def test_a_receive_from_a_rank_that_has_finished_fails_unless_its_message_came(job):
    job.passes("-n 2", unanswered, 1)
    output, _ = job.run("-n 2 --max-restarts=0", unanswered, 2)
    assert "with rank 1, but rank 1 called finish()" in output, output


def interrupted():
    world = shoal.init()
    if world.rank == 1:
        signal.pause()
    # This thread can run only if the call has let go of the GIL.
    threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
    world.barrier()


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_a_waiting_call_answers_ctrl_c(job, transport):
    _, status = job.run(f"-n 2 --max-restarts=0 --transport={transport}", interrupted)
    assert status["lastFailure"]["log"][-1] == "KeyboardInterrupt"


def forking():
    world = shoal.init()
    pair, shared = world.create_group("pair", [0, 1]), world.empty(100_000)
    shared[:] = 1
    if (child := os.fork()) == 0:
        with pytest.raises(shoal.Error, match="forked"):
            world.barrier()
        return  # The interpreter now shuts down in full, and drops everything.
    assert os.waitpid(child, 0)[1] == 0
    world.allreduce(shared)
    pair.allreduce(shared)
    assert (shared == 4).all()


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_a_forked_child_does_no_harm(job, transport):
    job.passes(f"-n 2 --transport={transport}", forking)


def elastic():
    def train(world):
        version, total, _ = world.load_checkpoint()
        everyone = world.create_group("everyone", range(world.size))
        for step in range(version, 40):
            if step == 20 and world.rank == 0 and not os.path.exists("died"):
                open("died", "w").close()
                os.kill(os.getpid(), signal.SIGKILL)
            share = np.array([sum(range(world.rank, 12, world.size))])
            everyone.allreduce(share, async_op=True).wait()
            total = (total or 0) + int(share[0])
            world.report(total=total)
            world.checkpoint(total)
        return total

    assert shoal.run(train) == 40 * 66


@pytest.mark.parametrize("layout", LAYOUTS)
def test_run_goes_on_after_a_death_in_a_named_group(job, layout):
    output, status = job.run(f"{layout} --min=2", elastic)
    assert (status["phase"], status["restarts"]) == ("Succeeded", 1), output
    assert status["lostSteps"] <= 1
    assert status["metrics"] == {"total": 2640}
