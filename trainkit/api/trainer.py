"""`Trainer`: a recipe's run, one step at a time, for your own loop."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import numpy as np
from torch import nn

from trainkit.api.models import decoding_config
from trainkit.api.train import RecipeSource, as_recipe
from trainkit.comm import DistContext
from trainkit.config.launcher import rank_env
from trainkit.config.loading.compose import Overrides
from trainkit.console import quiet
from trainkit.data.corpus.span import Conversation
from trainkit.errors import UserError
from trainkit.generation.predictor import Predictor
from trainkit.launch.start import join_job
from trainkit.readers.words import NEWLINE
from trainkit.records import IGNORED, Batch, Integers, Step
from trainkit.training.build import build_loop
from trainkit.training.loop import Loop
from trainkit.training.progress import Progress
from trainkit.training.rank import open_run
from trainkit.training.run.resolve import ResolvedRun
from trainkit.training.signals import StopRequest


@dataclass(frozen=True)
class StepResult:
    """One step's metrics over all ranks, with the meanings that they have in a `"train"` row.

    If `grad_norm` is not finite, the step made no update. `metrics` has the objective's own.
    """

    step: int
    loss: float
    nll: float
    perplexity: float
    accuracy: float
    grad_norm: float
    learning_rate: float
    tokens: int
    tokens_per_second: float
    metrics: dict[str, float] = field(default_factory=dict)


class Trainer:
    """Within a `with` block, the run of a recipe, new or resumed. Leaving the block without an error saves.

    Each step reports, validates and saves when the recipe says so, and `train` can resume the run.
    Under torchrun, srun or mpirun, all ranks make the same calls in the same order.
    """

    def __init__(self, recipe: RecipeSource, overrides: Overrides = ()) -> None:
        self._recipe = as_recipe(recipe, overrides)
        self._stack: ExitStack | None = None
        self._loop: Loop | None = None
        self._steps: Iterator[Step] = iter(())
        self._drawn: Step | None = None
        self._first_step = 0

    def __enter__(self) -> Self:
        if self._stack:
            raise UserError("this Trainer is already open")
        with ExitStack() as stack:
            self._resolved = stack.enter_context(open_run(self._recipe, self._world(stack)))
            run = stack.enter_context(build_loop(self._resolved))
            if isinstance(run, Progress):
                self._loop, self._first_step = None, run.step
            else:
                self._loop, self._first_step = run[0], run[0].progress.step
                self._steps, self._drawn = run[0].timed(run[1]), None
                self._loop.catch_up(StopRequest())
            stack.push(self._finish)
            self._stack = stack.pop_all()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        stack, self._stack = self._stack, None
        if stack:
            stack.__exit__(kind, error, trace)

    @property
    def step_number(self) -> int:
        """The steps that the run has taken, those before a resume included."""
        return self._loop.progress.step if self._loop else self._first_step

    @property
    def is_finished(self) -> bool:
        """Whether the recipe's steps, epochs or early stopping have ended the run."""
        self._check_open()
        return self._loop is None or self._loop.is_over

    @property
    def model(self) -> nn.Module:
        """This rank's model in training. Under ZeRO or model parallelism, its parameters are shards."""
        return self._open_loop().engine.state.model

    def generate(self, prompts: Iterable[str | list[dict[str, Any]]], **options: Any) -> list[str]:
        """The current weights' output for each text or list of messages. It leaves no trace in the run.

        `options` are keys of `inference:`. All ranks call it, each with any prompts of its own.
        """
        loop, description = self._open_loop(), self._resolved.description
        if description.architecture.add_score:
            raise UserError("a reward model cannot write text")
        listed = [] if isinstance(prompts, str) else list(prompts)
        if isinstance(prompts, str) or not all(isinstance(each, str | list) for each in listed):
            raise UserError("generate takes a list of prompts, each a text or a list of messages")
        if options.get("n_best", 1) != 1:
            raise UserError("generate gives one output for each prompt; repeat a prompt to sample more")
        config = decoding_config(description, options)
        lines = [each if isinstance(each, str) else Conversation(each) for each in listed]
        with loop.views.live() as model:
            found = list(Predictor(model, description, config).predict(lines))
        return [each[0].text.replace(NEWLINE, "\n") for each in found]

    def batches(self) -> Iterator[list[Batch]]:
        """This rank's micro-batches for each step, from the recipe's data, until the run is finished.

        What is drawn counts as read once the next step is taken, whichever batches that step is given. Only
        steps bring the run to its end, so draw as you go: `list` of it may never return.
        """
        while not self.is_finished and (drawn := next(self._steps, None)):
            self._drawn = drawn
            yield list(drawn.batches)

    def step(self, batches: Batch | Sequence[Batch]) -> StepResult:
        """Makes one update from these micro-batches: those of `batches`, or your own."""
        loop = self._open_loop()
        if loop.is_over:
            raise self._finished_error()
        given = list(batches) if isinstance(batches, Sequence | Iterator) else [batches]
        outcome = loop.train_step(
            _step_from_batches(given, self._next_step(loop), self._resolved), StopRequest()
        )
        totals, update, self._drawn = outcome.totals, outcome.update, None
        figures = loop.engine.objective.figures(totals)
        return StepResult(
            step=loop.progress.step,
            **{key: figures.pop(key, math.nan) for key in ("loss", "nll", "perplexity", "accuracy")},
            metrics=figures,
            grad_norm=update.gradient_norm,
            learning_rate=update.learning_rate,
            tokens=totals.tokens,
            tokens_per_second=totals.tokens / outcome.seconds,
        )

    def validate(self) -> list[dict[str, Any]]:
        """The metrics of a `"valid"` row for each validation set. It leaves no trace in the run."""
        return [dict(scores.figures) for scores in self._open_loop().validate(lambda: False) or ()]

    def save(self) -> Path:
        """Saves the current step, unless it is saved, and returns its folder."""
        self._check_open()
        if not self.step_number:
            raise UserError("there is nothing to save before the first step")
        self._save()
        return self._resolved.run.step_folder(self.step_number)

    def _world(self, stack: ExitStack) -> DistContext:
        training = self._recipe.training
        if env := rank_env():
            if env.rank:
                stack.enter_context(quiet())
            return stack.enter_context(join_job(self._recipe, env))
        if training.world_size > 1 or training.elastic:
            raise UserError("a Trainer starts no ranks; run your script under torchrun, srun or mpirun")
        self._recipe.fit.check(1)
        return DistContext()

    def _next_step(self, loop: Loop) -> Step:
        """The next step's number and cursor, which advances only if batches were drawn."""
        progress = loop.progress
        if self._drawn:
            return replace(self._drawn, number=progress.step + 1)
        here = Step(progress.step + 1, [], range(0), 0, 0, progress.cursor, progress.dropped, ends_data=False)
        return next(loop.timed([here]))

    def _save(self) -> None:
        if loop := self._loop:
            if self.step_number not in (self._first_step, loop.saver.saved_step):
                loop.saver.save(loop.progress, is_last=True)
            loop.saver.wait(loop.progress)

    def _finish(self, kind: type[BaseException] | None, *_: object) -> None:
        # After an error the weights may be halfway through an update.
        if kind is None and self._loop:
            self._save()
            self._loop.finish()

    def _check_open(self) -> None:
        if not self._stack:
            raise UserError("use the Trainer in a block: `with trainkit.Trainer(recipe) as trainer:`")

    def _open_loop(self) -> Loop:
        self._check_open()
        if self._loop is None:
            raise self._finished_error()
        return self._loop

    def _finished_error(self) -> UserError:
        hint = "raise training.train_steps or epochs to continue, or score it with trainkit.evaluate"
        return UserError(f"the run is finished at step {self.step_number}; {hint}")


