"""Times the steps, and tells what each rank holds and has sent."""

from collections.abc import Iterable, Iterator
from typing import Any

from trainkit.checkpoint.state import TrainingState
from trainkit.parallel.passes import StepRunner
from trainkit.parallel.statistics import Stopwatch, bytes_of, peak_bytes
from trainkit.peers import DistContext
from trainkit.records import Step


class RankUsage:
    """Times are of training steps alone. They and the traffic count from this start of the run."""

    def __init__(self, state: TrainingState, passes: StepRunner, world: DistContext) -> None:
        self._state = state
        self._passes = passes
        self._world = world
        self._steps = 0
        self._stopwatch = Stopwatch(world.meter)

    def follow(self, steps: Iterable[Step]) -> Iterator[Step]:
        """The same steps. The time of each starts when it is asked for."""
        self._stopwatch.start()
        for step in steps:
            yield step
            self._stopwatch.start()

    def end_step(self) -> float:
        """Returns the step's seconds."""
        self._steps += 1
        return self._stopwatch.lap()

    def of_all_ranks(self) -> list[dict[str, Any]]:
        state, world, sequence = self._state, self._world, self._passes.sequence
        grid = self._passes.config.grid(world.size)
        return world.control.gather(
            {
                "rank": world.rank,
                "host": world.hosts[world.rank],
                **({"place": grid.places()[world.rank]} if grid.is_split else {}),
                "parameter_bytes": bytes_of(state.layout.parameters.values())
                + sum(each.nbytes for each in state.frozen.values()),
                "optimizer_bytes": bytes_of(state.optimizer.state().values()),
                "peak_bytes": peak_bytes(state.model.device),
                "bytes_sent": round(world.meter.bytes_sent),
                "bytes_sent_per_step": round(self._stopwatch.bytes_sent / self._steps),
                "compression_ratio": world.meter.compression_ratio,
                "steps": self._steps,
                **self._stopwatch.totals(),
                **({key: sequence.work[key] for key in ("tokens", "attention_pairs")} if sequence else {}),
            }
        )
