"""Modules whose parameters are rows of embedding tables."""

import inspect
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, NoReturn

import numpy
import torch
from torch import nn

from shoal import _native
from shoal.embedding._settings import Optimizer
from shoal.embedding._table import (
    DEFAULT_INIT,
    Table,
    as_floats,
    as_ids,
    check_kinds,
    gpu_of,
    look_up,
    row_shapes,
    step_together,
)

MODULES: "weakref.WeakSet[Sparse]" = weakref.WeakSet()

# Times that a module's gradients may be cleared before its first step.
MOST_CLEARED = 20


class Hooks:
    """What a Trainer sets while it has charge of the tables."""

    will_redo: Callable[[], bool] = staticmethod(lambda: False)
    """Whether the work in hand is done again if the membership changes."""
    watch: Callable[[Table, Any], None] | None = None


class Handle(nn.Parameter):
    """Stands for the rows in `parameters()`, so that freezing, `to()` and `zero_grad()` reach them."""


class Ask(NamedTuple):
    name: str
    ids: Any
    offsets: Any = None
    weights: Any = None
    mean: bool = False


class Sparse(nn.Module):
    """Its tables are opened on first use, because that joins the job."""

    def __init__(
        self, tables: dict[str, dict[str, Any]], pretrained: Mapping[str, Any], freeze: bool
    ) -> None:
        super().__init__()
        self.rows = Handle(torch.empty(0), requires_grad=not freeze)
        self._has_trainer = False
        self._cleared: int | None = 0
        self._settings, self._pretrained = tables, dict(pretrained)
        self._tables: dict[str, Table] = {}
        self._gradients: list[tuple[Table, Any, torch.Tensor]] = []
        for name, options in tables.items():
            inspect.signature(Table).bind(name, **options)
            check_kinds(name, options["optimizer"], options.get("init", DEFAULT_INIT))
        if unknown := self._pretrained.keys() - tables.keys():
            raise ValueError(
                f"there are pretrained rows for {min(unknown)!r}, which is not a table here"
            )
        MODULES.add(self)

    @property
    def tables(self) -> dict[str, Table]:
        self._tables = self._tables or {
            name: Table(name, **it) for name, it in self._settings.items()
        }
        return self._tables

    def step(self) -> None:
        """Updates the rows from all the workers' summed gradients. A Trainer does this for you."""
        if self._has_trainer:
            raise RuntimeError("trainer.step() steps the tables too; remove this call")
        if self._gradients and self._were_cleared():
            self._gradients.clear()
            raise RuntimeError("zero_grad() has cleared the tables' gradients; call step() first")
        self._cleared = None
        self._push(1.0, may_overflow=False)
        step_together(list(self.tables.values()), 1.0)

    def extra_repr(self) -> str:
        return ", ".join(f"{name!r}: {it['dim']}" for name, it in self._settings.items())

    def __getstate__(self) -> NoReturn:
        raise TypeError(
            f"{self} cannot be copied or pickled, since its rows are in tables. "
            "`shoal export` and `table.lookup` give them"
        )

    def _save_to_state_dict(self, *_: Any) -> None:
        pass

    def _load_from_state_dict(
        self,
        state: dict[str, Any],
        prefix: str,
        _: Any,
        strict: bool,
        missing: list[str],
        unexpected: list[str],
        *__: Any,
    ) -> None:
        names = (it for it in state if it.startswith(prefix))
        unexpected += [
            it for it in names if it.removeprefix(prefix).split(".")[0] not in self._modules
        ]

    def _were_cleared(self) -> bool:
        """Zeroing a tensor in place advances its version."""
        return self.rows.grad is None or self.rows.grad._version > 0

    def _collect(self, gradients: list[tuple[Table, Any, torch.Tensor]]) -> None:
        if self._gradients and self._were_cleared():
            self._gradients.clear()
            if self._cleared is not None and not self._has_trainer:
                self._cleared += 1
                if self._cleared == MOST_CLEARED:
                    raise RuntimeError(
                        f"{self} is never updated: call its step() after each backward pass, "
                        "use a Trainer, or freeze it"
                    )
        self._gradients += gradients
        self.rows.grad = torch.empty_like(self.rows)

    def _load(self) -> None:
        """A table is new again if the job goes back to its start."""
        for name, rows in self._pretrained.items():
            if (table := self.tables[name])._table.steps() is None:
                table.load(*(rows if isinstance(rows, tuple) else (numpy.arange(len(rows)), rows)))

    def _push(self, factor: float, may_overflow: bool) -> bool:
        """False if a gradient is not finite."""
        gradients = [] if self._were_cleared() else self._gradients
        self._gradients, self.rows.grad = [], None
        if not gradients or not factor:
            return True
        pushes = [(query, as_floats(rows, gpu_of(rows))) for _, query, rows in gradients]
        return gradients[0][0]._tables.push(pushes, factor, may_overflow)

    def _look_up(self, asks: list[Ask]) -> tuple[torch.Tensor, ...]:
        tables = [self.tables[ask.name] for ask in asks]
        queries, gpu = [], gpu_of(self.rows)
        for table, (_, ids, offsets, weights, mean) in zip(tables, asks, strict=True):
            if gpu is None and gpu_of(ids):
                raise ValueError(
                    f"the ids are on {ids.device}, and {self} is on the CPU; move it there"
                )
            if Hooks.watch is not None and table.cache_rows:
                Hooks.watch(table, ids)
            offsets = None if offsets is None else _copy(as_ids(offsets, gpu))
            weights = None if weights is None else _copy(as_floats(weights, gpu))
            queries.append(table._query(_copy(as_ids(ids, gpu)), offsets, weights, mean))
        anchor = torch.empty(0, requires_grad=self.rows.requires_grad)
        return _Lookup.apply(anchor, self, tables, queries)  # type: ignore[no-any-return]

    def _read(self, tables: list[Table], queries: list[Any]) -> list[torch.Tensor]:
        try:
            if not Hooks.will_redo():
                self._load()
            found = look_up(tables, queries, self.training and self.rows.requires_grad)
        except _native.MembershipChanged:
            if not Hooks.will_redo():
                raise
            return [torch.zeros(it, device=self.rows.device) for it in row_shapes(tables, queries)]
        return [torch.as_tensor(rows) for rows in found]


