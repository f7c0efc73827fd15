"""The device that a model runs on, and the precision that it computes in."""

import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch

from trainkit.errors import UserError


def pick_device(name: str, gpu_ranks: Sequence[int] = (), *, mend: str = "--device cpu") -> torch.device:
    """`auto` takes an accelerator if there is one. Asking for one that is missing is an error."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if name == "cpu" or (name == "auto" and accelerator is None and not gpu_ranks):
        return torch.device("cpu")
    if accelerator is None or name not in ("auto", accelerator.type):
        wanted = "a GPU" if name == "auto" else f"a {name} device"
        raise UserError(f"{wanted} was asked for, but this machine has none; {mend} runs on the CPU")
    return torch.device(accelerator.type, 0)


@contextmanager
def repeatable(device: torch.device) -> Iterator[None]:
    """Within the block, an accelerator's kernels sum in a fixed order. The CPU's always do."""
    if device.type == "cpu" or torch.are_deterministic_algorithms_enabled():
        yield
        return
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    # Not `warn_only`: with it, fused attention keeps its unordered backward pass.
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def computing_in(dtype: torch.dtype, model: torch.nn.Module) -> AbstractContextManager[object]:
    """Autocast, if the model's weights are wider than `dtype`."""
    weight = next(model.parameters())
    return nullcontext() if weight.dtype == dtype else torch.autocast(weight.device.type, dtype)


@contextmanager
def in_fp32(model: torch.nn.Module) -> Iterator[None]:
    """Widens 16-bit weights for the block, so that scores do not depend on how lines are batched."""
    stored = {parameter: parameter.data for parameter in model.parameters()}
    try:
        for parameter in stored:
            parameter.data = parameter.data.float()
        yield
    finally:
        for parameter, data in stored.items():
            parameter.data = data
