"""`shoal status --stacks`, on a job in which one rank keeps the others waiting."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import shoal
from conftest import SHOAL


def dawdle():
    while not os.path.exists("seen"):
        time.sleep(0.01)


def one_is_late():
    world = shoal.init()
    if world.rank == 2:
        dawdle()
    world.barrier()


def test_the_odd_rank_comes_first_and_nobody_is_harmed(job):
    with ThreadPoolExecutor() as pool:
        passed, groups = pool.submit(job.passes, "-n 3 --transport=tcp", one_is_late), []
        deadline = time.monotonic() + 120
        while not (len(groups) == 2 and "in barrier" in groups[1] and "in dawdle" in groups[0]):
            if passed.done() or time.monotonic() > deadline:
                break
            shown = job.launch([SHOAL, "status", "job", "--local", "--stacks"]).stdout
            groups = shown.split("\n== ")[1:]
        (job.folder / "seen").touch()
        passed.result()
    assert [group.count(" pid ") for group in groups] == [1, 2] and "in dawdle" in groups[0], groups
