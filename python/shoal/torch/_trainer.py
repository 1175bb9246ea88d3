"""Elastic data-parallel training. What to do after a failure is decided in Rust."""

import contextlib
import math
import operator
import pickle
from collections.abc import Callable, Generator, Iterator
from functools import partial
from typing import Any, TypeVar

import torch
from torch import nn

from shoal import _native, _state
from shoal._objects import dumps
from shoal._world import World, init
from shoal.torch._batches import Batches, Tally
from shoal.torch._buffers import Buffers
from shoal.torch._embedding import Handle, Hooks
from shoal.torch._gradients import Gradients
from shoal.torch._loading import Loader, Piece, Source, count_rows, seed_generators
from shoal.torch._parts import Parts
from shoal.torch._step import Step
from shoal.torch._tables import Lookahead, Tables

T = TypeVar("T")
Collate = Callable[[list[Any]], Any] | None

_current: "Trainer | None" = None


class Trainer:
    """Trains `model` on all of a job's workers, with the same result whichever of them die.

    `scheduler` advances once a step. `state` holds anything else that training changes: plain
    data, tensors, or objects with a `state_dict()`. Change it only after `step()` returns True,
    and alike on every worker.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer | None,
        scheduler: Any = None,
        scaler: Any = None,
        clip_norm: float | None = None,
        state: dict[str, Any] | None = None,
    ) -> None:
        self.state = {} if state is None else state
        self._metrics: dict[str, float] = {}
        self._tally = self._left = Tally()
        self._parts = Parts(
            getattr(model, "_orig_mod", model), optimizer, scheduler, scaler, self.state
        )
        _check(self._parts, clip_norm)
        self._clip_norm = clip_norm
        self._joined: tuple[World, _native.Session] | None = None
        self._gradients: Gradients | None = None
        self._step: Step | None = None
        self._loop: object = None
        self._was_left = False
        self._is_sharing = False
        if optimizer is not None:
            optimizer.register_step_pre_hook(self._forbid_updates)

    @property
    def world(self) -> World:
        """The job's workers. This worker joins them when the trainer is first used."""
        self._tally.was_consulted = True
        return self._join()[0]

    @property
    def steps(self) -> int:
        """The number of final steps."""
        self._tally.was_consulted = True
        return self._join()[1].steps()

    @property
    def metrics(self) -> dict[str, float]:
        """The last value of each name given to `report`."""
        self._tally.was_consulted = True
        return self._metrics

    def batches(
        self,
        data: Any,
        batch_size: int,
        *,
        epochs: int | None = None,
        steps: int | None = None,
        seed: int = 0,
        shuffle: bool = True,
        micro_batch_size: int | None = None,
        collate_fn: Collate = None,
        num_workers: int = 0,
    ) -> Batches:
        """This worker's pieces of each step's `batch_size` samples. Call `step()` after each.

        `data` is a data set or a function `(step, start, stop) -> batch`. The loop ends after
        `epochs` passes or `steps` steps, and by default after one pass.
        """
        if (rows := count_rows(data)) == 0:
            raise ValueError("the data set is empty")
        if rows is None and epochs is not None:
            raise ValueError("a stream has no epochs; pass steps instead")
        _check_counts(1, batch_size=batch_size, micro_batch_size=micro_batch_size)
        _check_counts(0, epochs=epochs, steps=steps, seed=seed, num_workers=num_workers)
        plan = _native.Plan(rows, batch_size, seed, bool(shuffle), epochs, steps)

        def pieces(
            first: int, since: int, rank: int, size: int, most: int, until: int
        ) -> Iterator[Piece]:
            for done in range(since, until):
                for start, stop in plan.pieces(done, rank, size, most):
                    yield Piece(
                        first + done,
                        start,
                        stop,
                        plan.rows_at(first, done, start, stop) if rows else [],
                    )

        def loop() -> Generator[Any, None, None]:
            world, session = self._join()
            buffers, self._tally = Buffers(self._parts.model), Tally()
            loader = Lookahead(Loader(Source(data, collate_fn, seed), num_workers))
            while (place := session.next_step(plan)) is not None:
                first, done, first_size = place
                most = micro_batch_size or math.ceil(batch_size / first_size)
                onward = partial(pieces, first, done, world.rank, world.size, most)
                step = self._begin_step(buffers, plan.batch_len(done))
                own = list(onward(done + 1))
                usual = plan.pieces(done, world.rank % first_size, first_size, most)
                self._tally.begin_step(done, len(own) == len(usual))
                if not own:
                    self._end_step(is_seen=False)
                for piece in own:
                    batch = loader.load(piece, partial(onward, plan.total_steps()))
                    seed_generators(seed, piece.step, piece.start, 0)
                    step.begin_piece(piece.stop - piece.start, piece is own[-1])
                    self._tally.begin_piece()
                    yield batch
                    if step.piece is not None:
                        raise RuntimeError(
                            "call trainer.step() after each batch. To accumulate gradients, give "
                            "batches() a micro_batch_size; to skip a batch, call step(weight=0)"
                        )
                    if self._step is not step:
                        break

        is_endless = rows is None and steps is None
        return Batches(lambda: self._watched(loop()), None if is_endless else plan.total_steps())

    def report(self, **metrics: Any) -> None:
        """Shows numbers in the job's status. Before `step()`, they are averaged over the step."""
        numbers = {
            name: float(it.detach() if torch.is_tensor(it) else it) for name, it in metrics.items()
        }
        if self._step is not None and self._step.piece is not None:
            self._step.reported.update(numbers)
        else:
            self._join()[0].report(**numbers)
            self._metrics.update(numbers)

    def step(self, weight: Any = None) -> bool:
        """Ends a batch. True if that ends a step, which is then final: the model has been updated.

        The loss is taken to be a mean over the batch's samples, or else over `weight` things.
        """
        if self._step is None or self._step.piece is None:
            raise RuntimeError("call step() once for each batch from batches()")
        if weight is not None and not 0 <= (weight := float(weight)) < math.inf:
            raise ValueError(f"weight must be a finite number that is not negative, not {weight}")
        is_final = self._end_step() if self._step.end_piece(weight) else self._check_on_others()
        self._tally.end_piece(is_final)
        return is_final

    def evaluate(
        self,
        score: Callable[[Any], T],
        data: Any,
        batch_size: int,
        *,
        collate_fn: Collate = None,
        num_workers: int = 0,
    ) -> list[T]:
        """`score(batch)` for each batch of `data`, in order. The workers share the batches out.

        It runs in eval mode and without gradients. Every worker calls it, and gets all the results.
        """
        if (rows := count_rows(data)) is None:
            raise TypeError("evaluate takes a data set, and not a stream")
        _check_counts(1, batch_size=batch_size)
        starts = range(0, rows, batch_size)

        def work(index: int, count: int) -> list[T]:
            own = starts[len(starts) * index // count : len(starts) * (index + 1) // count]
            pieces = [Piece(0, at, 0, list(range(at, min(at + batch_size, rows)))) for at in own]
            loader, results = Loader(Source(data, collate_fn, 0), num_workers), []
            with _evaluating(self._parts.model):
                for piece in pieces:
                    results.append(score(loader.load(piece, pieces.__iter__)))
                    self._join()[0]._group.note_progress()
            return results

        return self._share_out(f"evaluate {rows} {batch_size}", work, make_up=True)

    def once(self, action: Callable[[], object]) -> None:
        """Calls `action` on one worker, and on another if that one dies. Every worker waits for it."""

        def work(index: int, _: int) -> list[None]:
            if index == 0:
                action()
            return []

        self._share_out("once", work, make_up=False)

    def _share_out(self, name: str, work: Callable[[int, int], list[T]], make_up: bool) -> list[T]:
        """With `make_up`, a worker that has missed the call and its result does all the work."""
        self._tally.was_consulted = True
        if self._step is not None and not self._was_left:
            # The others are in the middle of a step too, and may have fewer pieces.
            return work(0, 1) if make_up or self.world.rank == 0 else []
        world, session = self._settle() if self._was_left else self._join()
        shares = None
        while shares is None:
            turn, record = session.begin_call(name, make_up)
            if turn is None and record:
                return list(_state.decode_model(_native.unpack(record)))
            if turn is None:
                return work(0, 1) if make_up else []
            self._is_sharing = True
            try:
                if turn[1] == world.size:
                    Tables().load()
                share = dumps(work(*turn))
            finally:
                self._is_sharing = False
            shares = session.end_call(share)
        results = [result for share in shares if share for result in pickle.loads(share)]
        if make_up and self._loop is None:
            with contextlib.suppress(TypeError):
                record = _native.pack(_state.encode_model(results))
        session.close_call(record)
        return results

    def _join(self) -> tuple[World, _native.Session]:
        global _current
        if self._joined is None:
            world = init()
            if _current is not None and world._world.is_supervised():
                raise RuntimeError(
                    "a job can have only one Trainer; put all its models in an nn.ModuleDict"
                )
            if _current is not None and _current._gradients is not None:
                _current._gradients.close()
                _current._gradients = None
            _current, self._joined = self, (world, _native.Session(world._world, self._parts))
            Hooks.will_redo = lambda: (
                self._is_sharing or (self._step is not None and not self._was_left)
            )
            world._finish = lambda: self._settle()[1].finish()
        return self._joined

    def _watched(self, loop: Generator[Any, None, None]) -> Iterator[Any]:
        """Notes how the loop ends. Python may close it at any time, so that makes no calls."""
        self._settle()
        self._loop = loop
        try:
            for batch in loop:
                yield batch
                if self._loop is not loop:
                    raise RuntimeError("this loop was ended by a later call of batches()")
            self._loop = None
        finally:
            Hooks.watch = None
            if self._loop is loop:
                self._was_left, self._left, self._tally = True, self._tally, Tally()
                loop.close()  # Its loading processes go with it.
                if self._step is not None:
                    self._step.set_aside()

    def _settle(self) -> tuple[World, _native.Session]:
        """Winds up a loop that the program has left."""
        world, session = self._join()
        if self._loop is not None:
            if not (self._left if self._was_left else self._tally).may_leave(bool(self.state)):
                world._fail_job(
                    "the loop was left on a condition that a failure or a resize has changed, such "
                    "as a count of its batches. Pass steps= to batches(), or break on trainer.steps"
                )
            if self._step is not None:
                self._end_step(is_spoiled=True)
            self._loop, self._was_left = None, False
            session.leave_loop()
        return world, session

    def _begin_step(self, buffers: Buffers, batch: int) -> Step:
        wanted = _trainable(self._parts)
        old, world = self._gradients, self._join()[0]
        if old is None or not old.are_for(wanted):
            if old is not None:
                old.close()
            self._gradients = old = Gradients(world, wanted)
        self._step = Step(world, self._parts, old, buffers, batch)
        return self._step

    def _check_on_others(self) -> bool:
        """Between pieces, so that no more work goes into a step that is already lost."""
        try:
            self._join()[0]._group.check()
        except _native.MembershipChanged:
            return self._end_step()
        return False

    def _end_step(self, is_seen: bool = True, is_spoiled: bool = False) -> bool:
        (world, session), step, self._step = self._join(), self._step, None
        assert step is not None
        try:
            is_agreed = step.vote(is_spoiled)
        except _native.MembershipChanged:
            is_agreed = None
        if not is_agreed:
            step.undo()
            return is_agreed is None and session.abandon(is_seen)
        step.update(self._clip_norm)
        self._metrics.update(step.metrics)
        world.report(**step.metrics)
        return session.commit(is_seen)

    def _forbid_updates(self, *_: object) -> None:
        if self._step is not None and not self._was_left:
            raise RuntimeError("remove optimizer.step(): trainer.step() updates the model")


@contextlib.contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    try:
        with torch.no_grad():
            model.eval()
            yield
    finally:
        for module, was_training in modes:
            module.training = was_training


def _check_counts(least: int, **counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and not (
            hasattr(count, "__index__") and operator.index(count) >= least
        ):
            raise ValueError(f"{name} must be a whole number of at least {least}, not {count!r}")


def _trainable(parts: Parts) -> list[torch.Tensor]:
    return [it for it in parts.parameters() if it.requires_grad and type(it) is not Handle]


def _check(parts: Parts, clip_norm: float | None) -> None:
    wrappers = {"DistributedDataParallel", "DataParallel", "FullyShardedDataParallel", "FSDPModule"}
    for module in parts.model.modules():
        for name in wrappers & {kind.__name__ for kind in type(module).__mro__}:
            raise TypeError(
                f"Trainer sums the gradients itself, so pass the plain model, without {name}. To keep "
                'that, use torch.distributed with init_process_group("shoal") and no Trainer'
            )
    if any(nn.parameter.is_lazy(parameter) for parameter in parts.parameters()):
        raise ValueError(
            "the model has lazy modules; run one forward pass before making the Trainer"
        )
    devices = sorted({str(it.device) for it in parts.parameters() if not it.is_cpu})
    if len(devices) > 1 or any(not it.startswith("cuda") for it in devices):
        raise ValueError(
            f"Trainer takes a model in host memory and on one GPU, not on {' and '.join(devices)}"
        )
    if parts.optimizer is None and _trainable(parts):
        raise ValueError("the model has parameters to train, so the Trainer needs an optimizer")
    if isinstance(parts.optimizer, torch.optim.LBFGS):
        raise TypeError("Trainer cannot give an optimizer a closure, which LBFGS needs")
    if isinstance(parts.scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
        raise TypeError(
            "scheduler advances at every step; put this one in state={...} and step it yourself"
        )
    if clip_norm is not None and not clip_norm > 0:
        raise ValueError(f"clip_norm must be above 0, not {clip_norm}")
    parts.save()  # What cannot be saved should not wait for a failure to show it.
