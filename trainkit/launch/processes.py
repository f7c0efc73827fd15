"""The rank processes of one node, for one forming of a job."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from trainkit.errors import LESS_MEMORY_TO_TRAIN
from trainkit.launch.orders import Mailbox, Outcome, WorkerArgs
from trainkit.parallel.failure import Failure

POLL_SECONDS = 0.1
# Long enough for the surviving ranks to tell the other nodes what happened.
_GRACE_SECONDS = 3


@dataclass
class _Rank:
    number: int
    mailbox: Mailbox
    process: subprocess.Popen[bytes]
    pulse: int = 0
    silent_seconds: float = 0.0


class RankProcesses:
    def __init__(self, all_orders: Sequence[WorkerArgs]) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="trainkit-ranks-", ignore_cleanup_errors=True)
        self._silence = all_orders[0].silence
        self._failure: Failure | None = None
        self._seconds_since_failure = 0.0
        self._ranks = [self._start(orders) for orders in all_orders]

    @property
    def pids(self) -> list[int]:
        return [rank.process.pid for rank in self._ranks]

    def ask_to_stop(self) -> None:
        for rank in self._ranks:
            rank.process.terminate()

    def poll(self) -> Outcome | None:
        """Call it every `POLL_SECONDS`. Once it returns an outcome, no process is left."""
        running = [rank for rank in self._ranks if rank.process.poll() is None]
        for rank in self._ranks:
            self._failure = self._failure or (self._frozen(rank) if rank in running else self._failed(rank))
        if self._failure:
            self._seconds_since_failure += POLL_SECONDS
        if running and self._seconds_since_failure < _GRACE_SECONDS:
            return None
        outcome = self._failure or self._ranks[0].mailbox.outcome()
        self.kill()
        return outcome

    def kill(self) -> None:
        for rank in self._ranks:
            rank.process.kill()
        for rank in self._ranks:
            rank.process.wait()
        self._folder.cleanup()

    def _start(self, orders: WorkerArgs) -> _Rank:
        mailbox = Mailbox(Path(self._folder.name, str(orders.place.rank)))
        mailbox.give(orders)
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "trainkit.launch.worker", str(mailbox.folder), str(os.getpid())],
            stdin=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            # Ctrl-C reaches the launcher alone, which passes it on once.
            start_new_session=True,
        )
        return _Rank(orders.place.rank, mailbox, process)

    def _failed(self, rank: _Rank) -> Failure | None:
        outcome, status = rank.mailbox.outcome(), rank.process.returncode
        if outcome:
            return outcome if isinstance(outcome, Failure) else None
        if status == -signal.SIGKILL:
            fault = f"{_name(rank)} was killed by SIGKILL, as happens when memory runs out"
            return Failure(f"{fault}; if so, raise zero_stage, {LESS_MEMORY_TO_TRAIN}")
        if status < 0:
            message = f"{_name(rank)} was killed by {signal.Signals(-status).name}"
            return Failure(message, 128 - status if status == -signal.SIGTERM else 1)
        return Failure(f"{_name(rank)} exited with status {status}")

    def _frozen(self, rank: _Rank) -> Failure | None:
        """The ranks watch each other. This is for when all of a node's are frozen, or have yet to meet."""
        pulse = rank.mailbox.pulse.stat().st_mtime_ns if rank.mailbox.pulse.exists() else 0
        rank.silent_seconds = rank.silent_seconds + POLL_SECONDS if pulse == rank.pulse else 0.0
        rank.pulse = pulse
        if rank.silent_seconds <= self._silence + _GRACE_SECONDS:
            return None
        return Failure(f"{_name(rank)} has been silent for {self._silence:g} s: it is frozen")


def _name(rank: _Rank) -> str:
    return f"rank {rank.number} on {socket.gethostname()}"
