"""Collectives for distributed training that keeps going while workers die, join and leave."""

import os

from shoal import _native
from shoal._group import Group, Pending
from shoal._native import Error, MembershipChanged, Mismatch
from shoal._world import World, init, run

__all__ = ["Error", "Group", "MembershipChanged", "Mismatch", "Pending", "World", "init", "run"]

os.register_at_fork(after_in_child=_native.after_fork)
