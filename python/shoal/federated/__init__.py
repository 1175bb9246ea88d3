"""Clients of an FLInstance."""

from shoal.federated._client import Task, connect
from shoal.federated._flower import run_flower

__all__ = ["Task", "connect", "run_flower"]
