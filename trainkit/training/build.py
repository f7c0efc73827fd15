"""Builds the parts of a run from its setup, and joins them in a loop."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from typing import Any

import torch

from trainkit.checkpoint.state import TrainingState
from trainkit.checkpoint.store import CheckpointStore, Retention
from trainkit.comm import DistContext, name_ranks
from trainkit.config.loading.resolved import resolved_values, to_yaml
from trainkit.config.sections.training import TrainingConfig
from trainkit.data.stream import DataStream, prefetched
from trainkit.errors import UserError
from trainkit.formats.weights import meta_model
from trainkit.kernels.compile import why_not_compiled
from trainkit.kernels.device import has_bf16_units, has_tf32_units, training_device
from trainkit.kernels.linear import limit_onednn_caches
from trainkit.optim.schedules import LearningRate
from trainkit.parallel.step_runner import StepRunner
from trainkit.records import Step
from trainkit.resources import keep_freed_blocks
from trainkit.runs.folder import SavedStep
from trainkit.training.engine import Engine
from trainkit.training.loop import Loop, Saver, StepSchedule
from trainkit.training.memory.fit import fit_run
from trainkit.training.memory.planner import MemoryPlanner
from trainkit.training.metrics.entropy import EntropyProbe, measures_entropy
from trainkit.training.metrics.flops import FlopCounter
from trainkit.training.metrics.profiler import Profiler, RunningProfiler
from trainkit.training.metrics.reporter import RankUsage, Reporter
from trainkit.training.metrics.writer import MetricsWriter, NullMetricsWriter, check_tensorboard
from trainkit.training.model_setup import FrozenBase, build_objective, parallelize_model, training_state
from trainkit.training.progress import Progress
from trainkit.training.run.inheritance import KEEPS_STEP
from trainkit.training.run.resolve import ResolvedRun
from trainkit.training.run.resume import fingerprints, inherited_progress, report_changes, starting_progress
from trainkit.training.signals import StopRequest, watch_for_stalls
from trainkit.training.validation import Validator

logger = logging.getLogger(__name__)

# Finds where a run stands: new, resumed, going on from `train_from`, or already over.


def find_start(resolved: ResolvedRun, stream: DataStream) -> tuple[Progress, CheckpointStore]:
    """Also clears away what a killed save has left."""
    recipe, training, init_from = resolved.recipe, resolved.recipe.training, resolved.init_from
    now = fingerprints(recipe, resolved.corpora, stream.fingerprint, resolved.accum_count)
    now |= {"defaults": resolved.defaults}
    now |= {"legacy": init_from.inherited} if init_from.inherited else {}
    progress = starting_progress(recipe, resolved.saved, now)
    if init_from.state and training.reset_optim in KEEPS_STEP:
        progress = _going_on(resolved, init_from.state, stream, now)
    retention = Retention(training.keep_checkpoint, training.keep_checkpoint_every)
    checkpoints = CheckpointStore(
        resolved.run, resolved.description, resolved_values(recipe), now, retention, resolved.world.saving
    )
    checkpoints.tidy(progress.step, progress.ranking.best_step)
    if stream.has_ended(progress.cursor):
        progress = replace(progress, data_ends_at=progress.step)
    return progress, checkpoints


def _going_on(resolved: ResolvedRun, state: SavedStep, stream: DataStream, now: dict[str, Any]) -> Progress:
    """From the step of `train_from`. A new run that is over before it starts is the user's slip."""
    progress = inherited_progress(resolved.recipe, state, now)
    ended = replace(progress, data_ends_at=progress.step) if stream.has_ended(progress.cursor) else progress
    if reason := StepSchedule(resolved.recipe).reason_to_end(ended):
        hint = "lengthen the run, or set training.reset_optim: all to count from step 1"
        raise UserError(
            f"there is nothing to do: train_from is at step {progress.step}, and {reason}; {hint}"
        )
    logger.info(
        "Going on from step %d of train_from, as reset_optim is %s",
        progress.step,
        resolved.recipe.training.reset_optim,
    )
    return progress


