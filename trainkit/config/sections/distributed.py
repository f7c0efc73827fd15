"""The keys for distributed training: the rendezvous, ZeRO, and each kind of model parallelism."""

import math
import re
from collections.abc import Iterator
from dataclasses import astuple, dataclass
from itertools import product
from typing import Annotated, Literal, get_args

from pydantic import BeforeValidator, Field

from trainkit.options import Count, Diagnostic, Positive, Section, Text, option

Axis = Literal["pipeline", "data", "sequence", "tensor"]
Pattern = Annotated[
    Literal["ring_all_reduce", "all_to_all", "hierarchical", "tree_reduce", "point_to_point"],
    BeforeValidator(lambda value: "ring_all_reduce" if value == "ring" else value),
]
Strategy = Literal["equal_chunks", "attention_based", "complexity_based", "semantic_boundaries", "dynamic"]
MemoryLevel = Literal["none", "low", "medium", "high", "extreme"]
DeviceName = Literal["auto", "cpu", "cuda", "xpu", "mps", "webgpu"]
Port = Annotated[int, Field(gt=0, lt=2**16)]

AXES: tuple[Axis, ...] = get_args(Axis)
INTERLEAVED_STAGES = 2
RENDEZVOUS_PORT = 29400
_ENDPOINT = re.compile(r"(?:\[([0-9a-fA-F:]+)\]|([\w.-]+))(?::(\d{1,5}))?")


@dataclass(frozen=True)
class ParallelDims:
    """The size of each axis of the device mesh.

    The last axis communicates most, so its ranks are adjacent and share a node.
    """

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
        """The number of ranks that compute with the same weights. ZeRO shards across these."""
        return self.data * self.sequence

    def places(self) -> list[dict[Axis, int]]:
        """Each rank's coordinates in the mesh."""
        return [dict(zip(AXES, each, strict=True)) for each in product(*map(range, astuple(self)))]

    def groups(self, *axes: Axis) -> list[list[int]]:
        """The process groups along `axes`: the sets of ranks that differ only on those."""
        found: dict[tuple[int, ...], list[int]] = {}
        for rank, place in enumerate(self.places()):
            found.setdefault(tuple(place[axis] for axis in AXES if axis not in axes), []).append(rank)
        return list(found.values())

    def __str__(self) -> str:
        return " x ".join(f"{axis} {getattr(self, axis)}" for axis in AXES if getattr(self, axis) > 1)


class SequenceParallelConfig(Section):
    """Sequence (context) parallelism. Every choice gives exact attention."""

    communication_pattern: Pattern = option(
        "ring_all_reduce",
        "How attention crosses ranks: ring, Ulysses all-to-all and others. `ring` is short for the default.",
    )
    splitting_strategy: Strategy = option("equal_chunks", "Which tokens each rank holds.")
    max_sequence_length_per_device: Positive = option(
        2048, "The most tokens of a micro-batch that a rank may hold. A longer shard is an error."
    )
    overlap_size: Count = option(128, "The halo of `point_to_point`: tokens fetched on each side of a shard.")
    group_size: Positive | None = option(
        None, "The ranks in each all-to-all group of `hierarchical`. Unset: the most that fit a node."
    )
    attention_communication_opt: bool = option(
        True, "Overlap the exchange of keys with computation, and skip fully masked tiles."
    )
    sync_gradients: bool = option(True, "Reduce gradients after each micro-batch, not just once a step.")
    memory_optimization: MemoryLevel = option(
        "medium",
        "`low` shrinks the loss's chunks; `medium` adds activation checkpointing of the MLP, and `high` of"
        " full blocks; `extreme` also offloads saved activations to the CPU.",
    )
    use_checkpointing: bool = option(True, "Allow the activation checkpointing of `memory_optimization`.")

    @property
    def recomputes(self) -> Literal["feed_forward", "block"] | None:
        if not self.use_checkpointing or self.memory_optimization in ("none", "low"):
            return None
        return "feed_forward" if self.memory_optimization == "medium" else "block"

    def ulysses_size(self, ranks: int, node_ranks: int, heads: list[tuple[int, int]]) -> int:
        """The size of an all-to-all group. `heads` has each stack's local query and key-value heads."""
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
            yield from self.unused("without point_to_point: the others need no halo", "overlap_size")
        if self.communication_pattern != "hierarchical":
            yield from self.unused("without communication_pattern: hierarchical", "group_size")
        if self.memory_optimization in ("none", "low"):
            yield from self.unused("below memory_optimization: medium", "use_checkpointing")


def can_shard_heads(ranks: int, heads: int, key_heads: int) -> bool:
    """Whether that many ranks can shard the heads. Several may share a key-value head."""
    return heads % ranks == 0 and (key_heads % ranks == 0 or ranks % key_heads == 0)


