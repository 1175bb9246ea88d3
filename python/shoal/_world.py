"""Joining a job, and going on through changes of its membership."""

import atexit
import os
import sys
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

from shoal import _native
from shoal._group import Group

T = TypeVar("T")


class World(Group):
    """All the workers of a job. Its rank and size change with the membership."""

    def __init__(self, world: _native.World, tables: _native.Tables) -> None:
        super().__init__(world.group())
        self._world, self._tables = world, tables
        self._lazy: Any = None
        self._finish: Callable[[], None] = world.finish
        self._finishes_at_exit = True

    @property
    def version(self) -> int:
        """The number of steps done."""
        return self._world.version()

    def load_checkpoint(self) -> tuple[int, Any, Any]:
        """The version, the model and this rank's local state: `(0, None, None)` at first."""
        from shoal._state import decode_model

        version, state, local = self._world.load_checkpoint()
        model = self._lazy if state is None and version > 0 else decode_model(state)
        return version, model, decode_model(local)

    def take_orphans(self) -> dict[int, Any]:
        """The local states, by rank, that have come here because the job no longer has those ranks.

        Those that nobody takes are kept for when it has again.
        """
        from shoal._state import decode_model

        return {rank: decode_model(state) for rank, state in self._world.take_orphans()}

    def checkpoint(self, model: Any, local: Any = None, *, lazy: bool = False) -> None:
        """Ends a step, and keeps a copy of `model` in memory. It must be the same on every rank.

        `local` is this rank's own, and is copied to two other pods. Every rank passes one, or none
        does. With `lazy`, nothing is copied until another worker or storage needs it, and the model
        may change only between a step's last collective and this call.
        """
        from shoal._state import encode_model

        if not lazy:
            own = None if local is None else _native.pack(encode_model(local))
            return self._world.checkpoint(encode_model(model), own)
        if local is not None:
            raise ValueError("a lazy checkpoint cannot have a local state")
        if self._lazy is None:
            encode_model(model)  # What cannot be saved should not wait for a failure to show it.
        self._lazy = model
        self._world.checkpoint_lazy(lambda: encode_model(model))

    def print(self, *values: object, sep: str = " ") -> None:
        """Writes a line to the job's log, at once and in one piece."""
        print(sep.join(map(str, values)) + "\n", end="", flush=True)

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
        self._finish()

    def _fail_job(self, why: str) -> NoReturn:
        """For a mistake that a restart would only hide."""
        print(f"shoal: {why}", file=sys.stderr, flush=True)
        os._exit(_native.FATAL_EXIT)


_joined: World | None = None


def init() -> World:
    """Joins the job, or returns the world already joined. Plain `python` gets a world of one.

    A change of membership raises `MembershipChanged`. The world finishes when the program ends.
    """
    global _joined
    if _joined is None:
        if (joined := _native.World.join()) is None:
            sys.exit(0)
        _joined = World(*joined)
        atexit.register(_at_exit, _joined, os.getpid())
    return _joined


def _at_exit(world: World, pid: int) -> None:
    if os.getpid() != pid:
        return
    try:
        if world._finishes_at_exit and not hasattr(sys, "last_value"):
            world.finish()
    except (_native.MembershipChanged, SystemExit):
        pass  # The worker was let go, or the job's status will say what went wrong.
    finally:
        world._world.leave()


def run(train: Callable[[World], T]) -> T:
    """Runs `train` as one worker of a job, entering it again after each change of membership.

    If the job no longer needs this worker, the process exits.
    """
    world = init()
    # It finishes here or not at all: a worker that calls sys.exit() must not take the others along.
    world._finishes_at_exit = False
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