def with_run_length(progress: Progress, step_schedule: StepSchedule, stream: DataStream) -> Progress:
    """Counts the steps in the data, but only for a learning rate that depends on their number."""
    training = step_schedule.recipe.training
    if training.step_limit or progress.data_ends_at or not training.needs_run_length:
        return progress
    logger.info("Counting the steps in %d epoch(s), for the learning rate", training.passes)
    last_step = stream.last_step(progress.cursor, progress.step + 1, step_schedule.micro_batches_at)
    if training.warmup_for(last_step) > last_step:
        logger.warning("The warm-up (%d steps) outlasts the run (%d steps)", training.warmup_steps, last_step)
    return replace(progress, data_ends_at=last_step)


# Takes the fast paths that a run's device has, and says which of the recipe's it lacks.


def tune_for_device(config: TrainingConfig, device: torch.device, world: DistContext) -> bool:
    """Returns whether the blocks are compiled. All ranks call it."""
    if device.type == "cpu" and config.shards(config.grid(world.size).holders) == 1:
        keep_freed_blocks()
    if device.type == "cpu" and config.compute_dtype != "fp32":
        limit_onednn_caches()  # torch itself sends 16-bit products there.
    if config.compute_dtype == "bf16" and not has_bf16_units(device):
        logger.warning("This %s has no bf16 matrix units, so fp32 would be faster", device.type.upper())
    if config.allow_tf32 and config.compute_dtype == "fp32" and not has_tf32_units(device):
        logger.warning("training.allow_tf32 has no effect: this %s has no TF32 units", device.type.upper())
    return config.torch_compile and _all_can_compile(device, world)


def _all_can_compile(device: torch.device, world: DistContext) -> bool:
    """All ranks or none: copies of a tensor split's activations must round alike."""
    logger.info("Compiling, which makes the first step slow unless torch has cached the kernels")
    obstacles = world.control.gather(why_not_compiled(device))
    if lacking := [rank for rank, each in enumerate(obstacles) if each]:
        where = f" on {name_ranks(lacking, world.hosts)}" if world.size > 1 else ""
        reason = obstacles[lacking[0]]
        logger.warning("Training goes on without torch_compile, which cannot work%s: %s", where, reason)
    return not lacking


@contextmanager
def build_loop(resolved: ResolvedRun, stream: DataStream) -> Iterator[tuple[Loop, Iterator[Step]] | Progress]:
    """The loop and its steps, or just the progress of a run that is over. The leader holds the run's lock."""
    recipe, step_schedule = resolved.recipe, StepSchedule(resolved.recipe)
    if resolved.world.is_leader:
        check_tensorboard(recipe)
    validator = Validator(resolved)
    progress, checkpoints = find_start(resolved, stream)
    if (reason := step_schedule.reason_to_end(progress)) and not progress.owes_validation:
        _open_metrics_writer(resolved, progress.step)
        checkpoints.prune()
        where = f"the run in {resolved.run.path} is already at step {progress.step}"
        logger.info("Nothing to do: %s, and %s", where, reason)
        yield progress
        return
    if resolved.saved:
        logger.info("Resuming from %s", resolved.saved.path)
        report_changes(recipe, resolved.saved)
    else:
        stream.account_for_drops(progress.cursor)
    progress = with_run_length(progress, step_schedule, stream)
    planner = fit_run(resolved, stream, progress, training_device(recipe.training, resolved.world.local_rank))
    base = FrozenBase.open(resolved) if resolved.description.adapter else None
    checkpoints.description = base.description if base else resolved.description
    if resolved.world.is_leader:
        # The recipe goes first: it is what marks the folder as a run's.
        resolved.run.write_recipe(to_yaml(checkpoints.recipe))
        if base:
            base.keep_in(resolved.run)
    loop = _loop(resolved, base, validator, checkpoints, progress, planner)
    steps = stream.steps(
        progress.cursor, progress.step + 1, step_schedule.micro_batches_at, resolved.data_rank
    )
    if not recipe.training.num_workers:
        yield loop, steps
        return
    with closing(prefetched(steps, recipe.training.prefetch_factor)) as steps:
        yield loop, steps


