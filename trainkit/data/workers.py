"""Processes that share data work.

`multiprocessing` is not used: forking copies the trainer's memory and its lock on the run folder, and
spawning runs the user's script again. These workers import no torch, and end when their pipe closes, so
they cannot outlive even a trainer that was killed outright.
"""

import os
import pickle
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from queue import SimpleQueue
from typing import Any, Generic, Self, TypeVar

from trainkit.errors import RunError

Context = TypeVar("Context")
Task = TypeVar("Task")
Result = TypeVar("Result")

_TASKS_AHEAD = 16


class Workers(Generic[Context]):
    """Calls `function(context, task)` in `count` processes, or in this one if `count` is 0.

    `context` is sent to each process once. The processes start on first use.
    """

    def __init__(self, context: Context, count: int) -> None:
        self.context = context
        self._count = count
        self._processes: list[subprocess.Popen[bytes]] = []
        self._idle: SimpleQueue[subprocess.Popen[bytes]] = SimpleQueue()
        self._threads = ThreadPoolExecutor(max(count, 1), thread_name_prefix="trainkit-data")
        self._lock = threading.Lock()
        self._closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._closed = True
        for process in self._processes:
            process.kill()
        self._threads.shutdown(cancel_futures=True)
        for process in self._processes:
            with suppress(OSError, ValueError):
                process.communicate()
            process.wait()

    def map(self, function: Callable[[Context, Task], Result], tasks: Iterable[Task]) -> Iterator[Result]:
        """The results in the order of `tasks`. Only a few are ever computed ahead."""
        if not self._count:
            yield from (function(self.context, task) for task in tasks)
            return
        self._start()
        futures = (self._threads.submit(self._call, function, task) for task in tasks)
        pending = list(islice(futures, _TASKS_AHEAD * self._count))
        while pending:
            pending += islice(futures, 1)
            yield pending.pop(0).result()

    def _start(self) -> None:
        with self._lock:
            if self._processes or self._closed:
                return
            for _ in range(self._count):
                self._processes.append(
                    subprocess.Popen(
                        [sys.executable, "-P", "-m", __name__],
                        stdin=subprocess.PIPE,
                        stdout=subprocess.PIPE,
                        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"},
                        # Ctrl-C goes to the terminal's whole group, and the trainer needs data to finish.
                        start_new_session=True,
                    )
                )
            for process in self._processes:
                with suppress(OSError):  # A worker that died is reported by its first task.
                    _send(self.context, process.stdin)
                self._idle.put(process)

    def _call(self, function: Callable[[Context, Task], Result], task: Task) -> Result:
        process = self._idle.get()
        assert process.stdout
        try:
            _send((function, task), process.stdin)
            result, error = pickle.load(process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError) as broken:
            raise _death(process.wait()) from broken
        finally:
            self._idle.put(process)
        if error:
            raise error
        return result


def _death(status: int) -> RunError:
    how = f"killed by {signal.Signals(-status).name}" if status < 0 else f"status {status}"
    hint = "if memory ran out, lower training.bucket_size or training.num_workers"
    return RunError(f"a data worker died ({how}); {hint}. Then run the command again")


def _send(message: Any, pipe: Any) -> None:
    pipe.write(pickle.dumps(message, protocol=pickle.HIGHEST_PROTOCOL))
    pipe.flush()


def _serve() -> None:
    # A scheduler signals every process of a job. The trainer decides when this one ends.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    results = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # A stray print must not land among the results.
    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError, MemoryError):
        context = pickle.load(sys.stdin.buffer)
        while True:
            function, task = pickle.load(sys.stdin.buffer)
            reply: tuple[Any, Exception | None]
            try:
                reply = function(context, task), None
            except Exception as error:
                error.add_note(f"In a data worker:\n{traceback.format_exc()}")
                reply = None, error
            _send(reply, results)
    os._exit(0)


if __name__ == "__main__":
    _serve()
