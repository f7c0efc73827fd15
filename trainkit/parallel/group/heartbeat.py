"""Heartbeats. They tell a dead rank from a slow one, and end every rank when one fails."""

import os
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from torch import distributed

from trainkit.comm import name_ranks
from trainkit.parallel.group.failure import Failure

BEAT_SECONDS = 0.25
_VERDICT, _ALL_IS_WELL = "verdict", b"over"
_NEWEST = "newest forming"
_NETWORK_WORDS = ("gloo", "nccl", "connection")


class Heartbeat:
    """Each rank counts up its own key, and listens to the next rank's, so the load is one ring.

    The first failure that anyone posts is the job's verdict. A rank may be stuck in a collective for good,
    so a thread hands the verdict to `announce`, and then ends the process.
    """

    def __init__(
        self,
        store: distributed.Store,
        rank: int,
        hosts: Sequence[str],
        store_name: str,
        silence: float,
        announce: Callable[[Failure], None],
    ) -> None:
        self._store = store
        self._rank = rank
        self._hosts = hosts
        self._store_name = store_name
        self._silence = silence
        self._announce = announce
        self._answers = 0
        self._own: Failure | None = None
        self._ending = threading.Lock()
        self._stopped = threading.Event()
        self._beating = threading.Thread(target=self._beat, name="trainkit-heartbeat", daemon=True)
        self._beating.start()
        threading.Thread(target=self._mind_the_store, name="trainkit-watch", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()
        self._beating.join(self._silence)

    def dismiss_all(self) -> None:
        """Ends the watch on every rank, for a rank that leaves in peace while others may go on."""
        with suppress(distributed.DistError):
            self._store.compare_set(_VERDICT, "", _ALL_IS_WELL.decode())
        self.stop()
        _linger()

    def report(self, error: BaseException) -> None:
        """Posts this rank's error. Returns only if it is the job's first, for the caller to raise."""
        own = Failure.of(error, self._rank, self._hosts[self._rank])
        is_network = isinstance(error, RuntimeError) and any(
            word in str(error).lower() for word in _NETWORK_WORDS
        )
        cause = (
            self._missing_rank() if is_network or isinstance(error, distributed.DistError) else None
        ) or own
        self._own = own
        verdict = self._post(cause)
        if verdict != own:
            self._end(verdict)
        self._stopped.set()
        _linger()

    def _beat(self) -> None:
        following, last_heard, silent_beats = (self._rank + 1) % len(self._hosts), 0, 0
        try:
            # Silence is counted in beats, not by the clock: a job that is suspended whole has lost no rank.
            while not self._stopped.wait(BEAT_SECONDS):
                self._store.add(f"beat/{self._rank}", 1)
                heard = self._store.add(f"beat/{following}", 0)
                silent_beats, last_heard = (silent_beats + 1 if heard == last_heard else 0), heard
                self._answers += 1
                if silent_beats * BEAT_SECONDS > self._silence:
                    self._post(self._silent(name_ranks([following], self._hosts)))
                if self._store.check([_VERDICT]):
                    self._obey(self._store.get(_VERDICT))
        except distributed.DistError:
            self._end(self._lost_store())

    def _obey(self, verdict: bytes) -> None:
        if verdict == _ALL_IS_WELL:
            self._stopped.set()
        elif (failure := Failure.from_json(verdict)) != self._own:
            self._end(failure)

    def _mind_the_store(self) -> None:
        """A frozen store blocks the beating thread, so another must notice."""
        answers, silent_beats = 0, 0
        while not self._stopped.wait(BEAT_SECONDS):
            silent_beats, answers = (silent_beats + 1 if answers == self._answers else 0), self._answers
            if silent_beats * BEAT_SECONDS > self._silence:
                self._end(self._silent(self._store_name))

    def _missing_rank(self) -> Failure | None:
        """A broken connection is only the echo of a death. The dead rank is the one that stops beating."""
        keys = [f"beat/{rank}" for rank in range(len(self._hosts))]
        try:
            before = [self._store.add(key, 0) for key in keys]
            time.sleep(5 * BEAT_SECONDS)
            gone = [rank for rank, key in enumerate(keys) if self._store.add(key, 0) == before[rank]]
        except distributed.DistError:
            return self._lost_store()
        return Failure(f"{name_ranks(gone, self._hosts)} went away") if gone else None

    def _silent(self, who: str) -> Failure:
        return Failure(f"{who} has been silent for {self._silence:g} s: it is frozen, or cut off")

    def _lost_store(self) -> Failure:
        return Failure(f"{self._store_name} went away")

    def _post(self, failure: Failure) -> Failure:
        try:
            first = self._store.compare_set(_VERDICT, "", failure.to_json())
        except distributed.DistError:
            return failure
        return failure if first == _ALL_IS_WELL else Failure.from_json(first)

    def _end(self, failure: Failure) -> None:
        if self._stopped.is_set():
            return
        self._ending.acquire()
        try:
            self._announce(failure)
            _linger()
        finally:
            os._exit(failure.status)


def heartbeat_store(store: distributed.Store, prefix: str) -> distributed.Store:
    """The keys of the heartbeats of the forming that has this prefix."""
    return distributed.PrefixStore(f"{prefix}/watch", store)


def supersede(store: distributed.Store, prefix: str) -> None:
    """Ends the last forming of an elastic job, whose ranks may run on if their launcher alone was lost."""
    if store.check([_NEWEST]):
        verdict = Failure("the job has re-formed without this node").to_json()
        heartbeat_store(store, store.get(_NEWEST).decode()).compare_set(_VERDICT, "", verdict)
    store.set(_NEWEST, prefix)


def job_is_running(store: distributed.Store) -> bool:
    if not store.check([_NEWEST]):
        return False
    line = heartbeat_store(store, store.get(_NEWEST).decode())
    before = line.add("beat/0", 0)
    time.sleep(8 * BEAT_SECONDS)
    return line.add("beat/0", 0) > before


def _linger() -> None:
    """The store may go with this process or its launcher, and the others have yet to read it."""
    time.sleep(3 * BEAT_SECONDS)
