"""Times work on the device, and finds the kernels that it spends its time in."""

import time
from collections.abc import Callable

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity

from gpu_checks.cases import Bench

_SHOWN_KERNELS, _KEPT_KERNELS, _SHOWN_CHARACTERS = 12, 40, 130
_WAITS = ("cudaStreamSynchronize", "cudaEventSynchronize")


def seconds_of(bench: Bench, work: Callable[[], object], device: str | None = None) -> float:
    _wait(device or bench.device)
    started = time.perf_counter()
    work()
    _wait(device or bench.device)
    return time.perf_counter() - started


def report_kernels(
    bench: Bench, work: Callable[[], object], usual_seconds: float, of: str = "kernels"
) -> None:
    """`usual_seconds` is what such work takes untraced. If kernels fill little of it, the host limits it.

    On the CPU, torch's operators stand for kernels. Tracing can slow the process for good, so call it last.
    """
    activities = [ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if bench.on_cuda else [])]
    with torch.profiler.profile(activities=activities) as profile:
        seconds_of(bench, work)
    events, kind = profile.key_averages(), DeviceType.CUDA if bench.on_cuda else DeviceType.CPU
    kernels = [
        {
            "name": each.key,
            "calls": each.count,
            "ms": (each.self_device_time_total if bench.on_cuda else each.self_cpu_time_total) / 1000,
        }
        for each in events
        if each.device_type == kind and not each.is_user_annotation
    ]
    kernels.sort(key=lambda each: -each["ms"])
    busy, calls = sum(each["ms"] for each in kernels), sum(each["calls"] for each in kernels)
    waits = sum(each.count for each in events if each.key in _WAITS)
    bench.measure(
        f"{busy:,.0f} of {1000 * usual_seconds:,.0f} ms, {calls:,} calls, {waits} waits",
        of=of,
        notes=[
            f"{each['ms']:9.2f} ms {each['calls']:6} calls  {_shortened(each['name'])}"
            for each in kernels[:_SHOWN_KERNELS]
        ],
        kernel_ms=busy,
        usual_ms=1000 * usual_seconds,
        calls=calls,
        waits=waits,
        kernels=kernels[:_KEPT_KERNELS],
    )


def _shortened(name: str) -> str:
    for noise in ("void ", "at::native::", "(anonymous namespace)::"):
        name = name.replace(noise, "")
    return name[:_SHOWN_CHARACTERS]


def _wait(device: str) -> None:
    if device != "cpu":
        torch.get_device_module(device).synchronize()
