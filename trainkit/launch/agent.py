"""torch's elastic agent, with ranks that save before they stop and errors that are not all retried."""

import logging
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch.distributed import DistStoreError
from torch.distributed.elastic.agent.server import api as elastic

from trainkit.config.launcher import RankEnv
from trainkit.config.recipe import Recipe
from trainkit.errors import LESS_MEMORY_TO_TRAIN, Interrupted, RunError
from trainkit.launch.rendezvous import JobOver, StaticRendezvous, make_rendezvous
from trainkit.launch.worker import Mailbox, Outcome, WorkerArgs
from trainkit.parallel.group.failure import Failure
from trainkit.training.rank import TrainResult
from trainkit.training.signals import StopRequest

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.1
# Long enough for the surviving ranks to report the failure to the other nodes.
_GRACE_SECONDS = 3


def launch(recipe: Recipe) -> TrainResult:
    """Runs this node's ranks until the job is over."""
    with StopRequest(announces=False) as stop:
        stop.is_immediate = True
        try:
            _Agent(recipe, make_rendezvous(recipe.training), stop).run()
        except JobOver as over:
            outcome = over.outcome
        else:
            raise RunError("the job was closed while this node waited to join it")
    if isinstance(outcome, TrainResult):
        return outcome
    raise (
        Interrupted(stop.signal_number) if stop.signal_number and outcome.is_by_signal else outcome.as_error()
    )


@dataclass
class _Rank:
    number: int
    mailbox: Mailbox
    process: subprocess.Popen[bytes]
    heartbeat: int = 0
    silent_seconds: float = 0.0


class _RankProcesses:
    """The rank processes of one node, for one rendezvous round."""

    def __init__(self, all_args: Sequence[WorkerArgs]) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="trainkit-ranks-", ignore_cleanup_errors=True)
        self._silence = all_args[0].silence
        self._failure: Failure | None = None
        self._seconds_since_failure = 0.0
        self._ranks = [self._start(args) for args in all_args]

    @property
    def pids(self) -> list[int]:
        return [rank.process.pid for rank in self._ranks]

    def ask_to_stop(self) -> None:
        for rank in self._ranks:
            rank.process.terminate()

    def poll(self) -> Outcome | None:
        """Call it every `_POLL_SECONDS`. Once it returns an outcome, no process is left."""
        running = [rank for rank in self._ranks if rank.process.poll() is None]
        for rank in self._ranks:
            self._failure = self._failure or (self._frozen(rank) if rank in running else self._failed(rank))
        if self._failure:
            self._seconds_since_failure += _POLL_SECONDS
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

    def _start(self, args: WorkerArgs) -> _Rank:
        mailbox = Mailbox(Path(self._folder.name, str(args.place.rank)))
        mailbox.write_args(args)
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "trainkit.launch.worker", str(mailbox.folder), str(os.getpid())],
            stdin=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            # Ctrl-C reaches the launcher alone, which passes it on once.
            start_new_session=True,
        )
        return _Rank(args.place.rank, mailbox, process)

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
        """Detects a frozen rank when its peers cannot: all of them are frozen, or have yet to connect."""
        heartbeat = rank.mailbox.heartbeat.stat().st_mtime_ns if rank.mailbox.heartbeat.exists() else 0
        rank.silent_seconds = rank.silent_seconds + _POLL_SECONDS if heartbeat == rank.heartbeat else 0.0
        rank.heartbeat = heartbeat
        if rank.silent_seconds <= self._silence + _GRACE_SECONDS:
            return None
        return Failure(f"{_name(rank)} has been silent for {self._silence:g} s: it is frozen")


def _name(rank: _Rank) -> str:
    return f"rank {rank.number} on {socket.gethostname()}"


class _Agent(elastic.SimpleElasticAgent):
    def __init__(self, recipe: Recipe, rendezvous: StaticRendezvous, stop: StopRequest) -> None:
        self._recipe, self._config = recipe, recipe.training
        self._handler = rendezvous
        self._stop = stop
        self._ranks: _RankProcesses | None = None
        self._restarts = 0
        spec = elastic.WorkerSpec(
            "trainer",
            self._config.node_size,
            rendezvous,
            entrypoint=sys.executable,
            monitor_interval=_POLL_SECONDS,
        )
        super().__init__(spec)

    def _rendezvous(self, worker_group: elastic.WorkerGroup) -> None:
        while True:
            try:
                return super()._rendezvous(worker_group)
            except DistStoreError:
                self._handle_outcome(Failure("a node went away during the rendezvous"))

    def _start_workers(self, worker_group: elastic.WorkerGroup) -> dict[int, Any]:
        config, rendezvous = self._config, self._handler
        numbers = tuple(config.gpu_ranks or (worker.global_rank for worker in worker_group.workers))
        size = worker_group.workers[0].world_size if config.elastic else config.world_size
        silence = config.elastic.heartbeat_timeout if config.elastic else config.timeout
        level = logging.getLogger("trainkit").getEffectiveLevel()
        values = self._recipe.model_dump(exclude_unset=True)
        store = *rendezvous.address, True, rendezvous.tunnel_port
        places = [
            RankEnv("trainkit", rank, size, local_rank, numbers, *store)
            for local_rank, rank in enumerate(numbers)
        ]
        self._stop.is_immediate = False
        self._ranks = _RankProcesses(
            [WorkerArgs(values, place, silence, rendezvous.job, level) for place in places]
        )
        elsewhere = "" if 0 in numbers else "; rank 0's node shows the progress"
        logger.info("Started rank(s) %s of %d%s", ", ".join(map(str, numbers)), size, elsewhere)
        return dict(enumerate(self._ranks.pids))

    def _monitor_workers(self, worker_group: elastic.WorkerGroup) -> elastic.RunResult:
        assert self._ranks
        if self._stop.signal_number:
            raise JobOver(self._stop_ranks())
        if outcome := self._ranks.poll():
            self._ranks = None
            self._handle_outcome(outcome)
            self._handler.needs_new_round = True
        return elastic.RunResult(elastic.WorkerState.HEALTHY)

    def _stop_workers(self, worker_group: elastic.WorkerGroup, *_: Any, **__: Any) -> None:
        """Stops the ranks before a new rendezvous round."""
        if self._ranks:
            logger.info("A node is joining, so the job saves and restarts with it")
            self._handle_outcome(self._stop_ranks())
        self._stop.is_immediate = True

    def _shutdown(self, *_: Any, **__: Any) -> None:
        if self._ranks:
            self._ranks.kill()

    def _stop_ranks(self) -> Outcome:
        """Waits for the ranks to finish their step and save, however long. A frozen rank ends the wait."""
        assert self._ranks
        self._ranks.ask_to_stop()
        while not (outcome := self._ranks.poll()):
            time.sleep(_POLL_SECONDS)
        self._ranks = None
        return outcome

    def _handle_outcome(self, outcome: Outcome) -> None:
        """Raises `JobOver`, unless the job goes on."""
        limits = self._config.elastic
        if isinstance(outcome, TrainResult):
            self._handler.announce_end(outcome)
            raise JobOver(outcome)
        if not (limits and outcome.may_pass) or self._stop.signal_number:
            raise JobOver(outcome)
        if outcome.is_by_signal:
            return  # A node left or came in good order, which is no failure.
        self._restarts += 1
        if self._restarts > limits.max_restarts:
            limit = f"Giving up after {limits.max_restarts} restart(s) (elastic.max_restarts)."
            raise JobOver(Failure(f"{outcome.message}\n{limit}"))
        logger.warning("%s\nRestart %d of at most %d", outcome.message, self._restarts, limits.max_restarts)
