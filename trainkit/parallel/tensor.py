"""Tensor parallelism: each rank holds some heads, some of the feed-forward, and some of the vocabulary.

DTensor cuts the weights, joins them, and sums the activations. Between those exchanges, modules compute on
plain tensors: DDP takes no DTensor parameters, and our kernels have no sharding rules.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Shard, distribute_tensor
from torch.nn import functional

from trainkit.comm import Meter
from trainkit.config.checks.parallelism import every_rank_gets_a_shard
from trainkit.errors import UserError
from trainkit.kernels.dropout import Dropout, Mask, MaskStream
from trainkit.kernels.linear import linear
from trainkit.models.transformer import NativeModel
from trainkit.objectives.cross_entropy import Softmax, argmax_rows

_BY_OUTPUTS = (
    "embeddings",
    "generator",
    "linear_query",
    "linear_keys",
    "linear_values",
    "gate_up_proj",
    "up_proj",
)
_BY_INPUTS = ("final_linear", "down_proj")
# What these return goes into layers that are cut by outputs, and nowhere else.
_ENTRANCES = ("self_attn_norm", "context_attn_norm", "mlp_norm", "final_norm")
_ON_OWN_HEADS = ("query_norm", "key_norm")

SOFTMAX_NUMBERS = 5


def shard_dim(name: str) -> int | None:
    """The dimension along which a parameter is cut, or None if every rank holds it whole."""
    owner, kind = name.split(".")[-2:]
    return 0 if owner in _BY_OUTPUTS else 1 if owner in _BY_INPUTS and kind == "weight" else None


def has_partial_gradient(name: str) -> bool:
    """Whole on every rank, but applied to that rank's heads alone."""
    return name.split(".")[-2] in _ON_OWN_HEADS


def shard_shape(name: str, shape: Sequence[int], rank: int, ranks: int) -> list[int]:
    own = list(shape)
    if (dimension := shard_dim(name)) is not None:
        if not every_rank_gets_a_shard(length := own[dimension], ranks):
            hint = f"set vocab_size_multiple to {ranks}"
            raise UserError(f"{ranks} tensor-parallel ranks cannot divide {length} tokens; {hint}")
        own[dimension] = len(_own_range(length, rank, ranks))
    return own


