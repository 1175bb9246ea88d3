"""Objects on their way to other workers."""

import io
import pickle
import sys
from typing import Any


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, sys.modules["torch"].Tensor) or not value.is_cuda:
            return NotImplemented
        from shoal.torch._device import on_own_gpu

        return on_own_gpu, (value.detach().cpu(),)


def dumps(value: Any) -> bytes:
    """Like `pickle.dumps`, but a tensor on a GPU is loaded onto the reader's own."""
    if not ((torch := sys.modules.get("torch")) and torch.cuda.is_initialized()):
        return pickle.dumps(value)
    _Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()
