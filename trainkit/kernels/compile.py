"""`torch_compile`: fuses the arithmetic that a block does between its matrix products and its attention.

The products and attention are library kernels either way, so the rest is all that a compiler can speed up.
Compiling it piece by piece hides adapters, parallelism and activation checkpointing from the compiler.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, wraps
from typing import Any, TypeVar

import torch
from torch import Tensor

logger = logging.getLogger(__name__)

Piece = TypeVar("Piece", bound=Callable[..., Any])

# Kernels are tuned for this many tokens, whatever the first batch has: a resumed run needs the same ones.
_USUAL_TOKENS = 2048
# Past its limit torch would quietly stop compiling. Each width, type and dropout rate takes one.
_MAX_VARIANTS = 256
# The CPU's generated kernels load bytes through a buffer, and apply a mask three times as slowly as torch's.
SLOW_AT_MASKS = ("cpu",)

_is_on = False


@contextmanager
def compiling(is_on: bool) -> Iterator[None]:
    """Not tied to a thread, since an accelerator's backward pass runs on another."""
    global _is_on
    before, _is_on = _is_on, is_on
    try:
        yield
    finally:
        _is_on = before


def fusable(piece: Piece) -> Piece:
    """Marks a function that records no gradient, and that is compiled within `compiling`.

    Its positional arguments are [tokens, ...] or None, and all others go by keyword. One kernel then serves
    any number of tokens.
    """

    @wraps(piece)
    def run(*per_token: Tensor | None, **fixed: Any) -> Any:
        # torch would compile again for no token and for one.
        if not _is_on or per_token[0] is None or len(per_token[0]) < 2:
            return piece(*per_token, **fixed)
        fixed = {key: each.detach() if isinstance(each, Tensor) else each for key, each in fixed.items()}
        return _compiled(piece)(*map(_of_any_length, per_token), **fixed)

    return run  # type: ignore[return-value]


def fusable_masking(piece: Piece) -> Piece:
    """`fusable`, for a function that does little but apply a mask of bytes."""
    fused = fusable(piece)

    @wraps(piece)
    def run(values: Tensor, *per_token: Tensor | None, **fixed: Any) -> Any:
        return (piece if values.device.type in SLOW_AT_MASKS else fused)(values, *per_token, **fixed)

    return run  # type: ignore[return-value]


@cache
def _compiled(piece: Callable[..., Any]) -> Callable[..., Any]:
    compiled = torch.compile(piece, dynamic=False, fullgraph=True)
    return torch._dynamo.config.patch(recompile_limit=_MAX_VARIANTS)(compiled)


def _of_any_length(values: Tensor | None) -> Tensor | None:
    if values is None:
        return None
    values = values.detach().contiguous()
    torch._dynamo.mark_dynamic(values, 0, hint_override=_USUAL_TOKENS)
    return values


def can_compile_for(device: torch.device) -> bool:
    return device.type != "webgpu"


def why_not_compiled(device: torch.device) -> str | None:
    """What this machine lacks to compile for `device`, if anything. It finds out by compiling."""
    if not can_compile_for(device):
        return "torch compiles nothing for WebGPU"
    try:
        torch.compile(lambda values: values.sin() + 1, fullgraph=True)(torch.ones(64, device=device))
    except Exception as error:
        logger.debug("The trial compilation failed", exc_info=True)
        need = "a C++ compiler (g++ or clang++, or the one that CXX names)"
        need = need if device.type == "cpu" else "Triton and a C compiler"
        return f"it needs {need}, and a trial failed with {str(error).strip().splitlines()[0]}"
    return None
