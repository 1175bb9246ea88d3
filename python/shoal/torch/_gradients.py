"""Summing gradients over a step's pieces and over the workers.

They are scaled into buckets that a pod's ranks share. Once a program has shown that it leaves its
gradients alone after one backward pass, each bucket sets off as soon as that pass has filled it.
The buckets and their order are the same either way, and so are the bits.
"""

from dataclasses import dataclass
from functools import partial

import torch

from shoal import _native
from shoal._group import Group

BUCKET_BYTES = 4 << 20
_ALIGNMENT = 16


@dataclass
class _Slot:
    parameter: torch.Tensor
    view: torch.Tensor
    bucket: int
    is_filled: bool = False
    is_sparse: bool = False
    seen: tuple[int, int] | None = None
    """Which gradient this piece's backward pass left, and in which version."""


class Gradients:
    def __init__(self, world: Group, parameters: list[torch.Tensor]) -> None:
        self.parameters = parameters
        self.is_spoiled = False
        """Buckets set off that turned out to be wrong, so the step must be done again."""
        self._group = world._group
        self._buckets: list[torch.Tensor] = []
        self._slots: list[_Slot] = []
        for members in _grouped(parameters):
            self._add_bucket(world, members)
        self._pending: list[_native.Pending | None] = []
        self._awaited: list[int] = []
        self._early_factor: float | None = None
        self._is_regular, self._was_ever_irregular = False, False
        self._hooks = [
            slot.parameter.register_post_accumulate_grad_hook(partial(self._on_gradient, slot))
            for slot in self._slots
        ]

    def _add_bucket(self, world: Group, members: list[torch.Tensor]) -> None:
        sizes = [-(-member.numel() // _ALIGNMENT) * _ALIGNMENT for member in members]
        bucket = world.empty(sum(sizes), _sum_type(members[0]))
        for member, room in zip(members, bucket.split(sizes), strict=True):
            view = room.as_strided(member.shape, torch.empty_like(member, device="meta").stride())
            self._slots.append(_Slot(member, view, len(self._buckets)))
        self._buckets.append(bucket)

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def begin_piece(self, factor: float, is_last: bool) -> None:
        """`factor` is the piece's part in the step, unless the program then gives a weight."""
        if is_last and self._is_regular and not self._was_ever_irregular:
            self._early_factor, self._awaited = factor, [0] * len(self._buckets)
            for slot in self._slots:
                self._awaited[slot.bucket] += 1

    def _on_gradient(self, slot: _Slot, parameter: torch.Tensor) -> None:
        if slot.seen is not None:
            slot.seen = (0, 0)
            return
        slot.seen = _stamp(parameter)
        if self._early_factor is not None:
            self._add(slot, self._early_factor)
            self._awaited[slot.bucket] -= 1
            while (next_ := len(self._pending)) < len(self._buckets) and not self._awaited[next_]:
                self._pending.append(self._group.allreduce(self._buckets[next_], "sum", True))

    def end_piece(self, factor: float, is_weighted: bool) -> None:
        was_early, self._early_factor = self._early_factor is not None, None
        is_regular = not is_weighted
        for slot in self._slots:
            is_regular &= slot.seen == _stamp(slot.parameter)
            if factor and not was_early and slot.parameter.grad is not None:
                self._add(slot, factor)
            slot.parameter.grad, slot.seen = None, None
        self._is_regular, self.is_spoiled = is_regular, was_early and not is_regular
        self._was_ever_irregular |= self.is_spoiled

    @torch.no_grad()
    def _add(self, slot: _Slot, factor: float) -> None:
        gradient = slot.parameter.grad
        assert gradient is not None
        if gradient.is_sparse or gradient.dtype != slot.view.dtype:
            slot.is_sparse = gradient.is_sparse
            (slot.view if slot.is_filled else slot.view.zero_()).add_(
                gradient.to(slot.view.dtype), alpha=factor
            )
        elif slot.is_filled:
            slot.view.add_(gradient, alpha=factor)
        else:
            torch.mul(gradient, factor, out=slot.view)
        slot.is_filled = True

    def reduce(self) -> list[bool]:
        """Returns which parameters have a gradient here, and then which have a sparse one."""
        sent = len(self._pending)
        for slot in self._slots:
            if not slot.is_filled and slot.bucket >= sent:
                slot.view.zero_()
        for pending in self._pending:
            if pending is not None:
                pending.wait()
        for bucket in self._buckets[sent:]:
            self._group.allreduce(bucket, "sum", False)
        return [slot.is_filled for slot in self._slots] + [slot.is_sparse for slot in self._slots]

    def hand_over(self, flags: list[float], factor: float) -> None:
        """Gives the sums to the parameters. `flags` is what `reduce` returned, summed over ranks."""
        if factor != 1:
            torch._foreach_mul_(self._buckets, factor)
        for slot, is_used, is_sparse in zip(
            self._slots, flags, flags[len(self._slots) :], strict=False
        ):
            if is_used:
                gradient = slot.view.to(slot.parameter.dtype)
                slot.parameter.grad = gradient.to_sparse(1) if is_sparse else gradient

    def clear(self) -> None:
        for pending in self._pending:
            if pending is not None:
                pending.settle(None)
        self._pending, self._early_factor, self.is_spoiled = [], None, False
        for slot in self._slots:
            slot.parameter.grad, slot.seen, slot.is_filled, slot.is_sparse = (
                None,
                None,
                False,
                False,
            )


def _stamp(parameter: torch.Tensor) -> tuple[int, int] | None:
    gradient = parameter.grad
    return None if gradient is None else (gradient._cdata, gradient._version)


def _sum_type(parameter: torch.Tensor) -> torch.dtype:
    """Weighted sums would overflow float16."""
    return torch.float32 if parameter.dtype == torch.float16 else parameter.dtype


def _grouped(parameters: list[torch.Tensor]) -> list[list[torch.Tensor]]:
    """In the order in which a backward pass most likely reaches them."""
    groups: list[list[torch.Tensor]] = []
    filling: dict[torch.dtype, tuple[list[torch.Tensor], int]] = {}
    for parameter in reversed(parameters):
        members, size = filling.pop(dtype := _sum_type(parameter), ([], 0))
        members.append(parameter)
        if size + parameter.nbytes < BUCKET_BYTES:
            filling[dtype] = members, size + parameter.nbytes
        else:
            groups.append(members)
    return groups + [members for members, _ in filling.values()]
