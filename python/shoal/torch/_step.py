"""One attempt at one step: adding up its pieces, agreeing on it, and updating the model."""

from collections import defaultdict

import numpy
import torch

from shoal._world import World
from shoal.torch._buffers import Buffers
from shoal.torch._gradients import Gradients
from shoal.torch._parts import Parts
from shoal.torch._tables import Tables


class Step:
    def __init__(
        self, world: World, parts: Parts, gradients: Gradients, buffers: Buffers, batch: int
    ) -> None:
        self._world, self._parts, self._gradients, self._buffers = world, parts, gradients, buffers
        self._batch = batch
        self._weight = 0.0
        self._sums: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
        self.piece: tuple[int, bool] | None = None
        """The samples in the piece that the program has, and whether it is the last."""
        self.reported: dict[str, float] = {}
        self.metrics: dict[str, float] = {}
        gradients.clear()
        buffers.remember()
        self._tables = Tables()
        self._tables.load()
        self._is_scaled = parts.scaler is not None and parts.scaler.is_enabled()

    def begin_piece(self, samples: int, is_last: bool) -> None:
        self.piece, self.reported = (samples, is_last), {}
        self._gradients.begin_piece(samples / self._batch, is_last)

    def end_piece(self, weight: float | None) -> bool:
        """True if it was the last."""
        assert self.piece is not None
        (samples, is_last), self.piece = self.piece, None
        own = samples if weight is None else weight
        self._gradients.end_piece(own / self._batch, weight is not None)
        self._tables.push(own / self._batch, may_overflow=self._is_scaled)
        self._weight += own
        for name, value in self.reported.items() if own else ():
            self._sums[name][0] += own * value
            self._sums[name][1] += own
        return is_last

    def vote(self, is_spoiled: bool = False) -> bool:
        """Makes all the step's collective calls. False if every rank is to do it again."""
        world, names = self._world, self._parts.metric_names
        flags = self._gradients.reduce()
        is_spoiled |= self._gradients.is_spoiled
        has_news = not self._sums.keys() <= set(names)
        head = [
            self._weight,
            is_spoiled,
            has_news,
            self._buffers.have_changed(),
            self._tables.has_overflowed,
        ]
        tally = numpy.array([*head, *flags, *self._metric_sums(names)], numpy.float64)
        world.allreduce(tally)
        self._weight, spoiled, news, changed, self._overflows = tally[: len(head)].tolist()
        self._flags, sums = (
            tally[len(head) :][: len(flags)].tolist(),
            tally[len(head) + len(flags) :],
        )
        if spoiled:
            return False
        if news:
            names = sorted({*names}.union(*world.allgather_object(list(self._sums))))
            world.allreduce(sums := numpy.array(self._metric_sums(names)))
        if changed:
            self._buffers.share(world)
        if (
            self._tables
            and self._weight > 0
            and not self._overflows
            and (not self._is_scaled or self._gradients.are_finite())
        ):
            scale = self._parts.scaler.get_scale() if self._is_scaled else 1
            self._tables.step(self._batch / self._weight / scale)
        self._parts.metric_names = names
        pairs = zip(names, sums.reshape(-1, 2).tolist(), strict=True)
        self.metrics = {name: total / weight for name, (total, weight) in pairs if weight}
        return True

    def _metric_sums(self, names: list[str]) -> list[float]:
        return [number for name in names for number in self._sums.get(name, (0.0, 0.0))]

    def update(self, clip_norm: float | None) -> None:
        optimizer, scaler, parameters = (
            self._parts.optimizer,
            self._parts.scaler,
            self._gradients.parameters,
        )
        if scaler is not None:
            # It starts on first use, and this rank may have had no samples.
            scaler.scale(torch.ones((), device=scaler._device if self._is_scaled else None))
        if self._overflows:
            scaler.update(scaler.get_scale() * scaler.get_backoff_factor())
        elif optimizer is not None and self._weight > 0 and any(self._flags):
            self._gradients.hand_over(self._flags, self._batch / self._weight)
            if scaler is not None:
                scaler.unscale_(optimizer)
            if clip_norm is not None:
                torch.nn.utils.clip_grad_norm_(parameters, clip_norm)
            if scaler is None:
                optimizer.step()
            else:
                scaler.step(optimizer)
                scaler.update()
        if self._parts.scheduler is not None:
            self._parts.scheduler.step()
        self._gradients.clear()

    def undo(self) -> None:
        self._gradients.clear()
        self._buffers.restore()

    def set_aside(self) -> None:
        """The program has left its loop within this step, and goes on with the model."""
        self._buffers.restore()
        self._gradients.end_piece(0, False)
