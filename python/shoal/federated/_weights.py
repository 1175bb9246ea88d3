"""Weights in the program's own form: named arrays, a list of arrays, or a PyTorch module."""

import sys
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

import numpy

from shoal._state import STORED, Bundle

DTYPES = {stored: name for name, stored in STORED.items()}


class Form:
    """That of the `initial` weights, which later ones are given in too."""

    def __init__(self, initial: Any, buffers: Iterable[str | int], local: Iterable[str]) -> None:
        self.module = initial if _is_module(initial) else None
        self._is_list = isinstance(initial, list | tuple)
        named = {} if initial is None else _named(initial)
        self._torch = sys.modules["torch"] if any(map(_is_tensor, named.values())) else None
        self._gpus = {name: it.device for name, it in named.items() if getattr(it, "is_cuda", 0)}
        self._local = {name: named[name] for name in _matching(named, local, "local")}
        self.buffers = _matching(named, buffers, "buffers")
        if self.module is not None:
            self.buffers |= (
                named.keys() - dict(self.module.named_parameters(remove_duplicate=False)).keys()
            )
        else:
            self.buffers |= {it for it in named if it.endswith(("running_mean", "running_var"))}
        self.buffers -= self._local.keys()

    def pack(self, weights: Any, gradients_but: set[str] | None = None) -> Bundle:
        """With `gradients_but` some buffers, a module gives its gradients for its other tensors."""
        named = _named(weights)
        if gradients_but is not None and _is_module(weights):
            for name, it in weights.named_parameters(remove_duplicate=False):
                if name not in gradients_but:
                    named[name] = it.new_zeros(it.shape) if it.grad is None else it.grad
        self._local |= {name: named.pop(name) for name in self._local if name in named}
        return {}, {name: _stored(name, array) for name, array in named.items()}

    def unpack(self, bundle: Bundle, is_shared: bool) -> Any:
        """Arrays that the program may change. A module is loaded with them."""
        named = {name: self._array(*stored, is_shared) for name, stored in bundle[1].items()}
        named |= {name: named[name].to(gpu) for name, gpu in self._gpus.items() if name in named}
        if self.module is not None:
            self.module.load_state_dict(named, strict=False)
            own = self.module.state_dict()
            return {name: named[name] if name in named else it.clone() for name, it in own.items()}
        named |= self._local
        return [named[name] for name in sorted(named)] if self._is_list else named

    def _array(self, dtype: str, shape: list[int], data: Any, is_shared: bool) -> Any:
        raw = numpy.array(numpy.frombuffer(data, numpy.uint8), copy=is_shared)
        if self._torch:
            kind = getattr(self._torch, DTYPES[dtype])
            return (
                self._torch.from_numpy(raw).view(kind).view(shape)
                if raw.size
                else self._torch.empty(shape, dtype=kind)
            )
        if dtype == "BF16":
            return (
                (raw.view(numpy.uint16).astype(numpy.uint32) << 16)
                .view(numpy.float32)
                .reshape(shape)
            )
        return raw.view(DTYPES[dtype]).reshape(shape)


def _is_module(weights: Any) -> bool:
    return hasattr(weights, "named_parameters")


def _is_tensor(array: Any) -> bool:
    return hasattr(array, "detach")


def _place(number: int) -> str:
    return f"{number:05}"


def _named(weights: Any) -> dict[str, Any]:
    if isinstance(weights, list | tuple):
        return {_place(number): array for number, array in enumerate(weights)}
    named = weights.state_dict() if _is_module(weights) else weights
    if not isinstance(named, Mapping) or not all(isinstance(name, str) for name in named):
        raise TypeError(
            "weights are a dict of arrays by name, a list of arrays, or a PyTorch module"
        )
    return dict(named)


def _matching(named: Mapping[str, Any], patterns: Iterable[str | int], what: str) -> set[str]:
    found = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        text = _place(pattern) if isinstance(pattern, int) else pattern
        # A mistake here would send what was to stay.
        if not (names := {name for name in named if name == text or fnmatchcase(name, text)}):
            raise ValueError(f"{what} has {pattern!r}, which matches none of the initial weights")
        found |= names
    return found


def _stored(name: str, array: Any) -> tuple[str, list[int], Any]:
    if _is_tensor(array):
        dtype, flat = (
            str(array.dtype).removeprefix("torch."),
            array.detach().cpu().contiguous().view(-1),
        )
        data = flat.view(sys.modules["torch"].uint8)
    else:
        array = numpy.asarray(array)
        dtype = array.dtype.name if array.dtype.isnative else array.dtype.str
        data = (
            numpy.ascontiguousarray(array).reshape(-1).view(numpy.uint8)
            if dtype in STORED
            else None
        )
    if dtype not in STORED:
        raise TypeError(f"{name!r} is {dtype}, which cannot be averaged")
    return STORED[dtype], list(array.shape), data
