"""Counts the arithmetic that a model's passes need, and measures the most that a device can do."""

import time
from collections import Counter

import numpy as np
import torch
from torch import nn

from trainkit.adapters import LoraLinear
from trainkit.kernels.linear import matmul_nt
from trainkit.models.transformer import NativeModel
from trainkit.records import Batch, Integers
from trainkit.specs.model import StackConfig

_CPU_SIDES, _ACCELERATOR_SIDES = (256, 512, 1024, 2048), (1024, 4096, 8192)
_TRIALS = 5
# A size whose product takes longer than this is the last, or slow 16-bit kernels would take minutes.
_LONG_SECONDS = 0.05


class FlopCounter:
    """The FLOPs of the matrix products in a forward and a backward pass, at two to a multiplication.

    Padding, masked pairs and recomputation do not count: they are cost, not work. `model` is whole.
    """

    def __init__(self, model: NativeModel) -> None:
        self._architecture = model.architecture
        self._for_each: Counter[str] = Counter()
        for path, module in model.named_modules():
            if isinstance(module, nn.Linear | LoraLinear) and not path.startswith("estimator"):
                self._for_each[_tokens_through(path)] += _for_each_token(module)

    def of(self, batch: Batch) -> int:
        encoder, decoder = self._architecture.encoder, self._architecture.decoder
        targets, sources = batch.target_lengths.astype(np.int64), batch.source_lengths
        total = self._for_each["target"] * len(batch.inputs)
        total += self._for_each["supervised"] * batch.supervised_tokens
        total += _attending(decoder, _pairs_up_to_self(targets, decoder.sliding_window))
        if encoder and sources is not None:
            tokens = int(sources.sum())
            total += self._for_each["source"] * tokens + _attending(decoder, int(targets @ sources))
            total += _attending(encoder, 2 * _pairs_up_to_self(sources, encoder.sliding_window) - tokens)
        return total


def _tokens_through(path: str) -> str:
    reads_source = path.endswith(("context_attn.linear_keys", "context_attn.linear_values"))
    if reads_source or path.startswith("encoder"):
        return "source"
    return "supervised" if path == "generator" else "target"


def _for_each_token(layer: nn.Linear | LoraLinear) -> int:
    """Each matrix has a product for the output and one for the input's gradient, and one if it is trained."""
    total = (6 if layer.weight.requires_grad else 4) * layer.in_features * layer.out_features
    if isinstance(layer, LoraLinear) and layer.lora_A is not None:
        total += 6 * len(layer.lora_A) * (layer.in_features + layer.out_features)
    return total


def _attending(stack: StackConfig, pairs: int) -> int:
    return 12 * stack.layers * stack.heads * stack.head_width * pairs


def _pairs_up_to_self(lengths: Integers, window: int) -> int:
    lengths = lengths.astype(np.int64)
    reach = np.minimum(lengths, window) if window else lengths
    return int((reach * (reach + 1) // 2 + (lengths - reach) * reach).sum())


def measure_peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """The FLOP/s of the quickest of some large square products, through the kernels that training uses."""
    ceiling = 0.0
    for side in _CPU_SIDES if device.type == "cpu" else _ACCELERATOR_SIDES:
        # Not zeros or ones, which draw less power and so let a GPU run faster.
        matrix = torch.arange(side * side, device=device).sin().view(side, side).to(dtype)
        seconds = min(_seconds_to_square(matrix) for _ in range(_TRIALS))
        ceiling = max(ceiling, 2 * side**3 / seconds)
        if seconds > _LONG_SECONDS:
            break
    return ceiling


def _seconds_to_square(matrix: torch.Tensor) -> float:
    started = time.perf_counter()
    matmul_nt(matrix, matrix)[0, 0].item()
    return time.perf_counter() - started
