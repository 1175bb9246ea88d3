"""Lets blocking calls skip PyTorch's dispatcher, which takes many times as long as a small one.

Some methods of `ProcessGroup` are wrapped once the first Shoal group exists. A call on anything but
plain tensors, or that a profiler, a dispatch mode or a debugging check watches, goes the usual way.
"""

import os
from collections.abc import Callable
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
_is_profiled = torch.autograd._profiler_enabled
_dispatch_modes = torch._C._len_torch_dispatch_stack


def add(process_group: dist.ProcessGroup, group: _native.Group) -> None:
    is_checked = os.getenv("TORCH_DIST_NAN_CHECK") == "1"
    if not is_checked and dist.get_debug_level() == dist.DebugLevel.OFF:
        _groups[process_group] = group
        for name, method in _WRAPPED.items():
            setattr(dist.ProcessGroup, name, method)


def remove(group: _native.Group) -> None:
    for process_group in [key for key, value in _groups.items() if value is group]:
        del _groups[process_group]


def _plain(tensor: Any) -> torch.Tensor:
    if type(tensor) is not torch.Tensor:
        raise TypeError
    return tensor


def _only(tensors: Any) -> torch.Tensor:
    [tensor] = tensors
    return _plain(tensor)


def _allreduce(group: _native.Group, tensors: Any, options: Any) -> None:
    group.allreduce(_only(tensors), OPS[options.reduceOp.op], False)


def _reduce(group: _native.Group, tensors: Any, options: Any) -> None:
    group.reduce(_only(tensors), OPS[options.reduceOp.op], options.rootRank, False)


def _broadcast(group: _native.Group, tensors: Any, options: Any) -> None:
    group.broadcast(_only(tensors), options.rootRank, False)


def _all_gather_single(group: _native.Group, output: Any, own: Any, _: Any) -> None:
    group.allgather(_plain(own), _plain(output), False)


def _reduce_scatter_single(group: _native.Group, output: Any, whole: Any, options: Any) -> None:
    group.reduce_scatter(_plain(whole), _plain(output), OPS[options.reduceOp.op], False)


def _all_to_all_single(group: _native.Group, output: Any, whole: Any, *rest: Any) -> None:
    output_sizes, input_sizes, _ = rest
    if output_sizes or input_sizes:
        raise TypeError
    group.all_to_all(_plain(whole), _plain(output), False)


def _wrap(usual: Callable[..., Any], direct: Callable[..., None]) -> Callable[..., Any]:
    def method(self: dist.ProcessGroup, *arguments: Any, **named: Any) -> Any:
        group = _groups.get(self)
        if group is not None and not (named or _is_profiled() or _dispatch_modes()):
            try:
                if not arguments[-1].asyncOp:
                    # As with NCCL, a blocking call has no work to hand back.
                    return direct(group, *arguments)
            except (AttributeError, LookupError, TypeError, ValueError):
                pass  # Nothing was sent. The usual way copes with more, or says what is wrong.
        return usual(self, *arguments, **named)

    return method


_DIRECT: list[Callable[..., None]] = [
    _allreduce,
    _reduce,
    _broadcast,
    _all_gather_single,
    _reduce_scatter_single,
    _all_to_all_single,
]
_WRAPPED = {
    name: _wrap(getattr(dist.ProcessGroup, name), direct)
    for direct in _DIRECT
    if hasattr(dist.ProcessGroup, name := direct.__name__[1:])
}
