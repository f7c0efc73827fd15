"""Builds the model, the engine and the loop of a resolved run, and runs them."""

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from trainkit.checkpoint.store import CheckpointStore
from trainkit.comm import DistContext, name_ranks
from trainkit.config.loading.resolved import resolved_values, to_yaml
from trainkit.config.sections.training import TrainingConfig
from trainkit.data.stream import prefetched
from trainkit.formats.weights import meta_model
from trainkit.kernels.compile import why_not_compiled
from trainkit.kernels.device import has_bf16_units, has_tf32_units, training_device
from trainkit.kernels.linear import limit_onednn_caches
from trainkit.optim.schedules import LearningRate, value_at
from trainkit.records import Step
from trainkit.resources import keep_freed_blocks
from trainkit.specs.experts import expert_layers
from trainkit.training.balancing import LoadBalancer
from trainkit.training.engine import Engine
from trainkit.training.loop import Loop, Saver
from trainkit.training.memory.fit import fit_run
from trainkit.training.memory.planner import MemoryPlanner
from trainkit.training.metrics.entropy import EntropyProbe, measures_entropy
from trainkit.training.metrics.flops import FlopCounter
from trainkit.training.metrics.profiler import Profiler
from trainkit.training.metrics.reporter import RankUsage, Reporter
from trainkit.training.metrics.trackers.client import Trackers
from trainkit.training.metrics.writer import MetricsWriter, NullMetricsWriter
from trainkit.training.model_setup import FrozenBase, parallelize_model, training_state
from trainkit.training.objective_setup import build_objective
from trainkit.training.progress import Progress, reason_to_end
from trainkit.training.run.resolve import ResolvedRun
from trainkit.training.run.resume import report_changes
from trainkit.training.signals import StopRequest, watch_for_stalls
from trainkit.training.validation import validate
from trainkit.training.views import ModelViews

logger = logging.getLogger(__name__)


def run_training(resolved: ResolvedRun) -> Progress:
    """Trains until the run is finished, or a signal stops it."""
    with build_loop(resolved) as run:
        if isinstance(run, Progress):
            return run
        loop, steps = run
        with (
            loop.reporter.live_bar(),
            StopRequest(announces=resolved.world.is_leader) as stop,
            closing(watch_for_stalls(steps, stop, resolved.world)) as watched,
        ):
            loop.run(watched, stop)
    progress = loop.progress
    # Only the end of the data stops a loop that is not over.
    ended = progress if loop.is_over else replace(progress, data_ends_at=progress.step)
    logger.info("Finished at step %d (%s)", progress.step, reason_to_end(resolved.recipe, ended))
    loop.reporter.summarise(progress, resolved.recipe.criterion)
    return progress


@contextmanager
def build_loop(resolved: ResolvedRun) -> Iterator[tuple[Loop, Iterator[Step]] | Progress]:
    """The loop and its steps, or just the progress of a finished run. The leader holds the run's lock."""
    recipe, stream, progress, world = resolved.recipe, resolved.stream, resolved.progress, resolved.world
    training = recipe.training
    checkpoints = CheckpointStore(
        resolved.run, resolved.description, resolved_values(recipe), resolved.fingerprints, world.saving
    )
    checkpoints.clean_up(progress.step, progress.ranking.best_step)
    if (reason := reason_to_end(recipe, progress)) and not progress.owes_validation:
        # A tracker may lack rows yet. They go with the recipe that computed them.
        with _trackers(resolved, resolved.saved.manifest.recipe if resolved.saved else {}) as trackers:
            _open_metrics_writer(resolved, trackers)
        checkpoints.prune()
        where = f"the run in {resolved.run.path} is already at step {progress.step}"
        logger.info("Nothing to do: %s, and %s", where, reason)
        yield progress
        return
    if resolved.saved:
        logger.info("Resuming from %s", resolved.saved.path)
        report_changes(recipe, resolved.saved)
    progress = _with_counted_steps(resolved)
    planner = fit_run(resolved, training_device(training, world.local_rank))
    base = FrozenBase.open(resolved) if resolved.description.adapter else None
    checkpoints.description = base.description if base else resolved.description
    if world.is_leader:
        # The recipe goes first: it is what marks the folder as a run's.
        resolved.run.write_recipe(to_yaml(checkpoints.recipe))
        if base:
            base.keep_in(resolved.run)
    with ExitStack() as stack:
        trackers = stack.enter_context(_trackers(resolved, checkpoints.recipe))
        loop = _loop(resolved, base, checkpoints, progress, planner, trackers)
        size_at = partial(value_at, values=training.step_sizes, starts=training.accum_steps)
        steps = stream.steps(progress.cursor, progress.step + 1, size_at, resolved.data_rank)
        if training.num_workers:
            steps = stack.enter_context(closing(prefetched(steps, training.prefetch_factor)))
        yield loop, steps


