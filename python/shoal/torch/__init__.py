"""Shoal for PyTorch. Importing it registers the `"shoal"` backend of `torch.distributed`."""

from shoal.torch._backend import register
from shoal.torch._device import device
from shoal.torch._embedding import Embedding, EmbeddingBags, Hosted
from shoal.torch._trainer import Trainer

__all__ = ["Embedding", "EmbeddingBags", "Hosted", "Trainer", "device", "register"]

register()
