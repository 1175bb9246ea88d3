"""What a backend in Python derives from.

Older releases of PyTorch, such as 2.11, let only a whole `ProcessGroup` be written in Python. They
call its methods by other names, and some without options.
"""

import types
from typing import TYPE_CHECKING, Any

import torch.distributed as dist
from torch._C._distributed_c10d import Backend

# Without a constructor, it has the one that every class of pybind11's starts with.
IS_OLD = isinstance(Backend.__init__, types.WrapperDescriptorType)


def _alias(name: str) -> Any:
    return property(lambda self: getattr(self, name))


class _Group(dist.ProcessGroup):
    _allgather_base = _alias("all_gather_single")
    _reduce_scatter_base = _alias("reduce_scatter_single")
    allgather_into_tensor_coalesced = _alias("all_gather_single_coalesced")
    reduce_scatter_tensor_coalesced = _alias("reduce_scatter_single_coalesced")
    alltoall_base = _alias("all_to_all_single")

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupName(self) -> str:
        return self._name

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def getGroupDesc(self) -> str:
        return self._description


if TYPE_CHECKING:
    Base = Backend
else:
    Base = _Group if IS_OLD else Backend
