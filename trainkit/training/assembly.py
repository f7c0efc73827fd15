"""Builds the parts of a run from its setup, and starts the loop."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import replace

import torch

from trainkit.checkpoint.state import TrainingState
from trainkit.checkpoint.store import CheckpointStore
from trainkit.config.resolved import resolved_values, to_yaml
from trainkit.config.training import TrainingConfig
from trainkit.data.prefetch import prefetched
from trainkit.data.stream import DataStream
from trainkit.formats.description import ModelDescription
from trainkit.model.initialisation import initialise
from trainkit.model.placement import pick_device
from trainkit.model.transformer import Transformer
from trainkit.optim.averaging import WeightAverage
from trainkit.optim.optimizer import Optimizer
from trainkit.optim.schedules import LearningRate
from trainkit.records import Step
from trainkit.runs.folder import STATE_FOLDER
from trainkit.runs.metrics import MetricsLog
from trainkit.training.engine import Engine
from trainkit.training.loop import Loop
from trainkit.training.preparation import Setup
from trainkit.training.progress import Progress
from trainkit.training.reporter import Reporter
from trainkit.training.resuming import fingerprints, report_changes, starting_progress
from trainkit.training.signals import StopRequest
from trainkit.training.timetable import Timetable
from trainkit.training.validation import Validator

logger = logging.getLogger(__name__)


def training_device(config: TrainingConfig) -> torch.device:
    return pick_device(config.device, config.gpu_ranks, mend="training.device=cpu")


def run_training(setup: Setup, stream: DataStream) -> Progress:
    """Trains until the run is over. The caller holds the run folder's lock."""
    recipe, training, timetable = setup.recipe, setup.recipe.training, Timetable(setup.recipe)
    description = ModelDescription.of(recipe, setup.codec)
    validator = Validator(setup, description)
    now = fingerprints(recipe, setup.corpora, stream.fingerprint)
    progress = starting_progress(recipe, setup.saved, now)
    checkpoints = CheckpointStore(
        setup.run, description, resolved_values(recipe), now, training.keep_checkpoint
    )
    checkpoints.tidy(progress.step, progress.ranking.best_step)
    if stream.has_ended(progress.cursor):
        progress = replace(progress, data_ends_at=progress.step)
    if reason := timetable.reason_to_end(progress):
        MetricsLog(setup.run.metrics_file, progress.step)
        checkpoints.prune(progress.ranking.best_step)
        logger.info(
            "Nothing to do: the run in %s is already at step %d, and %s",
            setup.run.path,
            progress.step,
            reason,
        )
        return progress
    if setup.saved:
        logger.info("Resuming from %s", setup.saved.path)
        report_changes(recipe, setup.saved)
    # The recipe goes first: it is what marks the folder as a run's.
    setup.run.write_recipe(to_yaml(checkpoints.recipe))
    metrics = MetricsLog(setup.run.metrics_file, progress.step)

    progress = _with_run_length(progress, timetable, stream)
    run_length = training.step_limit or progress.data_ends_at
    state = _training_state(setup, description)
    engine = Engine(
        state, training, LearningRate(training, description.architecture.decoder.hidden_size, run_length)
    )
    last_step = min(filter(None, (training.step_limit, progress.data_ends_at)), default=None)
    with ExitStack() as stack:
        steps: Iterator[Step] = stream.steps(progress.cursor, progress.step + 1, timetable.micro_batches_at)
        if training.num_workers:
            steps = stack.enter_context(closing(prefetched(steps, training.prefetch_factor)))
        reporter = stack.enter_context(Reporter(metrics, training.normalization, progress.step, last_step))
        loop = Loop(timetable, state, engine, validator, reporter, checkpoints)
        progress = loop.run(steps, progress, stack.enter_context(StopRequest()))
    logger.info(
        "Finished at step %d (%s)",
        progress.step,
        timetable.reason_to_end(progress) or timetable.data_is_used_up,
    )
    reporter.summarise(progress, recipe.criterion)
    return progress


def _with_run_length(progress: Progress, timetable: Timetable, stream: DataStream) -> Progress:
    """Counts the steps in the data, but only for a learning rate that depends on their number."""
    training = timetable.recipe.training
    if training.step_limit or progress.data_ends_at or not training.needs_run_length:
        return progress
    logger.info("Counting the steps in %d epoch(s), for the learning rate", training.passes)
    last_step = stream.last_step(progress.cursor, progress.step + 1, timetable.micro_batches_at)
    if training.warmup_for(last_step) > last_step:
        logger.warning("The warm-up (%d steps) outlasts the run (%d steps)", training.warmup_steps, last_step)
    return replace(progress, data_ends_at=last_step)


def _training_state(setup: Setup, description: ModelDescription) -> TrainingState:
    recipe, training = setup.recipe, setup.recipe.training
    device = training_device(training)
    model = Transformer(description.architecture, *setup.codec.sizes).materialise(
        device, training.storage_dtype
    )
    model.allow_fused_attention = training.self_attn_backend == "flash"
    if setup.saved is None:
        initialise(model, training.param_init_method, training.param_init, recipe.seed)
    parameters = dict(model.named_parameters())
    average = WeightAverage(parameters, training.average_decay, training.average_every)
    state = TrainingState(model, Optimizer(parameters, training), average)
    if setup.saved:
        state.restore(setup.saved.path / STATE_FOLDER)
    count = f"{sum(each.numel() for each in parameters.values()):,}"
    logger.info(
        "Training %s parameters on %s in %s, with seed %d", count, device, training.compute_dtype, recipe.seed
    )
    return state
