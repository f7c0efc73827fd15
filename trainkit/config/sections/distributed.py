"""The keys for distributed training: the rendezvous, ZeRO, and tensor, pipeline and sequence parallelism."""

import math
import re
from collections.abc import Iterator
from dataclasses import astuple, dataclass
from itertools import product
from typing import Annotated, Literal, get_args

from pydantic import BeforeValidator, Field

from trainkit.options import Count, Diagnostic, Positive, Section, Text, option

# The grid on which a job's ranks stand. This is arithmetic on rank numbers.


Axis = Literal["pipeline", "data", "sequence", "tensor"]
AXES: tuple[Axis, ...] = get_args(Axis)


@dataclass(frozen=True)
class ParallelDims:
    """The size of each axis. The last talks most, so its ranks are neighbours, and share a node."""

    pipeline: int = 1
    data: int = 1
    sequence: int = 1
    tensor: int = 1

    @property
    def ranks(self) -> int:
        return math.prod(astuple(self))

    @property
    def is_split(self) -> bool:
        """Whether a micro-batch takes more than one rank."""
        return self.ranks > self.data

    @property
    def holders(self) -> int:
        """The ranks that compute with the same weights. ZeRO shards among these."""
        return self.data * self.sequence

    def places(self) -> list[dict[Axis, int]]:
        """Each rank's index on each axis."""
        return [dict(zip(AXES, each, strict=True)) for each in product(*map(range, astuple(self)))]

    def groups(self, *axes: Axis) -> list[list[int]]:
        """The sets of ranks that differ only on `axes`."""
        found: dict[tuple[int, ...], list[int]] = {}
        for rank, place in enumerate(self.places()):
            found.setdefault(tuple(place[axis] for axis in AXES if axis not in axes), []).append(rank)
        return list(found.values())

    def __str__(self) -> str:
        return " x ".join(f"{axis} {getattr(self, axis)}" for axis in AXES if getattr(self, axis) > 1)


# The keys that split one micro-batch's work among ranks: by tensor, by layer and by token.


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


RENDEZVOUS_PORT = 29400

DeviceName = Literal["auto", "cpu", "cuda", "xpu", "mps"]
Port = Annotated[int, Field(gt=0, lt=2**16)]
_ENDPOINT = re.compile(r"(?:\[([0-9a-fA-F:]+)\]|([\w.-]+))(?::(\d{1,5}))?")


class ElasticConfig(Section):
    """A job that re-forms when a node dies or joins. `world_size` is its size on `max_nodes` nodes."""

    min_nodes: Positive = option(1, "The fewest nodes on which training goes on.")
    max_nodes: Positive = option(1, "The most nodes. Any more wait as spares.")
    max_restarts: Count = option(3, "Failures that each node outlives. Nodes that join do not count.")
    endpoint: Text | None = option(
        None,
        f"HOST:PORT of `trainkit rendezvous`, or of the first node. The usual port is {RENDEZVOUS_PORT}.",
    )
    heartbeat_timeout: Positive = option(10, "Seconds after which a silent node or rank is given up.", ge=3)

    @property
    def address(self) -> tuple[str, int] | None:
        match = _ENDPOINT.fullmatch(self.endpoint or "")
        return (match[1] or match[2], int(match[3] or RENDEZVOUS_PORT)) if match else None

    def conflicts(self) -> Iterator[Diagnostic]:
        if self.min_nodes > self.max_nodes:
            yield Diagnostic("min_nodes", f"is more than max_nodes ({self.max_nodes})", ("max_nodes",))
        if self.endpoint and not (self.address and 0 < self.address[1] < 2**16):
            yield Diagnostic("endpoint", f"must be HOST:PORT, as in node-1:{RENDEZVOUS_PORT}")
        if self.max_nodes > 1 and not self.endpoint:
            yield Diagnostic("max_nodes", "needs an endpoint, at which the nodes meet", ("endpoint",))


class RendezvousConfig(Section):
    """Where ranks compute, and how they find each other."""

    device: DeviceName = option("auto", "The kind of device. `auto` takes an accelerator if there is one.")
    gpu_backend: Literal["nccl", "gloo", "xccl"] = option(
        "nccl", "How ranks on accelerators talk. Unset, it follows the device. CPUs always use gloo."
    )
    master_ip: Text = option("localhost", "The address of rank 0's node.")
    master_port: Port = option(
        10000, "The port at which ranks meet. Unset, a job on one node finds a free one."
    )
    timeout: Positive = option(
        60, "Seconds after which a rank that has not joined, or whose process is frozen, ends the job."
    )


class ShardingConfig(Section):
    """How data-parallel ranks divide the model's state, and exchange its gradients."""

    zero_stage: Count = option(
        0, "What is sharded: 0 nothing, 1 optimizer state, 2 gradients too, 3 parameters too.", le=3
    )
    shard_size: Positive | None = option(
        None, "Shard within groups of up to this many ranks, and replicate across groups. Unset: all ranks."
    )
    gradient_bucket_size_mb: float = option(25.0, "MiB of gradients that replicas exchange at once.", gt=0)
    overlap_comm_compute: bool = option(True, "Go on computing while gradients and weights travel.")
    gradient_compression: Literal["none", "bf16", "fp16", "powersgd"] = option(
        "none", "How gradients are shrunk for the exchange. Any but `none` changes the result."
    )

    def shards(self, ranks: int) -> int:
        """Into how many parts the state is divided, on that many ranks."""
        return min(self.shard_size or ranks, ranks) if self.zero_stage else 1

    def conflicts(self) -> Iterator[Diagnostic]:
        yield from super().conflicts()
        if self.gradient_compression == "powersgd" and self.zero_stage:
            yield Diagnostic("gradient_compression", "`powersgd` needs zero_stage: 0", ("zero_stage",))

    def warnings(self) -> Iterator[Diagnostic]:
        yield from super().warnings()
        if not self.zero_stage:
            yield from self.idle("with zero_stage: 0", "shard_size")
        elif not self.shard_size:
            yield from self.idle(
                "without replicas: sharded gradients go block by block", "gradient_bucket_size_mb"
            )


class MultiNodeConfig(RendezvousConfig, ShardingConfig):
    """The settings of a `MultiNodeTrainer`. Each means what it does under a recipe's `training:`."""
