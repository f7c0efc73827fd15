"""Tensor parallelism: each rank holds some of the heads, the feed-forward units and the vocabulary.

DTensor shards, gathers and all-reduces. Between those collectives, modules compute on plain tensors: DDP
takes no DTensor parameters, and our kernels have no sharding rules.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Shard, distribute_tensor

from trainkit.adapters.layers import InputShard, LoraLayer, LoraLinear
from trainkit.adapters.shards import frozen_shard
from trainkit.comm import Meter
from trainkit.config.checks.parallelism import every_rank_gets_a_shard
from trainkit.errors import UserError
from trainkit.kernels.cross_entropy import Softmax, argmax_rows
from trainkit.kernels.device import at_least_fp32
from trainkit.kernels.dropout import Dropout, Mask, MaskStream
from trainkit.kernels.linear import linear
from trainkit.kernels.norm import GemmaRmsNorm
from trainkit.kernels.quantized import QuantizedWeight
from trainkit.specs.block import ModuleSpec
from trainkit.specs.model import ModelSpec
from trainkit.specs.modules import GENERATOR, module_specs

SOFTMAX_NUMBERS = 5
"""What ranks exchange for each token of the vocabulary-parallel loss."""


@dataclass(frozen=True)
class TensorPlan:
    """How each module is sharded, by its path, as the model's spec declares it."""

    modules: Mapping[str, ModuleSpec]

    @classmethod
    def of(cls, spec: ModelSpec) -> "TensorPlan":
        return cls(module_specs(spec, with_estimator=True))

    def shard_dim(self, name: str) -> int | None:
        """The dimension along which a parameter is sharded, or None if every rank holds all of it."""
        path, _, kind = name.rpartition(".")
        spec = self.modules.get(path)
        if spec is None or spec.tp not in ("colwise", "rowwise") or kind == "rows":
            return None
        if kind in ("weight", "bias"):
            return 0 if spec.tp == "colwise" else 1 if kind == "weight" else None
        # An adapter's A follows its layer's inputs, and its B and magnitude the outputs.
        return {"lora_A": 1}.get(kind) if _shards_inputs(spec) else {"lora_B": 0, "magnitude": 0}.get(kind)

    def has_partial_gradient(self, name: str) -> bool:
        """Whether a parameter that every rank holds acts on shards, as half of a sharded adapter does."""
        path, _, kind = name.rpartition(".")
        sharding = self.modules[path].tp
        return sharding == "partial_grad" or (sharding != "replicated" and kind not in ("weight", "bias"))

    def shard_shape(self, name: str, shape: Sequence[int], rank: int, ranks: int) -> list[int]:
        local = list(shape)
        if (dimension := self.shard_dim(name)) is not None:
            if not every_rank_gets_a_shard(length := local[dimension], ranks):
                hint = f"set vocab_size_multiple to {ranks}"
                raise UserError(f"{ranks} tensor-parallel ranks cannot divide {length} tokens; {hint}")
            local[dimension] = len(local_range(length, rank, ranks))
        return local


