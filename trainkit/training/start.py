"""Finds where a run stands: new, resumed, going on from `train_from`, or already over."""

import logging
from dataclasses import replace
from typing import Any

from trainkit.checkpoint.store import CheckpointStore, Retention
from trainkit.config.resolved import resolved_values
from trainkit.data.stream import DataStream
from trainkit.errors import UserError
from trainkit.runs.folder import SavedStep
from trainkit.training.inheritance import KEEPS_STEP
from trainkit.training.preparation import ResolvedRun
from trainkit.training.progress import Progress
from trainkit.training.resuming import fingerprints, inherited_progress, starting_progress
from trainkit.training.timetable import StepSchedule

logger = logging.getLogger(__name__)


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
