"""Data-parallel collectives on weights and gradients, with metering, compression and cost formulas."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, distributed
from torch.futures import Future

from trainkit.comm import Meter
from trainkit.config.sections.distributed import ShardingConfig
from trainkit.kernels.device import at_least_fp32

Shapes = Sequence[Sequence[int]]

POWERSGD_RANK = 4
_COMPRESSED = {"bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class DataParallelCosts:
    """The memory and traffic of a data-parallel rank, computed from shapes.

    blocks, root: the shapes of the parameters in each block, and outside all blocks.
    passes: the micro-batches that each rank computes in a step. stored: the bytes per weight.
    stages: the rank's pipeline stages. It all-gathers the root for each of them.
    root_by_stage: the root's parameters that each stage uses, and so reduce-scatters.
    experts: under expert parallelism, the costs of the rank's experts, which are not among `blocks`.
    """

    config: ShardingConfig
    ranks: int
    blocks: Sequence[Shapes]
    root: Shapes
    passes: int
    stored: int
    root_by_stage: Shapes
    stages: int
    experts: "DataParallelCosts | None" = None

    @property
    def shards(self) -> int:
        return self.config.shards(self.ranks)

    @property
    def local_elements(self) -> int:
        """The local parameter elements of the rank that has most."""
        return self._elements + (self.experts.local_elements if self.experts else 0)

    @property
    def written_elements(self) -> float:
        """Those of them that it writes to a checkpoint, which replicas divide."""
        of_experts = self.experts.written_elements if self.experts else 0
        return self._elements * self.shards / self.ranks + of_experts

    @property
    def _elements(self) -> int:
        return sum(self.part(shapes) for shapes in (*self.blocks, self.root))

    def gathered_bytes(self) -> int:
        """The peak bytes of unsharded weights and gradients, and their buffers, on top of the shards."""
        return self._gathered_bytes() + (self.experts.gathered_bytes() if self.experts else 0)

    def _gathered_bytes(self) -> int:
        if self.shards == 1:
            return 0
        blocks = [self.shards * self.part(each) for each in self.blocks]
        root = self.shards * self.part(self.root)
        largest = max(blocks, default=0)
        # At stage 3 one block computes while the next is prefetched.
        weights = root + (2 * largest if self.config.zero_stage == 3 else sum(blocks))
        gradients = root + (sum(blocks) if self.config.zero_stage == 1 and self.passes > 1 else largest)
        return (weights + gradients + 2 * max(root, largest)) * self.stored

    def traffic_bytes(self) -> dict[str, int]:
        """The bytes that each rank sends in a step: within its shard group, and to its replicas."""
        stage, replicas = self.config.zero_stage, self.ranks // self.shards
        blocks, root = sum(map(self.part, self.blocks)), self.part(self.root)
        gathered = self.passes * (2 * blocks + self.stages * root) if stage == 3 else blocks + root
        scattered = (blocks + self.part(self.root_by_stage)) * self.passes if stage > 1 else blocks + root
        is_low_rank = self.config.gradient_compression == "powersgd"
        sent = {
            "weights": gathered * self.stored * (self.shards - 1),
            "gradient_shards": scattered * self._sent_itemsize * (self.shards - 1),
            "replicas": self.summing(replicas, self._low_rank_elements() if is_low_rank else None),
        }
        of_experts = self.experts.traffic_bytes() if self.experts else {}
        return {purpose: size + of_experts.get(purpose, 0) for purpose, size in sent.items()}

    def summing(self, ranks: int, elements: int | None = None) -> int:
        """The bytes that each of `ranks` sends to all-reduce its gradients, or that many elements."""
        return round(2 * (elements or self._elements) * self._sent_itemsize * (ranks - 1) / ranks)

    @property
    def _sent_itemsize(self) -> int:
        return 2 if self.config.gradient_compression in ("bf16", "fp16") else 4

    def part(self, shapes: Shapes) -> int:
        return sum(-(-rows // self.shards) * math.prod(rest) for rows, *rest in shapes)

    def _low_rank_elements(self) -> int:
        """PowerSGD sends a matrix as two low-rank factors, where that saves more than half."""
        sizes = [(rows, math.prod(rest)) for shapes in (*self.blocks, self.root) for rows, *rest in shapes]
        factored = [(rows + columns) * min(rows, columns, POWERSGD_RANK) for rows, columns in sizes]
        return sum(
            small if 2 * small < math.prod(size) else math.prod(size)
            for small, size in zip(factored, sizes, strict=True)
        )


@dataclass(frozen=True)
class DataParallelComm:
    """The collectives of DDP and FSDP. Gradients are summed or, with `averages`, averaged."""

    config: ShardingConfig
    meter: Meter
    averages: bool = False

    def all_reduce(self, gradients: Tensor, group: Any) -> Future[Tensor]:
        """Start an asynchronous all-reduce of `gradients`, in place."""
        sent = self._prepare_send(gradients, group.size(), passes=2)

        def finish(done: Future[Any]) -> Tensor:
            done.value()  # Raises if the exchange failed.
            return gradients if sent is gradients else gradients.copy_(sent)

        return distributed.all_reduce(sent, group=group, async_op=True).get_future().then(finish)

    def all_reduce_each(self, gradients: Sequence[Tensor], group: Any) -> None:
        """All-reduce them in place, a bucket at a time."""
        with self.meter.waiting():
            for bucket in self._buckets(gradients):
                flat = torch.cat([each.flatten() for each in bucket])
                self.all_reduce(flat, group).wait()
                parts = flat.split([each.numel() for each in bucket])
                for gradient, reduced in zip(bucket, parts, strict=True):
                    gradient.copy_(reduced.view_as(gradient))

    def sum_so_far(self, gradients: Sequence[Tensor], group: Any) -> None:
        """All-reduce gradients that are still accumulating. Each rank keeps 1/N, so the last sum is right."""
        self.all_reduce_each(gradients, group)
        for gradient in gradients:
            gradient.div_(group.size())

    def _buckets(self, gradients: Sequence[Tensor]) -> Iterator[list[Tensor]]:
        bucket, size = [], 0
        for gradient in (each for each in gradients if each.numel()):
            bucket.append(gradient)
            size += gradient.nbytes
            if size >= self.config.gradient_bucket_size_mb * 2**20:
                yield bucket
                bucket, size = [], 0
        if bucket:
            yield bucket

    def reduce_scatter(self, local_shard: Tensor, gradients: Tensor, group: Any) -> None:
        """gradients: [ranks x n], and local_shard: [n]."""
        with self.meter.waiting():
            sent = self._prepare_send(gradients, group.size(), passes=1)
            if sent.is_cpu:
                # gloo's reduce-scatter is an all-reduce underneath, which would send twice the bytes.
                received = torch.empty_like(sent)
                distributed.all_to_all_single(received, sent, group=group)
                received = received.view(group.size(), -1).sum(0, dtype=at_least_fp32(local_shard.dtype))
            else:
                received = torch.empty_like(local_shard, dtype=sent.dtype)
                distributed.reduce_scatter(received, list(sent.chunk(group.size())), group=group)
            local_shard.copy_(received)
            self._sync_unless_overlapping(local_shard)

    def all_gather(self, full: Tensor, local_shard: Tensor, group: Any) -> None:
        """local_shard: [n], and full: [ranks x n]."""
        self.meter.bytes_sent += local_shard.nbytes * (group.size() - 1)
        # torch 2.13 renamed it.
        gather = getattr(distributed, "all_gather_single", None) or distributed.all_gather_into_tensor
        with self.meter.waiting():
            gather(full, local_shard, group=group)
            self._sync_unless_overlapping(full)

    def count_gradients(self, sent_bytes: float, plain_bytes: float, ranks: int, passes: int) -> None:
        """Meter a ring collective: each of its `passes` sends all but one rank's part of the tensor."""
        fraction = passes * (ranks - 1) / ranks
        self.meter.bytes_sent += fraction * sent_bytes
        self.meter.gradient_bytes += fraction * sent_bytes
        self.meter.uncompressed_gradient_bytes += fraction * plain_bytes

    def _prepare_send(self, gradients: Tensor, ranks: int, passes: int) -> Tensor:
        """Scale, cast and meter gradients. Unless compressed, even 16-bit ones are reduced in fp32."""
        wide = at_least_fp32(gradients.dtype)
        if self.averages:
            gradients.div_(ranks)
        sent = gradients.to(_COMPRESSED.get(self.config.gradient_compression, wide))
        self.count_gradients(sent.nbytes, sent.numel() * wide.itemsize, ranks, passes)
        return sent

    def _sync_unless_overlapping(self, result: Tensor) -> None:
        if not (self.config.overlap_comm_compute or result.is_cpu):
            torch.accelerator.synchronize()


@dataclass(frozen=True)
class _FsdpCollective:
    """What FSDP's `set_custom_all_gather` and `set_custom_reduce_scatter` take."""

    dp_comm: DataParallelComm

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)


class FsdpAllGather(_FsdpCollective):
    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: Any, async_op: bool = False
    ) -> None:
        self.dp_comm.all_gather(output_tensor, input_tensor, group)


class FsdpReduceScatter(_FsdpCollective):
    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: Any, op: Any, async_op: bool = False
    ) -> None:
        self.dp_comm.reduce_scatter(output_tensor, input_tensor, group)
