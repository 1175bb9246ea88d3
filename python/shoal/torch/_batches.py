"""What `Trainer.batches` returns, and the check on a loop that the program leaves early."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any


@dataclass
class Batches:
    """Each iteration is a new loop, as with a `DataLoader`. Its length is in steps."""

    start: Callable[[], Iterator[Any]]
    steps: int | None

    def __iter__(self) -> Iterator[Any]:
        return self.start()

    def __len__(self) -> int:
        if self.steps is None:
            raise TypeError("a stream without steps has no length")
        return self.steps

    def __bool__(self) -> bool:
        return self.steps != 0


class Tally:
    """Whether a count of one loop's batches, such as `enumerate` makes, can be trusted."""

    def __init__(self) -> None:
        self._expected = 0
        self._is_disturbed = self._is_mid_step = False
        self.was_consulted = False
        """Since its last batch, the program has looked at something that all workers agree on."""

    def begin_step(self, done: int, is_usual: bool) -> None:
        """A step `is_usual` if it has as many pieces as at the job's first size."""
        self._is_disturbed |= done != self._expected or not is_usual
        self._expected = done + 1

    def begin_piece(self) -> None:
        self.was_consulted = False

    def end_piece(self, is_final: bool) -> None:
        self._is_mid_step = not is_final

    def may_leave(self, has_state: bool) -> bool:
        return not self._is_disturbed or (
            not self._is_mid_step and (self.was_consulted or has_state)
        )
