"""The keys that say how ranks meet, and how they divide a model's state."""

import re
from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import Field

from trainkit.config.section import Count, Diagnostic, Positive, Section, Text, option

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
