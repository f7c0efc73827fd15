"""Checks that a model can be parallelized as a recipe asks, and suggests layouts that would work."""

import math
from collections.abc import Iterator
from dataclasses import astuple, dataclass, replace
from itertools import product

from trainkit.config.sections.distributed import ParallelDims, can_shard_heads
from trainkit.config.sections.training import TrainingConfig
from trainkit.errors import UserError
from trainkit.options import Diagnostic
from trainkit.specs.block import MoESpec
from trainkit.specs.model import ModelSpec

_MAX_SUGGESTIONS = 4
_MODEL_AXES = ("tensor", "pipeline", "sequence")
_PATTERN = "sequence_parallel.communication_pattern"

Problem = tuple[str, str]
"""A key under `training:`, and what is wrong with it."""


@dataclass(frozen=True)
class ParallelismCheck:
    """The checks on a layout. `most_tokens` is a full micro-batch's size, or 0 if it depends on the data."""

    training: TrainingConfig
    architecture: ModelSpec
    most_tokens: int = 0

    def conflicts(self) -> Iterator[Diagnostic]:
        """Without `world_size`, a launcher may still provide the ranks, so their number is checked later."""
        training = self.training
        return self._diagnostics(training.world_size if training.given("world_size") else None)

    def check(self, ranks: int) -> None:
        if found := list(self._diagnostics(ranks)):
            raise UserError("\n".join(map(str, found)))

    def _diagnostics(self, ranks: int | None) -> Iterator[Diagnostic]:
        dims = self.training.parallel_dims(ranks or 1)
        yield from self._shard_diagnostics(dims)
        problems = [*self._rank_problems(dims, ranks or dims.ranks), *self._problems(dims)]
        for key, message in () if problems else self._expert_problems(dims, ranks):
            yield Diagnostic(f"training.{key}", message, ("model", "training.world_size"))
        for number, (key, message) in enumerate(problems, start=1):
            ending = f". {self._advice(dims, ranks or dims.ranks)}" if number == len(problems) else ""
            yield Diagnostic(f"training.{key}", message + ending, ("model", "training.world_size"))

    def _shard_diagnostics(self, dims: ParallelDims) -> Iterator[Diagnostic]:
        # Such an optimizer rules out tensor parallelism too, whose ranks would then be ZeRO shards.
        shards = self.training.shards(dims.holders * dims.tensor)
        if shards > 1 and (reason := self.training.needs_full_tensors):
            hint = "zero_stage=0 would work, and so would optim=adamw"
            message = f"shards each tensor across the ranks, but {reason}; {hint}"
            yield Diagnostic("training.zero_stage", message, ("training.optim", "training.world_size"))

    def _expert_problems(self, dims: ParallelDims, ranks: int | None) -> Iterator[Problem]:
        training, key = self.training, "expert_parallel_size"
        if (size := training.expert_parallel_size) == 1:
            return
        stacks = self.architecture.stacks
        ffns = (block.ffn for stack in stacks for block in self.architecture.blocks(stack))
        experts = math.gcd(*(each.experts for each in ffns if isinstance(each, MoESpec)))
        if not experts:
            yield key, "needs a mixture of experts, and this model has none; set it to 1"
            return
        most = math.gcd(experts, dims.holders if ranks else 0)
        hint = f"{key}={max(each for each in range(1, size + 1) if most % each == 0)} would work"
        # The fewest ranks that hold a full model and complete groups of each kind.
        needed = dims.pipeline * dims.tensor * math.lcm(dims.sequence, size)
        may_shrink = training.elastic and training.elastic.min_nodes < training.elastic.max_nodes
        if experts % size:
            yield key, f"{size} ranks cannot divide {experts} experts; {hint}"
        elif ranks and dims.holders % size:
            holders = f"the {dims.holders} rank(s) that hold the same weights"
            yield (
                key,
                f"must divide {holders}; {hint}, and so would world_size={-(-ranks // needed) * needed}",
            )
        elif may_shrink and ranks and training.node_size % needed:
            reason = f"{key}={size} takes {needed} ranks, and a node has {training.node_size}"
            yield "elastic", f"cannot continue after losing a node: {reason}; make min_nodes equal max_nodes"
        if training.gradient_compression == "powersgd":
            yield "gradient_compression", f"`powersgd` cannot be combined with {key}; use bf16 or none"

    def _rank_problems(self, dims: ParallelDims, ranks: int) -> Iterator[Problem]:
        split, elastic = replace(dims, data=1), self.training.elastic
        if ranks % split.ranks:
            yield "world_size", f"must be a multiple of {split.ranks} for {split}, but is {ranks}"
        elif elastic and elastic.min_nodes < elastic.max_nodes and self.training.node_size % split.ranks:
            reason = f"{split} takes {split.ranks} ranks, and a node has {self.training.node_size}"
            yield "elastic", f"cannot continue after losing a node: {reason}; make min_nodes equal max_nodes"

    def _problems(self, dims: ParallelDims) -> Iterator[Problem]:
        if dims.tensor > 1 and (reason := self.training.needs_full_tensors):
            yield self._tensor_key, f"shards each matrix across the ranks, but {reason}"
        yield from dict.fromkeys(self._tensor_problems(dims.tensor))
        layers = sum(stack.layers for stack in self.architecture.stacks.values())
        if (stages := self.training.stages(dims.pipeline)) > layers:
            twice = " (`interleaved` gives each rank two, and `1f1b` one)" if stages > dims.pipeline else ""
            yield "pipeline_parallel_size", f"{stages} stages{twice} are more than the {layers} layer(s)"
        if dims.sequence > 1:
            yield from dict.fromkeys(self._sequence_problems(dims))

    @property
    def _tensor_key(self) -> str:
        return "parallel_mode" if self.training.parallel_mode == "tensor_parallel" else "tensor_parallel_size"

    def _tensor_problems(self, ranks: int) -> Iterator[Problem]:
        key = self._tensor_key
        for stack in self.architecture.stacks.values():
            if stack.heads % ranks:
                yield key, f"{ranks} ranks cannot divide {stack.heads} heads"
            elif stack.key_heads % ranks:
                yield key, f"{ranks} ranks cannot divide {stack.key_heads} KV head(s) (heads_kv)"
            if not every_rank_gets_a_shard(stack.transformer_ff, ranks):
                width = f"a transformer_ff of {stack.transformer_ff}"
                yield key, f"{width} leaves the last of {ranks} ranks an empty shard"

    def _sequence_problems(self, dims: ParallelDims) -> Iterator[Problem]:
        config, ranks = self.training.sequence_parallel, dims.sequence
        limit, pattern = config.max_sequence_length_per_device, config.communication_pattern
        if self.most_tokens > ranks * limit:
            share = f"a rank would hold {-(-self.most_tokens // ranks):,} of a micro-batch's tokens"
            hint = f"raise it, or set sequence_parallel_size to {-(-self.most_tokens // limit)} or more"
            yield "sequence_parallel.max_sequence_length_per_device", f"is {limit:,}, but {share}; {hint}"
        size = config.ulysses_size(ranks, 1, [])
        if ranks % size:
            yield "sequence_parallel.group_size", f"must divide sequence_parallel_size ({ranks})"
        for stack in self.architecture.stacks.values():
            heads, key_heads = (max(1, each // dims.tensor) for each in (stack.heads, stack.key_heads))
            if not can_shard_heads(size, heads, key_heads):
                reason = f"{size} ranks cannot divide {heads} heads with {key_heads} KV head(s)"
                yield (
                    _PATTERN,
                    f"`{pattern}` shards the heads, but {reason}; `ring` works with any number of heads",
                )
            elif size == ranks and stack.key_heads == 1:
                yield _PATTERN, f"`{pattern}` would give each rank all keys of the one KV head; use `ring`"
            if pattern == "point_to_point" and not 0 < min(stack.windows) <= config.overlap_size:
                need = f"a model.sliding_window of 1 to overlap_size ({config.overlap_size}) in all layers"
                yield _PATTERN, f"`{pattern}` needs {need}, not {min(stack.windows)}; `ring` takes any"

    def _advice(self, asked: ParallelDims, ranks: int) -> str:
        if ranks == 1 and not any(self._problems(asked)):
            return f"training.world_size={asked.ranks} would work"

        def distance(dims: ParallelDims) -> list[float]:
            apart = [abs(math.log(getattr(dims, axis) / getattr(asked, axis))) for axis in _MODEL_AXES]
            return [abs(math.log(dims.data / asked.data)) + sum(apart), *astuple(dims)]

        divisors = [each for each in range(1, ranks + 1) if ranks % each == 0]
        layouts = (
            ParallelDims(pipeline, ranks // (tensor * pipeline * sequence), sequence, tensor)
            for tensor, pipeline, sequence in product(divisors, repeat=3)
            if ranks % (tensor * pipeline * sequence) == 0
        )
        working = [
            dims for dims in layouts if not any([*self._rank_problems(dims, ranks), *self._problems(dims)])
        ]
        nearest = "; ".join(
            self._changes(asked, dims) for dims in sorted(working, key=distance)[:_MAX_SUGGESTIONS]
        )
        return f"On {ranks} rank(s), these would work: {nearest}"

    def _changes(self, asked: ParallelDims, dims: ParallelDims) -> str:
        """The overrides that turn `asked` into `dims`."""
        takes_all = self.training.parallel_mode == "tensor_parallel"
        sizes = {
            axis: getattr(dims, axis) for axis in _MODEL_AXES if getattr(dims, axis) != getattr(asked, axis)
        }
        keys = [f"{axis}_parallel_size={size}" for axis, size in sizes.items()]
        return " with ".join(["parallel_mode=data_parallel"] * takes_all + keys)


def every_rank_gets_a_shard(length: int, ranks: int) -> bool:
    """Whether the last rank's shard is not empty, when all before it take a full one."""
    return (ranks - 1) * -(-length // ranks) < length
