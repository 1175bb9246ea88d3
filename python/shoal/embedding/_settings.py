"""Optimisers and initialisers. They only carry settings, under PyTorch's names and defaults."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

Rate = float | Callable[[int], float]
"""A number, or a function of the table's steps so far."""


class Setting:
    _name: ClassVar[str | None] = None

    def describe(self) -> dict[str, Any]:
        fields = {name: value for name, value in vars(self).items() if name != "lr"}
        return {"name": self._name or type(self).__name__, **fields}


@dataclass
class Optimizer(Setting):
    lr: Rate = 1e-3


@dataclass
class SGD(Optimizer):
    _name = "SGD"
    momentum: float = 0.0
    weight_decay: float = 0.0
    nesterov: bool = False


@dataclass
class Momentum(SGD):
    momentum: float = 0.9


@dataclass
class Adagrad(Optimizer):
    lr: Rate = 1e-2
    lr_decay: float = 0.0
    weight_decay: float = 0.0
    initial_accumulator_value: float = 0.0
    eps: float = 1e-10


@dataclass
class RowWiseAdagrad(Adagrad):
    """One accumulator for each row, of the mean of its squared gradients."""


@dataclass
class LazyAdam(Optimizer):
    """PyTorch's `SparseAdam`."""

    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8


@dataclass
class Adam(LazyAdam):
    weight_decay: float = 0.0


@dataclass
class AdamW(Adam):
    weight_decay: float = 1e-2


@dataclass
class FTRL(Optimizer):
    """As in Keras."""

    initial_accumulator_value: float = 0.1
    l1: float = 0.0
    l2: float = 0.0


class Init(Setting):
    pass


@dataclass(frozen=True)
class Normal(Init):
    mean: float = 0.0
    std: float = 1.0


@dataclass(frozen=True)
class Uniform(Init):
    low: float = 0.0
    high: float = 1.0


@dataclass(frozen=True)
class Constant(Init):
    value: float = 0.0