def _own_range(length: int, rank: int, ranks: int) -> range:
    full = -(-length // ranks)
    return range(length)[rank * full : (rank + 1) * full]


@dataclass(frozen=True)
class TensorParallel:
    """`mesh` has one dimension."""

    mesh: DeviceMesh
    meter: Meter

    @property
    def rank(self) -> int:
        return self.mesh.get_local_rank()

    def apply(self, model: NativeModel) -> None:
        """Cuts a model that is on the meta device. Tied weights stay tied, and every name stays."""
        for path, module in model.named_modules():
            kind = path.rpartition(".")[2]
            if kind in _ENTRANCES:
                module.register_forward_hook(lambda _, __, output: _SumOfGradients.apply(output, self))
            elif kind in _BY_INPUTS:
                module.forward = partial(self._from_own_inputs, module)
            elif kind == "embeddings":
                module.forward = partial(self._from_own_rows, module)
        for name, parameter in model.named_parameters():
            parameter.data = parameter.new_empty(
                shard_shape(name, parameter.shape, self.rank, self.mesh.size())
            )

    def softmax(self, vocabulary_size: int, finer: int) -> Softmax:
        first = _own_range(vocabulary_size, self.rank, self.mesh.size()).start
        return _SplitSoftmax(finer, split=self, size=vocabulary_size, first=first)

    def dropout(self, dropout: Dropout) -> Dropout:
        return _SplitDropout(**vars(dropout), rank=self.rank)

    def local_shard(self, name: str, whole: Tensor) -> Tensor:
        if (dimension := shard_dim(name)) is None:
            return whole
        return distribute_tensor(whole, self.mesh, [Shard(dimension)], src_data_rank=None).to_local()

    def whole(self, name: str, part: Tensor, like: Tensor) -> Tensor:
        dimension = shard_dim(name)
        return part if dimension is None else self._joined(part, Shard(dimension), like, self.mesh.size() - 1)

    def summed(self, part: Tensor) -> Tensor:
        return self._joined(part, Partial(), part.contiguous(), 2 - 2 / self.mesh.size())

    def stacked(self, own: Tensor) -> Tensor:
        """[...] -> [ranks, ...]"""
        like = torch.empty(self.mesh.size(), *own.shape, device="meta")
        return self._joined(own[None], Shard(0), like, self.mesh.size() - 1)

    def _joined(self, part: Tensor, placement: Placement, like: Tensor, copies_sent: float) -> Tensor:
        self.meter.bytes_sent += part.nbytes * copies_sent
        with self.meter.waiting(), torch.no_grad():
            return DTensor.from_local(
                part.contiguous(), self.mesh, [placement], shape=like.shape, stride=like.stride()
            ).full_tensor()

    def _from_own_inputs(self, layer: nn.Linear, input: Tensor) -> Tensor:
        output = _Sum.apply(linear(input, layer.weight), self)
        return output if layer.bias is None else output + layer.bias.to(output.dtype)

    def _from_own_rows(self, table: nn.Embedding, ids: Tensor) -> Tensor:
        first = _own_range(table.num_embeddings, self.rank, self.mesh.size()).start
        rows, is_own = _own_ids(ids, first, len(table.weight))
        return _Sum.apply(functional.embedding(rows, table.weight) * is_own[:, None], self)


def _own_ids(ids: Tensor, first: int, count: int) -> tuple[Tensor, Tensor]:
    """Each id's place among this rank's, or some place if it is not among them, and whether it is."""
    places = (ids - first).clamp(0, count - 1)
    return places, places == ids - first


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(_context: Any, part: Tensor, split: TensorParallel) -> Tensor:
        return split.summed(part)

    @staticmethod
    def backward(_context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


class _SumOfGradients(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, whole: Tensor, split: TensorParallel) -> Tensor:
        context.split = split
        return whole.view_as(whole)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return context.split.summed(gradient), None


@dataclass(frozen=True)
class _SplitDropout(Dropout):
    """What all ranks hold gets one mask on all. Heads and feed-forward units get masks of their own."""

    rank: int = 0

    def mask(self, like: Tensor, site: str) -> Mask:
        return super().mask(like, f"{site} {self.rank}" if site == "hidden" else site)

    def _attention_stream(self, path: tuple[int | str, ...], size: int, device: torch.device) -> MaskStream:
        return super()._attention_stream((*path, self.rank), size, device)


@dataclass(frozen=True, kw_only=True)
class _SplitSoftmax(Softmax):
    """The logits stay where they are: ranks exchange `SOFTMAX_NUMBERS` numbers for each token."""

    split: TensorParallel
    size: int
    first: int

    def vocabulary_size(self, columns: int) -> int:
        return self.size

    def score(
        self, logits: Tensor, labels: Tensor, dtype: torch.dtype, smoothing: float
    ) -> tuple[Tensor, Tensor]:
        logits = logits.to(dtype)
        places, is_own = _own_ids(labels, self.first, logits.shape[1])
        at_label = logits.gather(1, places[:, None])[:, 0].where(is_own, 0.0)
        is_best = (is_own & (argmax_rows(logits) == places)).to(dtype)
        own = torch.stack([logits.logsumexp(1), at_label, logits.sum(1), logits.amax(1), is_best])
        totals, at_labels, sums, highest, are_best = self.split.stacked(own).unbind(1)
        total = totals.logsumexp(0)
        nll, on_all = (total - at_labels.sum(0)).sum(), (self.size * total - sums.sum(0)).sum()
        correct = are_best.gather(0, highest.argmax(0)[None]).sum()
        sums = self.smoothed(nll, on_all, correct, smoothing, logits.shape[1])
        return logits.sub_(total[:, None]).exp_(), sums

    def own_columns(self, whole: Tensor, columns: int) -> Tensor:
        return whole[:, self.first : self.first + columns]

    def total_and_mean(self, logits: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        totals, means = self.split.stacked(torch.stack(super().total_and_mean(logits, weights))).unbind(1)
        return totals.logsumexp(0), means.sum(0)

    def lowered(self, values: Tensor, labels: Tensor, amount: float) -> Tensor:
        places, is_own = _own_ids(labels, self.first, values.shape[1])
        return values.scatter_add_(1, places[:, None], is_own[:, None].to(values.dtype) * -amount)
