"""Reports a run's progress: rows in `metrics.jsonl`, log lines, and a live bar on a terminal."""

import logging
import math
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

from rich import progress as bars
from rich.console import Console

from trainkit.checkpoint.state import TrainingState
from trainkit.comm import DistContext
from trainkit.evaluation import Scores
from trainkit.parallel.step_runner import StepRunner
from trainkit.parallel.timing import Stopwatch, bytes_of, peak_bytes, rank_table
from trainkit.records import Step, Totals
from trainkit.runs.metrics import figure_name
from trainkit.training.metrics.writer import MetricsWriter, NullMetricsWriter
from trainkit.training.progress import Progress, Update, Window

logger = logging.getLogger(__name__)

# A training line shows the first of these sets that its row has.
_SHOWN = (
    {"reward": "{:.4g}", "reward_std": "{:.3g}", "completions/mean_length": "{:.1f}"},
    {"rewards/margins": "{:.4g}", "rewards/accuracies": "{:.3f}"},
    {"rewards/margins": "{:.4g}", "kl": "{:.3g}"},
    {"margin": "{:.4g}", "accuracy": "{:.2f}%"},
    {"perplexity": "{:.5g}", "accuracy": "{:.2f}%"},
)


class RankUsage:
    """Each rank's memory, traffic and time in training steps, counted since this start of the run."""

    def __init__(self, state: TrainingState, runner: StepRunner, world: DistContext) -> None:
        self._state = state
        self._runner = runner
        self._world = world
        self._steps = 0
        self._stopwatch = Stopwatch(world.meter)

    def follow(self, steps: Iterable[Step]) -> Iterator[Step]:
        """Yields the steps. The time of each starts when it is requested."""
        self._stopwatch.start()
        for step in steps:
            yield step
            self._stopwatch.start()

    def end_step(self) -> float:
        """Returns the step's seconds."""
        self._steps += 1
        return self._stopwatch.lap()

    def of_all_ranks(self) -> list[dict[str, Any]]:
        state, world, sequence = self._state, self._world, self._runner.sequence
        dims = self._runner.config.parallel_dims(world.size)
        return world.control.gather(
            {
                "rank": world.rank,
                "host": world.hosts[world.rank],
                **({"place": dims.places()[world.rank]} if dims.is_split else {}),
                "parameter_bytes": bytes_of(state.layout.parameters.values())
                + state.layout.frozen_bytes
                + sum(each.nbytes for each in state.frozen.values()),
                "optimizer_bytes": bytes_of(state.optimizer.state().values()),
                "peak_bytes": peak_bytes(state.model.device),
                "bytes_sent": round(world.meter.bytes_sent),
                "bytes_sent_per_step": round(self._stopwatch.bytes_sent / self._steps),
                "compression_ratio": world.meter.compression_ratio,
                "steps": self._steps,
                **self._stopwatch.totals(),
                **({key: sequence.work[key] for key in ("tokens", "attention_pairs")} if sequence else {}),
            }
        )


