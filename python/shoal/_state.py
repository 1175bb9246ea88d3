"""A program's state as arrays and JSON, which is what a safetensors file holds.

Nothing is pickled. Reading calls no function that a file names: an object is rebuilt only from its
fields, and only if its class is one that the program has imported and that holds plain data.
"""

import argparse
import collections
import dataclasses
import enum
import json
import pathlib
import random
import sys
import sysconfig
import types
from typing import Any

import numpy

from shoal import _native

Bundle = tuple[dict[str, str], dict[str, tuple[str, list[int], Any]]]

_TREE = "shoal.tree"
_FORMAT = 1
STORED = {
    **{
        f"{long}{bits}": f"{short}{bits}"
        for long, short in [("int", "I"), ("uint", "U")]
        for bits in (8, 16, 32, 64)
    },
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    "bool": "BOOL",
    "bfloat16": "BF16",
    "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
}
_SEQUENCES: dict[str, Any] = {kind.__name__: kind for kind in (tuple, set, frozenset)}
_MAPPINGS: dict[str, Any] = {
    kind.__name__: kind for kind in (dict, collections.OrderedDict, collections.Counter)
}
_GENERATORS = ["MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64"]
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def encode(parts: dict[str, Any]) -> Bundle:
    """Arrays are named by their paths, such as `model.weight`, and are not copied."""
    encoder = _Encoder()
    try:
        tree = {name: encoder.tree(part, name) for name, part in parts.items()}
    except RecursionError:
        raise TypeError("a checkpoint cannot hold data that contains itself") from None
    text = {_TREE: json.dumps([_FORMAT, tree]), _native.ALIASES: json.dumps(encoder.aliases)}
    return text, encoder.arrays


class _Encoder:
    def __init__(self) -> None:
        self.arrays: dict[str, tuple[str, list[int], Any]] = {}
        self.aliases: dict[str, str] = {}
        self._tensors: dict[object, tuple[str, object]] = {}

    def tree(self, value: Any, path: str) -> Any:
        kind, torch = type(value), sys.modules.get("torch")
        if value is None or kind in (bool, int, float, str):
            return value
        if kind is list:
            return self._items(value, path)
        if kind in _SEQUENCES.values():
            return {kind.__name__: self._items(value, path)}
        if kind in _MAPPINGS.values():
            pairs = [
                [self.tree(key, path), self.tree(it, f"{path}.{key}")] for key, it in value.items()
            ]
            return {kind.__name__: pairs}
        if torch and isinstance(value, torch.Tensor):
            return self._tensor(torch, value.detach(), path)
        if (
            kind is numpy.ndarray or isinstance(value, numpy.generic)
        ) and value.dtype.kind not in "OVT":
            data = numpy.ascontiguousarray(value).reshape(-1).view(numpy.uint8)
            name = self._keep(
                path, value.dtype.name if value.dtype.isnative else "", value.shape, data
            )
            return {
                "array" if kind is numpy.ndarray else "scalar": [name, value.dtype.str, value.shape]
            }
        return self._other(value, path)

    def _other(self, value: Any, path: str) -> Any:
        kind = type(value)
        if kind in (bytes, bytearray):
            return {kind.__name__: self._keep(path, "", (), numpy.frombuffer(value, numpy.uint8))}
        if kind is complex:
            return {"complex": [value.real, value.imag]}
        if kind is collections.deque:
            return {"deque": [self._items(value, path), value.maxlen]}
        if kind is pathlib.PosixPath:
            return {"path": str(value)}
        if kind is random.Random:
            return {"random": self.tree(value.getstate(), path)}
        if kind is numpy.random.Generator:
            return {"generator": self.tree(value.bit_generator.state, path)}
        if hasattr(value, "state_dict"):
            raise TypeError(f"{path} is a {kind.__name__}; checkpoint its state_dict() instead")
        if _plain_class(kind.__module__, kind.__qualname__) is not kind:
            raise TypeError(
                f"{path} is a {kind.__qualname__}, which a checkpoint cannot hold. It takes arrays, "
                "numbers, text, containers of them, and the program's own top-level classes"
            )
        if isinstance(value, enum.Enum):
            fields = value.value
        elif isinstance(value, tuple):
            fields = value._asdict()  # type: ignore[attr-defined]
        elif hasattr(value, "__dict__"):
            fields = vars(value)
        else:
            fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return {"object": [kind.__module__, kind.__qualname__, self.tree(fields, path)]}

    def _items(self, items: Any, path: str) -> list[Any]:
        return [self.tree(item, f"{path}.{index}") for index, item in enumerate(items)]

    def _tensor(self, torch: Any, tensor: Any, path: str) -> Any:
        if tensor.is_sparse:
            parts = (tensor._indices(), tensor._values(), tuple(tensor.shape))
            return {"sparse": self.tree(parts, path)}
        dtype = str(tensor.dtype).removeprefix("torch.")
        place = (tensor.data_ptr(), dtype, tensor.shape, tensor.stride(), tensor.is_conj())
        if place in self._tensors:
            name = self.aliases[path] = self._tensors[place][0]
        else:
            flat = tensor.cpu().resolve_conj().resolve_neg().contiguous().view(-1)
            name = self._keep(path, dtype, tensor.shape, flat.view(torch.uint8))
            self._tensors[place] = name, tensor  # While it lives, no other has its address.
        strides = (
            None if tensor.is_contiguous() else torch.empty_like(tensor, device="meta").stride()
        )
        return {"cuda" if tensor.is_cuda else "tensor": [name, dtype, tensor.shape, strides]}

    def _keep(self, name: str, dtype: str, shape: Any, data: Any) -> str:
        while name in self.arrays:
            name += "~"
        stored = STORED.get(dtype)
        self.arrays[name] = (stored, list(shape), data) if stored else ("U8", [len(data)], data)
        return name


