"""Builds the parts of a run from its setup, and joins them in a loop."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

from trainkit.checkpoint.state import TrainingState
from trainkit.checkpoint.store import CheckpointStore
from trainkit.config.resolved import to_yaml
from trainkit.data.prefetch import prefetched
from trainkit.data.stream import DataStream
from trainkit.formats.weights import skeleton
from trainkit.optim.schedules import LearningRate
from trainkit.parallel.passes import Passes
from trainkit.records import Step
from trainkit.training.board import require_tensorboard
from trainkit.training.engine import Engine
from trainkit.training.entropy import EntropyProbe, measures_entropy
from trainkit.training.fast_paths import tune_for_device
from trainkit.training.first_state import Base, training_state
from trainkit.training.journal import Journal, WrittenJournal
from trainkit.training.loop import Loop
from trainkit.training.memory.fitting import Fitter
from trainkit.training.memory.planning import fit_run
from trainkit.training.placing import laid_out, training_device
from trainkit.training.preparation import Setup
from trainkit.training.profiling.arithmetic import Arithmetic
from trainkit.training.profiling.profiler import Profiler, RunningProfiler
from trainkit.training.progress import Progress
from trainkit.training.reporter import Reporter
from trainkit.training.resuming import report_changes
from trainkit.training.saver import Saver
from trainkit.training.signals import StopRequest
from trainkit.training.stalls import watched
from trainkit.training.start import find_start, with_run_length
from trainkit.training.timetable import Timetable
from trainkit.training.usage import Usage
from trainkit.training.validation import Validator

logger = logging.getLogger(__name__)


@contextmanager
def assembled(setup: Setup, stream: DataStream) -> Iterator[tuple[Loop, Iterator[Step]] | Progress]:
    """The loop and its steps, or just the progress of a run that is over. The leader holds the run's lock."""
    recipe, timetable = setup.recipe, Timetable(setup.recipe)
    if setup.team.is_leader:
        require_tensorboard(recipe)
    validator = Validator(setup)
    progress, checkpoints = find_start(setup, stream)
    if (reason := timetable.reason_to_end(progress)) and not progress.owes_validation:
        _open_journal(setup, progress.step)
        checkpoints.prune()
        where = f"the run in {setup.run.path} is already at step {progress.step}"
        logger.info("Nothing to do: %s, and %s", where, reason)
        yield progress
        return
    if setup.saved:
        logger.info("Resuming from %s", setup.saved.path)
        report_changes(recipe, setup.saved)
    else:
        stream.account_for_drops(progress.cursor)
    progress = with_run_length(progress, timetable, stream)
    fitter = fit_run(setup, stream, progress, training_device(recipe.training, setup.team.local_rank))
    base = Base.open(setup) if setup.description.adapter else None
    checkpoints.description = base.description if base else setup.description
    if setup.team.is_leader:
        # The recipe goes first: it is what marks the folder as a run's.
        setup.run.write_recipe(to_yaml(checkpoints.recipe))
        if base:
            base.keep_in(setup.run)
    loop = _loop(setup, base, validator, checkpoints, progress, fitter)
    steps = stream.steps(progress.cursor, progress.step + 1, timetable.micro_batches_at, setup.seat)
    if not recipe.training.num_workers:
        yield loop, steps
        return
    with closing(prefetched(steps, recipe.training.prefetch_factor)) as steps:
        yield loop, steps


def run_training(setup: Setup, stream: DataStream) -> Progress:
    """Trains until the run is over, or a signal stops it."""
    with assembled(setup, stream) as run:
        if isinstance(run, Progress):
            return run
        loop, steps = run
        with loop.reporter, StopRequest(announces=setup.team.is_leader) as stop, ExitStack() as stack:
            loop.run(stack.enter_context(closing(watched(steps, stop, setup.team))), stop)
    progress, timetable = loop.progress, loop.timetable
    reason = timetable.reason_to_end(progress) or timetable.data_is_used_up
    logger.info("Finished at step %d (%s)", progress.step, reason)
    loop.reporter.summarise(progress, setup.recipe.criterion)
    return progress


def _loop(
    setup: Setup,
    base: Base | None,
    validator: Validator,
    checkpoints: CheckpointStore,
    progress: Progress,
    fitter: Fitter,
) -> Loop:
    training, team = setup.recipe.training, setup.team
    passes, frozen = laid_out(setup, base)
    state = training_state(setup, passes, base, frozen)
    compiles = tune_for_device(training, state.model.device, team)
    width, ends = state.model.architecture.decoder.hidden_size, (training.step_limit, progress.data_ends_at)
    reaches_zero = training.has_eoles_cosine or setup.defaults == 1
    learning_rate = LearningRate(training, width, ends[0] or ends[1], reaches_zero)
    probe, journal = _probe(setup, state), _open_journal(setup, progress.step)
    reporter = Reporter(journal, training.normalization, progress.step, min(filter(None, ends), default=None))
    profiler = _profiler(setup, passes, journal)
    engine = Engine(state, passes, fitter, training, learning_rate, team.control, compiles=compiles)
    return Loop(
        progress=progress,
        timetable=Timetable(setup.recipe),
        engine=engine,
        validate=lambda is_stopped: validator.run(state, passes.sequence, engine.fitted.fitter, is_stopped),
        probe=probe,
        reporter=reporter,
        saver=Saver(checkpoints, state, reporter, team.control, profiler.clock),
        usage=Usage(state, passes, team),
        profiler=profiler,
        peers=team.control,
    )


def _open_journal(setup: Setup, step: int) -> Journal:
    return WrittenJournal(setup.recipe, setup.run, step) if setup.team.is_leader else Journal()


def _profiler(setup: Setup, passes: Passes, journal: Journal) -> Profiler:
    if not setup.recipe.training.is_timed:
        return Profiler()
    arithmetic = Arithmetic(skeleton(setup.description))
    profiler = RunningProfiler(setup.recipe.training, passes.model, arithmetic, setup.team, journal)
    passes.clock = profiler.clock
    return profiler


def _probe(setup: Setup, state: TrainingState) -> EntropyProbe | None:
    training, team, description = setup.recipe.training, setup.team, setup.description
    # The leader decides, as a key that is unset on one node may be spelt out on another.
    is_on = team.control.from_leader(measures_entropy(training, team.size, skeleton(description)))
    return EntropyProbe(description, training, state, team.control) if is_on else None
