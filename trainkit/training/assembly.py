"""Builds the parts of a run from its setup, and joins them in a loop."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

from trainkit.checkpoint.state import TrainingState
from trainkit.checkpoint.store import CheckpointStore
from trainkit.config.resolved import to_yaml
from trainkit.data.prefetch import prefetched
from trainkit.data.stream import DataStream
from trainkit.formats.weights import meta_model
from trainkit.optim.schedules import LearningRate
from trainkit.parallel.passes import StepRunner
from trainkit.records import Step
from trainkit.training.board import check_tensorboard
from trainkit.training.engine import Engine
from trainkit.training.entropy import EntropyProbe, measures_entropy
from trainkit.training.fast_paths import tune_for_device
from trainkit.training.first_state import FrozenBase, training_state
from trainkit.training.journal import MetricsWriter, NullMetricsWriter
from trainkit.training.loop import Loop
from trainkit.training.memory.fitting import MemoryPlanner
from trainkit.training.memory.planning import fit_run
from trainkit.training.placing import parallelize_model, training_device
from trainkit.training.preparation import ResolvedRun
from trainkit.training.profiling.arithmetic import FlopCounter
from trainkit.training.profiling.profiler import Profiler, RunningProfiler
from trainkit.training.progress import Progress
from trainkit.training.reporter import Reporter
from trainkit.training.resuming import report_changes
from trainkit.training.saver import Saver
from trainkit.training.signals import StopRequest
from trainkit.training.stalls import watch_for_stalls
from trainkit.training.start import find_start, with_run_length
from trainkit.training.timetable import StepSchedule
from trainkit.training.usage import RankUsage
from trainkit.training.validation import Validator

logger = logging.getLogger(__name__)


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
    engine = Engine(state, passes, planner, training, learning_rate, world.control, compiles=compiles)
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
