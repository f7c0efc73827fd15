"""The open device: one for the process."""

import os
from dataclasses import dataclass
from functools import cache
from typing import Any

from trainkit.errors import RunError, UserError
from trainkit.kernels.webgpu.adapter import Adapter, chosen_adapter
from trainkit.kernels.webgpu.pool import Pool
from trainkit.kernels.webgpu.queue import Queue
from trainkit.options import parse_size

BINDING_VARIABLE = "TRAINKIT_WEBGPU_BINDING_LIMIT"
_BINDING_LIMIT = "max-storage-buffer-binding-size"
_LEAST_BINDING_BYTES = 2**12


@dataclass(frozen=True)
class Gpu:
    """`total_bytes` is the memory that it would have on an idle machine."""

    adapter: Adapter
    device: Any
    queue: Queue
    pool: Pool
    total_bytes: int


@cache
def gpu() -> Gpu:
    adapter = chosen_adapter()
    limits = dict(adapter.handle.limits)
    if given := os.environ.get(BINDING_VARIABLE):
        limits[_BINDING_LIMIT] = min(limits[_BINDING_LIMIT], _binding_limit(given))
    try:
        device = adapter.handle.request_device_sync(required_limits=limits)
    except RuntimeError as error:
        raise RunError(f"the WebGPU adapter ({adapter}) does not open: {error}; update its driver") from error
    queue, (free, total) = Queue(device), adapter.memory()
    return Gpu(adapter, device, queue, Pool(device, queue, free), total)


def _binding_limit(text: str) -> int:
    if (size := parse_size(text) or 0) >= _LEAST_BINDING_BYTES:
        return size
    raise UserError(f"{BINDING_VARIABLE} is `{text}`; give 4KiB or more, in KiB, MiB or GiB, as in 64MiB")


def unsupported(what: str) -> UserError:
    return UserError(f"the webgpu device has no {what}; set training.device=cpu, or pass --device cpu")
