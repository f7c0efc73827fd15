"""Counts a model's FLOPs, and measures a device's peak FLOP/s."""

import time
from collections import Counter, defaultdict

import numpy as np
import torch
from torch import nn

from trainkit.adapters.layers import LoraLinear
from trainkit.kernels.linear import matmul_nt
from trainkit.models.base import Model
from trainkit.records import Batch, Integers
from trainkit.specs.block import AttentionSpec
from trainkit.specs.experts import active_share
from trainkit.specs.modules import tokens_read

_CPU_SIDES, _ACCELERATOR_SIDES = (256, 512, 1024, 2048), (1024, 4096, 8192)
_TRIALS = 5
# A size whose product takes longer than this is the last, or slow 16-bit kernels would take minutes.
_LONG_SECONDS = 0.05


class FlopCounter:
    """The FLOPs of the matrix products in a forward and a backward pass, at two to a multiplication.

    Padding, masked pairs, activation checkpointing and the experts that a token skips do not count, as in
    MFU. `model` is the full model.
    """

    def __init__(self, model: Model) -> None:
        architecture = model.architecture
        self._blocks = Counter(
            (stack, each) for stack in architecture.stacks for each in architecture.blocks(stack)
        )
        flops: defaultdict[str, float] = defaultdict(float)
        kinds = tokens_read(architecture)
        for path, module in model.named_modules():
            if isinstance(module, nn.Linear | LoraLinear) and not path.startswith("estimator"):
                flops[kinds[path]] += _flops_per_token(module) * active_share(architecture, path)
        self._per_token = Counter({kind: round(each) for kind, each in flops.items()})

    def of(self, batch: Batch) -> int:
        targets = batch.target_lengths.astype(np.int64)
        sources = targets[:0] if batch.source_lengths is None else batch.source_lengths.astype(np.int64)
        total = self._per_token["target"] * len(batch.inputs) + self._per_token["source"] * int(sources.sum())
        total += self._per_token["supervised"] * batch.supervised_tokens
        for (stack, block), count in self._blocks.items():
            pairs = _visible_pairs(block.attention, targets if stack == "decoder" else sources)
            products = block.attention.cost().per_pair * pairs
            if block.cross_attention:
                products += block.cross_attention.cost().per_pair * int(targets @ sources)
            total += 6 * count * products
        return total


def _flops_per_token(layer: nn.Linear | LoraLinear) -> int:
    """Each matrix has a product for the output and one for the input's gradient, and one if it is trained."""
    total = (6 if layer.weight.requires_grad else 4) * layer.in_features * layer.out_features
    if isinstance(layer, LoraLinear) and layer.lora_A is not None:
        total += 6 * len(layer.lora_A) * (layer.in_features + layer.out_features)
    return total


def _visible_pairs(attention: AttentionSpec, lengths: Integers) -> int:
    reach = np.minimum(lengths, attention.window) if attention.window else lengths
    up_to_self = int((reach * (reach + 1) // 2 + (lengths - reach) * reach).sum())
    return up_to_self if attention.causal else 2 * up_to_self - int(lengths.sum())


def measure_peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """The FLOP/s of the fastest of some large square products, through the kernels that training uses."""
    peak = 0.0
    for side in _CPU_SIDES if device.type == "cpu" else _ACCELERATOR_SIDES:
        # Not zeros or ones, which draw less power and so let a GPU run faster.
        matrix = torch.arange(side * side, device=device).sin().view(side, side).to(dtype)
        seconds = min(_seconds_to_square(matrix) for _ in range(_TRIALS))
        peak = max(peak, 2 * side**3 / seconds)
        if seconds > _LONG_SECONDS:
            break
    return peak


def _seconds_to_square(matrix: torch.Tensor) -> float:
    started = time.perf_counter()
    matmul_nt(matrix, matrix)[0, 0].item()
    return time.perf_counter() - started
