"""Computes once the tokens with which neighbouring sequences begin alike, such as a pair's prompt.

A causal model gives them the same states. So the layers see only the distinct tokens, and attention alone
gets a copy for each sequence.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from trainkit.kernels.attention import Attend
from trainkit.kernels.device import to_device
from trainkit.kernels.dropout import Dropout
from trainkit.models.base import ModelInputs, StackInputs
from trainkit.records import Batch, Booleans, Integers

_LEAST_SHARE = 0.05


@dataclass(frozen=True)
class _Distinct:
    """places: [distinct tokens], among all. copies: [all tokens], among the distinct ones."""

    places: Integers
    kept: Tensor
    copies: Tensor

    @classmethod
    def of(cls, lengths: Integers, shared: Integers, device: torch.device) -> "_Distinct":
        """shared: [sequences], how many tokens each has in common with the one before."""
        owners, starts = np.arange(lengths.sum()), np.cumsum(lengths) - lengths
        for number in np.flatnonzero(shared):
            before, start, size = starts[number - 1], starts[number], shared[number]
            owners[start : start + size] = owners[before : before + size]
        places, copies = np.unique(owners, return_inverse=True)
        return cls(places, to_device(places, device), to_device(copies, device))

    def inputs(self, full: StackInputs) -> StackInputs:
        attend = _AttendToCopies(full.attend, self, self)
        return StackInputs(full.ids[self.kept], full.positions[self.kept], full.lengths[self.places], attend)


@dataclass(frozen=True)
class _AttendToCopies:
    attend: Attend
    queries: _Distinct
    keys: _Distinct

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, dropout: Dropout) -> Tensor:
        key, value = (each.index_select(0, self.keys.copies) for each in (key, value))
        attended = self.attend(layer, query.index_select(0, self.queries.copies), key, value, dropout)
        return attended.index_select(0, self.queries.kept)


def _common_lengths(ids: Integers, lengths: Integers) -> Integers:
    """[sequences]: the tokens with which each begins as the one before it does."""
    sequences, common = np.split(ids, np.cumsum(lengths)[:-1]), np.zeros(len(lengths), np.int64)
    for number in range(1, len(lengths)):
        size = lengths[number - 1 : number + 1].min()
        common[number] = np.append(sequences[number - 1][:size] != sequences[number][:size], True).argmax()
    return common


def begin_alike(batch: Batch) -> bool:
    """Whether a decoder without an encoder would save enough tokens to repay attention's copies."""
    if batch.source is not None:
        return False
    return bool(_common_lengths(batch.inputs, batch.target_lengths).sum() > _LEAST_SHARE * len(batch.inputs))


def distinct_tokens(inputs: StackInputs, ids: Integers, lengths: Integers) -> tuple[StackInputs, Tensor]:
    """For a decoder without an encoder: its inputs, and where each of `ids` is among them, as [tokens]."""
    distinct = _Distinct.of(lengths, _common_lengths(ids, lengths), inputs.ids.device)
    return distinct.inputs(inputs), distinct.copies


def with_shared_prefixes(inputs: ModelInputs) -> ModelInputs:
    batch, device = inputs.batch, inputs.target.ids.device
    shared = _common_lengths(batch.inputs, batch.target_lengths)
    if inputs.source is None:
        target = _Distinct.of(batch.target_lengths, shared, device)
    else:
        assert batch.source is not None and batch.source_lengths is not None and inputs.attend_to_source
        # An encoder's states depend on all of the source, and so do the decoder's.
        sizes = batch.source_lengths
        repeats: Booleans = (_common_lengths(batch.source, sizes) == sizes) & (np.roll(sizes, 1) == sizes)
        source = _Distinct.of(sizes, sizes * repeats, device)
        target = _Distinct.of(batch.target_lengths, shared * repeats, device)
        crossing = _AttendToCopies(inputs.attend_to_source, target, source)
        inputs = replace(inputs, source=source.inputs(inputs.source), attend_to_source=crossing)
    return replace(inputs, target=target.inputs(inputs.target), copies=target.copies)
