"""Validation: scores the model in training on each validation set."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING

import torch

from trainkit.checkpoint.state import TrainingState
from trainkit.comm import DataRank
from trainkit.config.sections.objective import DEFAULT_OBJECTIVE
from trainkit.config.sections.training import TrainingConfig
from trainkit.data.eval_set import EvalSet
from trainkit.evaluation import EvalInterrupted, EvalRanks, Scores, decode, score
from trainkit.formats.weights import meta_model
from trainkit.objectives.base import ModelView, Objective
from trainkit.parallel.gathered_weights import GatheredWeights
from trainkit.records import Cursor, Step, Totals
from trainkit.training.memory.planner import MemoryPlanner
from trainkit.training.run.resolve import ResolvedRun
from trainkit.training.views import gathers_by_block, training_autocast

if TYPE_CHECKING:
    from trainkit.parallel.sequence.sharder import SequenceSharder

# An objective validates this many batches as one step, on any number of ranks. KTO's baseline spans a step.
_BATCHES_IN_A_STEP = 32


def validate(
    resolved: ResolvedRun,
    state: TrainingState,
    sequence: "SequenceSharder | None",
    planner: MemoryPlanner,
    objective: Objective,
    policy: ModelView,
    is_stopped: Callable[[], bool],
) -> list[Scores] | None:
    """The scores of the weights that a save would write, in the order of `resolved.eval_sets`.

    None if any rank `is_stopped` before they are complete.
    """
    if not resolved.eval_sets:
        return []
    with suppress(EvalInterrupted):
        is_plain, ranks = (
            resolved.recipe.objective.type == DEFAULT_OBJECTIVE,
            EvalRanks(resolved.world.control, is_stopped=is_stopped),
        )
        own = [
            {} if is_plain else _objective_figures(objective, policy, each, ranks)
            for each in resolved.eval_sets
        ]
        all_scores = _scores(resolved, state, sequence, planner, is_stopped)
        return [
            # The perplexity of supervised data stays the one that `evaluate` gives.
            replace(scores, figures={"corpus": scores.figures["corpus"], **figures, **scores.figures})
            for figures, scores in zip(own, all_scores, strict=True)
        ]
    return None


def _objective_figures(
    objective: Objective, policy: ModelView, eval_set: EvalSet, ranks: EvalRanks
) -> dict[str, float]:
    comm, totals = ranks.comm, Totals()
    eval_set.divide = lambda batch: [batch]
    batches = eval_set.batches(comm)
    while some := list(islice(batches, _BATCHES_IN_A_STEP)):
        ranks.settle_and_agree()
        tokens, rows = sum(each.supervised_tokens for each in some), sum(each.rows for each in some)
        indices, sequences = (
            range(comm.rank, len(some), comm.size),
            sum(len(each.target_lengths) for each in some),
        )
        step = Step(0, list(comm.share(some)), indices, tokens, rows, Cursor(), {}, False, sequences)
        totals += objective.validate(step, policy)
    return objective.figures(totals)


def _scores(
    resolved: ResolvedRun,
    state: TrainingState,
    sequence: "SequenceSharder | None",
    planner: MemoryPlanner,
    is_stopped: Callable[[], bool],
) -> list[Scores]:
    """The perplexity, if the data is that of supervised training, and the scores of any decoded text."""
    needs, decodes = resolved.recipe.objective.needs, resolved.codec.translates or resolved.recipe.metrics
    if needs.has_score or (needs.reading != "supervised" and not decodes):
        return [Scores({"corpus": each.corpus.name}, []) for each in resolved.eval_sets]
    recipe, description, comm = resolved.recipe, resolved.description, resolved.world.control
    # Under the first edition of the defaults, the best score so far was reached with other length limits.
    decoding = description.inference.with_first_limits() if resolved.defaults == 1 else description.inference
    dtype, autocast = scoring_precision(recipe.training, state.model.device)
    model = meta_model(description, dtype)
    model.allow_fused_attention = state.model.allow_fused_attention
    by_block = gathers_by_block(model, recipe.training, comm.size)
    weights = GatheredWeights(
        model, state.model_weights, state.frozen, state.layout, comm, dtype, by_block=by_block
    )
    groups = recipe.training.parallel_dims(comm.size).groups("sequence")
    data_rank = DataRank(next(number for number, each in enumerate(groups) if comm.rank in each), len(groups))
    inputs = partial(sequence.inputs, trains=False) if sequence else EvalRanks.inputs
    ranks = EvalRanks(comm, data_rank, inputs, weights.settle, is_stopped, in_lockstep=sequence is not None)
    all_scores, scorer = [], score if needs.reading == "supervised" else decode
    try:
        for each in resolved.eval_sets:
            each.divide = planner.for_scoring
            with autocast:
                found = scorer(
                    model,
                    description,
                    each,
                    recipe.metrics,
                    decoding,
                    ranks,
                    translates_all=recipe.scoring_debug,
                )
            all_scores.append(replace(found, figures={"corpus": each.corpus.name, **found.figures}))
    finally:
        weights.end()
    return all_scores


def scoring_precision(
    training: TrainingConfig, device: torch.device
) -> tuple[torch.dtype, AbstractContextManager[object]]:
    """The dtype of the weights that are scored, and the autocast context to score them in.

    The CPU takes fp32, in which no line depends on its batch. An accelerator computes as it trains.
    """
    if device.type == "cpu":
        return torch.float32, nullcontext()
    return training.storage_dtype, training_autocast(training, device)
