"""Joining a job, and going on through changes of its membership."""

import atexit
import os
import pickle
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from shoal import _native
from shoal._group import Group

T = TypeVar("T")


class World(Group):
    """All the workers of a job. Its rank and size change with the membership."""

    def __init__(self, world: _native.World) -> None:
        super().__init__(world.group())
        self._world = world

    def load_checkpoint(self) -> tuple[int, Any, None]:
        """The number of steps done, and the model after the last: `(0, None, None)` at first."""
        version, state = self._world.load_checkpoint()
        return version, None if state is None else pickle.loads(state), None

    def checkpoint(self, model: Any) -> None:
        """Ends a step, and keeps a copy of `model` in memory. It must be the same on every rank."""
        self._world.checkpoint(pickle.dumps(model, pickle.HIGHEST_PROTOCOL))

    def report(self, **metrics: float) -> None:
        """Shows numbers in the job's status. If ranks differ, the lowest one's count."""
        for name, value in metrics.items():
            self._world.report(name, float(value))

    def recover(self) -> None:
        """After `MembershipChanged`, waits for the new group and takes its checkpoint.

        If the job no longer needs this worker, the process exits.
        """
        if not self._world.recover():
            sys.exit(0)

    def finish(self) -> None:
        """Waits until every rank has come here. Calling it again does nothing."""
        self._world.finish()


_joined: World | None = None


def _join() -> World:
    global _joined
    if _joined is None:
        if (world := _native.World.join()) is None:
            sys.exit(0)
        _joined = World(world)
    return _joined


def init() -> World:
    """Joins the job, or returns the world already joined. Plain `python` gets a world of one.

    A change of membership raises `MembershipChanged`. The world finishes when the program ends.
    """
    if _joined is None:
        atexit.register(_finish_at_exit, _join(), os.getpid())
    return _join()


def _finish_at_exit(world: World, pid: int) -> None:
    if os.getpid() == pid and not hasattr(sys, "last_value"):
        try:
            world.finish()
        except _native.MembershipChanged:
            pass  # The worker was let go, or the job's status will say what went wrong.


def run(train: Callable[[World], T]) -> T:
    """Runs `train` as one worker of a job, entering it again after each change of membership.

    If the job no longer needs this worker, the process exits.
    """
    world = _join()
    results: list[T] = []
    while True:
        try:
            results[:] = [train(world)]
            world._world.finish()
            return results[0]
        except _native.MembershipChanged:
            if not world._world.recover():
                if results and world._world.has_finished():
                    return results[0]
                sys.exit(0)