def _step_from_batches(batches: Sequence[Batch], step: Step, resolved: ResolvedRun) -> Step:
    """A caller's batches, checked, with `step`'s number and cursor. All ranks call it."""
    # An error reaches every rank, so that a caller who catches it stays in step with the rest.
    for rank, error in enumerate(resolved.world.control.gather(_first_error(batches, resolved))):
        if error:
            raise UserError(f"rank {rank}: {error}" if resolved.world.size > 1 else error)
    data_rank, scores = resolved.data_rank, [each.scores for each in batches if each.scores is not None]
    counts = (
        len(batches),
        sum(each.supervised_tokens for each in batches),
        sum(each.rows for each in batches),
        sum(len(batch.target_lengths) for batch in batches if batch.rows),
        sum(int(np.count_nonzero(~np.isnan(each))) for each in scores),
    )
    # Model-parallel ranks share a data rank, which counts once.
    by_data_rank: dict[int, list[int]] = {}
    for number, *sizes in resolved.world.control.gather([data_rank.rank, *counts]):
        if by_data_rank.setdefault(number, sizes) != sizes:
            raise UserError("ranks that shard a model or a sequence must be given the same batches")
    if len({sizes[0] for sizes in by_data_rank.values()}) > 1:
        raise UserError("all ranks must be given equally many batches")
    total, tokens, rows, sequences, scored = map(sum, zip(*by_data_rank.values(), strict=True))
    if not tokens:
        raise UserError("a step needs at least one token that carries a loss")
    indices = range(data_rank.rank, total, data_rank.size)
    step = replace(step, batches=list(batches), indices=indices)
    return replace(step, tokens=tokens, rows=rows, sequences=sequences, scored=scored)


