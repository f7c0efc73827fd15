"""The grid on which a job's ranks stand. This is arithmetic on rank numbers."""

import math
from dataclasses import astuple, dataclass
from itertools import product
from typing import Literal, get_args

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
