"""Validation: scores the model in training on each validation set."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import TYPE_CHECKING

import torch

from trainkit.checkpoint.state import TrainingState
from trainkit.comm import DataRank
from trainkit.config.sections.training import TrainingConfig
from trainkit.evaluation import EvalInterrupted, EvalRanks, Scores, score
from trainkit.formats.weights import meta_model
from trainkit.models.base import Model
from trainkit.parallel.gathered_weights import GatheredWeights
from trainkit.training.memory.planner import MemoryPlanner
from trainkit.training.run.resolve import ResolvedRun

if TYPE_CHECKING:
    from trainkit.parallel.sequence.sharder import SequenceSharder

# A model-parallel model up to this size is all-gathered at once, not a block at a time for each token.
SMALL_MODEL_BYTES = 2**28


def validate(
    resolved: ResolvedRun,
    state: TrainingState,
    sequence: "SequenceSharder | None",
    planner: MemoryPlanner,
    is_stopped: Callable[[], bool],
) -> list[Scores] | None:
    """The scores of the weights that a save would write, in the order of `resolved.eval_sets`.

    None if any rank `is_stopped` before they are complete.
    """
    if not resolved.eval_sets:
        return []
    recipe, description, comm = resolved.recipe, resolved.description, resolved.world.control
    # Under the first edition of the defaults, the best score so far was reached with other length limits.
    decoding = description.inference.with_first_limits() if resolved.defaults == 1 else description.inference
    dtype, autocast = scoring_precision(recipe.training, state.model.device)
    model = meta_model(description, dtype)
    model.allow_fused_attention = state.model.allow_fused_attention
    by_block = _gathers_by_block(model, recipe.training, comm.size)
    weights = GatheredWeights(
        model, state.model_weights, state.frozen, state.layout, comm, dtype, by_block=by_block
    )
    groups = recipe.training.parallel_dims(comm.size).groups("sequence")
    data_rank = DataRank(next(number for number, each in enumerate(groups) if comm.rank in each), len(groups))
    inputs = partial(sequence.inputs, trains=False) if sequence else EvalRanks.inputs
    ranks = EvalRanks(comm, data_rank, inputs, weights.settle, is_stopped, in_lockstep=sequence is not None)
    all_scores = []
    with suppress(EvalInterrupted):
        for each in resolved.eval_sets:
            each.divide = planner.for_scoring
            with autocast:
                scores = score(
                    model,
                    description,
                    each,
                    recipe.metrics,
                    decoding,
                    ranks,
                    translates_all=recipe.scoring_debug,
                )
            all_scores.append(scores)
    weights.end()
    return all_scores if len(all_scores) == len(resolved.eval_sets) else None


def scoring_precision(
    training: TrainingConfig, device: torch.device
) -> tuple[torch.dtype, AbstractContextManager[object]]:
    """The dtype of the weights that are scored, and the autocast context to score them in.

    The CPU takes fp32, in which no line depends on its batch. An accelerator computes as it trains.
    """
    if device.type == "cpu":
        return torch.float32, nullcontext()
    stored, computed = training.storage_dtype, training.torch_compute_dtype
    return stored, nullcontext() if stored == computed else torch.autocast(device.type, computed)


def _gathers_by_block(model: Model, training: TrainingConfig, ranks: int) -> bool:
    dims, divides_experts = training.parallel_dims(ranks), training.expert_parallel_size > 1
    is_small = sum(each.nbytes for each in model.parameters()) <= SMALL_MODEL_BYTES
    if (dims.is_split or divides_experts) and is_small:
        return False
    is_stage_3 = training.zero_stage == 3 and training.shards(dims.holders) > 1
    return is_stage_3 or divides_experts or dims.holders < dims.ranks