def _first_error(batches: Sequence[Batch], resolved: ResolvedRun) -> str | None:
    try:
        for batch in batches:
            _check_batch(batch, resolved)
    except UserError as error:
        return str(error)
    return None


def _check_batch(batch: Batch, resolved: ResolvedRun) -> None:
    if not isinstance(batch, Batch):
        raise UserError(f"a step takes trainkit.Batch objects, not {type(batch).__name__}; see Batch.of")
    if resolved.recipe.objective.needs.reading != "supervised" and batch.rows and not batch.by_sequence:
        raise UserError(
            f"the objective {resolved.recipe.objective.type} takes only the batches of `batches()`"
        )
    arrays = (
        batch.source,
        batch.source_lengths,
        batch.inputs,
        batch.labels,
        batch.target_lengths,
        batch.scores,
    )
    if not all(isinstance(each, np.ndarray | None) for each in arrays):
        raise UserError("a batch holds numpy arrays; Batch.of makes them from lists or tensors")
    (sources, targets), longest = resolved.codec.sizes, resolved.recipe.context_length
    if resolved.codec.translates != (batch.source is not None):
        raise UserError(
            f"this model's batches need {'sources' if resolved.codec.translates else 'no sources'}"
        )
    if batch.source is not None:
        _check_side("sources", batch.source, batch.source_lengths, sources, longest)
    _check_side("inputs", batch.inputs, batch.target_lengths, targets, longest)
    labels = np.where(batch.labels == IGNORED, 0, batch.labels)
    _check_side("labels", labels, batch.target_lengths, targets, longest)
    sequences = len(batch.target_lengths)
    if any(each is not None and len(each) != sequences for each in (batch.source_lengths, batch.scores)):
        raise UserError("a batch's source_lengths and scores must have one entry for each sequence")
    if not bool(batch.supervised_tokens) <= batch.rows <= sequences:
        raise UserError(f"a batch's rows count its examples, so they must be from 1 to {sequences}")


def _check_side(name: str, ids: Integers, lengths: Integers | None, size: int, longest: int) -> None:
    if lengths is None or not len(lengths) or lengths.min() < 1 or ids.shape != (lengths.sum(),):
        raise UserError(f"a batch's {name} must be sequences of at least one token, as long as their lengths")
    if lengths.max() > longest:
        raise UserError(f"a batch's {name} hold {lengths.max()} tokens, but context_length is {longest}")
    if ids.dtype.kind not in "iu" or ids.min() < 0 or ids.max() >= size:
        raise UserError(f"a batch's {name} must be token ids from 0 to {size - 1}")
