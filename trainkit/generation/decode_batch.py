"""Runs the decoder one token at a time, for a batch of lines."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import sdpa_kernel

from trainkit.data.rows import Ragged
from trainkit.kernels.attention import WITHOUT_CUDNN
from trainkit.kernels.device import to_device
from trainkit.kernels.positions import positions_within
from trainkit.models.block import EncoderOutput
from trainkit.models.kv_cache import CrossAttentionCache, SelfAttentionCache
from trainkit.models.transformer import NativeModel
from trainkit.records import Integers

# Brings a step's results to the host, which keeps a search's books.


def to_host(*tensors: Tensor) -> list[Tensor]:
    """In one copy, and so with one wait for the device. List the widest types first, to keep them aligned."""
    if tensors[0].is_cpu:
        return list(tensors)
    joined = torch.cat([each.contiguous().view(-1).view(torch.uint8) for each in tensors]).cpu()
    parts = joined.split([each.nbytes for each in tensors])
    return [part.view(each.dtype).view(each.shape) for part, each in zip(parts, tensors, strict=True)]


@dataclass(frozen=True)
class Request:
    """One line to decode: the encoder's ids (if any), the decoder's first ids, and the most tokens to add.

    `repeat` counts the equal lines before it, so that each draws samples of its own.
    """

    source: list[int]
    prefix: list[int]
    limit: int
    repeat: int = 0


class DecodeBatch:
    """`log_probabilities` is always [rows, vocabulary] for the next token. At first there is a row a line.

    With `keeps_normalizers`, adding `normalizers`, [rows, 1], to them gives the logits.
    """

    def __init__(
        self, model: NativeModel, requests: Sequence[Request], *, keeps_normalizers: bool = False
    ) -> None:
        self._keeps_normalizers = keeps_normalizers
        self.normalizers: Tensor | None = None
        self._model = model
        self._device = model.device
        device, window = self._device, model.decoder.config.sliding_window
        prefixes = Ragged.of([request.prefix for request in requests])
        lengths = prefixes.lengths
        first_pass = model.attention(lengths, lengths, causal=True, window=window)
        self._self_cache = SelfAttentionCache(first_pass, lengths, window, device)
        self._cross_cache, self._memory, memory = None, None, None
        if model.encoder:
            sources = Ragged.of([request.source for request in requests])
            self._cross_cache = CrossAttentionCache(
                model.attention(lengths, sources.lengths), sources.lengths, device
            )
            memory = EncoderOutput(model.encode(sources.values, sources.lengths), self._cross_cache)
            # After the first pass the cache has all source keys, so no state is left to project.
            self._memory = EncoderOutput(memory.states[:0], self._cross_cache)
        hidden = model.decoder(
            model.ids(prefixes.values), positions_within(lengths, device), self._self_cache, memory
        )
        self._positions = lengths.astype(np.int64)
        self.log_probabilities = self._predict(hidden[model.ids(np.cumsum(lengths) - 1)])

    def advance(
        self, tokens: Integers, parents: Integers | None = None, lines: Integers | None = None
    ) -> None:
        """Row i becomes row parents[i] followed by tokens[i]. `lines` are those that remain.

        tokens, parents: [rows], with equally many for each line, and each parent in its row's own line.
        None means that nothing moves. Nothing here waits for the device.
        """
        del self.log_probabilities  # The next ones can then take their memory.
        self._self_cache.advance(parents, lines)
        if parents is not None:
            self._positions = self._positions[parents]
        if self._cross_cache and lines is not None:
            self._cross_cache.keep(lines)
        ids, positions = (to_device(each, self._device) for each in (tokens, self._positions))
        # cuDNN would build a graph for each key length, and so for each token.
        with sdpa_kernel(WITHOUT_CUDNN) if ids.is_cuda else nullcontext():
            hidden = self._model.decoder(ids, positions, self._self_cache, self._memory)
        self._positions = self._positions + 1
        self.log_probabilities = self._predict(hidden)

    def _predict(self, hidden: Tensor) -> Tensor:
        logits = self._model.generator(hidden)
        if self._keeps_normalizers:
            self.normalizers = logits.float().logsumexp(1, keepdim=True)
        if logits.is_cpu and logits.dtype == torch.float32:
            # A second tensor of this size would be mapped afresh, page by page, at every step.
            return torch.log_softmax(logits, 1, out=logits)
        return logits.log_softmax(1, dtype=torch.promote_types(logits.dtype, torch.float32))


def compaction_order(places: Sequence[int]) -> list[int]:
    """Orders the places of the lines that remain so that few of them move: [0, 2, 3, 5] -> [0, 5, 2, 3]."""
    remaining = set(places)
    beyond = (place for place in places if place >= len(places))
    return [place if place in remaining else next(beyond) for place in range(len(places))]
