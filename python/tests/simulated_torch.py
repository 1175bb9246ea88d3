"""Lets PyTorch have tensors on the simulated GPU, whose memory is the host's.

They are real CUDA tensors to PyTorch and to Shoal. Each operation first lets the default stream
finish, and then runs on the CPU. As on a GPU, it refuses to mix them with tensors on the host.
"""

import torch
from gpus import described, driver
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

aten = torch.ops.aten
MIXING = {aten.copy_, aten._to_copy, aten._foreach_copy_, aten.index, aten.index_put_}
# Work that has yet to run may still use their memory.
in_use = []


def relabelled(tensor, is_cuda):
    """The same memory, by way of a DLPack capsule that names the other device."""
    capsule = torch._C._to_dlpack(tensor)
    described(capsule).device[:] = [1 + is_cuda, 0]
    return torch._C._from_dlpack(capsule)


class Gpu(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, function, types, arguments=(), named=None):
        named = dict(named or {})
        tensors = [it for it in tree_leaves((arguments, named)) if torch.is_tensor(it)]
        has_cuda, target = any(it.is_cuda for it in tensors), named.get("device")
        is_cuda = has_cuda if target is None else torch.device(target).type == "cuda"
        is_view = function.is_view and function.overloadpacket not in (aten.to, aten.contiguous)
        if function.namespace != "aten" or is_view or not (has_cuda or is_cuda):
            return function(*arguments, **named)
        if function.overloadpacket not in MIXING and has_cuda:
            assert all(it.is_cuda or not it.ndim for it in tensors), f"{function} mixes devices"
        driver().simulated_finish()
        in_use.clear()
        if is_cuda and target is not None:
            named["device"] = torch.device("cpu")
        originals = {}

        def on_host(it):
            if torch.is_tensor(it):
                own = relabelled(it, False) if it.is_cuda else it
                originals[id(own)] = own, it
            return own if torch.is_tensor(it) else it

        def back(it):
            if id(it) in originals and function._schema.is_mutable:
                return originals[id(it)][1]
            return relabelled(it, True) if torch.is_tensor(it) and is_cuda else it

        return tree_map(back, function(*tree_map(on_host, arguments), **tree_map(on_host, named)))


def start():
    from shoal.torch import _backend, _device

    def place_of(tensor, own=_device.place_of):
        in_use.append(tensor)
        return own(tensor)

    def run(*arguments, own=_backend.ShoalBackend._run):
        with Gpu():  # The backend is called from within an operation, where no mode is on.
            return own(*arguments)

    _device.place_of, _backend.ShoalBackend._run = place_of, run
    torch._C._ensureCUDADeviceGuardSet()
    driver().simulated_show_pytorch()
    torch._C._set_only_lift_cpu_tensors(True)
    torch.autograd.set_multithreading_enabled(False)
    torch._C._cuda_getCurrentRawStream = lambda _: 0
    answers = {
        "is_available": True,
        "is_initialized": True,
        "current_device": 0,
        "get_device_capability": (9, 0),
    }
    for name in [
        "_lazy_init",
        "set_device",
        "manual_seed",
        "manual_seed_all",
        "is_current_stream_capturing",
        *answers,
    ]:
        setattr(torch.cuda, name, lambda *_, name=name: answers.get(name))
    Gpu().__enter__()
