"""Checks the metrics that a caller names, and COMET's settings."""

from collections.abc import Sequence
from os import PathLike, fspath
from typing import Any

from trainkit.config.sections.metrics import (
    BUILT_IN_METRICS,
    comet_names,
    is_metric,
    metrics_by_key,
    with_comet,
)
from trainkit.errors import UserError
from trainkit.options import did_you_mean


def checked_metrics(written: Sequence[Any]) -> dict[str, Any]:
    """The metrics that a caller has named, by their keys in a row."""
    for each in (listed := [written] if isinstance(written, str | dict) else written):
        try:
            is_known = is_metric(each)
        except ValueError as error:
            raise UserError(f"the metric {each} {error}") from error
        if not is_known:
            choices = f"choose from {', '.join(BUILT_IN_METRICS)}, or FILE.py:NAME"
            hint = did_you_mean(str(each), BUILT_IN_METRICS) or choices
            raise UserError(f"`{each}` is not a metric; {hint}")
    return metrics_by_key(listed)


def set_up_comet(
    metrics: dict[str, Any],
    model: str | PathLike[str] | None,
    program: str | PathLike[str] | None,
    batch_size: int | None,
    device: str | None,
) -> dict[str, Any]:
    """`with_comet`, for settings that a caller has given."""
    settings = {
        "model": model and fspath(model),
        "program": program and fspath(program),
        "batch_size": batch_size,
        "device": device,
    }
    names, given = comet_names(metrics), [key for key, each in settings.items() if each is not None]
    if given and not names:
        raise UserError(f"--comet-{given[0].replace('_', '-')} has no effect; add comet to --metrics")
    if model and len(names) > 1:
        raise UserError(f"--comet-model is one model, but {' and '.join(names)} are two metrics; keep one")
    if batch_size is not None and batch_size < 1:
        raise UserError("--comet-batch-size must be at least 1")
    if device not in (None, "cpu", "cuda"):
        raise UserError(f"--comet-device is cpu or cuda, not `{device}`")
    return with_comet(metrics, settings)
