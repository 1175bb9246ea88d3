"""A GPU for the tests' programs: a real one, or the one in `simulated/`."""

import ctypes
import functools
import os
import subprocess
import sysconfig
from pathlib import Path

import numpy as np

HERE = Path(__file__).parent
IS_SIMULATED = "SIMULATED_GPUS" in os.environ


def build_simulation(folder):
    """Returns the variables that have a program use it."""
    nvidia, library = Path(sysconfig.get_path("purelib")) / "nvidia", folder / "simulated.so"
    includes = [*nvidia.glob("*/include"), HERE / "../../runtime/embedding/src/device"]
    compiler = [
        "g++",
        "-std=c++20",
        "-O1",
        "-ffp-contract=off",
        "-shared",
        "-fPIC",
        "-Wl,-soname,libcuda.so.1",
        "-o",
    ]
    sources = HERE.glob("simulated/*.cpp")
    subprocess.run([*compiler, library, *sources, *(f"-I{it}" for it in includes)], check=True)
    return {"LD_PRELOAD": str(library), "SHOAL_NCCL": str(library), "SIMULATED_GPUS": "1"}


@functools.cache
def driver():
    return ctypes.CDLL("libcuda.so.1")


def gpu():
    """This worker's device, for PyTorch."""
    import shoal.torch
    import torch

    if IS_SIMULATED and not torch.cuda.is_available():
        import simulated_torch

        simulated_torch.start()
    return shoal.torch.device("cuda")


class Described(ctypes.Structure):
    _fields_ = [("data", ctypes.c_void_p), ("device", ctypes.c_int * 2)]


def described(capsule):
    pointer_of = ctypes.pythonapi.PyCapsule_GetPointer
    pointer_of.restype, pointer_of.argtypes = ctypes.c_void_p, [ctypes.py_object, ctypes.c_char_p]
    return Described.from_address(pointer_of(capsule, b"dltensor"))


class Array:
    """A DLPack array on a GPU, without PyTorch. Its values are still on their way when it is passed."""

    def __init__(self, values, ordinal=0, address=None):
        self.values, self.ordinal, self.address = np.asarray(values), ordinal, address
        if address is None:
            self.address, size = ctypes.c_void_p(), ctypes.c_size_t(self.values.nbytes)
            self.call("cuMemAlloc_v2", ctypes.byref(self.address), ctypes.c_size_t(size.value + 1))
            self.call("cuMemcpyHtoDAsync_v2", self.address, self.values.ctypes, size, None)

    def call(self, name, *arguments):
        cuda, context = driver(), ctypes.c_void_p()
        assert not cuda.cuInit(0) | cuda.cuDevicePrimaryCtxRetain(
            ctypes.byref(context), self.ordinal
        )
        cuda.cuCtxPushCurrent_v2(context)
        assert getattr(cuda, name)(*arguments) == cuda.cuCtxPopCurrent_v2(None) == 0

    def __getitem__(self, part):
        address = ctypes.c_void_p(self.address.value + part.start * self.values.itemsize)
        return Array(self.values[part], self.ordinal, address)

    def __dlpack_device__(self):
        return 2, self.ordinal

    def __dlpack__(self, stream):
        assert stream == 1
        tensor = described(capsule := self.values.__dlpack__())
        tensor.data, tensor.device[:] = self.address, self.__dlpack_device__()
        return capsule

    def get(self):
        out = np.empty_like(self.values)
        self.call(
            "cuMemcpyDtoHAsync_v2", out.ctypes, self.address, ctypes.c_size_t(out.nbytes), None
        )
        self.call("cuStreamSynchronize", None)
        return out