@dataclass(frozen=True)
class TensorParallel:
    """`mesh` has one dimension."""

    mesh: DeviceMesh
    meter: Meter
    plan: TensorPlan

    @property
    def rank(self) -> int:
        return self.mesh.get_local_rank()

    def apply(self, model: nn.Module) -> None:
        """Shards a model that is on the meta device. Tied weights stay tied, and every name stays."""
        for name, parameter in model.named_parameters():
            # Replicating it would give the right loss, and perhaps a wrong gradient.
            if name.rpartition(".")[0] not in self.plan.modules:
                raise UserError(f"tensor parallelism has no plan for {name}; set tensor_parallel_size to 1")
            shape = self.plan.shard_shape(name, parameter.shape, self.rank, self.mesh.size())
            parameter.data = parameter.new_empty(shape)
        readers: dict[str, list[nn.Module]] = defaultdict(list)
        for path, module in model.named_modules():
            spec = self.plan.modules.get(path)
            if spec and spec.tp in ("colwise", "rowwise") and isinstance(module, LoraLayer):
                self._shard_adapter(module, spec)
            if path == "encoder.final_norm":
                # One all-reduce serves the keys and values of all the decoder's blocks.
                module.register_forward_hook(lambda _, __, output: _AllReduceGradient.apply(output, self))
            elif spec is None or spec.tp == "replicated" or spec.reads_encoder or path == GENERATOR:
                continue  # The output layer's all-reduce is in `LMHead`.
            elif spec.kind == "embedding":
                module.forward = partial(self._vocab_parallel_embedding, module, module.forward)
            elif spec.tp == "rowwise":
                module.forward = partial(self._rowwise_linear, module)
            elif spec.kind == "norm" and spec.tp == "colwise":
                module.forward = partial(self._sharded_norm, module)
            elif spec.kind == "linear":
                readers[path.rpartition(".")[0]].append(module)
        for siblings in readers.values():
            hook = _SharedInput(self, siblings[-1])
            for module in siblings:
                module.register_forward_pre_hook(hook)

    def sync_replicated_gradients(self, gradients: Mapping[str, Tensor]) -> None:
        """Sums the partial ones, and gives all ranks the first rank's of the rest, so that none drifts."""
        replicated = {name: each for name, each in gradients.items() if self.plan.shard_dim(name) is None}
        if not replicated:
            return
        parts = [
            each.flatten()
            if self.rank == 0 or self.plan.has_partial_gradient(name)
            else each.new_zeros(each.numel())
            for name, each in replicated.items()
        ]
        sums = self.all_reduce(torch.cat(parts)).split([len(each) for each in parts])
        for gradient, total in zip(replicated.values(), sums, strict=True):
            gradient.copy_(total.view_as(gradient))

    def softmax(self, vocabulary_size: int, finer: int) -> Softmax:
        first = local_range(vocabulary_size, self.rank, self.mesh.size()).start
        return _VocabParallelSoftmax(finer, tensor=self, size=vocabulary_size, first=first)

    def dropout(self, dropout: Dropout) -> Dropout:
        return _ShardedDropout(**vars(dropout), rank=self.rank)

    def local_shard(self, name: str, full: Tensor) -> Tensor:
        if (dimension := self.plan.shard_dim(name)) is None:
            return full
        return distribute_tensor(full, self.mesh, [Shard(dimension)], src_data_rank=None).to_local()

    def frozen_shard(self, name: str, full: Tensor | QuantizedWeight) -> Tensor | QuantizedWeight:
        if (dimension := self.plan.shard_dim(name)) is None:
            return full
        return frozen_shard(full, dimension, local_range(full.shape[dimension], self.rank, self.mesh.size()))

    def full_tensor(self, name: str, shard: Tensor, like: Tensor) -> Tensor:
        if (dimension := self.plan.shard_dim(name)) is None:
            return shard
        return self._collect(shard, Shard(dimension), like, self.mesh.size() - 1)

    def all_reduce(self, local: Tensor) -> Tensor:
        return self._collect(local, Partial(), local.contiguous(), 2 - 2 / self.mesh.size())

    def all_gather(self, local: Tensor) -> Tensor:
        """[...] -> [ranks, ...]"""
        like = torch.empty(self.mesh.size(), *local.shape, device="meta")
        return self._collect(local[None], Shard(0), like, self.mesh.size() - 1)

    def _collect(self, local: Tensor, placement: Placement, like: Tensor, copies_sent: float) -> Tensor:
        self.meter.bytes_sent += local.nbytes * copies_sent
        with self.meter.waiting(), torch.no_grad():
            return DTensor.from_local(
                local.contiguous(), self.mesh, [placement], shape=like.shape, stride=like.stride()
            ).full_tensor()

    def _shard_adapter(self, layer: LoraLayer, spec: ModuleSpec) -> None:
        length = layer.in_features if _shards_inputs(spec) else layer.out_features
        part = local_range(length, self.rank, self.mesh.size())
        layer.input_shard = InputShard(part, self.all_reduce) if _shards_inputs(spec) else None
        layer.row_ids = [each - part.start for each in layer.row_ids]

    def _rowwise_linear(self, layer: nn.Linear | LoraLinear, input: Tensor) -> Tensor:
        local = layer.project(input) if isinstance(layer, LoraLinear) else linear(input, layer.weight)
        output = _AllReduce.apply(local, self)
        return output if layer.bias is None else output + layer.bias.to(output.dtype)

    def _sharded_norm(self, norm: nn.RMSNorm | nn.LayerNorm, input: Tensor) -> Tensor:
        """A norm over the channels of all ranks. input: [tokens, local channels]."""

        def mean(values: Tensor) -> Tensor:
            total = _AllReduce.apply(values.sum(1, keepdim=True), self)
            return _AllReduceGradient.apply(total, self) / norm.normalized_shape[0]

        wide = input.to(at_least_fp32(input.dtype))
        wide = wide - mean(wide) if isinstance(norm, nn.LayerNorm) else wide
        gain = norm.weight.to(wide.dtype) + isinstance(norm, GemmaRmsNorm)
        assert norm.eps
        normed = wide * (mean(wide * wide) + norm.eps).rsqrt() * gain
        return (normed + norm.bias if isinstance(norm, nn.LayerNorm) else normed).to(input.dtype)

    def _vocab_parallel_embedding(
        self, embedding: nn.Embedding, look_up: Callable[[Tensor], Tensor], ids: Tensor
    ) -> Tensor:
        first = local_range(embedding.num_embeddings, self.rank, self.mesh.size()).start
        rows, is_local = _local_ids(ids, first, len(embedding.weight))
        return _AllReduce.apply(look_up(rows) * is_local[:, None], self)


