"""Summing gradients over a step's pieces and over the workers.

Small gradients are scaled into buckets, which in host memory a pod's ranks share.
A large one is a bucket by itself,
and is summed where it lies. Once a program has shown that it leaves its gradients alone after one
backward pass, each bucket sets off as soon as that pass has filled it, unless that would only take
a core from the pass. The buckets and their order are the same either way, and
so are the bits.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate

import torch
from torch.utils.hooks import RemovableHandle

from shoal import _native
from shoal._group import Group

BUCKET_BYTES = 4 << 20
GPU_BUCKET_BYTES = 24 << 20
_ALIGNMENT = 16
# Below this mean size, a call for each of a bucket's gradients costs more than a second pass.
_TINY_BYTES = 32 << 10


@dataclass
class _Bucket:
    data: torch.Tensor | None
    """Nothing until a large parameter has its gradient."""
    factor: float = 1.0
    """What the data has yet to be multiplied by."""
    awaited: int = 0
    slots: list["_Slot"] = field(default_factory=list)
    is_crowded: bool = False

    def add(self, factor: float) -> None:
        """Whichever way it takes, the bits are the same."""
        found = [(slot, it) for slot in self.slots if (it := slot.parameter.grad) is not None]
        if self.is_crowded and self.data is not None and found:
            kind, is_plain = self.data.dtype, not any(slot.is_filled for slot in self.slots)
            if is_plain and all(it.dtype is kind and not it.is_sparse for _, it in found):
                torch._foreach_copy_([slot.room() for slot, _ in found], [it for _, it in found])
                self.data.mul_(factor)
                for slot, _ in found:
                    slot.is_filled = True
                return
        for slot, _ in found:
            slot.add(factor)


@dataclass(slots=True)
class _Slot:
    parameter: torch.Tensor
    bucket: _Bucket
    is_large: bool
    strides: tuple[int, ...]
    view: torch.Tensor | None = None
    is_filled: bool = False
    is_sparse: bool = False
    seen: tuple[int, int] | None = None
    """Which gradient this piece's backward pass left, and in which version."""

    def room(self) -> torch.Tensor:
        if self.view is None:
            own = self.parameter
            return self.adopt(
                own.new_empty_strided(own.shape, self.strides, dtype=_sum_type(own)), 1.0
            )
        return self.view

    def adopt(self, gradient: torch.Tensor, factor: float) -> torch.Tensor:
        self.view, self.bucket.factor = gradient, factor
        self.bucket.data = gradient.as_strided([gradient.numel()], [1])
        return gradient

    def add(self, factor: float) -> None:
        gradient, bucket = self.parameter.grad, self.bucket
        assert gradient is not None
        self.is_sparse = gradient.is_sparse
        is_plain = not gradient.is_sparse and gradient.dtype == _sum_type(self.parameter)
        if self.is_filled:
            room = self.room() if bucket.factor == 1 else self.room().mul_(bucket.factor)
            room.add_(gradient.to(room.dtype), alpha=factor)
            bucket.factor = 1.0
        elif not is_plain:
            self.room().zero_().add_(gradient.to(self.room().dtype), alpha=factor)
        elif self.is_large and gradient.stride() == self.strides:
            self.adopt(gradient.detach(), factor)
        else:
            torch.mul(gradient, factor, out=self.room())
        self.is_filled = True


