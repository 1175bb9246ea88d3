import operator
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from shoal import _native
from shoal.federated._weights import Form


class Task:
    """`kind` is "train", "evaluate" or "final", or for the owner's worker "retrain"."""

    def __init__(self, client: _native.Client, form: Form, fields: Any) -> None:
        self.kind: str
        self.iteration: int
        self.config: dict[str, str]
        self.wants_gradients: bool
        self.kind, self.iteration, weights, self._buffers, self.config = fields[:5]
        self.wants_gradients, is_shared = fields[5:]
        self.weights = form.unpack(weights, is_shared)
        self._client: _native.Client | None = client
        self._form = form

    def submit(
        self, weights: Any, samples: int = 1, metrics: Mapping[str, Any] | None = None
    ) -> bool:
        """Sends the weights after training. False if they were not counted, such as for being late."""
        packed = self._form.pack(weights, self._buffers if self.wants_gradients else None)
        return self._answer(packed, samples, metrics)

    def report(self, samples: int = 1, metrics: Mapping[str, Any] | None = None) -> bool:
        """Sends an evaluation's metrics, each a mean over the `samples`."""
        return self._answer(None, samples, metrics)

    def _answer(self, weights: Any, samples: int, metrics: Mapping[str, Any] | None) -> bool:
        if self._client is None:
            raise ValueError("this task is over")
        if not 0 <= operator.index(samples) < 2**63:
            raise ValueError(f"samples is {samples}, and must be a count")
        numbers = {}
        for name, value in (metrics or {}).items():
            try:
                numbers[name] = float(value.detach() if hasattr(value, "detach") else value)
            except (TypeError, ValueError, RuntimeError):
                raise TypeError(f"the metric {name!r} is not one number") from None
        return self._client.answer(weights, samples, numbers)


def connect(
    credentials: str | os.PathLike[str] | None = None,
    initial: Any = None,
    *,
    buffers: Iterable[str | int] = (),
    local: Iterable[str] = (),
) -> Iterator[Task]:
    """The instance's tasks for this client, until its final model.

    `credentials` is the file that `shoal enroll` wrote. A client that the instance runs needs none.
    `initial` is named arrays, a list of arrays or a PyTorch module, which each task's weights are
    loaded into. `buffers` are averaged and never optimised, and `local` tensors never leave.
    """
    form = Form(initial, buffers, local)
    client = _native.Client(
        credentials, None if initial is None else form.pack(initial), form.buffers
    )

    def tasks() -> Iterator[Task]:
        try:
            while fields := client.next_task():
                # The download's memory can be used again once nothing refers to it.
                task, fields = Task(client, form, fields), None
                yield task
                task._client = None
        finally:
            client.close()

    return tasks()
