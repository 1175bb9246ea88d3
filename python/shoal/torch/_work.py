"""Calls under way, as `torch.distributed` wants to see them."""

import threading
from collections.abc import Callable, Sequence
from datetime import timedelta

import torch
import torch.distributed as dist

from shoal import _native

Tensors = Sequence[torch.Tensor]


class Work(dist.Work):
    def __init__(self, tensors: Tensors, *pending: _native.Pending | None) -> None:
        super().__init__()
        self._tensors = list(tensors)
        self._pending = [each for each in pending if each is not None]
        self._future: torch.futures.Future[list[torch.Tensor]] | None = None
        self._watchers: list[threading.Thread] = []

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        for pending in self._pending:
            if timeout and not pending.settle(timeout):
                raise _native.Error(f"timed out after {timeout} waiting for a call")
            pending.wait()
        for watcher in self._watchers:
            watcher.join()
        return True

    def synchronize(self) -> None:
        """The host makes the call, so a stream can follow it only if the host does."""
        self.wait()

    block_current_stream = synchronize

    def when_over(self, action: Callable[[], object]) -> None:
        """Does `action` on another thread once the call is over, and before `wait` returns."""

        def watch() -> None:
            for pending in self._pending:
                pending.settle(None)
            action()

        self._watchers.append(threading.Thread(target=watch, name="shoal-watcher"))
        self._watchers[-1].start()

    def is_completed(self) -> bool:
        return all(pending.settle(timedelta(0)) for pending in self._pending)

    def source_rank(self) -> int:
        return self._pending[0].wait() or 0

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._tensors

    def get_future(self) -> "torch.futures.Future[list[torch.Tensor]]":
        if self._future is not None:
            return self._future
        done: torch.futures.Future[None] = torch.futures.Future()
        # An error raised in a callback reaches C++ as an error. One that is set on a future does not.
        self._future = done.then(lambda _: self.result())
        if self.is_completed():
            done.set_result(None)
        else:
            # A thread of its own, because the future's callbacks may wait for further calls.
            threading.Thread(target=done.set_result, args=(None,), name="shoal-future").start()
        return self._future