class Gradients:
    def __init__(self, world: Group, parameters: list[torch.Tensor]) -> None:
        self.parameters = parameters
        self._layout = _layout(parameters)
        self._is_on_gpu = any(it.is_cuda for it in parameters)
        self.is_spoiled = False
        """Buckets set off that turned out to be wrong, so the step must be done again."""
        self._group = world._group
        self._buckets: list[_Bucket] = []
        self._slots: list[_Slot] = []
        for members in _grouped(parameters):
            self._add_bucket(world, members)
        self._pending: list[_native.Pending | None] = []
        self._early_factor: float | None = None
        self._is_regular, self._was_ever_spoiled = False, False
        _native.keep_freed_memory(4 * sum(it.nbytes for it in parameters if it.is_cpu))
        self._hooks: list[RemovableHandle] = []

    def _add_bucket(self, world: Group, members: list[torch.Tensor]) -> None:
        first = members[0]
        is_large = first.nbytes >= _bucket_bytes(first)
        sizes = [-(-member.numel() // _ALIGNMENT) * _ALIGNMENT for member in members]
        make: Callable[..., torch.Tensor] = world.empty if first.is_cpu else first.new_zeros
        bucket = _Bucket(None if is_large else make(sum(sizes), dtype=_sum_type(first)))
        for member, offset in zip(members, accumulate(sizes, initial=0), strict=False):
            slot = _Slot(member, bucket, is_large, torch.empty_like(member, device="meta").stride())
            if bucket.data is not None:
                slot.view = bucket.data.as_strided(member.shape, slot.strides, offset)
            bucket.slots.append(slot)
        bucket.is_crowded = sum(it.nbytes for it in members) < _TINY_BYTES * (len(members) - 1)
        self._slots += bucket.slots
        self._buckets.append(bucket)

    def are_for(self, parameters: list[torch.Tensor]) -> bool:
        return self._layout == _layout(parameters)

    def close(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def begin_piece(self, factor: float, is_last: bool) -> None:
        """`factor` is the piece's part in the step, unless the program then gives a weight."""
        if not self._may_overlap():
            self.close()
        elif not self._hooks:
            self._hooks = [
                slot.parameter.register_post_accumulate_grad_hook(partial(self._on_gradient, slot))
                for slot in self._slots
            ]
        elif is_last and self._is_regular:
            self._early_factor = factor
            for bucket in self._buckets:
                bucket.awaited = len(bucket.slots)

    def _may_overlap(self) -> bool:
        if len(self._buckets) < 2 or self._was_ever_spoiled:
            return False
        return self._is_on_gpu or self._group.can_overlap(torch.get_num_threads())

    def _on_gradient(self, slot: _Slot, parameter: torch.Tensor) -> None:
        if slot.seen is not None:
            slot.seen = (0, 0)
            return
        slot.seen = _stamp(parameter)
        if self._early_factor is None:
            return
        with torch.no_grad():
            slot.add(self._early_factor)
        slot.bucket.awaited -= 1
        while len(self._pending) < len(self._buckets):
            if (bucket := self._buckets[len(self._pending)]).awaited:
                break
            self._pending.append(self._sum(bucket, True))
            # The program must not find a gradient half summed when backward() returns.
            torch.autograd.Variable._execution_engine.queue_callback(self._settle)

    def _sum(self, bucket: _Bucket, start: bool) -> _native.Pending | None:
        if (data := bucket.data) is None or data.is_cpu:
            return self._group.allreduce_weighted(data, bucket.factor, start)
        # Through `.data`, since a new version would look like the program's change to a gradient.
        return self._group.allreduce(
            data if bucket.factor == 1 else data.data.mul_(bucket.factor), "sum", start
        )

    def _settle(self) -> None:
        if self._pending and (last := self._pending[-1]) is not None:
            last.settle(None)

    @torch.no_grad()
    def end_piece(self, factor: float, is_weighted: bool) -> None:
        was_early, self._early_factor = self._early_factor is not None, None
        is_regular = bool(self._hooks) and not is_weighted
        is_regular = is_regular and all(it.seen == _stamp(it.parameter) for it in self._slots)
        for bucket in self._buckets if factor and not was_early else ():
            bucket.add(factor)
        for slot in self._slots:
            slot.parameter.grad, slot.seen = None, None
        self._is_regular, self.is_spoiled = is_regular, was_early and not is_regular
        self._was_ever_spoiled |= self.is_spoiled

    def reduce(self) -> list[bool]:
        """Returns which parameters have a gradient here, and then which have a sparse one."""
        for slot in self._slots:
            if not slot.is_filled:
                slot.room().zero_()
        for pending in self._pending:
            if pending is not None:
                pending.wait()
        for bucket in self._buckets[len(self._pending) :]:
            self._sum(bucket, False)
        return [slot.is_filled for slot in self._slots] + [slot.is_sparse for slot in self._slots]

    def are_finite(self) -> bool:
        return all(it.data is None or it.data.isfinite().all() for it in self._buckets)

    def hand_over(self, flags: list[float], factor: float) -> None:
        """Gives the sums to the parameters. `flags` is what `reduce` returned, summed over ranks."""
        if factor != 1:
            torch._foreach_mul_([it.data for it in self._buckets if it.data is not None], factor)
        sparse = flags[len(self._slots) :]
        for slot, is_used, is_sparse in zip(self._slots, flags, sparse, strict=False):
            if is_used:
                gradient, parameter = slot.room(), slot.parameter
                if gradient.dtype is not parameter.dtype:
                    gradient = gradient.to(parameter.dtype)
                parameter.grad = gradient.to_sparse(1) if is_sparse else gradient

    def clear(self) -> None:
        self._settle()
        self._pending, self._early_factor, self.is_spoiled = [], None, False
        for slot in self._slots:
            slot.parameter.grad = slot.seen = None
            slot.is_filled = slot.is_sparse = False
            if slot.is_large:
                slot.view = slot.bucket.data = None


def _layout(parameters: list[torch.Tensor]) -> list[tuple[int, bool]]:
    return [(id(it), it.is_cpu) for it in parameters]


def _bucket_bytes(parameter: torch.Tensor) -> int:
    return BUCKET_BYTES if parameter.is_cpu else GPU_BUCKET_BYTES


def _stamp(parameter: torch.Tensor) -> tuple[int, int] | None:
    gradient = parameter.grad
    return None if gradient is None else (gradient._cdata, gradient._version)


def _sum_type(parameter: torch.Tensor) -> torch.dtype:
    """Weighted sums would overflow float16."""
    return torch.float32 if parameter.dtype == torch.float16 else parameter.dtype


def _grouped(parameters: list[torch.Tensor]) -> list[list[torch.Tensor]]:
    """In the order in which a backward pass most likely fills them."""
    groups: list[list[torch.Tensor]] = []
    filling: dict[tuple[torch.dtype, bool], tuple[list[torch.Tensor], int]] = {}
    for parameter in reversed(parameters):
        if parameter.nbytes >= (most := _bucket_bytes(parameter)):
            groups.append([parameter])
            continue
        members, size = filling.pop(kind := (_sum_type(parameter), parameter.is_cpu), ([], 0))
        members.append(parameter)
        if size + parameter.nbytes < most:
            filling[kind] = members, size + parameter.nbytes
        else:
            groups.append(members)
    return groups + [members for members, _ in filling.values()]
