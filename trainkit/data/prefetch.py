"""Prepares steps ahead of the loop that uses them."""

import threading
from collections import deque
from collections.abc import Generator, Iterator

from trainkit.records import Step

MAX_BYTES = 256 * 2**20


def prefetched(steps: Iterator[Step], micro_batches: int) -> Generator[Step, None, None]:
    """The same steps, made by a thread that keeps about `micro_batches` ready, within `MAX_BYTES`.

    Each step carries its own cursor, so running ahead changes nothing that a checkpoint stores.
    """
    shelf = _Shelf(micro_batches)
    threading.Thread(target=shelf.fill, args=(steps,), name="trainkit-prefetch", daemon=True).start()
    try:
        while (step := shelf.take()) is not None:
            yield step
    finally:
        shelf.close()


class _Shelf:
    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._ready: deque[Step] = deque()
        self._batches = self._bytes = 0
        self._changed = threading.Condition()
        self._closed = False
        self._error: BaseException | None = None

    def fill(self, steps: Iterator[Step]) -> None:
        try:
            for step in steps:
                with self._changed:
                    self._ready.append(step)
                    self._account(step, +1)
                    self._changed.wait_for(lambda: self._closed or self._has_room())
                    if self._closed:
                        return
        except BaseException as error:
            self._error = error  # Raised by `take`, after the steps that came before it.
        finally:
            self.close()

    def take(self) -> Step | None:
        with self._changed:
            self._changed.wait_for(lambda: self._ready or self._closed)
            if self._ready:
                step = self._ready.popleft()
                self._account(step, -1)
                return step
        if self._error:
            raise self._error
        return None

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _has_room(self) -> bool:
        return self._batches < self._capacity and self._bytes < MAX_BYTES

    def _account(self, step: Step, sign: int) -> None:
        self._batches += sign * len(step.batches)
        for batch in step.batches:
            self._bytes += sign * (
                2 * batch.labels.nbytes + (0 if batch.source is None else batch.source.nbytes)
            )
        self._changed.notify_all()
