"""Records dispatches and copies in order, and submits many at a time."""

import logging
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import wraps
from typing import Any, TypeVar

import wgpu

from trainkit.errors import RESUMES, RunError

Method = TypeVar("Method", bound=Callable[..., Any])

ARGUMENT_BYTES = 512
# Every adapter takes a uniform binding at a multiple of this.
_ALIGNMENT = 256
_STAGING_BYTES = 2**22
_TRANSFER_BYTES = 2**25
# The GPU starts on a submission while the host records the next.
_MOST_DISPATCHES = 2048
# A driver resets a GPU that spends some seconds on one submission.
_MOST_FLOPS = 5e11
_MOST_BIND_GROUPS = 2**14
_USAGE = wgpu.BufferUsage


@dataclass
class Counters:
    """All that has passed between the host and the device. Arguments are shapes, strides and scalars."""

    submissions: int = 0
    dispatches: int = 0
    argument_bytes: int = 0
    uploaded_bytes: int = 0
    downloads: int = 0
    downloaded_bytes: int = 0


class _LossListener(logging.Handler):
    """wgpu tells of a lost device only in its log."""

    message: str | None = None

    def emit(self, record: logging.LogRecord) -> None:
        if "device was lost" in (text := record.getMessage()):
            self.message = text.rpartition("\n")[2] or "no reason was given"


def _while_alive(method: Method) -> Method:
    """Takes the queue's lock, and turns a failure into a `RunError`, which all later calls repeat."""

    @wraps(method)
    def guarded(queue: "Queue", *arguments: Any) -> Any:
        with queue.lock:
            queue.check_alive()
            try:
                return method(queue, *arguments)
            except wgpu.GPUError as error:
                # The recorded work is gone, so no tensor can be trusted any more.
                queue.failure = " ".join(str(error).split())
                queue.check_alive()

    return guarded  # type: ignore[return-value]


