"""Embedding tables that give the same bits wherever their rows are, and whatever dies."""

from shoal.embedding._settings import (
    FTRL,
    SGD,
    Adagrad,
    Adam,
    AdamW,
    Constant,
    LazyAdam,
    Momentum,
    Normal,
    RowWiseAdagrad,
    Uniform,
)
from shoal.embedding._table import Stats, Table

__all__ = [
    "FTRL",
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "Constant",
    "LazyAdam",
    "Momentum",
    "Normal",
    "RowWiseAdagrad",
    "Stats",
    "Table",
    "Uniform",
]
