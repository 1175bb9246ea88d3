"""Lets a blocking allreduce skip PyTorch's dispatcher, which takes many times as long as a small one.

`ProcessGroup.allreduce` is wrapped once the first Shoal group exists. Any other call, and any that
a profiler, a dispatch mode or a debugging check is watching, goes the usual way.
"""

import os
from typing import Any

import torch
import torch.distributed as dist

from shoal import _native

OPS = {
    dist.ReduceOp.SUM: "sum",
    dist.ReduceOp.AVG: "mean",
    dist.ReduceOp.PRODUCT: "product",
    dist.ReduceOp.MIN: "min",
    dist.ReduceOp.MAX: "max",
    dist.ReduceOp.BAND: "and",
    dist.ReduceOp.BOR: "or",
    dist.ReduceOp.BXOR: "xor",
}

_groups: dict[object, _native.Group] = {}
_OPTIONS: Any = dist.AllreduceOptions
_usual = dist.ProcessGroup.allreduce
_is_profiled = torch.autograd._profiler_enabled
_dispatch_modes = torch._C._len_torch_dispatch_stack


def add(process_group: dist.ProcessGroup, group: _native.Group) -> None:
    is_checked = os.getenv("TORCH_DIST_NAN_CHECK") == "1"
    if not is_checked and dist.get_debug_level() == dist.DebugLevel.OFF:
        _groups[process_group] = group
        dist.ProcessGroup.allreduce = _allreduce  # type: ignore[method-assign]


def remove(group: _native.Group) -> None:
    for process_group in [key for key, value in _groups.items() if value is group]:
        del _groups[process_group]


def _allreduce(self: dist.ProcessGroup, *arguments: Any, **named: Any) -> Any:
    group = _groups.get(self)
    if group is not None and len(arguments) == 2 and not (_is_profiled() or _dispatch_modes()):
        tensors, options = arguments
        if isinstance(options, _OPTIONS) and not options.asyncOp:
            try:
                [tensor] = tensors
                if type(tensor) is torch.Tensor and tensor.layout is torch.strided:
                    # As with NCCL, a blocking call has no work to hand back.
                    return group.allreduce(tensor, OPS[options.reduceOp.op], False)
            except (KeyError, TypeError, ValueError):
                pass  # Nothing was sent. The usual way copes with more, or says what is wrong.
    return _usual(self, *arguments, **named)
