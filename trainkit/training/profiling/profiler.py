"""Follows a run's steps, and writes `"profile"` rows, `profile.json` and traces."""

import json
import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from trainkit.config.training import TrainingConfig
from trainkit.model.placement import using_tf32
from trainkit.model.transformer import NativeModel
from trainkit.parallel.phases import BESIDE_TRAINING, PHASES, UNTIMED, PhaseTimer, RunningPhaseTimer
from trainkit.peers import DistContext
from trainkit.records import Step
from trainkit.storage import replacing, write_text
from trainkit.training.journal import NullMetricsWriter
from trainkit.training.profiling.advice import advice_for
from trainkit.training.profiling.arithmetic import FlopCounter, measure_peak_flops
from trainkit.training.profiling.layers import DIRECTIONS, time_embeddings, time_layers
from trainkit.training.profiling.summary import summary_lines

logger = logging.getLogger(__name__)

PROFILE_FILE = "profile.json"


class Profiler:
    """That of a run without profiling."""

    clock: PhaseTimer = UNTIMED

    def follow(self, steps: Iterable[Step]) -> Iterable[Step]:
        return steps

    def end_step(self, step: Step) -> None:
        return

    def finish(self) -> None:
        return


@dataclass(frozen=True)
class _Reading:
    """What a rank has spent and done since its loop began, when `step` is over."""

    step: int = 0
    time: float = 0.0
    flops: float = 0.0
    phases: dict[str, float] = field(default_factory=dict)
    layers: dict[str, float] = field(default_factory=dict)

    def since(self, before: "_Reading") -> dict[str, Any]:
        seconds = {name: self.phases.get(name, 0.0) - before.phases.get(name, 0.0) for name in PHASES}
        return {"steps": self.step - before.step, "wall_seconds": self.time - before.time, "seconds": seconds}

    def layers_since(self, before: "_Reading") -> dict[str, dict[str, float]]:
        def spent(phase: str) -> float:
            return self.layers.get(phase, 0.0) - before.layers.get(phase, 0.0)

        names = [phase.removesuffix(" forward") for phase in self.layers if phase.endswith(" forward")]
        return {name: {each: spent(f"{name} {each}") for each in DIRECTIONS} for name in names}


