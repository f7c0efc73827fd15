"""Activation checkpointing, and offloading of activations to host memory."""

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from trainkit.adapters.layers import LoraLinear
from trainkit.config.sections.distributed import SequenceParallelConfig
from trainkit.models.base import Model
from trainkit.models.block import Attention, Block


def checkpointed(function: Callable[..., Any]) -> Callable[..., Any]:
    return partial(checkpoint, function, use_reentrant=False)


def checkpoint_modules(model: nn.Module, parts: Collection[str]) -> None:
    """Wraps `forward`, not the module, so that no parameter's name changes and FSDP's hooks stay outside."""
    for part in parts:
        method = "down" if part == "lora" else "forward"
        for module in _modules_of(model, part):
            setattr(module, method, checkpointed(getattr(module, method)))


def _modules_of(model: nn.Module, part: str) -> list[nn.Module]:
    if part == "ffn":  # A mixture of experts is one layer, however many MLPs it holds.
        return [each.mlp for each in model.modules() if isinstance(each, Block)]
    if part == "block" and isinstance(model, Model):
        return list(model.blocks())
    kind = {"mha": Attention, "block": Block, "lora": LoraLinear}[part]
    return [each for each in model.modules() if isinstance(each, kind)]


class BlockCheckpoints:
    """Activation checkpointing of a model's first `count` blocks. The count may change between steps.

    They are the first so that the others' activations are gone by the time that these are recomputed.
    """

    def __init__(self, model: Model) -> None:
        self.count = 0
        for number, block in enumerate(model.blocks()):
            block.forward = partial(self._forward, number, block.forward)

    def _forward(self, number: int, forward: Callable[..., Any], /, *arguments: Any, **keys: Any) -> Any:
        return (checkpointed(forward) if number < self.count else forward)(*arguments, **keys)


def offloading_activations(
    config: SequenceParallelConfig, device: torch.device
) -> AbstractContextManager[object]:
    """The context of a forward pass."""
    if config.memory_optimization != "extreme":
        return nullcontext()
    return torch.autograd.graph.save_on_cpu(pin_memory=device.type == "cuda")
