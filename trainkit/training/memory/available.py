"""The memory that a rank may use on its device."""

from dataclasses import dataclass

import psutil
import torch

from trainkit import container
from trainkit.parallel.heap import return_free_pages

_MIB = 2**20
# What the first steps add beside tensors: modules that load late, and the matrix libraries' buffers.
_LATER_BYTES = 64 * _MIB


@dataclass(frozen=True)
class MemoryBudget:
    """`limit` includes the `runtime`: Python, torch and the data on the CPU, and workspaces on a GPU.

    `capacity` is the limit on an idle machine. Unlike `limit`, it is the same at each start.
    """

    limit: int
    runtime: int
    capacity: int

    @classmethod
    def of(cls, device: torch.device, memory_limit: int | None, node_ranks: int) -> "MemoryBudget":
        """The `node_ranks` share the host's memory, and have an accelerator each."""
        if device.type == "cpu":
            return_free_pages()
        held = psutil.Process().memory_info().rss if device.type == "cpu" else 0
        runtime = -(-held // (16 * _MIB)) * 16 * _MIB + _LATER_BYTES
        if memory_limit:
            return cls(memory_limit, runtime, memory_limit)
        free, total = _host_bytes(node_ranks) if device.type == "cpu" else _device_bytes(device)
        return cls(held + free, runtime, total)


def _host_bytes(ranks: int) -> tuple[int, int]:
    host, (limit, free) = psutil.virtual_memory(), container.memory_bytes()
    return int(min(host.available, free)) // ranks, int(min(host.total, limit)) // ranks


def _device_bytes(device: torch.device) -> tuple[int, int]:
    if device.type == "mps":
        total = torch.mps.recommended_max_memory()
        return min(total - torch.mps.driver_allocated_memory(), psutil.virtual_memory().available), total
    free, total = torch.accelerator.get_memory_info(device)
    cached = torch.accelerator.memory_reserved(device) - torch.accelerator.memory_allocated(device)
    return free + cached, total