def _shards_inputs(spec: ModuleSpec) -> bool:
    """Of a sharded module. An embedding's inputs are its tokens."""
    return spec.tp == "rowwise" or spec.kind == "embedding"


def local_range(length: int, rank: int, ranks: int) -> range:
    full = -(-length // ranks)
    return range(length)[rank * full : (rank + 1) * full]


def _local_ids(ids: Tensor, first: int, count: int) -> tuple[Tensor, Tensor]:
    """Each id's index in this rank's shard, or any valid index if it is not there, and whether it is."""
    indices = (ids - first).clamp(0, count - 1)
    return indices, indices == ids - first


class _SharedInput:
    """A pre-hook that all-reduces the gradient of a column-parallel layer's input.

    It sits on the layers, not on the module before, since a residual or a router may read that tensor too.
    Siblings that read one tensor, as queries, keys and values do, share one all-reduce.
    """

    def __init__(self, tensor: TensorParallel, last: nn.Module) -> None:
        self._tensor = tensor
        self._last = last
        self._seen: tuple[Tensor, Tensor] | None = None

    def __call__(self, module: nn.Module, arguments: tuple[Tensor]) -> tuple[Tensor]:
        (input,), seen = arguments, self._seen
        if seen is None or seen[0] is not input:
            seen = input, _AllReduceGradient.apply(input, self._tensor)
        self._seen = None if module is self._last else seen  # Holding on would keep the graph alive.
        return (seen[1],)


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(_context: Any, local: Tensor, tensor: TensorParallel) -> Tensor:
        return tensor.all_reduce(local)

    @staticmethod
    def backward(_context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


class _AllReduceGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, replicated: Tensor, tensor: TensorParallel) -> Tensor:
        context.tensor = tensor
        return replicated.view_as(replicated)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return context.tensor.all_reduce(gradient), None


@dataclass(frozen=True)
class _ShardedDropout(Dropout):
    """Replicated activations get one mask on all ranks. Heads and feed-forward units get one per rank."""

    rank: int = 0

    @property
    def tensor_rank(self) -> int:
        return self.rank

    def mask(self, like: Tensor, site: str) -> Mask:
        return super().mask(like, f"{site} {self.rank}" if site == "hidden" else site)

    def attention_stream(self, size: int, device: torch.device, group: int = 0) -> MaskStream:
        stream = super().attention_stream(size, device, group)
        return replace(stream, path=(*stream.path, self.rank))


@dataclass(frozen=True, kw_only=True)
class _VocabParallelSoftmax(Softmax):
    """Logits are never gathered: ranks exchange `SOFTMAX_NUMBERS` numbers for each token."""

    is_sharded = True

    tensor: TensorParallel
    size: int
    first: int

    def enter(self, hidden: Tensor) -> Tensor:
        return _AllReduceGradient.apply(hidden, self.tensor)

    def vocabulary_size(self, columns: int) -> int:
        return self.size

    def row_scores(self, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        indices, is_local = _local_ids(labels, self.first, logits.shape[1])
        at_label = logits.gather(1, indices[:, None])[:, 0].where(is_local, 0.0)
        is_best = (is_local & (argmax_rows(logits) == indices)).to(logits.dtype)
        local = torch.stack([logits.logsumexp(1), at_label, logits.sum(1), logits.amax(1), is_best])
        totals, at_labels, sums, highest, are_best = self.tensor.all_gather(local).unbind(1)
        correct = are_best.gather(0, highest.argmax(0)[None]).sum()
        return totals.logsumexp(0), at_labels.sum(0), sums.sum(0), correct

    def score(
        self, logits: Tensor, labels: Tensor, dtype: torch.dtype, smoothing: float
    ) -> tuple[Tensor, Tensor]:
        logits = logits.to(dtype)
        total, at_label, sums, correct = self.row_scores(logits, labels)
        nll, on_all = (total - at_label).sum(), (self.size * total - sums).sum()
        smoothed = self.smoothed(nll, on_all, correct, smoothing, logits.shape[1])
        return logits.sub_(total[:, None]).exp_(), smoothed

    def local_columns(self, full: Tensor, columns: int) -> Tensor:
        return full[:, self.first : self.first + columns]

    def total_and_mean(self, logits: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        local = torch.stack(super().total_and_mean(logits, weights))
        totals, means = self.tensor.all_gather(local).unbind(1)
        return totals.logsumexp(0), means.sum(0)

    def subtract_at_labels(self, values: Tensor, labels: Tensor, amount: float) -> Tensor:
        indices, is_local = _local_ids(labels, self.first, values.shape[1])
        return values.scatter_add_(1, indices[:, None], is_local[:, None].to(values.dtype) * -amount)
