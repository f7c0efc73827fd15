"""Times a run's phases, and writes `"profile"` rows, traces, and `profile.json` with a hint on speed."""

import json
import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Variable

from trainkit.comm import DistContext
from trainkit.config.sections.training import TrainingConfig
from trainkit.kernels.compile import can_compile_for
from trainkit.kernels.device import has_bf16_units, has_tf32_units, using_tf32
from trainkit.models.transformer import NativeModel, Stack
from trainkit.parallel.step_runner import StepRunner
from trainkit.parallel.timing import BESIDE_TRAINING, OTHER, PHASES, PhaseTimer, RunningPhaseTimer
from trainkit.records import Step
from trainkit.storage import replacing, write_text
from trainkit.training.metrics.flops import FlopCounter, measure_peak_flops
from trainkit.training.metrics.writer import NullMetricsWriter

logger = logging.getLogger(__name__)

PROFILE_FILE = "profile.json"
_DIRECTIONS = ("forward", "backward")

_FEWER_UPDATES = "a larger training.micro_batches_per_step, which changes the recipe, makes fewer updates"
_FIXED_ADVICE = {
    "copying": "a larger training.batch_size makes fewer copies",
    "embedding": "training.dropout=0 avoids its masks; it rarely matters unless the model is tiny",
    "clipping": _FEWER_UPDATES,
    "optimizer": _FEWER_UPDATES,
    "validation": "raise training.valid_steps, or drop valid_metrics, which decode the whole set",
    "saving": "raise training.save_checkpoint_steps; each new best validation is saved too",
    "other": "raise report_every, or set training.log_attention_entropy=false",
}


@dataclass(frozen=True)
class _Reading:
    """A rank's cumulative times and FLOPs at the end of `step`."""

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
        return {name: {each: spent(f"{name} {each}") for each in _DIRECTIONS} for name in names}


