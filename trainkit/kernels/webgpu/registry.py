"""Gives torch's dispatcher the device's kernels. Any other operator is decomposed, or is an error."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._decomp import decomposition_table

from trainkit.kernels.webgpu.gpu import unsupported

Kernel = TypeVar("Kernel", bound=Callable[..., Any])

_ATEN = torch.library.Library("aten", "IMPL")
_ANY = torch.library.Library("_", "IMPL")
# Autocast narrows the operands of these, and widens those of the next.
_PRODUCTS = ("linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "scaled_dot_product_attention")
_NORMS = ("layer_norm", "rms_norm")


class _Decomposing(threading.local):
    def __init__(self) -> None:
        self.operators: list[Any] = []


_decomposing = _Decomposing()


def aten_operator(name: str) -> Any:
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload or "default")


def aten_kernel(*names: str) -> Callable[[Kernel], Kernel]:
    """For most operators the `out` overload is enough: torch finds the result's shape and dtype itself."""

    def register(kernel: Kernel) -> Kernel:
        for name in names:
            _ATEN.impl(name, kernel, "PrivateUse1")
        return kernel

    return register


def _decomposed(operator: Any, *arguments: Any, **options: Any) -> Any:
    # A decomposition may lead back to its own operator, by way of torch's primitives.
    if operator not in decomposition_table or operator in _decomposing.operators:
        raise unsupported(f"operator {operator.name()}")
    _decomposing.operators.append(operator)
    try:
        return decomposition_table[operator](*arguments, **options)
    finally:
        _decomposing.operators.pop()


def _autocast(name: str, dtype: torch.dtype | None) -> None:
    """Without a `dtype`, the one that autocast was given."""
    operator = aten_operator(name)

    def cast(value: Any) -> Any:
        is_cast = isinstance(value, Tensor) and value.is_floating_point() and not value.is_cpu
        return value.to(dtype or torch.get_autocast_dtype("webgpu")) if is_cast else value

    def kernel(*arguments: Any, **options: Any) -> Any:
        operands = list(map(cast, arguments))
        with torch.autocast("webgpu", enabled=False):
            return operator(*operands, **options)

    _ATEN.impl(name, kernel, "AutocastPrivateUse1")


# torch's own stand-in for this one would hide it from the fallback.
aten_kernel("convolution_overrideable")(partial(_decomposed, torch.ops.aten.convolution.default))
_ANY.fallback(_decomposed, "PrivateUse1")
_ANY.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
for _name in _PRODUCTS:
    _autocast(_name, None)
for _name in _NORMS:
    _autocast(_name, torch.float32)