def run_training(resolved: ResolvedRun, stream: DataStream) -> Progress:
    """Trains until the run is over, or a signal stops it."""
    with build_loop(resolved, stream) as run:
        if isinstance(run, Progress):
            return run
        loop, steps = run
        with loop.reporter, StopRequest(announces=resolved.world.is_leader) as stop, ExitStack() as stack:
            loop.run(stack.enter_context(closing(watch_for_stalls(steps, stop, resolved.world))), stop)
    progress, step_schedule = loop.progress, loop.step_schedule
    reason = step_schedule.reason_to_end(progress) or step_schedule.data_is_used_up
    logger.info("Finished at step %d (%s)", progress.step, reason)
    loop.reporter.summarise(progress, resolved.recipe.criterion)
    return progress


def _loop(
    resolved: ResolvedRun,
    base: FrozenBase | None,
    validator: Validator,
    checkpoints: CheckpointStore,
    progress: Progress,
    planner: MemoryPlanner,
) -> Loop:
    training, world = resolved.recipe.training, resolved.world
    passes, frozen = parallelize_model(resolved, base)
    state = training_state(resolved, passes, base, frozen)
    compiles = tune_for_device(training, state.model.device, world)
    width, ends = state.model.architecture.decoder.hidden_size, (training.step_limit, progress.data_ends_at)
    reaches_zero = training.has_eoles_cosine or resolved.defaults == 1
    learning_rate = LearningRate(training, width, ends[0] or ends[1], reaches_zero)
    probe, metrics_writer = _probe(resolved, state), _open_metrics_writer(resolved, progress.step)
    reporter = Reporter(
        metrics_writer, training.normalization, progress.step, min(filter(None, ends), default=None)
    )
    profiler = _profiler(resolved, passes, metrics_writer)
    engine = Engine(
        state,
        passes,
        build_objective(resolved, passes),
        planner,
        training,
        learning_rate,
        world.control,
        compiles=compiles,
    )
    return Loop(
        progress=progress,
        step_schedule=StepSchedule(resolved.recipe),
        engine=engine,
        validate=lambda is_stopped: validator.run(state, passes.sequence, engine.fitted.planner, is_stopped),
        probe=probe,
        reporter=reporter,
        saver=Saver(checkpoints, state, reporter, world.control, profiler.clock),
        usage=RankUsage(state, passes, world),
        profiler=profiler,
        comm=world.control,
    )


def _open_metrics_writer(resolved: ResolvedRun, step: int) -> NullMetricsWriter:
    return (
        MetricsWriter(resolved.recipe, resolved.run, step)
        if resolved.world.is_leader
        else NullMetricsWriter()
    )


def _profiler(resolved: ResolvedRun, passes: StepRunner, metrics_writer: NullMetricsWriter) -> Profiler:
    if not resolved.recipe.training.is_timed:
        return Profiler()
    arithmetic = FlopCounter(meta_model(resolved.description))
    profiler = RunningProfiler(
        resolved.recipe.training, passes.model, arithmetic, resolved.world, metrics_writer
    )
    passes.clock = profiler.clock
    return profiler


def _probe(resolved: ResolvedRun, state: TrainingState) -> EntropyProbe | None:
    training, world, description = resolved.recipe.training, resolved.world, resolved.description
    # The leader decides, as a key that is unset on one node may be spelt out on another.
    is_on = world.control.from_leader(measures_entropy(training, world.size, meta_model(description)))
    return EntropyProbe(description, training, state, world.control) if is_on else None