class Profiler:
    """All ranks call it alike. It puts its timers into `runner`, so an unprofiled run pays nothing."""

    def __init__(
        self, runner: StepRunner, counter: FlopCounter, world: DistContext, metrics_writer: NullMetricsWriter
    ) -> None:
        config, model = runner.config, runner.model
        assert isinstance(model, NativeModel)
        self._config = config
        self._device = model.device
        self._counter = counter
        self._world = world
        self._metrics_writer = metrics_writer
        self._flops = 0.0
        self._uncounted: dict[str, float] = defaultdict(float)
        self._trace: torch.profiler.profile | None = None
        self._start = self._warm = self._reported = self._before_last = self._last = _Reading()
        self._clock = runner.clock = RunningPhaseTimer(model.device, world.meter)
        self._layer_clock = RunningPhaseTimer(model.device, world.meter)
        # FSDP waits for its own streams where no clock sees it. A trace alone keeps their overlap.
        world.meter.timer.serializes = config.sums_profile_up or bool(config.profile_interval)
        _time_embeddings(model, self._clock)
        if config.profile_layers:
            _time_layers(model, self._layer_clock)

    def follow(self, steps: Iterable[Step]) -> Iterator[Step]:
        """Yields the steps, with the wait for each counted as `data`."""
        waiting, start = iter(steps), self._read(0)
        while True:
            with self._clock.phase("data"):
                step = next(waiting, None)
            if step is None:
                return
            if not self._last.step:
                self._start = self._reported = replace(start, step=step.number - 1)
            yield step

    def end_step(self, step: Step) -> None:
        dims, interval = self._config.parallel_dims(self._world.size), self._config.profile_interval
        # Ranks that split a micro-batch all hold it, and count an even share.
        self._flops += sum(map(self._counter.of, step.batches)) * dims.data / self._world.size
        self._before_last, self._last = self._last, self._read(step.number)
        self._warm = self._warm if self._warm.step else self._last
        if interval and step.number % interval == 0:
            for rank, row in enumerate(self._world.control.gather(self._last.since(self._reported))):
                self._metrics_writer.append({"event": "profile", "step": step.number, "rank": rank, **row})
            self._reported = self._last
        self._update_trace(step.number - self._warm.step)

    def finish(self) -> None:
        self._save_trace()
        if not (self._config.sums_profile_up and self._last.step):
            return
        # The first step fills caches, builds kernels and reads the first bucket.
        first = self._warm if self._last.step > self._warm.step else self._start
        ranks = self._world.control.gather(self._local_figures(first))
        if self._world.is_leader:
            profile, path = self._combined(first, ranks), Path(self._config.model_path) / PROFILE_FILE
            write_text(path, json.dumps(profile, indent=2) + "\n")
            logger.info("%s\nThe figures are in %s", "\n".join(_summary_lines(profile)), path)

    def _read(self, step: int) -> _Reading:
        phases = {name: seconds - self._uncounted[name] for name, seconds in self._clock.read().items()}
        time = self._clock.last_read - sum(self._uncounted.values())
        return _Reading(step, time, self._flops, phases, self._layer_clock.read())

    @contextmanager
    def _off_the_clock(self) -> Iterator[None]:
        """Excludes the profiler's overhead, which could otherwise be a short run's largest cost."""
        before = self._clock.read()
        yield
        self._world.control.barrier()  # Or the quicker ranks would count their wait in the next step.
        for name, seconds in self._clock.read().items():
            self._uncounted[name] += seconds - before.get(name, 0.0)

    def _local_figures(self, first: _Reading) -> dict[str, Any]:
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
        """Times are means over the ranks, and FLOPs are their sum."""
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
        """Skips the final validation and save, which can dominate a short run, but no option avoids."""
        earlier = self._before_last.since(first)["seconds"]
        closing = [name for name in BESIDE_TRAINING if not earlier[name]]
        if largest not in closing:
            return advice_for(largest, self._config, self._device)
        recurring = max((name for name in PHASES if name not in closing), key=seconds.__getitem__)
        advice = advice_for(recurring, self._config, self._device)
        return f"it came only at the run's end. The largest that recurs is {recurring}: {advice}"

    def _update_trace(self, warm_steps: int) -> None:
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
    """Each block's mean times over the ranks that have it."""
    by_rank = [each["layers"] for each in ranks]
    return {
        name: {way: fmean(each[name][way] for each in by_rank if name in each) for way in _DIRECTIONS}
        for layers in by_rank
        for name in layers
    }


def _time_embeddings(model: NativeModel, clock: PhaseTimer) -> None:
    def timed(embed: Callable[..., Tensor], *arguments: Any) -> Tensor:
        with clock.phase("embedding"):
            return embed(*arguments)

    for _, stack in _stacks(model):
        stack.embed = partial(timed, stack.embed)  # type: ignore[method-assign]


def _time_layers(model: NativeModel, clock: RunningPhaseTimer) -> None:
    """Gives `clock` phases such as "decoder.layers.2 backward", for the blocks that this rank has."""

    def enter_backward(name: str, _gradient: Tensor) -> None:
        clock.switch(f"{name} backward")
        # Above frozen embeddings no gradient leaves the first block, and the pass simply ends there.
        Variable._execution_engine.queue_callback(lambda: clock.switch(OTHER))

    def timed(name: str, forward: Callable[..., Tensor], hidden: Tensor, *others: Any) -> Tensor:
        # A separate view shows when the gradient leaves this block, whatever else reads `hidden`.
        hidden = hidden.view_as(hidden)
        with clock.phase(f"{name} forward"):
            output = forward(hidden, *others)
        if output.requires_grad:
            output.register_hook(partial(enter_backward, name))
        if hidden.requires_grad:
            hidden.register_hook(lambda _: clock.switch(OTHER))
        return output

    for path, stack in _stacks(model):
        for number, block in enumerate(stack.layers):
            if block is not None:
                block.forward = partial(timed, f"{path}.layers.{number}", block.forward)


def _stacks(model: NativeModel) -> list[tuple[str, Stack]]:
    return [(name, getattr(model, name)) for name in model.architecture.stacks]


