"""Chooses each operation's kernel by device, dtype and shape.

Never by timing: a resumed run must choose the same kernels, or it would round differently.
"""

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
        self.kernels: list[tuple[str | None, Callable[..., bool], Callable[Arguments, Result]]] = []
        update_wrapper(self, reference)
        OPS[reference.__name__] = self

    def register(
        self, device: str | None, *, when: Callable[..., bool]
    ) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
        """Decorates a kernel for that type of device, or for any. The last one registered is tried first.

        `when` gets the call's arguments, on whichever device they are.
        """

        def add(kernel: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
            self.kernels.insert(0, (device, when, kernel))
            return kernel

        return add

    def __call__(self, *arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        first: Any = arguments[0]
        for device, fits, kernel in self.kernels:
            # The device comes last: reading it takes longer than most conditions, and decoding notices.
            if fits(*arguments, **options) and (device is None or device == first.device.type):
                return kernel(*arguments, **options)
        return self.reference(*arguments, **options)
