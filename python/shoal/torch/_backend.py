"""The `"shoal"` backend of `torch.distributed`."""

import os
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from shoal import _native
from shoal.torch import _shortcut
from shoal.torch._base import IS_OLD, Base
from shoal.torch._trace import traced
from shoal.torch._work import Tensors, Work

Call = Callable[[list[torch.Tensor], list[torch.Tensor], bool], _native.Pending | None]


def register() -> None:
    if "SHOAL" not in dist.Backend._plugins:
        dist.Backend.register_backend("shoal", create, extended_api=True, devices=["cpu", "cuda"])


def create(options: Any, _: object) -> "ShoalBackend":
    """Meets the group's other ranks through PyTorch's store."""
    rank, size = options.group_rank, options.group_size
    # A store may outlive a group, and torchrun's outlives a restart.
    store = dist.PrefixStore(f"shoal/{os.getenv('TORCHELASTIC_RESTART_COUNT')}", options.store)
    store = dist.PrefixStore(str(store.add(f"meetings/{rank}", 1)), store)
    if rank == 0:
        store.set("secret", _native.Invitation.draw_secret())

    def fetch(key: str, owner: int) -> bytes:
        try:
            store.wait([key], options.timeout)
        except RuntimeError as error:
            raise _native.Error(f"rank {owner} never arrived: {error}") from error
        return bytes(store.get(key))

    invitation = _native.Invitation(fetch("secret", 0).decode())
    store.set(f"card/{rank}", invitation.card().decode())
    cards = [fetch(f"card/{other}", other) for other in range(size)]
    group = invitation.accept(cards, options.timeout)
    if not IS_OLD:
        _shortcut.add(options.process_group, group)
    return ShoalBackend(group, options.timeout)


def _factor(options: Any) -> float | torch.Tensor | None:
    """What each rank multiplies its values by before a sum."""
    is_scaled = options.reduceOp.op == dist.ReduceOp.PREMUL_SUM
    return options.reduceOp.factor if is_scaled else None


def _scaled(tensors: Tensors, options: Any) -> Tensors:
    factor = _factor(options)
    return tensors if factor is None else [tensor.detach() * factor for tensor in tensors]


def _op(options: Any, may_scale: bool = False) -> str:
    if may_scale and _factor(options) is not None:
        return "sum"
    if (name := _shortcut.OPS.get(options.reduceOp.op)) is None:
        raise ValueError(f"the shoal backend does not support {options.reduceOp.op}")
    return name


def _is_plain(tensor: torch.Tensor) -> bool:
    return tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().resolve_conj().resolve_neg().contiguous()


def _movable(tensor: torch.Tensor) -> torch.Tensor:
    """Floats of 8 bits can be moved, though not reduced."""
    is_tiny = tensor.is_floating_point() and tensor.element_size() == 1
    return tensor.view(torch.uint8) if is_tiny else tensor


def _split(tensor: torch.Tensor, sizes: Sequence[int]) -> Tensors | torch.Tensor:
    return tensor.split_with_sizes(list(sizes)) if sizes else tensor