class Reporter:
    def __init__(
        self,
        metrics_writer: NullMetricsWriter,
        figures: Callable[[Totals], dict[str, float]],
        first_step: int,
        last_step: int | None,
    ) -> None:
        self.metrics_writer = metrics_writer
        self._figures = figures
        self._last_scores: dict[str, Any] = {}
        self._of_total = f"/{last_step}" if last_step else ""
        self._bar = bars.Progress(
            bars.TextColumn("{task.description}"),
            bars.BarColumn(),
            bars.MofNCompleteColumn(),
            bars.TextColumn("{task.fields[figures]}"),
            bars.TimeRemainingColumn(),
            console=Console(file=sys.stderr),
            disable=not (sys.stderr.isatty() and isinstance(metrics_writer, MetricsWriter)),
            transient=True,
            refresh_per_second=2,
            speed_estimate_period=300,
            redirect_stdout=False,
        )
        self._task = self._bar.add_task("Training", total=last_step, completed=first_step, figures="")

    def live_bar(self) -> AbstractContextManager[object]:
        return nullcontext() if self._bar.disable else self._bar

    def show_activity(self, activity: str) -> None:
        self._bar.update(self._task, description=activity)

    def show_step(self, progress: Progress) -> None:
        totals, seconds = progress.window.totals, progress.window.seconds
        figures = (
            f"loss {self._figures(totals)['loss']:.3f}  {totals.tokens / seconds:,.0f} tokens/s"
            if totals.tokens
            else ""
        )
        self._bar.update(self._task, description="Training", completed=progress.step, figures=figures)

    def close_window(self, progress: Progress, update: Update, probed: dict[str, float]) -> Progress:
        """Writes the training row of the steps since the last one, with the figures of a probe."""
        totals, skipped = progress.window.totals, progress.window.skipped
        unknown = dict.fromkeys(("loss", "nll", "perplexity", "accuracy"), math.nan)
        row: dict[str, Any] = {
            "event": "train",
            "step": progress.step,
            **(self._figures(totals) if totals.tokens else unknown),
            "grad_norm": update.gradient_norm,
            "learning_rate": update.learning_rate,
            "tokens": totals.tokens,
            "tokens_per_second": totals.tokens / progress.window.seconds,
            "skipped_updates": skipped,
            **probed,
        }
        if loads := progress.experts.loads:
            row |= {"aux_loss": progress.experts.loss, "max_expert_load": max(map(_max_load, loads.values()))}
        self.metrics_writer.append(row)
        shown = next((keys for keys in _SHOWN if row.keys() >= keys.keys()), {})
        figures = "".join(f"  {figure_name(key, row)} {form.format(row[key])}" for key, form in shown.items())
        logger.info(
            f"Step {progress.step}{self._of_total}  loss {row['loss']:.4f}{figures}"
            f"  lr {update.learning_rate:.3g}"
            f"  {row['tokens_per_second']:,.0f} tokens/s{f'  {skipped} skipped' if skipped else ''}"
        )
        return replace(progress, window=Window())

    def record_experts(self, progress: Progress) -> None:
        if loads := progress.experts.loads:
            self.metrics_writer.append(
                {
                    "event": "experts",
                    "step": progress.step,
                    "layers": list(loads),
                    "max_loads": list(map(_max_load, loads.values())),
                    "shares": list(map(_shares, loads.values())),
                }
            )

    def record_completions(self, step: Step) -> None:
        if step.completions:
            self.metrics_writer.append(
                {"event": "completions", "step": step.number, "samples": step.completions}
            )

    def record_scores(self, step: int, scores: Scores) -> None:
        self._last_scores = figures = scores.figures
        self.metrics_writer.append({"event": "valid", "step": step, **figures})
        self.metrics_writer.keep_translations(step, figures["corpus"], scores.translations)
        shown = (
            f"{figure_name(key, figures)} {value:.5g}"
            for key, value in figures.items()
            if key not in ("corpus", "tokens", "nll", "bleu_signature", "prompts")
            and not (key.startswith("logps/") or (key, value) == ("truncated", 0))
        )
        logger.info("Validation on %s at step %d  %s", figures["corpus"], step, "  ".join(shown))
        if scores.samples:
            self.metrics_writer.append(
                {"event": "samples", "step": step, "corpus": figures["corpus"], "samples": scores.samples}
            )
        for sample in scores.samples:
            logger.info("  %s\n    -> %s", _printable(sample["source"]), _printable(sample["prediction"]))

    def record_ranks(self, step: int, rows: list[dict[str, Any]]) -> None:
        for row in rows:
            self.metrics_writer.append({"event": "ranks", "step": step, **row})
        logger.info("%s", "\n".join(rank_table(rows)))

    def summarise(self, progress: Progress, criterion: str) -> None:
        for corpus, counts in progress.dropped.items():
            listed = ", ".join(f"{reason} {total}" for reason, total in counts.items())
            logger.info("Dropped or truncated in corpus %s, over all that was read: %s", corpus, listed)
        if (ranking := progress.ranking).best_score is not None:
            name = figure_name(criterion, self._last_scores)
            logger.info("Best %s: %.5g, at step %d", name, ranking.best_score, ranking.best_step)


def _shares(loads: list[int]) -> list[float]:
    total = sum(loads)
    return [float(f"{each / total:.3g}") for each in loads]


def _max_load(loads: list[int]) -> float:
    """The busiest expert's tokens, over an even share."""
    return round(max(loads) * len(loads) / sum(loads), 3)


def _printable(text: str) -> str:
    """Drops control characters, so that a corpus cannot send commands to the terminal."""
    return "".join(character if character.isprintable() else " " for character in text[:300])
