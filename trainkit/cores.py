"""How torch's threads share the processor with other programs."""

import math
import os
from importlib import import_module

from trainkit.container import cpu_quota

# Some tens of microseconds: enough to bridge the gap between two operators.
_SPINS = 1000


def shorten_spinning() -> None:
    """Call it before torch loads, which is when OpenMP reads it.

    A thread that waits would spin for milliseconds. Beside a busy process it spends its turn on that, while
    the thread that it waits for has no core. Sleeping at once costs an idle machine a wake-up for each
    operator.
    """
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", str(_SPINS))


def usable_cores() -> int:
    """Those that this process may run on, or its container's quota, rounded up, if that is less."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return math.ceil(min(cores, cpu_quota()))


def limit_threads() -> None:
    """torch counts the host's cores, and threads past a quota stall each other. The user's number holds."""
    torch, cores = import_module("torch"), usable_cores()
    if not {"OMP_NUM_THREADS", "MKL_NUM_THREADS"} & os.environ.keys() and torch.get_num_threads() > cores:
        torch.set_num_threads(cores)
