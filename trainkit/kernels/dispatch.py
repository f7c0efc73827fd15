"""Chooses each operation's kernel by device, dtype and shape.

Never by timing: a resumed run must choose the same kernels, or it would round differently.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import update_wrapper
from typing import Any, Generic, ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

OPS: dict[str, "Op[..., Any]"] = {}


class Op(Generic[Arguments, Result]):
    """Decorates an operation's reference in plain torch, whose first argument is a tensor.

    The tests hold each registered kernel to the reference, forward and backward.
    """

    def __init__(self, reference: Callable[Arguments, Result]) -> None:
        self.reference = reference
        self.kernels: dict[str | None, list[tuple[Callable[..., bool], Callable[Arguments, Result]]]]
        self.kernels = defaultdict(list)
        update_wrapper(self, reference)
        OPS[reference.__name__] = self

    def register(
        self, device: str | None, *, when: Callable[..., bool]
    ) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
        """Decorates a kernel for that type of device, or for any. `when` gets the call's arguments."""

        def add(kernel: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
            self.kernels[device].append((when, kernel))
            return kernel

        return add

    def __call__(self, *arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        first: Any = arguments[0]
        for device in (first.device.type, None):
            for fits, kernel in self.kernels.get(device, ()):
                if fits(*arguments, **options):
                    return kernel(*arguments, **options)
        return self.reference(*arguments, **options)
