"""Shows the backend's calls in PyTorch's profiler, as `shoal:all_reduce` and so on."""

import functools
import threading
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from shoal.torch._work import Work

Method = TypeVar("Method", bound=Callable[..., Work])

_current = threading.local()


def traced(name: str, inputs: int = 0) -> Callable[[Method], Method]:
    """`inputs` is the place of the argument whose shapes are to be shown."""

    def decorate(method: Method) -> Method:
        @functools.wraps(method)
        def call(self: object, *arguments: Any) -> Work:
            if not torch.autograd._profiler_enabled() or getattr(_current, "is_traced", False):
                return method(self, *arguments)
            shown = arguments[inputs]
            span = torch.autograd._record_function_with_args_enter(
                f"shoal:{name}", *(shown if isinstance(shown, list) else [shown])
            )
            _current.is_traced = True
            try:
                work = method(self, *arguments)
            except BaseException:
                torch.autograd._record_function_with_args_exit(span)
                raise
            finally:
                _current.is_traced = False
            work.when_over(lambda: torch.autograd._record_function_with_args_exit(span))
            return work

        return cast(Method, call)

    return decorate
