"""Rewards a step's samples: it decodes them, calls each function, and all-gathers the results."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainkit.data.transforms.pipeline import TransformPipeline
from trainkit.errors import RewardError
from trainkit.objectives.base import RunContext
from trainkit.objectives.parts.rollouts import is_truncated, length_means
from trainkit.objectives.parts.sequences import Exchange
from trainkit.readers.words import NEWLINE
from trainkit.records import Means, Step, Totals, mean_of
from trainkit.rewards import Reward, Sample

_OWN_METRIC = re.compile(
    r"event|step|corpus|loss|nll|perplexity|accuracy|bleu|chrf|ter|kl|tokens|grad_norm|learning_rate"
    r"|reward|reward_std|completions/(mean_length|clipped_ratio)|rewards/.*/mean"
)


@dataclass(frozen=True)
class Scored:
    """rewards: [samples] of the whole step, in its order. One that no function has rewarded is NaN.

    places: each micro-batch's part of them, by its place in the step.
    samples: those of this rank's first micro-batch, and `columns` what the functions logged for them.
    """

    rewards: NDArray[np.float64]
    places: dict[int, slice]
    means: Means
    samples: list[Sample]
    columns: dict[str, Sequence[Any]]

    def shown(self, advantages: NDArray[np.float64]) -> list[dict[str, Any]]:
        """The step's first samples, which have those `advantages`. Only the leader has them."""
        return [
            {
                "prompt": str(each.extra["conversation"][0][-1]["content"]),
                "completion": each.text,
                **{name: str(column[place]) for name, column in self.columns.items() if place < len(column)},
                "reward": None if np.isnan(self.rewards[place]) else round(float(self.rewards[place]), 4),
                "advantage": round(float(advantages[place]), 4),
            }
            for place, each in enumerate(self.samples[: len(advantages)])
        ]


class _Log:
    """What reward functions log, under TRL's names."""

    def __init__(self, means: Means) -> None:
        self.totals = Totals(means=means)
        self.columns: dict[str, Sequence[Any]] = {}

    def metric(self, name: str, value: float) -> None:
        if _OWN_METRIC.fullmatch(name):
            raise ValueError(f"`{name}` is one of trainkit's metrics; log it under another name")
        self.totals += Totals(means={name: (float(value), 1.0)})

    def extra(self, column: str, values: Sequence[Any]) -> None:
        self.columns.setdefault(column, values)


@dataclass(frozen=True)
class StepScorer:
    """All ranks call it. If a function fails on any of them, all raise."""

    run: RunContext
    functions: list[Reward]
    weights: list[float]
    max_steps: int | None

    def __call__(self, step: Step, sampled: list[list[Exchange]]) -> Scored:
        """Calls each function once for each micro-batch."""
        run, batches = self.run, [list(map(self._as_sample, batch)) for batch in sampled]
        log = _Log(length_means(run, [each for batch in sampled for each in batch]))
        state = SimpleNamespace(global_step=max(0, step.number - 1), max_steps=self.max_steps)
        others = {"trainer_state": state, "log_metric": log.metric, "log_extra": log.extra}
        local, fault = [], None
        try:
            local = [self._table(each, others) for each in batches]
        except RewardError as error:
            fault = str(error)
        if fault := next(filter(None, run.comm.gather(fault)), None):
            raise RewardError(fault)
        found = run.gather(step, local)
        table, ends = (
            np.array([row for rows in found.values() for row in rows]),
            np.cumsum(list(map(len, found.values()))),
        )
        places = {
            index: slice(end - len(rows), end) for (index, rows), end in zip(found.items(), ends, strict=True)
        }
        rewards = np.where(np.isnan(table).all(1), np.nan, np.nansum(table * self.weights, axis=1))
        columns = {
            f"rewards/{each.name}/mean": column for each, column in zip(self.functions, table.T, strict=True)
        }
        means = {
            name: mean_of(each[~np.isnan(each)]) for name, each in ({"reward": rewards} | columns).items()
        }
        return Scored(
            rewards,
            places,
            means | log.totals.over(run.comm).means,
            batches[0] if batches else [],
            log.columns,
        )

    def _table(self, samples: list[Sample], others: dict[str, Any]) -> list[Any]:
        """[samples, functions]"""
        return np.stack([each(samples, others) for each in self.functions], 1).tolist() if samples else []

    def _as_sample(self, sampled: Exchange) -> Sample:
        codec, is_chat = self.run.description.codec, sampled.extra["is_chat"]
        is_cut = is_truncated(self.run, sampled)
        ids = sampled.reply if is_cut else sampled.reply[:-1]
        pipeline, continued = self._pipelines[is_chat], [] if is_chat or sampled.source else sampled.prompt
        text = codec.cleaned_up(codec.decode_output(ids, pipeline, continued))
        return Sample(text.replace(NEWLINE, "\n"), sampled.reply, is_cut, sampled.extra)

    @cached_property
    def _pipelines(self) -> tuple[TransformPipeline, TransformPipeline]:
        """What restores plain text, and what restores a reply in a chat."""
        pipeline = self.run.description.codec.pipeline()
        return pipeline, pipeline.only()
