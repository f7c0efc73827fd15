"""Clocks that divide a rank's wall time among the phases of its steps."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch

from trainkit.peers import Meter

COMMUNICATION, OTHER = "communication", "other"
PHASES = (
    "data",
    "copying",
    "embedding",
    "forward",
    "loss",
    "backward",
    COMMUNICATION,
    "clipping",
    "optimizer",
    "validation",
    "saving",
    OTHER,
)

BESIDE_TRAINING = ("validation", "saving")

_NOTHING = nullcontext()


class PhaseTimer:
    """That of a run without profiling. It reads no time, and never waits for the device."""

    def phase(self, name: str) -> AbstractContextManager[object]:
        return _NOTHING


UNTIMED = PhaseTimer()


class RunningPhaseTimer(PhaseTimer):
    """Every moment belongs to just one phase, so the phases add up to the wall time.

    Waiting for other ranks counts as communication, in whichever phase of training it happens.
    """

    def __init__(self, device: torch.device, meter: Meter) -> None:
        self._device = device
        self._meter = meter
        self._seconds: dict[str, float] = defaultdict(float)
        self._current = OTHER
        self.last_read, self._waited = time.perf_counter(), meter.seconds_waiting

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        outer = self._current
        self.switch(name)
        with torch.profiler.record_function(name):
            yield
            self.switch(outer)

    def switch(self, name: str) -> None:
        if self._device.type != "cpu":
            # Queued kernels would otherwise count towards whichever phase first waits for them.
            torch.accelerator.synchronize(self._device)
            self._meter.timer.collect()
        now, waited = time.perf_counter(), self._meter.seconds_waiting
        elapsed = now - self.last_read
        waiting = 0.0 if self._current in BESIDE_TRAINING else min(waited - self._waited, elapsed)
        self._seconds[self._current] += elapsed - waiting
        self._seconds[COMMUNICATION] += waiting
        self._current, self.last_read, self._waited = name, now, waited

    def read(self) -> dict[str, float]:
        """The seconds of each phase so far."""
        self.switch(self._current)
        return dict(self._seconds)