def _plain_class(module: str, name: str) -> Any:
    """The class, if it is imported and its objects are no more than their fields."""
    kind: Any = sys.modules.get(module)
    file = getattr(kind, "__file__", None)
    for part in name.split("."):
        kind = getattr(kind, "__dict__", {}).get(part)
    if not isinstance(kind, type) or kind.__module__ != module or hasattr(kind, "__del__"):
        return None
    is_own = module == "__main__" or (file is not None and not file.startswith(_LIBRARIES))
    is_record = issubclass(kind, tuple) and hasattr(kind, "_fields")
    if (
        is_record
        or issubclass(kind, enum.Enum)
        or kind in (types.SimpleNamespace, argparse.Namespace)
    ):
        return kind
    has_fields = dataclasses.is_dataclass(kind) or (is_own and "__slots__" not in dir(kind))
    return kind if has_fields and kind.__new__ is object.__new__ else None


class Decoder:
    def __init__(self, bundle: Bundle) -> None:
        text, self._arrays = bundle
        version, self.trees = json.loads(text.get(_TREE, "[null, null]"))
        if version != _FORMAT:
            raise ValueError("the checkpoint is not from a Python program on this release of Shoal")

    def value(self, tree: Any, *, copy: bool = True) -> Any:
        """Without `copy`, tensors are views of the bundle, and must only be read."""
        if isinstance(tree, list):
            return [self.value(item, copy=copy) for item in tree]
        if not isinstance(tree, dict):
            return tree
        [(tag, body)] = tree.items()
        if tag == "tensor":
            return self._tensor(copy, *body)
        if tag == "cuda":
            from shoal.torch._device import on_own_gpu

            return on_own_gpu(self._tensor(True, *body)) if copy else self._tensor(False, *body)
        if tag in ("array", "scalar"):
            name, dtype, shape = body
            array = numpy.ndarray(shape, _without_objects(dtype), self._arrays[name][2]).copy()
            return array if tag == "array" else array[()]
        if tag in ("bytes", "bytearray"):
            return (bytes if tag == "bytes" else bytearray)(self._arrays[body][2])
        body = self.value(body, copy=copy)
        if tag in _MAPPINGS:
            return _MAPPINGS[tag](dict(body))
        return _SEQUENCES[tag](body) if tag in _SEQUENCES else _rebuilt(tag, body)

    def _tensor(self, copy: bool, name: str, dtype_name: str, shape: Any, strides: Any) -> Any:
        import torch

        dtype, data = vars(torch)[dtype_name], memoryview(self._arrays[name][2])
        if not data.nbytes:
            return torch.empty(shape, dtype=dtype)
        view = torch.frombuffer(data, dtype=dtype).view(shape)
        if not copy:
            return view
        return torch.empty_strided(shape, strides or view.stride(), dtype=dtype).copy_(view)


def _without_objects(name: str) -> Any:
    if (dtype := numpy.dtype(name)).hasobject:
        raise ValueError("the checkpoint has an array of Python objects")
    return dtype


def _rebuilt(tag: str, body: Any) -> Any:
    made: Any
    match tag:
        case "complex":
            return complex(*body)
        case "deque":
            return collections.deque(*body)
        case "path":
            return pathlib.Path(body)
        case "sparse":
            import torch

            return torch.sparse_coo_tensor(*body, check_invariants=True)
        case "random":
            (made := random.Random()).setstate(body)
            return made
        case "generator" if body["bit_generator"] in _GENERATORS:
            made = numpy.random.Generator(getattr(numpy.random, body["bit_generator"])())
            made.bit_generator.state = body
            return made
        case "object" if kind := _plain_class(*body[:2]):
            if issubclass(kind, enum.Enum):
                return kind(body[2])
            if issubclass(kind, tuple):
                return tuple.__new__(kind, body[2].values())
            made = kind.__new__(kind)
            if hasattr(made, "__dict__"):
                vars(made).update(body[2])
            else:
                for field in dataclasses.fields(made):
                    object.__setattr__(made, field.name, body[2][field.name])
            return made
        case "object":
            raise ValueError(
                f"the checkpoint has a {body[0]}.{body[1]}, which is not a plain class of this program"
            )
    raise ValueError(f"the checkpoint has a value of the unknown kind {tag!r}")


def encode_model(model: Any) -> Bundle:
    return encode({"model": model})


def decode_model(bundle: Bundle | None) -> Any:
    if bundle is None:
        return None
    decoder = Decoder(bundle)
    if list(decoder.trees) != ["model"]:
        raise ValueError("the checkpoint is a Trainer's, and only a Trainer can go on from it")
    return decoder.value(decoder.trees["model"])
