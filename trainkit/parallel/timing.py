"""Times exchanges on a GPU, where a call only queues work, and the host's clock would show nothing."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from trainkit.peers import Meter, Timer


def time_on(device: torch.device, meter: Meter) -> None:
    """Call it with the stream that computes as the current one."""
    if device.type in ("cuda", "xpu"):
        meter.timer = EventTimer(device)


class EventTimer(Timer):
    """Puts an event on the computing stream at each end of a block, and reads both once they have passed.

    An exchange thus counts for as long as it holds that stream up.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.accelerator.current_stream(device)
        self._pending: deque[tuple[torch.Event, torch.Event, Callable[[float], None]]] = deque()
        self._turn = threading.Lock()  # Backward passes have a thread of their own.

    @contextmanager
    def timing(self, count: Callable[[float], None]) -> Iterator[None]:
        start = self._mark()
        yield
        if self.serializes and (own := torch.accelerator.current_stream(self._device)) != self._stream:
            self._stream.wait_stream(own)
        self._pending.append((start, self._mark(), count))
        self.collect()

    def collect(self, *, wait: bool = False) -> None:
        with self._turn:
            while self._pending and (wait or self._pending[0][1].query()):
                start, end, count = self._pending.popleft()
                if wait:
                    end.synchronize()
                count(start.elapsed_time(end) / 1000)

    def _mark(self) -> torch.Event:
        event = torch.Event(self._device, enable_timing=True)
        event.record(self._stream)
        return event
