"""What a layout holds on each rank, and what it sends. This is arithmetic on shapes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from trainkit.config.distributed import ShardingConfig

Shapes = Sequence[Sequence[int]]

POWERSGD_RANK = 4


@dataclass(frozen=True)
class DataParallelCosts:
    """`blocks` and `root` are the shapes of the parameters in each block, and outside all blocks.

    `passes` is the micro-batches that each rank computes in a step. `stored` is a weight's bytes. A rank
    with several pipeline `stages` gathers the root for each, and scatters what each uses: `root_by_stage`.
    """

    config: ShardingConfig
    ranks: int
    blocks: Sequence[Shapes]
    root: Shapes
    passes: int
    stored: int
    root_by_stage: Shapes
    stages: int

    @property
    def shards(self) -> int:
        return self.config.shards(self.ranks)

    @property
    def own_elements(self) -> int:
        """On the rank that has most."""
        return sum(self.part(shapes) for shapes in (*self.blocks, self.root))

    def gathered_bytes(self) -> int:
        """Whole weights and gradients that exist beside the shards, and their buffers, at the most."""
        if self.shards == 1:
            return 0
        blocks, root = (
            [self.shards * self.part(each) for each in self.blocks],
            self.shards * self.part(self.root),
        )
        largest = max(blocks, default=0)
        # At stage 3 one block computes while the next arrives.
        weights = root + (2 * largest if self.config.zero_stage == 3 else sum(blocks))
        gradients = root + (sum(blocks) if self.config.zero_stage == 1 and self.passes > 1 else largest)
        return (weights + gradients + 2 * max(root, largest)) * self.stored

    def traffic_bytes(self) -> dict[str, int]:
        """What each rank sends in a step: within its group of shards, and to its replicas."""
        stage, replicas = self.config.zero_stage, self.ranks // self.shards
        blocks, root = sum(map(self.part, self.blocks)), self.part(self.root)
        gathered = self.passes * (2 * blocks + self.stages * root) if stage == 3 else blocks + root
        scattered = (blocks + self.part(self.root_by_stage)) * self.passes if stage > 1 else blocks + root
        is_low_rank = self.config.gradient_compression == "powersgd"
        return {
            "weights": gathered * self.stored * (self.shards - 1),
            "gradient_shards": scattered * self._sent * (self.shards - 1),
            "replicas": self.summing(replicas, self._low_rank_elements() if is_low_rank else None),
        }

    def summing(self, ranks: int, elements: int | None = None) -> int:
        """The bytes that each of `ranks` sends to sum its gradients, or that many numbers, with the rest."""
        return round(2 * (elements or self.own_elements) * self._sent * (ranks - 1) / ranks)

    @property
    def _sent(self) -> int:
        return 2 if self.config.gradient_compression in ("bf16", "fp16") else 4

    def part(self, shapes: Shapes) -> int:
        return sum(-(-rows // self.shards) * math.prod(rest) for rows, *rest in shapes)

    def _low_rank_elements(self) -> int:
        """A matrix travels as two thin ones, where that saves more than half."""
        sizes = [(rows, math.prod(rest)) for shapes in (*self.blocks, self.root) for rows, *rest in shapes]
        thin = [(rows + columns) * min(rows, columns, POWERSGD_RANK) for rows, columns in sizes]
        return sum(
            less if 2 * less < math.prod(size) else math.prod(size)
            for less, size in zip(thin, sizes, strict=True)
        )