class RunningProfiler(Profiler):
    """All ranks call it alike. `model` is this rank's part of the one that `arithmetic` counts."""

    clock: RunningPhaseTimer

    def __init__(
        self,
        config: TrainingConfig,
        model: NativeModel,
        arithmetic: FlopCounter,
        world: DistContext,
        metrics_writer: NullMetricsWriter,
    ) -> None:
        self._config = config
        self._device = model.device
        self._arithmetic = arithmetic
        self._world = world
        self._metrics_writer = metrics_writer
        self._flops = 0.0
        self._uncounted: dict[str, float] = defaultdict(float)
        self._trace: torch.profiler.profile | None = None
        self._start = self._warm = self._reported = self._before_last = self._last = _Reading()
        self.clock = RunningPhaseTimer(model.device, world.meter)
        self._layer_clock = RunningPhaseTimer(model.device, world.meter)
        # FSDP waits for its own streams where no clock sees it. A trace alone keeps their overlap.
        world.meter.timer.serializes = config.sums_profile_up or bool(config.profile_interval)
        time_embeddings(model, self.clock)
        if config.profile_layers:
            time_layers(model, self._layer_clock)

    def follow(self, steps: Iterable[Step]) -> Iterator[Step]:
        """The same steps, with the wait for each counted as `data`."""
        waiting, start = iter(steps), self._read(0)
        while True:
            with self.clock.phase("data"):
                step = next(waiting, None)
            if step is None:
                return
            if not self._last.step:
                self._start = self._reported = replace(start, step=step.number - 1)
            yield step

    def end_step(self, step: Step) -> None:
        grid, interval = self._config.grid(self._world.size), self._config.profile_interval
        # Ranks that split a micro-batch all hold it, and count an even share.
        self._flops += sum(map(self._arithmetic.of, step.batches)) * grid.data / self._world.size
        self._before_last, self._last = self._last, self._read(step.number)
        self._warm = self._warm if self._warm.step else self._last
        if interval and step.number % interval == 0:
            for rank, row in enumerate(self._world.control.gather(self._last.since(self._reported))):
                self._metrics_writer.append({"event": "profile", "step": step.number, "rank": rank, **row})
            self._reported = self._last
        self._steer_trace(step.number - self._warm.step)

    def finish(self) -> None:
        self._save_trace()
        if not (self._config.sums_profile_up and self._last.step):
            return
        # The first step fills caches, builds kernels and reads the first bucket.
        first = self._warm if self._last.step > self._warm.step else self._start
        ranks = self._world.control.gather(self._own_figures(first))
        if self._world.is_leader:
            profile, path = self._combined(first, ranks), Path(self._config.model_path) / PROFILE_FILE
            write_text(path, json.dumps(profile, indent=2) + "\n")
            logger.info("%s\nThe figures are in %s", "\n".join(summary_lines(profile)), path)

    def _read(self, step: int) -> _Reading:
        phases = {name: seconds - self._uncounted[name] for name, seconds in self.clock.read().items()}
        time = self.clock.last_read - sum(self._uncounted.values())
        return _Reading(step, time, self._flops, phases, self._layer_clock.read())

    @contextmanager
    def _off_the_clock(self) -> Iterator[None]:
        """For the profiler's own work, which could otherwise pass for a short run's largest cost."""
        before = self.clock.read()
        yield
        self._world.control.barrier()  # Or the quicker ranks would count their wait in the next step.
        for name, seconds in self.clock.read().items():
            self._uncounted[name] += seconds - before.get(name, 0.0)

    def _own_figures(self, first: _Reading) -> dict[str, Any]:
        figures = self._last.since(first)
        training = figures["wall_seconds"] - figures["seconds"]["validation"] - figures["seconds"]["saving"]
        self._world.control.barrier()  # Ranks that share a machine measure it together, as they train.
        with using_tf32(self._config.allow_tf32, self._device):
            ceiling = measure_peak_flops(self._device, self._config.torch_compute_dtype)
        flops = self._last.flops - first.flops
        return {
            "rank": self._world.rank,
            **figures,
            "flops": flops,
            "flops_per_second": flops / training,
            "ceiling_flops_per_second": ceiling,
            **({"layers": self._last.layers_since(first)} if self._config.profile_layers else {}),
        }

    def _combined(self, first: _Reading, ranks: list[dict[str, Any]]) -> dict[str, Any]:
        """Times are means over the ranks, and arithmetic is their sum."""
        seconds = {name: fmean(each["seconds"][name] for each in ranks) for name in PHASES}
        largest = max(PHASES, key=seconds.__getitem__)
        sums = ("flops", "flops_per_second", "ceiling_flops_per_second")
        return {
            "first_step": first.step + 1,
            "last_step": self._last.step,
            "steps": self._last.step - first.step,
            "device": self._device.type,
            "compute_dtype": self._config.compute_dtype,
            "wall_seconds": fmean(each["wall_seconds"] for each in ranks),
            "seconds": seconds,
            **({"layers": _mean_layers(ranks)} if self._config.profile_layers else {}),
            **{key: sum(each[key] for each in ranks) for key in sums},
            "largest_cost": largest,
            "advice": self._advice(largest, seconds, first),
            "ranks": ranks,
        }

    def _advice(self, largest: str, seconds: dict[str, float], first: _Reading) -> str:
        """No option spares the validation and the save that end a run, and they can outweigh a short one."""
        earlier = self._before_last.since(first)["seconds"]
        closing = [name for name in BESIDE_TRAINING if not earlier[name]]
        if largest not in closing:
            return advice_for(largest, self._config, self._device)
        recurring = max((name for name in PHASES if name not in closing), key=seconds.__getitem__)
        advice = advice_for(recurring, self._config, self._device)
        return f"it came only at the run's end. The largest that recurs is {recurring}: {advice}"

    def _steer_trace(self, warm_steps: int) -> None:
        if self._config.profile_trace_steps and not warm_steps:
            with self._off_the_clock():
                self._trace = torch.profiler.profile(record_shapes=True)
                self._trace.start()
        elif warm_steps == self._config.profile_trace_steps:
            self._save_trace()

    def _save_trace(self) -> None:
        trace, self._trace = self._trace, None
        if trace is None:
            return
        if self._last.step == self._warm.step:
            trace.stop()
            logger.warning("No trace is written: it starts after the first step, and there was no other")
            return
        path = Path(self._config.model_path) / f"trace_rank{self._world.rank}.json"
        with self._off_the_clock(), replacing(path, durable=False) as draft:
            trace.stop()
            trace.export_chrome_trace(str(draft))
        logger.info("The trace is in %s, for Perfetto or chrome://tracing", path)


def _mean_layers(ranks: list[dict[str, Any]]) -> dict[str, dict[str, float]]:
    """Each over the ranks that have it."""
    tables = [each["layers"] for each in ranks]
    return {
        name: {way: fmean(each[name][way] for each in tables if name in each) for way in DIRECTIONS}
        for table in tables
        for name in table
    }
