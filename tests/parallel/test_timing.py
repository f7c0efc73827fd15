"""Waiting on a GPU, against a simulated one whose streams run behind the host."""

from dataclasses import dataclass

import pytest
import torch

from trainkit.comm import Meter
from trainkit.parallel import timing
from trainkit.parallel.timing import Stopwatch, time_on

CUDA = torch.device("cuda", 0)


@dataclass(eq=False)
class Stream:
    """`busy_until` is when all that is queued on it will be done."""

    busy_until: float = 0.0

    def wait_stream(self, other):
        self.busy_until = max(self.busy_until, other.busy_until)


class Gpu:
    """Time passes for the host only when it waits."""

    def __init__(self, monkeypatch):
        gpu, self.now = self, 0.0
        self.computing = self.current = Stream()

        class Event:
            def __init__(self, device, *, enable_timing):
                assert enable_timing

            def record(self, stream):
                self.time = max(stream.busy_until, gpu.now)

            def query(self):
                return self.time <= gpu.now

            def synchronize(self):
                gpu.now = max(gpu.now, self.time)

            def elapsed_time(self, end):
                assert self.query() and end.query()
                return 1000 * (end.time - self.time)

        monkeypatch.setattr(torch, "Event", Event)
        monkeypatch.setattr(torch.accelerator, "current_stream", lambda _: self.current)
        monkeypatch.setattr(torch.accelerator, "synchronize", self.synchronize)
        monkeypatch.setattr(timing, "time", self)
        self.meter = Meter()
        time_on(CUDA, self.meter)

    def queue(self, seconds):
        self.current.busy_until = max(self.current.busy_until, self.now) + seconds

    def synchronize(self, _device=None):
        self.now = max(self.now, self.computing.busy_until)

    def perf_counter(self):
        return self.now


@pytest.fixture
def gpu(monkeypatch):
    return Gpu(monkeypatch)


def test_a_step_s_waits_are_counted_without_waiting_for_the_device(gpu):
    stopwatch = Stopwatch(gpu.meter)
    for _ in range(3):
        with gpu.meter.attending():
            gpu.queue(5)
        with gpu.meter.waiting():
            gpu.queue(2)
    assert gpu.now == gpu.meter.seconds_waiting == 0
    gpu.synchronize()  # As reading the loss does.
    stopwatch.lap()
    assert (stopwatch.totals()["seconds_waiting"], gpu.meter.seconds_attending) == (6, 15)
    with gpu.meter.waiting():
        gpu.queue(1)
    gpu.meter.timer.collect(wait=True)
    assert gpu.meter.seconds_waiting == 7


def test_the_profile_puts_a_queued_exchange_under_communication(gpu):
    clock = timing.RunningPhaseTimer(CUDA, gpu.meter)
    for name in ("forward", "backward"):
        with clock.phase(name):
            gpu.queue(5)
            with gpu.meter.waiting():
                gpu.queue(2)
    assert clock.read() == {"forward": 5, "backward": 5, "communication": 4, "other": 0}


@pytest.mark.parametrize(("serializes", "waiting"), [(False, 0), (True, 2)])
def test_an_exchange_on_another_stream_holds_computing_up_only_for_a_profile(gpu, serializes, waiting):
    gpu.meter.timer.serializes = serializes
    gpu.queue(5)
    gpu.current = Stream(busy_until=5)
    with gpu.meter.waiting():
        gpu.queue(2)
    gpu.meter.timer.collect(wait=True)
    assert (gpu.meter.seconds_waiting, gpu.computing.busy_until) == (waiting, 5 + waiting)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_on_a_gpu_queued_work_is_timed():
    meter, matrix = Meter(), torch.ones(1024, 1024, device=CUDA)
    time_on(CUDA, meter)
    meter.timer.serializes = True
    with torch.cuda.stream(torch.cuda.Stream()), meter.waiting():
        matrix @ matrix
    meter.timer.collect(wait=True)
    assert meter.seconds_waiting > 0