def _copy(array: Any) -> Any:
    """The program may change its own before the backward pass."""
    return array.copy() if isinstance(array, numpy.ndarray) else array.clone()


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, _: torch.Tensor, module: Sparse, tables: list[Table], queries: list[Any]
    ) -> Any:
        context.asked = module, tables, queries
        context.set_materialize_grads(False)
        return tuple(module._read(tables, queries))

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor | None) -> tuple[None, ...]:
        module, tables, queries = context.asked
        module._collect(
            [it for it in zip(tables, queries, gradients, strict=True) if it[2] is not None]
        )
        return None, None, None, None


class Embedding(Sparse):
    """Like `nn.Embedding`, for any 64-bit ids. `eval()` inserts nothing, and reads unseen ids as zeros.

    `pretrained` is the rows of ids 0, 1, …, or a pair of ids and rows. Other options are `Table`'s.
    """

    def __init__(
        self,
        name: str,
        dim: int,
        optimizer: Optimizer,
        *,
        padding_idx: int | None = None,
        pretrained: Any = None,
        freeze: bool = False,
        **options: Any,
    ) -> None:
        settings = {"dim": dim, "optimizer": optimizer, **options}
        super().__init__({name: settings}, {} if pretrained is None else {name: pretrained}, freeze)
        self.name, self.embedding_dim, self.padding_idx = name, dim, padding_idx

    @property
    def table(self) -> Table:
        return self.tables[self.name]

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        [rows] = self._look_up([Ask(self.name, ids)])
        if self.padding_idx is None:
            return rows
        return rows.masked_fill((ids == self.padding_idx).unsqueeze(-1).to(rows.device), 0)