class Queue:
    """Work runs in the order in which it was recorded, so a buffer can be used again as soon as it is free.

    `fault` is one word, which a shader sets on meeting an index out of range. Each download checks it.
    """

    def __init__(self, device: Any) -> None:
        self.lock = threading.RLock()
        self.counters = Counters()
        self.failure: str | None = None
        self._device = device
        self._listener = _LossListener()
        logging.getLogger("wgpu").addHandler(self._listener)
        self.fault = device.create_buffer(size=4, usage=_USAGE.STORAGE | _USAGE.COPY_SRC | _USAGE.COPY_DST)
        # Arguments and small uploads gather on the host, and travel in one write.
        self._staged = bytearray()
        self._staging = device.create_buffer(
            size=_STAGING_BYTES + ARGUMENT_BYTES, usage=_USAGE.UNIFORM | _USAGE.COPY_SRC | _USAGE.COPY_DST
        )
        self._encoder: Any = None
        self._pass: Any = None
        self._dispatches, self._flops = 0, 0.0
        self.bind_groups: dict[tuple[Any, ...], Any] = {}

    def check_alive(self) -> None:
        if cause := self._listener.message or self.failure:
            raise RunError(
                f"the WebGPU device was lost ({cause}). A driver resets a GPU that is busy for too long or"
                f" short of memory, which a smaller batch size avoids. In training, {RESUMES}"
            )

    @_while_alive
    def dispatch(
        self, pipeline: Any, layout: Any, buffers: Sequence[Any], arguments: bytes, grid: Any, flops: float
    ) -> None:
        if self._dispatches >= _MOST_DISPATCHES or (self._flops and self._flops + flops > _MOST_FLOPS):
            self._submit()
        offset = self._stage(arguments)
        if self._pass is None:
            self._pass = self._commands().begin_compute_pass()
        self._pass.set_pipeline(pipeline)
        self._pass.set_bind_group(0, self._bind_group(layout, buffers), (offset,))
        self._pass.dispatch_workgroups(*grid)
        self._dispatches, self._flops = self._dispatches + 1, self._flops + flops
        self.counters.dispatches += 1
        self.counters.argument_bytes += len(arguments)

    @_while_alive
    def upload(self, buffer: Any, offset: int, data: memoryview) -> None:
        """The offset and the length are multiples of 4."""
        self.counters.uploaded_bytes += len(data)
        if len(data) <= _STAGING_BYTES // 2:
            source = self._stage(data)
            self._commands().copy_buffer_to_buffer(self._staging, source, buffer, offset, len(data))
            return
        # A direct write would overtake what is recorded, which may still use this buffer.
        self._submit()
        for start in range(0, len(data), _TRANSFER_BYTES):
            self._device.queue.write_buffer(buffer, offset + start, data[start : start + _TRANSFER_BYTES])
            self.synchronize()  # wgpu holds its copy until then.

    @_while_alive
    def download(self, buffer: Any, offset: int, into: memoryview) -> None:
        """Waits for all earlier work. The offset and the length are multiples of 4."""
        self.counters.downloads += 1
        self.counters.downloaded_bytes += len(into)
        for start in range(0, len(into), _TRANSFER_BYTES):
            size = min(_TRANSFER_BYTES, len(into) - start)
            into[start : start + size] = self._read(buffer, offset + start, size)

    @_while_alive
    def synchronize(self) -> None:
        self._read(self.fault, 0, 4)

    def _read(self, buffer: Any, offset: int, size: int) -> memoryview:
        mapped = self._device.create_buffer(size=size + 4, usage=_USAGE.MAP_READ | _USAGE.COPY_DST)
        commands = self._commands()
        commands.copy_buffer_to_buffer(buffer, offset, mapped, 0, size)
        commands.copy_buffer_to_buffer(self.fault, 0, mapped, size, 4)
        commands.clear_buffer(self.fault)
        self._submit()
        try:
            # Plain `READ` would first make an empty submission of its own.
            mapped.map_sync("READ_NOSYNC")
        except RuntimeError as error:
            raise wgpu.GPUError(str(error)) from error
        self.check_alive()
        data = mapped.read_mapped()
        mapped.destroy()
        if any(data[size:]):
            raise IndexError("an index was out of range in an earlier operator on the WebGPU device")
        return data[:size]

    def _stage(self, data: bytes | memoryview) -> int:
        if len(self._staged) + len(data) > _STAGING_BYTES:
            self._submit()
        offset = len(self._staged)
        self._staged += bytes(data) + bytes(-len(data) % _ALIGNMENT)
        return offset

    def _commands(self) -> Any:
        """The encoder, outside any compute pass."""
        if self._pass is not None:
            self._pass, ended = None, self._pass
            ended.end()
        if self._encoder is None:
            self._encoder = self._device.create_command_encoder()
        return self._encoder

    def _submit(self) -> None:
        if self._encoder is None:
            return
        encoder, staged = self._commands(), self._staged
        self._encoder, self._staged, self._dispatches, self._flops = None, bytearray(), 0, 0.0
        try:
            if staged:
                self._device.queue.write_buffer(self._staging, 0, staged)
            commands = encoder.finish()
            self.check_alive()  # wgpu aborts the process if a lost device is given work.
            self._device.queue.submit([commands])
        except BaseException as error:
            # Even after Ctrl-C: a program that went on would read tensors that were never computed.
            self.failure = self.failure or f"a submission ended in {type(error).__name__}"
            raise
        self.counters.submissions += 1

    def _bind_group(self, layout: Any, buffers: Sequence[Any]) -> Any:
        """The pool hands out the same buffers at each step, so most are found again."""
        if (group := self.bind_groups.get(key := (layout, *buffers))) is None:
            if len(self.bind_groups) >= _MOST_BIND_GROUPS:
                self.bind_groups.clear()
            resources = [{"buffer": self._staging, "offset": 0, "size": ARGUMENT_BYTES}, *buffers]
            entries = [{"binding": number, "resource": each} for number, each in enumerate(resources)]
            group = self.bind_groups[key] = self._device.create_bind_group(layout=layout, entries=entries)
        return group