def _summary_lines(profile: dict[str, Any]) -> Iterator[str]:
    """`profile.json` as lines for the terminal. Times are means over the ranks."""
    steps, seconds = profile["steps"], profile["wall_seconds"]
    of_ranks = f", as the mean of {len(profile['ranks'])} ranks" * (len(profile["ranks"]) > 1)
    yield f"Profile of steps {profile['first_step']} to {profile['last_step']}{of_ranks}"
    yield f"  {'phase':<14}{'seconds':>10}{'ms per step':>12}{'share':>8}"
    for name, spent in {**profile["seconds"], "all": seconds}.items():
        yield f"  {name:<14}{spent:>10,.2f}{1000 * spent / steps:>12,.1f}{spent / seconds:>8.1%}"
    if layers := profile.get("layers"):
        yield f"  {'ms per step':<20}" + "".join(f"{each:>12}" for each in _DIRECTIONS)
        for name, times in layers.items():
            yield f"  {name:<20}" + "".join(f"{1000 * times[each] / steps:>12,.1f}" for each in _DIRECTIONS)
    achieved, ceiling = profile["flops_per_second"], profile["ceiling_flops_per_second"]
    yield (
        f"Without validation and saving: {_rate(achieved)}, which is {achieved / ceiling:.0%} of the"
        f" {_rate(ceiling)} that {profile['compute_dtype']} matrix products alone reach here"
    )
    yield f"The largest cost is {profile['largest_cost']}: {profile['advice']}"


def _rate(flops: float) -> str:
    return f"{flops / 1e12:,.1f} TFLOP/s" if flops >= 1e13 else f"{flops / 1e9:,.1f} GFLOP/s"


def advice_for(phase: str, config: TrainingConfig, device: torch.device) -> str:
    """Names an option that would shorten `phase`, which the recipe has not tried and the device supports."""
    if phase in _FIXED_ADVICE:
        return _FIXED_ADVICE[phase]
    if phase == "data":
        return f"training.num_workers={config.num_workers + 1} prepares batches while the model computes"
    return next(
        _for_communication(config) if phase == "communication" else _for_passes(phase, config, device)
    )


def _for_communication(config: TrainingConfig) -> Iterator[str]:
    if config.pipeline_parallel_size > 1:
        yield "a larger training.micro_batches_per_step leaves the pipeline's stages idle less"
    if config.parallel_dims(config.world_size).is_split or config.parallel_mode == "tensor_parallel":
        yield "a smaller training.tensor_parallel_size or sequence_parallel_size, if the model still fits"
    if not config.overlap_comm_compute:
        yield "training.overlap_comm_compute=true sends gradients during the backward pass"
    if config.zero_stage > 1:
        yield f"training.zero_stage={config.zero_stage - 1} sends less, if the model still fits"
    if config.gradient_compression == "none":
        yield "training.gradient_compression=bf16, which is lossy, halves what is sent"
    yield _FEWER_UPDATES


def _for_passes(phase: str, config: TrainingConfig, device: torch.device) -> Iterator[str]:
    if phase == "backward" and config.use_ckpting:
        yield "training.use_ckpting=[] turns off activation checkpointing, if the activations fit"
    if config.compute_dtype == "fp32" and has_bf16_units(device):
        yield "training.compute_dtype=bf16 uses this device's faster matrix units"
    if config.compute_dtype != "fp32" and device.type == "cpu" and not has_bf16_units(device):
        yield "training.compute_dtype=fp32, as this processor has no 16-bit matrix units"
    if config.compute_dtype == "fp32" and has_tf32_units(device) and not config.allow_tf32:
        yield "training.allow_tf32=true uses this device's faster matrix units"
    if phase == "loss":
        yield "a smaller src_vocab_size or tgt_vocab_size shrinks the output layer"
    if device.type == "cuda" and any(config.attention_dropout):
        yield "training.attention_dropout=0 lets attention use its fused kernel"
    if not config.torch_compile and can_compile_for(device):
        caveat = ", though ReLU and layer norm gain nothing on a CPU" if device.type == "cpu" else ""
        yield f"training.torch_compile=true fuses what lies between the matrix products{caveat}"
    yield "it is mostly matrix products, so use more ranks (training.world_size) or a smaller model"
