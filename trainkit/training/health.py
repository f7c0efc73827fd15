"""Ends a run whose numbers are no longer finite."""

import logging

from trainkit.errors import RunError
from trainkit.training.progress import Progress

logger = logging.getLogger(__name__)

MAX_NON_FINITE_STREAK = 5


def diverged(fault: str, progress: Progress) -> RunError:
    # The first step whose weights have failed. A resume would take up a checkpoint of those.
    step = progress.step - progress.non_finite_streak
    hint = f"lower the learning rate or set max_grad_norm, move any checkpoint from step_{step} on aside"
    return RunError(f"{fault}; the saved checkpoints stay. To go on, {hint}, and run the command again")


def check_gradients(progress: Progress, *, is_last: bool) -> None:
    streak = progress.non_finite_streak
    # A run must not end as a success on weights that have just failed to give a gradient.
    if streak >= MAX_NON_FINITE_STREAK or (streak > 1 and is_last):
        raise diverged(f"the gradient was not finite in the {streak} steps up to {progress.step}", progress)
    if streak:
        logger.warning("Step %d made no update: its gradient is not finite", progress.step)
