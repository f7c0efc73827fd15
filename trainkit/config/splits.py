"""The keys that split one micro-batch's work among ranks: by tensor, by layer and by token."""

from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import BeforeValidator

from trainkit.config.section import Count, Diagnostic, Positive, Section, option

Pattern = Annotated[
    Literal["ring_all_reduce", "all_to_all", "hierarchical", "tree_reduce", "point_to_point"],
    BeforeValidator(lambda value: "ring_all_reduce" if value == "ring" else value),
]
Strategy = Literal["equal_chunks", "attention_based", "complexity_based", "semantic_boundaries", "dynamic"]
MemoryLevel = Literal["none", "low", "medium", "high", "extreme"]

INTERLEAVED_STAGES = 2


class SequenceParallelConfig(Section):
    """How a sequence is spread over ranks. Every choice gives exact attention."""

    communication_pattern: Pattern = option(
        "ring_all_reduce", "How queries meet the keys of other ranks. `ring` is short for the default."
    )
    splitting_strategy: Strategy = option("equal_chunks", "Which tokens each rank holds.")
    max_sequence_length_per_device: Positive = option(
        2048, "The most tokens of a micro-batch that a rank may hold. A longer share is refused."
    )
    overlap_size: Count = option(128, "The halo of `point_to_point`: tokens borrowed beside a rank's own.")
    group_size: Positive | None = option(
        None, "The ranks in each all-to-all group of `hierarchical`. Unset: the most that fit a node."
    )
    attention_communication_opt: bool = option(
        True, "Go on computing while keys travel, and skip tiles that are wholly masked."
    )
    sync_gradients: bool = option(True, "Sum gradients after each micro-batch, not just once a step.")
    memory_optimization: MemoryLevel = option(
        "medium",
        "`low` makes loss chunks smaller; `medium` also recomputes the feed-forward, and `high` whole"
        " blocks; `extreme` also keeps saved activations in host memory.",
    )
    use_checkpointing: bool = option(True, "Allow the recomputation of `memory_optimization`.")

    @property
    def recomputes(self) -> Literal["feed_forward", "block"] | None:
        if not self.use_checkpointing or self.memory_optimization in ("none", "low"):
            return None
        return "feed_forward" if self.memory_optimization == "medium" else "block"

    def ulysses_size(self, ranks: int, node_ranks: int, heads: list[tuple[int, int]]) -> int:
        """The ranks that swap tokens for heads. `heads` are each stack's query and key heads on a rank."""
        if self.communication_pattern != "hierarchical":
            return ranks if self.communication_pattern == "all_to_all" else 1
        sizes = range(2, min(ranks - 1, node_ranks) + 1)
        fitting = (
            size
            for size in sizes
            if ranks % size == 0 and all(can_shard_heads(size, *each) for each in heads)
        )
        return self.group_size or max(fitting, default=1)

    def warnings(self) -> Iterator[Diagnostic]:
        if self.communication_pattern != "point_to_point":
            yield from self.idle("without point_to_point: the others need no halo", "overlap_size")
        if self.communication_pattern != "hierarchical":
            yield from self.idle("without communication_pattern: hierarchical", "group_size")
        if self.memory_optimization in ("none", "low"):
            yield from self.idle("below memory_optimization: medium", "use_checkpointing")


def can_shard_heads(ranks: int, heads: int, key_heads: int) -> bool:
    """Whether that many ranks can divide the heads. Several may share a key head."""
    return heads % ranks == 0 and (key_heads % ranks == 0 or ranks % key_heads == 0)


class ParallelismConfig(Section):
    """How one micro-batch's work is split. The ranks that are left over take other micro-batches."""

    tensor_parallel_size: Positive = option(1, "Ranks that divide the heads, feed-forward and vocabulary.")
    pipeline_parallel_size: Positive = option(1, "Ranks that divide the layers.")
    pipeline_schedule: Literal["1f1b", "gpipe", "interleaved"] = option(
        "1f1b", "The order of a pipeline's passes. `interleaved` gives each rank two stages."
    )
    sequence_parallel_size: Positive = option(1, "Ranks that divide a micro-batch's tokens.")
    sequence_parallel: SequenceParallelConfig = option(
        SequenceParallelConfig.model_construct(), "How they do so."
    )

    def stages(self, pipeline_ranks: int) -> int:
        is_interleaved = self.pipeline_schedule == "interleaved" and pipeline_ranks > 1
        return pipeline_ranks * (INTERLEAVED_STAGES if is_interleaved else 1)

    def scheduled(self, micro_batches: int) -> int:
        """The micro-batches that the pipeline's schedule runs to compute that many. The rest are fillers."""
        ranks = self.pipeline_parallel_size
        if self.pipeline_schedule == "interleaved":
            return -(-micro_batches // ranks) * ranks
        return max(micro_batches, ranks) if self.pipeline_schedule == "1f1b" else micro_batches

    def warnings(self) -> Iterator[Diagnostic]:
        yield from super().warnings()
        if self.pipeline_parallel_size == 1:
            yield from self.idle("without pipeline_parallel_size", "pipeline_schedule")
        if self.sequence_parallel_size == 1:
            keys = SequenceParallelConfig.model_fields
            if any(self.sequence_parallel.idle("", *keys)):
                yield Diagnostic("sequence_parallel", "has no effect without sequence_parallel_size")
