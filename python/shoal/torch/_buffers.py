"""A model's buffers, such as BatchNorm's statistics, which a forward pass changes.

As under DistributedDataParallel, rank 0's become everyone's. A step that is done again first gets
the old ones back.
"""

import torch
from torch import nn

from shoal._group import Group


class Buffers:
    def __init__(self, model: nn.Module) -> None:
        self._places = [
            (module._buffers, name)
            for module in model.modules()
            for name in module._buffers
            if name not in module._non_persistent_buffers_set
        ]
        self._before = self._after = _Copy([])

    def remember(self) -> None:
        live = self._live()
        if not self._before.fits(live):
            self._before, self._after = _Copy(live), _Copy(live)
        _copy(self._before.views, live)

    def restore(self) -> None:
        _copy(self._live(), self._before.views)

    def have_changed(self) -> bool:
        if not self._after.fits(live := self._live()):
            raise ValueError("a buffer of the model changed its shape or type within a step")
        _copy(self._after.views, live)
        return bool(live) and not torch.equal(self._before.words, self._after.words)

    def share(self, world: Group) -> None:
        """Follows `have_changed`."""
        world.broadcast(self._after.words, 0)
        if world.rank > 0:
            _copy(self._live(), self._after.views)

    def _live(self) -> list[torch.Tensor]:
        return [it for buffers, name in self._places if (it := buffers[name]) is not None]


class _Copy:
    """Room for the tensors, in one block."""

    def __init__(self, like: list[torch.Tensor]) -> None:
        sizes = [-(-tensor.nbytes // 16) * 2 for tensor in like]
        device = next((tensor.device for tensor in like if tensor.is_cuda), None)
        self.words = torch.zeros(sum(sizes), dtype=torch.int64, device=device)
        self.views = [
            room.view(tensor.dtype)[: tensor.numel()].view(tensor.shape)
            for tensor, room in zip(like, self.words.split(sizes) if like else [], strict=True)
        ]
        self._layout = [(tensor.shape, tensor.dtype) for tensor in like]

    def fits(self, tensors: list[torch.Tensor]) -> bool:
        return self._layout == [(tensor.shape, tensor.dtype) for tensor in tensors]


def _copy(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    if targets:
        with torch.no_grad():
            torch._foreach_copy_(targets, sources)