class ShoalBackend(Base):
    def __init__(self, group: _native.Group, timeout: timedelta) -> None:
        super().__init__(group.rank(), group.size())
        self._group = group
        self._size = group.size()
        self._calls = 0
        self._timeout = timeout

    def _run(self, options: Any, inputs: Tensors, outputs: Tensors, call: Call) -> Work:
        """Outputs with gaps in their memory are filled by way of copies, and at once."""
        self._calls += 1
        sources = [tensor if _is_plain(tensor) else _plain(tensor) for tensor in inputs]
        targets = [tensor if _is_plain(tensor) else _plain(tensor) for tensor in outputs]
        copies = [pair for pair in zip(outputs, targets, strict=True) if pair[0] is not pair[1]]
        pending = call(sources, targets, options.asyncOp and not copies)
        for output, copy in copies:
            output.detach().copy_(copy)
        return Work(outputs, pending)

    def _move(self, options: Any, inputs: Tensors, outputs: Tensors, call: Call) -> Work:
        work = self._run(options, [*map(_movable, inputs)], [*map(_movable, outputs)], call)
        work._tensors = list(outputs)
        return work

    def _each(self, works: Sequence[Work]) -> Work:
        tensors = [tensor for work in works for tensor in work._tensors]
        return Work(tensors, *(pending for work in works for pending in work._pending))

    @traced("all_reduce")
    def allreduce(self, tensors: Tensors, options: Any) -> Work:
        [tensor], op = tensors, _op(options, may_scale=True)
        if tensor.is_sparse:
            return self.allreduce_sparse(tensors, options)
        if (factor := _factor(options)) is not None:
            tensor.detach().mul_(factor)
        return self._run(
            options, [], tensors, lambda _, out, start: self._group.allreduce(out[0], op, start)
        )

    @traced("sparse_all_reduce")
    def allreduce_sparse(self, tensors: Tensors, options: Any) -> Work:
        [tensor] = tensors
        if _op(options) != "sum":
            raise ValueError("sparse tensors can only be summed")
        own = tensor.detach().coalesce()
        counts = torch.empty(self._size, dtype=torch.int64)
        self._group.allgather(torch.tensor([own._nnz()]), counts, False)
        gathered = []
        for rows in (own.indices().t(), own.values()):
            gathered.append(rows.new_empty((int(counts.sum()), *rows.shape[1:])))
            self._group.allgather_into(_plain(rows), gathered[-1].split(counts.tolist()), False)
        indices, values = gathered
        total = torch.sparse_coo_tensor(indices.t(), values, own.shape, check_invariants=True)
        with torch.no_grad():
            tensor.copy_(total.coalesce())
        return Work(tensors)

    @traced("all_reduce")
    def allreduce_coalesced(self, tensors: Tensors, options: Any) -> Work:
        return self._each([self.allreduce([tensor], options) for tensor in tensors])

    @traced("reduce")
    def reduce(self, tensors: Tensors, options: Any) -> Work:
        op, root = _op(options), options.rootRank
        return self._run(
            options, [], tensors, lambda _, out, start: self._group.reduce(out[0], op, root, start)
        )

    @traced("broadcast")
    def broadcast(self, tensors: Tensors, options: Any) -> Work:
        root = options.rootRank
        return self._move(
            options, [], tensors, lambda _, out, start: self._group.broadcast(out[0], root, start)
        )

    @traced("all_gather", inputs=1)
    def allgather(self, outputs: Sequence[Tensors], inputs: Tensors, options: Any) -> Work:
        def call(own: Tensors, parts: Tensors, start: bool) -> _native.Pending | None:
            return self._group.allgather_into(own[0], parts, start)

        return self._move(options, inputs, outputs[0], call)

    @traced("all_gather", inputs=1)
    def allgather_coalesced(
        self, outputs: Sequence[Tensors], inputs: Tensors, options: Any
    ) -> Work:
        columns = zip(zip(*outputs, strict=True), inputs, strict=True)
        return self._each([self.allgather([parts], [own], options) for parts, own in columns])

    @traced("all_gather", inputs=1)
    def all_gather_single(self, output: torch.Tensor, own: torch.Tensor, options: Any) -> Work:
        def call(own: Tensors, out: Tensors, start: bool) -> _native.Pending | None:
            return self._group.allgather(own[0], out[0], start)

        return self._move(options, [own], [output], call)

    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, options: Any) -> Work:
        pairs = zip(outputs, inputs, strict=True)
        return self._each([self.all_gather_single(*pair, options) for pair in pairs])

    @traced("gather", inputs=1)
    def gather(self, outputs: Sequence[Tensors], inputs: Tensors, options: Any) -> Work:
        def call(own: Tensors, parts: Tensors, start: bool) -> _native.Pending | None:
            return self._group.gather(own[0], parts, options.rootRank, start)

        return self._move(options, inputs, outputs[0] if outputs else [], call)

    @traced("gather", inputs=1)
    def gather_single(self, output: torch.Tensor, own: torch.Tensor, options: Any) -> Work:
        is_root = options.rootRank == self._group.rank()

        def call(own: Tensors, out: Tensors, start: bool) -> _native.Pending | None:
            return self._group.gather(own[0], out[0] if is_root else [], options.rootRank, start)

        return self._move(options, [own], [output] if is_root else [], call)

    @traced("scatter")
    def scatter(self, outputs: Tensors, inputs: Sequence[Tensors], options: Any) -> Work:
        def call(parts: Tensors, out: Tensors, start: bool) -> _native.Pending | None:
            return self._group.scatter(parts, out[0], options.rootRank, start)

        return self._move(options, inputs[0] if inputs else [], outputs, call)

    @traced("reduce_scatter")
    def reduce_scatter(self, outputs: Tensors, inputs: Sequence[Tensors], options: Any) -> Work:
        def call(parts: Tensors, out: Tensors, start: bool) -> _native.Pending | None:
            return self._group.reduce_scatter(parts, out[0], _op(options, may_scale=True), start)

        return self._run(options, _scaled(inputs[0], options), outputs, call)

    @traced("reduce_scatter", inputs=1)
    def reduce_scatter_single(
        self, output: torch.Tensor, whole: torch.Tensor, options: Any
    ) -> Work:
        def call(whole: Tensors, out: Tensors, start: bool) -> _native.Pending | None:
            return self._group.reduce_scatter(whole[0], out[0], _op(options, may_scale=True), start)

        return self._run(options, _scaled([whole], options), [output], call)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, options: Any
    ) -> Work:
        pairs = zip(outputs, inputs, strict=True)
        return self._each([self.reduce_scatter_single(*pair, options) for pair in pairs])

    @traced("all_to_all", inputs=1)
    def alltoall(self, outputs: Tensors, inputs: Tensors, options: Any) -> Work:
        return self._move(options, inputs, outputs, self._group.all_to_all)

    @traced("all_to_all", inputs=1)
    def all_to_all_single(
        self,
        output: torch.Tensor,
        whole: torch.Tensor,
        output_sizes: Sequence[int],
        input_sizes: Sequence[int],
        options: Any,
    ) -> Work:
        if not whole.is_contiguous():
            raise ValueError("Tensors must be contiguous")  # PyTorch's tests expect these words.

        def call(whole: Tensors, out: Tensors, start: bool) -> _native.Pending | None:
            send = _split(whole[0], input_sizes)
            return self._group.all_to_all(send, _split(out[0], output_sizes), start)

        return self._move(options, [whole], [output], call)

    @traced("send")
    def send(self, tensors: Tensors, to: int, tag: int) -> Work:
        return Work(tensors, self._group.send(_movable(_plain(tensors[0])), to, tag))

    @traced("recv")
    def recv(self, tensors: Tensors, source: int | None, tag: int) -> Work:
        return Work(tensors, self._group.recv(_movable(tensors[0]), source, tag))

    @traced("recvAnySource")
    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        return self.recv(tensors, None, tag)

    def barrier(self, opts: Any) -> Work:
        if opts.timeout < timedelta(0) or opts.asyncOp:
            return Work([], self._group.barrier(opts.asyncOp))
        self.monitored_barrier(opts, False)
        return Work([])

    def monitored_barrier(self, options: Any, _: bool) -> None:
        """Every timeout names all the ranks that are missing, so this is any barrier with one."""
        usual = self._group.set_timeout(options.timeout)
        try:
            self._group.barrier(False)
        finally:
            self._group.set_timeout(usual)

    def getBackendName(self) -> str:
        return "shoal"

    def _get_sequence_number_for_group(self) -> int:
        """TORCH_DISTRIBUTED_DEBUG=DETAIL compares this between ranks."""
        return self._calls

    def _set_sequence_number_for_group(self) -> None:
        self._calls = 0

    def set_timeout(self, timeout: timedelta) -> None:
        self._group.set_timeout(timeout)
        self._timeout = timeout

    @property
    def options(self) -> Any:
        """PyTorch gives this timeout to groups that it makes for itself."""
        return Base.Options("shoal", self._timeout)

    def abort(self) -> None:
        _shortcut.remove(self._group)
        self._group.abort()

    def shutdown(self) -> None:
        _shortcut.remove(self._group)
        self._group.destroy()
