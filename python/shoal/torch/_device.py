"""Which GPU a worker uses, and where a tensor is."""

import sys

import torch

from shoal import _native


def device(kind: str | None = None) -> torch.device:
    """This worker's GPU, which becomes PyTorch's current one, or with no GPU the CPU.

    The local rank picks it. With `kind` "cuda" and no GPU, the program exits 1 and says what is missing.
    """
    if kind not in (None, "cpu", "cuda"):
        raise ValueError(f"kind is 'cpu' or 'cuda', not {kind!r}")
    if kind == "cpu" or (kind is None and not torch.cuda.is_available()):
        return torch.device("cpu")
    try:
        ordinal = _native.own_gpu()
    except _native.Error as error:
        sys.exit(f"error: {error}")
    if not torch.cuda.is_available():
        sys.exit(
            f"error: cannot use CUDA: PyTorch {torch.__version__} was not built for this driver"
        )
    torch.cuda.set_device(ordinal)
    return torch.device("cuda", ordinal)


def place_of(tensor: torch.Tensor) -> tuple[int, int]:
    """Its GPU, and the stream that PyTorch is working on there."""
    if not tensor.is_cuda:
        raise ValueError(
            f"the tensor is on {tensor.device}, and not in host memory or on a CUDA device"
        )
    ordinal = tensor.get_device()
    return ordinal, torch._C._cuda_getCurrentRawStream(ordinal)


def on_own_gpu(tensor: torch.Tensor) -> torch.Tensor:
    """For one that came from another worker's GPU, whose number there means nothing here."""
    return tensor.cuda() if torch.cuda.is_available() else tensor
