"""The parallel map under autograd.

The backward pass is a second call, in which each job runs again and differentiates itself. The
driver adds up the shared gradient in job order, so it does not depend on the workers.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy
import torch

from shoal._jobs import Form, Layout, flatten, split

if TYPE_CHECKING:
    from shoal._pool import Map


def call(jobs: "Map", shared: Any, params: Any) -> list[torch.Tensor]:
    shared = None if shared is None else torch.as_tensor(shared)
    (values, ends), layout = flatten(torch, params, len(jobs))
    form = Form(True, False, Layout.of(shared), layout)
    flat, lengths = _Call.apply(
        torch.zeros(0) if shared is None else shared, values, jobs, form, ends
    )
    return list(flat.split(lengths))


def _numbers(tensor: torch.Tensor) -> Any:
    return tensor.detach().to("cpu", torch.float64).numpy()


class _Call(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, shared: torch.Tensor, params: torch.Tensor, jobs: "Map", form: Form, ends: Any
    ) -> tuple[torch.Tensor, list[int]]:
        outputs, output_ends = jobs.run(form, _numbers(shared), (_numbers(params), ends))
        ctx.save_for_backward(shared, params)
        ctx.call = jobs, form, ends, output_ends
        floats = [it.dtype for it in (shared, params) if it.is_floating_point() and it.numel()]
        dtype = torch.promote_types(floats[0], floats[-1]) if floats else torch.float64
        return torch.tensor(outputs, dtype=dtype), numpy.diff(output_ends, prepend=0).tolist()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor, _: None) -> tuple[Any, ...]:
        (shared, params), (jobs, form, ends, output_ends) = ctx.saved_tensors, ctx.call
        # A job's row is the number of its parameters, then those, then its outputs' gradient.
        pairs = zip(
            split(_numbers(params), ends), split(_numbers(gradient), output_ends), strict=True
        )
        values = numpy.concatenate([(), *(it for own, up in pairs for it in ([len(own)], own, up))])
        rows = values, ends + output_ends + numpy.arange(1, len(ends) + 1)
        answers = split(*jobs.run(form._replace(is_backward=True), _numbers(shared), rows))
        count = shared.numel()
        of_shared = sum((answer[:count] for answer in answers), numpy.zeros(count))
        of_params = numpy.concatenate([(), *(answer[count:] for answer in answers)])
        both = [(of_shared, shared), (of_params, params)]
        return *(torch.from_numpy(it).to(like).view_as(like) for it, like in both), None, None, None


def job(form: Form, f: Any) -> Callable[[Any, Any, Any], Any]:
    def tensor(values: Any, layout: Layout | None) -> Any:
        if layout is None:
            return None
        made = torch.tensor(values, dtype=layout.dtype)
        made = made if layout.shape is None else made.view(layout.shape)
        return made.requires_grad_(form.is_backward and made.is_floating_point())

    @torch.no_grad()
    def forward(shared: Any, row: Any, data: Any) -> Any:
        output = f(tensor(shared, form.shared), tensor(row, form.params), data)
        return _numbers(output) if torch.is_tensor(output) else output

    @torch.enable_grad()
    def backward(shared: Any, row: Any, data: Any) -> Any:
        own, upstream = numpy.split(row[1:], [int(row[0])])
        inputs = [tensor(shared, form.shared), tensor(own, form.params)]
        output = f(*inputs, data)
        if getattr(output, "requires_grad", False):
            wanted = [it for it in inputs if it is not None and it.requires_grad]
            output.backward(torch.tensor(upstream).to(output).view_as(output), inputs=wanted)
        elif not torch.is_tensor(output):
            raise TypeError("for gradients, a job must return one tensor")
        given = [it for it in inputs if it is not None]
        gradients = [torch.zeros(it.shape) if it.grad is None else it.grad for it in given]
        return numpy.concatenate([_numbers(it) for it in gradients], axis=None)

    return backward if form.is_backward else forward
