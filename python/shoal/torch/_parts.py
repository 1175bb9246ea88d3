"""Everything that training changes, as one state to save and load."""

import contextlib
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from shoal._native import Mismatch
from shoal._state import Bundle, Decoder, encode


@dataclass
class Parts:
    model: nn.Module
    optimizer: torch.optim.Optimizer | None
    scheduler: Any
    scaler: Any
    state: dict[str, Any]
    metric_names: list[str] = field(default_factory=list)

    def parameters(self) -> list[torch.Tensor]:
        """The model's, and then any others that the optimizer has."""
        found = _parameters(self.model)
        for group in self._groups():
            found.update(zip(map(id, group["params"]), group["params"], strict=True))
        return list(found.values())

    def save(self) -> Bundle:
        parameters = self.parameters()
        return encode({
            "model": self.model.state_dict(),
            "others": parameters[len(_parameters(self.model)) :],
            "trainable": [parameter.requires_grad for parameter in parameters],
            "kinds": self._kinds(),
            "metrics": self.metric_names,
            "state": {name: _saved(value) for name, value in self.state.items()},
            **{name: _saved(getattr(self, name)) for name in _HELPERS},
        })  # fmt: skip

    @torch.no_grad()
    def load(self, bundle: Bundle) -> None:
        """Tensors go straight from the bundle into those that exist, so there is no second copy."""
        decoder = Decoder(bundle)
        trees, value = decoder.trees, decoder.value
        weights = value(trees["model"], copy=False)
        _check_alike(_shapes(self.model.state_dict()), _shapes(weights), "model")
        _check_alike(self._kinds(), value(trees["kinds"]), "trainer")
        self.model.load_state_dict(_versioned(weights, self.model))
        parameters, others = self.parameters(), value(trees["others"], copy=False)
        for parameter, other in zip(reversed(parameters), reversed(others), strict=False):
            parameter.copy_(other)
        for parameter, is_trainable in zip(parameters, trees["trainable"], strict=True):
            parameter.requires_grad_(is_trainable)
        if self.optimizer is not None:
            self.optimizer.state.clear()
            # Or a scheduler that the program steps would warn that the optimizer never has.
            self.optimizer._opt_called = True  # type: ignore[attr-defined]
        with _keeping_types():
            for name in _HELPERS:
                if (helper := getattr(self, name)) is not None:
                    helper.load_state_dict(value(trees[name]))
            self._load_state(decoder, dict(trees["state"]["dict"]))
        self.metric_names = trees["metrics"]

    def _load_state(self, decoder: Decoder, trees: dict[str, Any]) -> None:
        for name in self.state.keys() - trees.keys():
            del self.state[name]
        for name, tree in trees.items():
            own = self.state.get(name)
            theirs = decoder.value(tree, copy=not isinstance(own, nn.Module))
            if isinstance(own, nn.Module):
                own.load_state_dict(_versioned(theirs, own))
            elif own is not None and hasattr(own, "load_state_dict"):
                own.load_state_dict(theirs)
            elif isinstance(own, torch.Tensor) and _shape(own) == _shape(theirs):
                own.copy_(theirs)
            else:
                self.state[name] = theirs

    def _groups(self) -> list[dict[str, Any]]:
        return [] if self.optimizer is None else self.optimizer.param_groups

    def _kinds(self) -> dict[str, str]:
        kinds = {name: type(getattr(self, name)).__name__ for name in _HELPERS}
        sizes = [len(group["params"]) for group in self._groups()]
        return kinds | {"parameter groups": str(sizes)}


_HELPERS = ["optimizer", "scheduler", "scaler"]
# An optimizer would round its state to the parameters' type, and so part from the other workers'.
_keeping_types = getattr(torch.optim, "preserve_state_dtype_on_load", contextlib.nullcontext)


def _parameters(model: nn.Module) -> dict[int, torch.Tensor]:
    """`model.parameters()` by id. Each step asks, and PyTorch's walk spends its time on names."""
    found: dict[int, torch.Tensor] = {}
    waiting: list[nn.Module | None] = [model]
    seen: set[int] = set()
    while waiting:
        if (module := waiting.pop()) is not None and id(module) not in seen:
            seen.add(id(module))
            for it in module._parameters.values():
                if it is not None:
                    found[id(it)] = it
            if module._modules:
                waiting += [*module._modules.values()][::-1]
    return found


def _saved(value: Any) -> Any:
    return value.state_dict() if hasattr(value, "state_dict") else value


def _versioned(weights: Any, module: nn.Module) -> Any:
    """Modules that are told no version take the weights to be in their oldest layout."""
    if (versions := getattr(module.state_dict(), "_metadata", None)) and hasattr(
        weights, "__dict__"
    ):
        weights._metadata = versions
    return weights


def _shape(value: Any) -> str:
    return (
        f"{value.dtype} of shape {tuple(value.shape)}" if torch.is_tensor(value) else "other data"
    )


def _shapes(weights: dict[str, Any]) -> dict[str, str]:
    return {name: _shape(value) for name, value in weights.items()}


def _check_alike(own: dict[str, str], theirs: dict[str, str], what: str) -> None:
    for name in own | theirs:
        if own.get(name) != theirs.get(name):
            raise Mismatch(
                f"this worker's {what} differs from the job's: {name} is {own.get(name, 'absent')} "
                f"here, and {theirs.get(name, 'absent')} there. Build the same {what} on every worker"
            )
