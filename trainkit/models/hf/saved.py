"""Measures what a model's blocks save for the backward pass, by running them on weights of zero."""

from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from trainkit.errors import UserError
from trainkit.kernels.device import autocast_to
from trainkit.models.hf import library
from trainkit.models.hf.model import HFModel
from trainkit.models.hf.streamed import StreamedWeights
from trainkit.records import Batch

# A scan pads to chunks of up to 256 tokens, so only lengths beyond that show how its memory grows.
_LONGEST = 512


@dataclass(frozen=True)
class SavedBytes:
    """by_length: [blocks, lengths], for one row. casts: [blocks], the weights that autocast has copied.

    is_random: whether a forward pass draws random numbers.
    """

    lengths: tuple[int, int, int]
    by_length: NDArray[np.float64]
    casts: NDArray[np.float64]
    in_encoder: NDArray[np.bool_]
    is_random: bool

    def of_row(self, length: int) -> NDArray[np.float64]:
        """[blocks]. Beyond the measured lengths, one part grows with the length and one with its square."""
        _, half, longest = self.lengths
        if length <= longest:
            return np.array([np.interp(length, (0, *self.lengths), (0, *each)) for each in self.by_length])
        per_token = self.by_length[:, 2] / longest
        growth = np.maximum(0, per_token - self.by_length[:, 1] / half) / (longest - half)
        return length * (per_token + growth * (length - longest))


def measure(
    model: HFModel, is_trained: Callable[[str], bool], dtype: torch.dtype, device: torch.device, context: int
) -> SavedBytes:
    """`model` is on the meta device. It computes in `dtype`, on sequences of at most `context` tokens."""
    shapes = {name: each.shape for name, each in model.named_parameters()}
    blocks = model.blocks()
    encoder = set(model.hf.get_encoder().modules()) if model.architecture.encoder else set()
    kinds = [(type(each), each in encoder, *(p.shape for p in each.parameters())) for each in blocks]
    StreamedWeights(
        model,
        lambda name: torch.zeros(shapes[name], device=device, requires_grad=is_trained(name)),
        streams=True,
    )
    meter = _Meter(model, dict(zip(blocks, kinds, strict=True)), dtype)
    # RoBERTa's first positions stand for no token.
    longest = max(4, min(_LONGEST, context, (model.architecture.n_positions or 2 * _LONGEST) - 4))
    lengths = max(1, longest // 32), longest // 2, longest
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        state = torch.get_rng_state if device.type == "cpu" else torch.get_device_module(device).get_rng_state
        before = state()
        one_row, two_rows = np.stack([meter.run(1, each) for each in lengths], 1), meter.run(2, lengths[0])
        is_random = not state().equal(before)
    casts = np.maximum(0, 2 * one_row[:, 0] - two_rows)
    in_encoder = np.array([each in encoder for each in blocks], bool)
    return SavedBytes(lengths, one_row - casts[:, None], casts, in_encoder, is_random)


class _SeenAll(Exception):
    """Ends the forward pass once a block of each kind has run."""


class _Meter:
    def __init__(self, model: HFModel, kinds: dict[nn.Module, Any], dtype: torch.dtype) -> None:
        self._model, self._kinds, self._dtype = model, kinds, dtype
        self._saved: list[Tensor] = []
        self._found: dict[Hashable, int] = {}
        for block in kinds:
            block.register_forward_pre_hook(lambda *_: self._saved.clear())
            # Before the block's weights are freed.
            block.register_forward_hook(self._count, prepend=True)
            block.register_forward_hook(self._stop_if_done)

    def run(self, rows: int, length: int) -> NDArray[np.float64]:
        """[blocks]"""
        model, self._found = self._model, {}
        texts = [[model.architecture.vocabulary_size // 4] * length] * rows
        # The graph keeps nothing, so only one block's tensors exist at a time.
        saving = torch.autograd.graph.saved_tensors_hooks(self._saved.append, lambda _: torch.empty(0))
        try:
            with suppress(_SeenAll), torch.enable_grad(), autocast_to(self._dtype, model), saving:
                model.one_pass(Batch.of(texts, texts, texts if model.architecture.encoder else None))
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise UserError(
                f"this {model.architecture.model_type} model cannot train on {length} tokens"
                f" ({library.reason(error)}); lower training.context_length"
            ) from error
        self._saved.clear()
        return np.array([self._found.get(each, 0) for each in self._kinds.values()], float)

    def _count(self, block: nn.Module, *_: Any) -> None:
        weights = {each.untyped_storage().data_ptr() for each in (*block.parameters(), *block.buffers())}
        sizes = {each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in self._saved}
        self._found[self._kinds[block]] = sum(size for at, size in sizes.items() if at not in weights)
        self._saved.clear()

    def _stop_if_done(self, *_: Any) -> None:
        if self._found.keys() == set(self._kinds.values()):
            raise _SeenAll
