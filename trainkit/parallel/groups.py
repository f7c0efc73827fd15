"""Process groups, and `Comm` that talk through one."""

import threading
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import numpy as np
import torch
from torch import distributed

from trainkit.errors import RunError
from trainkit.peers import Comm, Meter

# Heartbeats catch dead ranks, so a collective may wait as long as any healthy job could need.
PATIENCE = timedelta(days=1)
_CLOSING = -1


def new_subgroup(groups: Sequence[Sequence[int]], backend: str | None = None) -> Any:
    """Makes disjoint groups, and returns this rank's, if it is in one. Every rank must call it."""
    members = [list(each) for each in groups]
    return distributed.new_subgroups_by_enumeration(members, timeout=PATIENCE, backend=backend)[0]


class GlooComm(Comm):
    """`group` is a gloo group that nothing else uses."""

    def __init__(self, group: distributed.ProcessGroup, meter: Meter) -> None:
        super().__init__(group.rank(), group.size())
        self._group = group
        self._meter = meter
        self._turn = threading.Lock()
        self._is_closed = False

    @property
    def is_waiting(self) -> bool:
        return self._turn.locked()

    def exchange(self, payload: bytes) -> list[bytes]:
        with self._turn, self._meter.talking():
            if self._is_closed or _CLOSING in (sizes := self._announce(len(payload))):
                raise RunError("the other ranks have finished")
            own = np.zeros(max(*sizes, 1), np.uint8)
            own[: len(payload)] = np.frombuffer(payload, np.uint8)
            return [each[:size].tobytes() for each, size in zip(self._gathered(own), sizes, strict=True)]

    def close(self) -> None:
        # A thread that reads ahead may be further on in one rank than in another. This meets its next call.
        with self._turn:
            if not self._is_closed:
                self._announce(_CLOSING)

    def sum(self, *values: float) -> list[float]:
        return self._reduced(values, distributed.ReduceOp.SUM)

    def max(self, *values: float) -> list[float]:
        return self._reduced(values, distributed.ReduceOp.MAX)

    def _announce(self, size: int) -> list[int]:
        sizes = [int(each[0]) for each in self._gathered(np.array([size], np.int64))]
        self._is_closed = _CLOSING in sizes
        return sizes

    def _gathered(self, own: np.ndarray[Any, Any]) -> list[np.ndarray[Any, Any]]:
        parts = [np.empty_like(own) for _ in range(self.size)]
        distributed.all_gather(list(map(torch.from_numpy, parts)), torch.from_numpy(own), self._group)
        self._meter.bytes_sent += own.nbytes * (self.size - 1)
        self._meter.talk_bytes += own.nbytes * (self.size - 1)
        return parts

    def _reduced(self, values: Sequence[float], operation: Any) -> list[float]:
        numbers = torch.tensor(values, dtype=torch.float64, device="cpu")
        with self._meter.talking():
            distributed.all_reduce(numbers, operation, self._group)
        return numbers.tolist()
