"""Heartbeats, which distinguish a dead rank from a slow one, and end every rank when one fails."""

import os
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from torch import distributed

from trainkit.comm import name_ranks
from trainkit.parallel.group.failure import Failure

BEAT_SECONDS = 0.25
_VERDICT_KEY, _FINISHED = "verdict", b"over"
_LATEST_ROUND_KEY = "newest forming"
_NETWORK_WORDS = ("gloo", "nccl", "connection")


class Heartbeat:
    """Each rank increments its key in the store and monitors the next rank's, so the load is one ring.

    The first failure that any rank posts is the job's verdict. A rank may be stuck in a collective for good,
    so a thread passes the verdict to `announce`, and then ends the process.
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
        self._store_replies = 0
        self._local_failure: Failure | None = None
        self._ending = threading.Lock()
        self._stopped = threading.Event()
        self._beating = threading.Thread(target=self._beat, name="trainkit-heartbeat", daemon=True)
        self._beating.start()
        threading.Thread(target=self._monitor_store, name="trainkit-watch", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()
        self._beating.join(self._silence)

    def dismiss_all(self) -> None:
        """Stop the monitoring on every rank, for a rank that exits normally while others may go on."""
        with suppress(distributed.DistError):
            self._store.compare_set(_VERDICT_KEY, "", _FINISHED.decode())
        self.stop()
        _wait_for_readers()

    def report(self, error: BaseException) -> None:
        """Post this rank's error. Returns only if it is the job's first, for the caller to raise."""
        local = Failure.of(error, self._rank, self._hosts[self._rank])
        names_network = any(word in str(error).lower() for word in _NETWORK_WORDS)
        is_network = isinstance(error, distributed.DistError) or (
            isinstance(error, RuntimeError) and names_network
        )
        cause = (self._missing_rank() if is_network else None) or local
        self._local_failure = local
        verdict = self._post(cause)
        if verdict != local:
            self._exit_process(verdict)
        self._stopped.set()
        _wait_for_readers()

    def _beat(self) -> None:
        next_rank, last_heard, silent_beats = (self._rank + 1) % len(self._hosts), 0, 0
        try:
            # Count silence in beats, not by the clock: a job that is suspended entirely has lost no rank.
            while not self._stopped.wait(BEAT_SECONDS):
                self._store.add(f"beat/{self._rank}", 1)
                heard = self._store.add(f"beat/{next_rank}", 0)
                silent_beats, last_heard = (silent_beats + 1 if heard == last_heard else 0), heard
                self._store_replies += 1
                if silent_beats * BEAT_SECONDS > self._silence:
                    self._post(self._silent(name_ranks([next_rank], self._hosts)))
                if self._store.check([_VERDICT_KEY]):
                    self._handle_verdict(self._store.get(_VERDICT_KEY))
        except distributed.DistError:
            self._exit_process(self._lost_store())

    def _handle_verdict(self, verdict: bytes) -> None:
        if verdict == _FINISHED:
            self._stopped.set()
        elif (failure := Failure.from_json(verdict)) != self._local_failure:
            self._exit_process(failure)

    def _monitor_store(self) -> None:
        """A frozen store blocks the heartbeat thread, so another must notice."""
        replies, silent_beats = 0, 0
        while not self._stopped.wait(BEAT_SECONDS):
            before, replies = replies, self._store_replies
            silent_beats = silent_beats + 1 if replies == before else 0
            if silent_beats * BEAT_SECONDS > self._silence:
                self._exit_process(self._silent(self._store_name))

    def _missing_rank(self) -> Failure | None:
        """Find the rank behind a broken connection: the one whose heartbeat has stopped."""
        keys = [f"beat/{rank}" for rank in range(len(self._hosts))]
        try:
            before = [self._store.add(key, 0) for key in keys]
            time.sleep(5 * BEAT_SECONDS)
            gone = [rank for rank, key in enumerate(keys) if self._store.add(key, 0) == before[rank]]
        except distributed.DistError:
            return self._lost_store()
        return Failure(f"{name_ranks(gone, self._hosts)} went away") if gone else None

    def _silent(self, who: str) -> Failure:
        return Failure(f"{who} has been silent for {self._silence:g} s: it is frozen or disconnected")

    def _lost_store(self) -> Failure:
        return Failure(f"{self._store_name} went away")

    def _post(self, failure: Failure) -> Failure:
        try:
            first = self._store.compare_set(_VERDICT_KEY, "", failure.to_json())
        except distributed.DistError:
            return failure
        return failure if first == _FINISHED else Failure.from_json(first)

    def _exit_process(self, failure: Failure) -> None:
        if self._stopped.is_set():
            return
        self._ending.acquire()
        try:
            self._announce(failure)
            _wait_for_readers()
        finally:
            os._exit(failure.status)


def heartbeat_store(store: distributed.Store, prefix: str) -> distributed.Store:
    """The heartbeat keys of the rendezvous round that has this prefix."""
    return distributed.PrefixStore(f"{prefix}/watch", store)


def supersede(store: distributed.Store, prefix: str) -> None:
    """End an elastic job's previous round, whose ranks may still run if only their launcher was lost."""
    if store.check([_LATEST_ROUND_KEY]):
        verdict = Failure("the job has restarted without this node").to_json()
        heartbeat_store(store, store.get(_LATEST_ROUND_KEY).decode()).compare_set(_VERDICT_KEY, "", verdict)
    store.set(_LATEST_ROUND_KEY, prefix)


def job_is_running(store: distributed.Store) -> bool:
    if not store.check([_LATEST_ROUND_KEY]):
        return False
    beats = heartbeat_store(store, store.get(_LATEST_ROUND_KEY).decode())
    before = beats.add("beat/0", 0)
    time.sleep(8 * BEAT_SECONDS)
    return beats.add("beat/0", 0) > before


def _wait_for_readers() -> None:
    """The store may end with this process or its launcher, and the other ranks have yet to read it."""
    time.sleep(3 * BEAT_SECONDS)
