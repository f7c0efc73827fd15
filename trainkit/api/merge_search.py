"""`merge --search`: writes and scores each trial, by its loss or by a metric."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainkit.api.evaluate import evaluate
from trainkit.api.metrics import checked_metrics
from trainkit.api.models import parse_device
from trainkit.config.sections.metrics import is_code, with_comet
from trainkit.console import quiet
from trainkit.errors import RewardError, RunError, UserError
from trainkit.runs.metrics import LOWER_IS_BETTER
from trainkit.scorers.texts import check_scorers
from trainkit.storage import scratch_beside
from trainkit.user_code import load_named

if TYPE_CHECKING:
    from trainkit.merging.engine import Output


@dataclass(frozen=True)
class SearchData:
    src: Sequence[str] = ()
    tgt: Sequence[str] = ()
    budget: int = 20
    fields: Mapping[str, str] | None = None
    window: int | None = None
    backend: str = "auto"
    metrics: str | None = None

    def __post_init__(self) -> None:
        if not self.src or len(self.tgt) not in (0, len(self.src)):
            raise UserError("--search needs validation data: --src, and a --tgt for each if they are pairs")
        if self.budget < 2:
            raise UserError("--budget is the number of merges to try, and must be at least 2")
        is_list = isinstance(self.metrics, str) and "," in self.metrics and not is_code(self.metrics)
        if is_list or len(self._chosen) > 1:
            raise UserError("--search follows one metric; name only one with --metrics")
        check_scorers(with_comet(self._chosen, {}).values())
        for each in filter(is_code, self._chosen.values()):
            load_named(each)  # A faulty file costs no merge.

    @cached_property
    def _chosen(self) -> dict[str, Any]:
        return {} if self.metrics is None else checked_metrics(self.metrics)

    @property
    def metric(self) -> str | None:
        """Its key in a trial."""
        return next(iter(self._chosen), None)

    def scores(self, model: Path, device: str) -> dict[str, float]:
        """The metric, and the loss per token, over all files. In fp32, so that all devices pick alike."""
        targets: Sequence[str | None] = self.tgt or [None] * len(self.src)
        options = {"window": self.window, "fields": self.fields, "device": device, "backend": self.backend}
        scored: Any = partial(evaluate, metrics=list(self._chosen.values()), compute_dtype="fp32")
        try:
            rows = [scored(model, *files, **options) for files in zip(self.src, targets, strict=True)]
        except RewardError:
            raise
        except RunError:  # This trial's numbers are not finite.
            return dict.fromkeys(self._chosen, math.nan) | {"loss": math.inf}
        scores = {
            key: _mean(rows, key, "prompts" if "prompts" in rows[0] else "tokens") for key in self._chosen
        }
        # Prompts without replies have no loss.
        return scores | (
            {"loss": _mean(rows, "nll", "tokens")} if all("nll" in each for each in rows) else {}
        )

    def rank(self, scores: Mapping[str, float]) -> tuple[float, ...]:
        """Lower is better. The loss breaks ties, which are common where a metric counts right answers."""
        signed = (each if key in LOWER_IS_BETTER else -each for key, each in scores.items())
        return tuple(math.inf if math.isnan(each) else each for each in signed)


def _mean(rows: Sequence[Mapping[str, Any]], key: str, weight: str) -> float:
    return float(sum(each[key] * each[weight] for each in rows) / sum(each[weight] for each in rows))


def best_merge(
    first: "Output", data: SearchData, folder: Path, device: str
) -> tuple["Output", dict[str, Any]]:
    """The best merge that the search finds, and its `trials` for the report."""
    from trainkit.merging.prepare import Point, search, search_variables, varied

    plan, scores = first.plan, dict[Point, dict[str, float]]()
    variables = search_variables(plan.request, plan.method, plan.inputs)

    def output_at(point: Point) -> "Output":
        with quiet():
            return varied(plan, {each.path: value for each, value in zip(variables, point, strict=True)})

    def rank_of(point: Point) -> tuple[float, ...] | None:
        try:
            output = output_at(point)
        except UserError:
            return None
        with scratch_beside(folder) as scratch, quiet():
            output.write(scratch, parse_device(device, "`merge`"))
            scores[point] = data.scores(scratch, device)
        return data.rank(scores[point])

    def shown(point: Point) -> str:
        return "  ".join(f"{key} {value:.4f}" for key, value in scores[point].items())

    ranks = search(variables, rank_of, data.budget, shown)
    best = min(ranks, key=ranks.__getitem__)
    if data.metric and math.isnan(scores[best][data.metric]):
        raise UserError(f"no trial has a finite {data.metric}; a reward must score some prompt of each --src")
    labels = [each.label for each in variables]
    return output_at(best), {
        "trials": [scores[each] | dict(zip(labels, each, strict=True)) for each in ranks]
    }