class EmbeddingBags(Sparse):
    """An `nn.EmbeddingBag` for each name in `dims`, all read in one round trip.

    An option is for all the tables, unless it is a dict by name.
    """

    def __init__(
        self,
        dims: Mapping[str, int],
        optimizer: Optimizer,
        mode: str = "sum",
        *,
        pretrained: Mapping[str, Any] | None = None,
        freeze: bool = False,
        **options: Any,
    ) -> None:
        if mode not in ("sum", "mean"):
            raise ValueError(f"mode is 'sum' or 'mean', not {mode!r}")
        settings = {name: {"dim": dim, "optimizer": optimizer} for name, dim in dims.items()}
        for option, given in options.items():
            by_name = given if isinstance(given, Mapping) else dict.fromkeys(dims, given)
            for name, it in by_name.items():
                if name not in settings:
                    raise ValueError(f"{option} names {name!r}, which is not a table here")
                settings[name][option] = it
        super().__init__(settings, pretrained or {}, freeze)
        self.mode = mode

    def forward(self, fields: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        """A row for each bag of each field. A field is `ids` or `(ids, offsets[, weights])`.

        With no offsets, ids of one dimension are a bag each, and those of two a bag for each row.
        """
        if not hasattr(fields, "keys"):
            raise TypeError(f"it takes a dict of ids by table, not a {type(fields).__name__}")
        if unknown := fields.keys() - self._settings.keys():
            raise ValueError(
                f"{min(unknown)!r} is not among the tables: {', '.join(self._settings)}"
            )
        asks = [
            self._ask(name, *(it if isinstance(it, tuple | list) and 0 < len(it) < 4 else [it]))
            for name, it in fields.items()
        ]
        # Weights that are learned need each id's own row.
        is_learned = [ask.weights is not None and ask.weights.requires_grad for ask in asks]
        plain = [
            Ask(ask.name, ask.ids) if it else ask for ask, it in zip(asks, is_learned, strict=True)
        ]
        return {
            ask.name: _pooled(rows, ask) if it else rows
            for ask, it, rows in zip(asks, is_learned, self._look_up(plain), strict=True)
        }

    def _ask(self, name: str, ids: torch.Tensor, offsets: Any = None, weights: Any = None) -> Ask:
        if not hasattr(ids, "ndim"):
            raise TypeError(f"{name}: a field is a tensor of ids, or (ids, offsets[, weights])")
        if ids.ndim not in ((1, 2) if offsets is None else (1,)):
            raise ValueError(
                f"{name}: the ids have shape {tuple(ids.shape)}, and must have one dimension, "
                "or two and no offsets"
            )
        if weights is not None and weights.shape != ids.shape:
            raise ValueError(
                f"{name}: the weights have shape {tuple(weights.shape)}, not the ids' {tuple(ids.shape)}"
            )
        if offsets is None and (ids.ndim == 2 or weights is not None):
            offsets = numpy.arange(ids.shape[0]) * (ids.shape[1] if ids.ndim == 2 else 1)
        return Ask(name, ids, offsets, weights, self.mode == "mean")


def _pooled(rows: torch.Tensor, ask: Ask) -> torch.Tensor:
    offsets, count = torch.as_tensor(ask.offsets).to(rows.device).long(), ask.ids.numel()
    sums = nn.functional.embedding_bag(
        torch.arange(count, device=rows.device),
        rows.flatten(0, -2),
        offsets,
        mode="sum",
        per_sample_weights=ask.weights.flatten().to(rows),
    )
    sizes = offsets.diff(append=offsets.new_tensor([count])).clamp(min=1)
    return sums / sizes[:, None] if ask.mean else sums


class Hosted(Sparse):
    """Moves `module`'s parameters to the servers, where `optimizer` updates all of each in every step.

    Each becomes a table named `NAME.PARAMETER`. Frozen parameters and buffers stay in the module.
    """

    def __init__(self, name: str, module: nn.Module, optimizer: Optimizer) -> None:
        moved = {it: f"{name}.{path}" for path, it in module.named_parameters() if it.requires_grad}
        rows = {
            table: it.detach().reshape(len(it) if it.ndim > 1 else 1, -1)
            for it, table in moved.items()
        }
        settings = {
            table: {
                "dim": it.shape[1],
                "optimizer": optimizer,
                "vocabulary": len(it),
                "dense": True,
            }
            for table, it in rows.items()
        }
        super().__init__(settings, rows, freeze=False)
        self.module = module
        self.to(next((it.device for it in moved), None))
        self._places = [
            (owner, attribute, moved[it], it.shape, it.dtype)
            for owner in module.modules()
            for attribute, it in owner._parameters.items()
            if it is not None and it in moved
        ]
        for owner, attribute, *_ in self._places:
            delattr(owner, attribute)

    def forward(self, *inputs: Any, **named: Any) -> Any:
        asks = [Ask(table, torch.arange(it["vocabulary"])) for table, it in self._settings.items()]
        found = dict(zip(self._settings, self._look_up(asks), strict=True))
        for owner, attribute, table, shape, dtype in self._places:
            setattr(owner, attribute, found[table].view(shape).to(dtype))
        return self.module(*inputs, **named)
