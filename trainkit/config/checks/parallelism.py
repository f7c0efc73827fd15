"""Whether a model can be split as a recipe asks, and which layouts would do instead."""

import math
from collections.abc import Iterator
from dataclasses import astuple, dataclass, replace
from itertools import product

from trainkit.config.sections.distributed import ParallelDims, can_shard_heads
from trainkit.config.sections.training import TrainingConfig
from trainkit.errors import UserError
from trainkit.options import Diagnostic
from trainkit.specs.model import ModelSpec

_SUGGESTIONS = 4
_SIZED = ("tensor", "pipeline", "sequence")
_PATTERN = "sequence_parallel.communication_pattern"

Problem = tuple[str, str]
"""A key under `training:`, and what is wrong with it."""


@dataclass(frozen=True)
class ParallelismCheck:
    """`most_tokens` is the size of a full micro-batch, or 0 if only the data can tell."""

    training: TrainingConfig
    architecture: ModelSpec
    most_tokens: int = 0

    def conflicts(self) -> Iterator[Diagnostic]:
        """Without `world_size`, a launcher may yet bring the ranks, and `require` has the last word."""
        training = self.training
        return self._diagnostics(training.world_size if training.given("world_size") else None)

    def require(self, ranks: int) -> None:
        if found := list(self._diagnostics(ranks)):
            raise UserError("\n".join(f"{each.key}: {each.message}" for each in found))

    def _diagnostics(self, ranks: int | None) -> Iterator[Diagnostic]:
        grid = self.training.grid(ranks or 1)
        yield from self._shard_diagnostics(grid)
        problems = [*self._rank_problems(grid, ranks or grid.ranks), *self._problems(grid)]
        for number, (key, message) in enumerate(problems, start=1):
            ending = f". {self._advice(grid, ranks or grid.ranks)}" if number == len(problems) else ""
            yield Diagnostic(f"training.{key}", message + ending, ("model", "training.world_size"))

    def _shard_diagnostics(self, grid: ParallelDims) -> Iterator[Diagnostic]:
        # Such an optimizer rules a tensor split out too, whose ranks would then take shards.
        shards = self.training.shards(grid.holders * grid.tensor)
        if shards > 1 and (reason := self.training.needs_whole_tensors):
            hint = "zero_stage=0 would work, and so would optim=adamw"
            message = f"divides each tensor among the ranks, but {reason}; {hint}"
            yield Diagnostic("training.zero_stage", message, ("training.optim", "training.world_size"))

    def _rank_problems(self, grid: ParallelDims, ranks: int) -> Iterator[Problem]:
        split, elastic = replace(grid, data=1), self.training.elastic
        if ranks % split.ranks:
            yield "world_size", f"must be a multiple of {split.ranks} for {split}, but is {ranks}"
        elif elastic and elastic.min_nodes < elastic.max_nodes and self.training.node_size % split.ranks:
            reason = f"{split} takes {split.ranks} ranks, and a node has {self.training.node_size}"
            yield "elastic", f"cannot go on without a node: {reason}; make min_nodes equal max_nodes"

    def _problems(self, grid: ParallelDims) -> Iterator[Problem]:
        yield from self._adapter_problems(grid)
        if grid.tensor > 1 and (reason := self.training.needs_whole_tensors):
            yield self._tensor_key, f"divides each matrix among the ranks, but {reason}"
        yield from dict.fromkeys(self._tensor_problems(grid.tensor))
        layers = sum(stack.layers for stack in self.architecture.stacks.values())
        if (stages := self.training.stages(grid.pipeline)) > layers:
            twice = " (`interleaved` gives each rank two, and `1f1b` one)" if stages > grid.pipeline else ""
            yield "pipeline_parallel_size", f"{stages} stages{twice} are more than the {layers} layer(s)"
        if grid.sequence > 1:
            yield from dict.fromkeys(self._sequence_problems(grid))

    @property
    def _tensor_key(self) -> str:
        return "parallel_mode" if self.training.parallel_mode == "tensor_parallel" else "tensor_parallel_size"

    def _adapter_problems(self, grid: ParallelDims) -> Iterator[Problem]:
        for key, size in ((self._tensor_key, grid.tensor), ("pipeline_parallel_size", grid.pipeline)):
            if self.training.adapts and size > 1:
                yield (
                    key,
                    "cannot split a model with lora_layers or quant_layers; zero_stage 3 divides its base",
                )

    def _tensor_problems(self, ranks: int) -> Iterator[Problem]:
        key = self._tensor_key
        for stack in self.architecture.stacks.values():
            if stack.heads % ranks:
                yield key, f"{ranks} ranks cannot divide {stack.heads} heads"
            elif stack.key_heads % ranks:
                yield key, f"{ranks} ranks cannot divide {stack.key_heads} key head(s) (heads_kv)"
            if not every_rank_gets_a_shard(stack.transformer_ff, ranks):
                yield (
                    key,
                    f"a transformer_ff of {stack.transformer_ff} leaves the last of {ranks} ranks no unit",
                )

    def _sequence_problems(self, grid: ParallelDims) -> Iterator[Problem]:
        config, ranks = self.training.sequence_parallel, grid.sequence
        limit, pattern = config.max_sequence_length_per_device, config.communication_pattern
        if self.most_tokens > ranks * limit:
            share = f"a rank would hold {-(-self.most_tokens // ranks):,} of a micro-batch's tokens"
            hint = f"raise it, or set sequence_parallel_size to {-(-self.most_tokens // limit)} or more"
            yield "sequence_parallel.max_sequence_length_per_device", f"is {limit:,}, but {share}; {hint}"
        size = config.ulysses_size(ranks, 1, [])
        if ranks % size:
            yield "sequence_parallel.group_size", f"must divide sequence_parallel_size ({ranks})"
        for stack in self.architecture.stacks.values():
            heads, key_heads = (max(1, each // grid.tensor) for each in (stack.heads, stack.key_heads))
            if not can_shard_heads(size, heads, key_heads):
                reason = f"{size} ranks cannot divide {heads} heads with {key_heads} key head(s)"
                yield _PATTERN, f"`{pattern}` swaps tokens for heads, but {reason}; `ring` takes any heads"
            elif size == ranks and stack.key_heads == 1:
                yield _PATTERN, f"`{pattern}` would give each rank all keys of the one key head; use `ring`"
            if pattern == "point_to_point" and not 0 < stack.sliding_window <= config.overlap_size:
                need = f"a model.sliding_window of 1 to overlap_size ({config.overlap_size})"
                yield _PATTERN, f"`{pattern}` needs {need}, not {stack.sliding_window}; `ring` takes any"

    def _advice(self, asked: ParallelDims, ranks: int) -> str:
        if ranks == 1 and not any(self._problems(asked)):
            return f"training.world_size={asked.ranks} would work"

        def distance(grid: ParallelDims) -> list[float]:
            apart = [abs(math.log(getattr(grid, axis) / getattr(asked, axis))) for axis in _SIZED]
            return [abs(math.log(grid.data / asked.data)) + sum(apart), *astuple(grid)]

        divisors = [each for each in range(1, ranks + 1) if ranks % each == 0]
        grids = (
            ParallelDims(pipeline, ranks // (tensor * pipeline * sequence), sequence, tensor)
            for tensor, pipeline, sequence in product(divisors, repeat=3)
            if ranks % (tensor * pipeline * sequence) == 0
        )
        working = [
            grid for grid in grids if not any([*self._rank_problems(grid, ranks), *self._problems(grid)])
        ]
        nearest = "; ".join(
            self._changes(asked, grid) for grid in sorted(working, key=distance)[:_SUGGESTIONS]
        )
        return f"On {ranks} rank(s), these would work: {nearest}"

    def _changes(self, asked: ParallelDims, grid: ParallelDims) -> str:
        """Every key that has to change."""
        takes_all = self.training.parallel_mode == "tensor_parallel"
        sizes = {axis: getattr(grid, axis) for axis in _SIZED if getattr(grid, axis) != getattr(asked, axis)}
        keys = [f"{axis}_parallel_size={size}" for axis, size in sizes.items()]
        return " with ".join(["parallel_mode=data_parallel"] * takes_all + keys)


def every_rank_gets_a_shard(length: int, ranks: int) -> bool:
    """Whether the last rank gets anything. All before it take a full part."""
    return (ranks - 1) * -(-length // ranks) < length
