"""Distributed training that keeps going while workers die, join and leave."""

import contextlib
import faulthandler
import importlib
import os
from typing import TYPE_CHECKING, Any

from shoal import _native
from shoal._group import Group, Pending
from shoal._native import Error, JobFailed, MembershipChanged, Mismatch
from shoal._world import World, init, run

if TYPE_CHECKING:
    from shoal._pool import Pool, run_pool

__all__ = [
    "Error",
    "Group",
    "JobFailed",
    "MembershipChanged",
    "Mismatch",
    "Pending",
    "Pool",
    "World",
    "init",
    "run",
    "run_pool",
]

os.register_at_fork(after_in_child=_native.after_fork)
# The agent asks for a stack when the program hangs, and for `shoal status --stacks`.
if _stacks := os.getenv(_native.STACK_FILE):
    with contextlib.suppress(OSError):  # A child may be another user's.
        _file = os.open(_stacks, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        faulthandler.register(_native.STACK_SIGNAL, _file)


def __getattr__(name: str) -> Any:
    """These import NumPy or PyTorch, which the `shoal` command can do without."""
    if name in ("embedding", "federated", "torch"):
        return importlib.import_module(f"shoal.{name}")
    if name in ("Pool", "run_pool"):
        return getattr(importlib.import_module("shoal._pool"), name)
    raise AttributeError(f"module 'shoal' has no attribute {name!r}")
