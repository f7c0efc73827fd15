"""Times the steps, and tells what each rank holds and has sent."""

import time
from typing import Any

from trainkit.checkpoint.state import TrainingState
from trainkit.parallel.statistics import bytes_of, peak_bytes
from trainkit.peers import Team


class Usage:
    """Times are of training steps alone. They and the traffic count from this start of the run."""

    def __init__(self, state: TrainingState, team: Team) -> None:
        self._state = state
        self._team = team
        self._steps = 0
        self._seconds = self._seconds_waiting = 0.0
        self.start_step()

    def start_step(self) -> None:
        self._started, self._waited_before = time.perf_counter(), self._team.meter.seconds_waiting

    def end_step(self) -> float:
        """Returns the step's seconds."""
        seconds = time.perf_counter() - self._started
        self._steps += 1
        self._seconds += seconds
        self._seconds_waiting += self._team.meter.seconds_waiting - self._waited_before
        return seconds

    def of_all_ranks(self) -> list[dict[str, Any]]:
        state, team = self._state, self._team
        return team.control.gather(
            {
                "rank": team.rank,
                "host": team.hosts[team.rank],
                "parameter_bytes": bytes_of(state.layout.parameters.values()),
                "optimizer_bytes": bytes_of(state.optimizer.state().values()),
                "peak_bytes": peak_bytes(state.model.device),
                "bytes_sent": round(team.meter.bytes_sent),
                "compression_ratio": team.meter.compression_ratio,
                "steps": self._steps,
                "seconds_computing": self._seconds - self._seconds_waiting,
                "seconds_waiting": self._seconds_waiting,
            }
        )
