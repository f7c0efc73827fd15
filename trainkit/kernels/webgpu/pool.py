"""Device memory: a pool of buffers, from which each tensor's storage takes a block."""

from collections.abc import Iterator
from typing import Any

import torch
import wgpu

from trainkit.kernels.webgpu.queue import Queue
from trainkit.options import format_size

Pages = tuple[Any, ...]

_LEAST_BYTES = 256
_FINE_BYTES = 2**20
# Free buffers may add this much to the most that was ever in use: a share of it, and some bytes.
_SPARE_SHARE, _SPARE_BYTES = 0.25, 2**26
_USAGE = wgpu.BufferUsage.STORAGE | wgpu.BufferUsage.COPY_SRC | wgpu.BufferUsage.COPY_DST


class Block:
    """A storage's memory. It has several `pages`, each a buffer, if it is larger than one binding may be."""

    __slots__ = ("_pool", "pages", "size")

    def __init__(self, pool: "Pool", pages: Pages, size: int) -> None:
        self._pool, self.pages, self.size = pool, pages, size

    def __del__(self) -> None:
        # The collector may run this within any of the pool's methods, so it only leaves word.
        self._pool.returned.append((self.size, self.pages))

    def parts(self, start: int, data: memoryview) -> Iterator[tuple[Any, int, memoryview]]:
        """For `data` at byte `start`: each buffer that it lies in, the offset there, and that part of it."""
        while len(data):
            page, offset = divmod(start, self._pool.page_bytes)
            size = self._pool.page_bytes - offset
            yield self.pages[page], offset, data[:size]
            start, data = start + size, data[size:]


class Pool:
    """Holds at most `capacity` bytes: past its memory, a driver would page or lose the device."""

    def __init__(self, device: Any, queue: Queue, capacity: int) -> None:
        self._device, self._queue = device, queue
        limit = min(device.limits["max-storage-buffer-binding-size"], device.limits["max-buffer-size"])
        self.page_bytes = 1 << limit.bit_length() - 1
        self.capacity = capacity
        self.reserved = self.peak = self._allocated = 0
        self.returned: list[tuple[int, Pages]] = []
        # By size, with the size that has gone unused for longest first.
        self._free: dict[int, list[Pages]] = {}

    @property
    def allocated(self) -> int:
        with self._queue.lock:
            while self.returned:
                size, pages = self.returned.pop()
                self._free[size] = alike = self._free.pop(size, [])
                alike.append(pages)
                self._allocated -= size
            return self._allocated

    def take(self, nbytes: int) -> Block:
        size = _size_class(nbytes)
        with self._queue.lock:
            in_use = self.allocated + size
            alike = self._free.get(size)
            pages = alike.pop() if alike else self._create(size, in_use)
            self._allocated, self.peak = in_use, max(self.peak, in_use)
            return Block(self, pages, size)

    def _create(self, size: int, in_use: int) -> Pages:
        if in_use <= self.capacity:
            wanted = max(self.peak, in_use) * (1 + _SPARE_SHARE) + _SPARE_BYTES
            is_full = self.reserved + size > self.capacity
            self._shrink_to(wanted - size)
            if not is_full and (pages := self._try_to_create(size)):
                return pages
            self._shrink_to(0)
            self._queue.synchronize()
            if pages := self._try_to_create(size):
                return pages
        raise torch.OutOfMemoryError(
            f"WebGPU is out of memory. It cannot allocate {format_size(size)} beside the"
            f" {format_size(in_use - size)} in use"
        )

    def _try_to_create(self, size: int) -> Pages:
        self._queue.check_alive()
        try:
            sizes = (min(self.page_bytes, size - start) for start in range(0, size, self.page_bytes))
            pages = tuple(self._device.create_buffer(size=each, usage=_USAGE) for each in sizes)
        except wgpu.GPUError:
            self._queue.check_alive()
            return ()
        self.reserved += size
        return pages

    def _shrink_to(self, reserved: float) -> None:
        """A buffer that recorded work still uses goes once that has run."""
        for size, alike in self._free.items():
            while alike and self.reserved > reserved:
                alike.pop()
                self.reserved -= size
                self._queue.bind_groups.clear()


def _size_class(nbytes: int) -> int:
    """Batches differ a little in size, and should share buffers. A large one wastes at most a sixteenth."""
    step = max(_LEAST_BYTES, 1 << max(0, nbytes.bit_length() - (5 if nbytes >= _FINE_BYTES else 3)))
    return max(1, -(-nbytes // step)) * step