def _with_counted_steps(resolved: ResolvedRun) -> Progress:
    """Finds the step at which the data ends, but only for a learning rate that depends on the run's length.

    That tokenizes all the data that is left, or as much of it as `train_steps` would read.
    """
    training, progress = resolved.recipe.training, resolved.progress
    limit = training.step_limit
    if not (training.passes and training.needs_run_length) or progress.data_ends_at:
        return progress
    if limit and (resolved.defaults < 3 or limit <= max(progress.data_lasts_to, progress.step)):
        return progress
    logger.info("Counting the steps in %d epoch(s), for the learning rate", training.passes)
    step, left = progress.step, 0
    for count in (len(each.batches) - each.start.offset for each in resolved.stream.buckets(progress.cursor)):
        left += count
        while left > 0:
            step += 1
            left -= value_at(step, training.step_sizes, training.accum_steps)
        if limit and step >= limit:
            return replace(progress, data_lasts_to=step)
    if limit:
        logger.warning(
            "The %d epoch(s) end at step %d, before train_steps (%d), so the run and its learning-rate"
            " schedule end there. To take all steps, raise or unset training.epochs",
            *(training.passes, step, limit),
        )
    if training.warmup_for(step) > step:
        logger.warning("The warm-up (%d steps) outlasts the run (%d steps)", training.warmup_steps, step)
    return replace(progress, data_ends_at=step)


def _loop(
    resolved: ResolvedRun,
    base: FrozenBase | None,
    checkpoints: CheckpointStore,
    progress: Progress,
    planner: MemoryPlanner,
    trackers: Trackers | None,
) -> Loop:
    training, world = resolved.recipe.training, resolved.world
    runner, frozen = parallelize_model(resolved, base)
    state = training_state(resolved, runner, base, frozen)
    compiles = _tune_for_device(training, state.model.device, world)
    last_step = min(filter(None, (training.step_limit, progress.data_ends_at)), default=None)
    run_length = (training.step_limit or last_step) if resolved.defaults < 3 else last_step
    reaches_zero = training.has_eoles_cosine or resolved.defaults == 1
    width = state.model.architecture.decoder.hidden_size
    learning_rate = LearningRate(training, width, run_length, reaches_zero)
    full_model = meta_model(resolved.description)
    # The leader decides, as a key that is unset on one node may be spelt out on another.
    has_probe = world.control.from_leader(measures_entropy(training, world.size, full_model))
    probe = EntropyProbe(resolved.description, training, state, world.control) if has_probe else None
    metrics_writer = _open_metrics_writer(resolved, trackers)
    profiler = Profiler(runner, FlopCounter(full_model), world, metrics_writer) if training.is_timed else None
    decodes = resolved.recipe.objective.needs.samples > 0
    views = ModelViews(resolved.description, training, state, world.control, decodes, planner.room / 4)
    objective = build_objective(resolved, runner, views, planner.for_scoring)
    reporter = Reporter(metrics_writer, objective.figures, progress.step, last_step)
    balancer = None
    if layers := expert_layers(resolved.description.architecture):
        weight, is_copy = training.balancing_weight, bool(runner.tensor and runner.tensor.rank)
        balancer = LoadBalancer(runner.model, layers, weight, is_copy, world.control, progress.experts)
    engine = Engine(state, runner, objective, planner, learning_rate, world.control, compiles, balancer)
    return Loop(
        recipe=resolved.recipe,
        progress=progress,
        engine=engine,
        validate=lambda is_stopped: validate(
            resolved, state, runner.sequence, engine.planner, objective, views.saved, is_stopped
        ),
        views=views,
        probe=probe,
        reporter=reporter,
        saver=Saver(
            checkpoints,
            state,
            reporter,
            world.control,
            runner.clock,
            progress.step if resolved.saved else None,
        ),
        usage=RankUsage(state, runner, world),
        profiler=profiler,
        comm=world.control,
    )


def _tune_for_device(config: TrainingConfig, device: torch.device, world: DistContext) -> bool:
    """Enables the device's fast paths, and warns of those it lacks. Returns whether to compile the blocks."""
    if device.type == "cpu" and config.shards(config.parallel_dims(world.size).holders) == 1:
        keep_freed_blocks()
    if device.type == "cpu" and config.compute_dtype != "fp32":
        limit_onednn_caches()  # torch itself sends 16-bit products there.
    if config.compute_dtype == "bf16" and not has_bf16_units(device):
        logger.warning("This %s has no bf16 matrix units, so fp32 would be faster", device.type.upper())
    if config.allow_tf32 and config.compute_dtype == "fp32" and not has_tf32_units(device):
        logger.warning("training.allow_tf32 has no effect: this %s has no TF32 units", device.type.upper())
    return config.torch_compile and _all_can_compile(device, world)


def _all_can_compile(device: torch.device, world: DistContext) -> bool:
    """All ranks compile or none: tensor parallelism's replicated activations must round alike."""
    logger.info("Compiling, which makes the first step slow unless torch has cached the kernels")
    reasons = world.control.gather(why_not_compiled(device))
    if lacking := [rank for rank, each in enumerate(reasons) if each]:
        where = f" on {name_ranks(lacking, world.hosts)}" if world.size > 1 else ""
        reason = reasons[lacking[0]]
        logger.warning("Training goes on without torch_compile, which cannot work%s: %s", where, reason)
    return not lacking


def _trackers(resolved: ResolvedRun, values: dict[str, Any]) -> AbstractContextManager[Trackers | None]:
    if not (resolved.world.is_leader and resolved.recipe.report_to):
        return nullcontext()
    return Trackers(resolved.recipe.report_to, resolved.run, values, resumes=resolved.saved is not None)


def _open_metrics_writer(resolved: ResolvedRun, trackers: Trackers | None) -> NullMetricsWriter:
    if not resolved.world.is_leader:
        return NullMetricsWriter()
    return MetricsWriter(resolved.recipe, resolved.run, resolved.progress.step, trackers)
