"""Shoal for PyTorch. Importing it registers the `"shoal"` backend of `torch.distributed`."""

from shoal.torch._backend import register

__all__ = ["register"]

register()