class ParallelismConfig(Section):
    """Tensor, pipeline and sequence parallelism. The other ranks are data-parallel, and divide experts."""

    tensor_parallel_size: Positive = option(
        1, "Tensor parallelism: ranks that shard heads, MLP and vocabulary."
    )
    pipeline_parallel_size: Positive = option(1, "Pipeline parallelism: ranks that divide the layers.")
    pipeline_schedule: Literal["1f1b", "gpipe", "interleaved"] = option(
        "1f1b", "The pipeline schedule. `interleaved` gives each rank two stages."
    )
    sequence_parallel_size: Positive = option(1, "Sequence parallelism: ranks that shard the tokens.")
    sequence_parallel: SequenceParallelConfig = option(
        SequenceParallelConfig.model_construct(), "The options of sequence parallelism."
    )
    expert_parallel_size: Positive = option(
        1, "Expert parallelism: data-parallel ranks that divide each layer's experts."
    )

    def stages(self, pipeline_ranks: int) -> int:
        is_interleaved = self.pipeline_schedule == "interleaved" and pipeline_ranks > 1
        return pipeline_ranks * (INTERLEAVED_STAGES if is_interleaved else 1)

    def scheduled(self, micro_batches: int) -> int:
        """The number of micro-batches that the schedule runs to compute that many, fillers included."""
        ranks = self.pipeline_parallel_size
        if self.pipeline_schedule == "interleaved":
            return -(-micro_batches // ranks) * ranks
        return max(micro_batches, ranks) if self.pipeline_schedule == "1f1b" else micro_batches

    def warnings(self) -> Iterator[Diagnostic]:
        yield from super().warnings()
        if self.pipeline_parallel_size == 1:
            yield from self.unused("without pipeline_parallel_size", "pipeline_schedule")
        if self.sequence_parallel_size == 1:
            keys = SequenceParallelConfig.model_fields
            if any(self.sequence_parallel.unused("", *keys)):
                yield Diagnostic("sequence_parallel", "has no effect without sequence_parallel_size")


class ElasticConfig(Section):
    """A job that restarts when a node dies or joins. `world_size` is its size on `max_nodes` nodes."""

    min_nodes: Positive = option(1, "The minimum number of nodes to train on.")
    max_nodes: Positive = option(1, "The maximum number of nodes. Any more wait as spares.")
    max_restarts: Count = option(3, "Restarts after failures, per node. A node's joining is not counted.")
    endpoint: Text | None = option(
        None,
        f"HOST:PORT of `trainkit rendezvous`, or of the first node. The usual port is {RENDEZVOUS_PORT}.",
    )
    heartbeat_timeout: Positive = option(
        10, "Seconds after which a silent node or rank counts as dead.", ge=3
    )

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
            yield Diagnostic("max_nodes", "needs an endpoint for the nodes' rendezvous", ("endpoint",))


class RendezvousConfig(Section):
    """The device, the backend and the rendezvous address."""

    device: DeviceName = option(
        "auto", "The kind of device. `auto` takes torch's accelerator, or else a GPU through WebGPU."
    )
    gpu_backend: Literal["nccl", "gloo", "xccl"] = option(
        "nccl", "The `torch.distributed` backend. Unset, it follows the device. CPUs always use gloo."
    )
    master_ip: Text = option("localhost", "The address of rank 0's node.")
    master_port: Port = option(10000, "The rendezvous port. Unset, a job on one node finds a free one.")
    timeout: Positive = option(
        60, "Seconds after which a rank that has not joined, or whose process is frozen, ends the job."
    )


class ShardingConfig(Section):
    """Data parallelism: ZeRO (FSDP) sharding, and the exchange of gradients."""

    zero_stage: Count = option(
        0,
        "ZeRO stage: 0 is DDP, 1 shards optimizer state, 2 gradients too, 3 parameters too (FSDP).",
        le=3,
    )
    shard_size: Positive | None = option(
        None,
        "Hybrid sharding: the most ranks in a shard group. Groups are replicas. Unset: all ranks.",
    )
    gradient_bucket_size_mb: float = option(25.0, "MiB of gradients in each all-reduce bucket.", gt=0)
    overlap_comm_compute: bool = option(True, "Overlap communication with computation.")
    gradient_compression: Literal["none", "bf16", "fp16", "powersgd"] = option(
        "none", "How gradients are compressed for communication. Any but `none` changes the result."
    )

    def shards(self, ranks: int) -> int:
        """The number of ZeRO shards on that many ranks."""
        return min(self.shard_size or ranks, ranks) if self.zero_stage else 1

    def conflicts(self) -> Iterator[Diagnostic]:
        yield from super().conflicts()
        if self.gradient_compression == "powersgd" and self.zero_stage:
            yield Diagnostic("gradient_compression", "`powersgd` needs zero_stage: 0", ("zero_stage",))

    def warnings(self) -> Iterator[Diagnostic]:
        yield from super().warnings()
        if not self.zero_stage:
            yield from self.unused("with zero_stage: 0", "shard_size")
        elif not self.shard_size:
            yield from self.unused(
                "without replicas: sharded gradients are reduced block by block", "gradient_bucket_size_mb"
            )


class MultiNodeConfig(RendezvousConfig, ShardingConfig):
    """The settings of a `MultiNodeTrainer`. Each means what it does under a recipe's `training:`."""
