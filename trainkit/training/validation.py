"""Scores the model in training on each validation set."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import TYPE_CHECKING

import torch

from trainkit.adapters import attach_frozen
from trainkit.checkpoint.state import TrainingState
from trainkit.comm import DataRank
from trainkit.config.sections.training import TrainingConfig
from trainkit.data.batching import BatchRule
from trainkit.data.eval_set import EvalSet
from trainkit.evaluation import EvalInterrupted, EvalRanks, Scores, score
from trainkit.formats.weights import meta_model
from trainkit.models.transformer import NativeModel
from trainkit.parallel.gathered_weights import GatheredWeights
from trainkit.training.memory.planner import MemoryPlanner
from trainkit.training.run.resolve import ResolvedRun

if TYPE_CHECKING:
    from trainkit.parallel.sequence.sharder import SequenceSharder

# A split model up to this size is gathered whole, which is far quicker than a block for each token.
SMALL_MODEL_BYTES = 2**28


def scoring_precision(
    training: TrainingConfig, device: torch.device
) -> tuple[torch.dtype, AbstractContextManager[object]]:
    """The type of the weights that are scored, and the block within which they compute.

    The CPU takes fp32, in which no line depends on its batch. An accelerator computes as it trains.
    """
    if device.type == "cpu":
        return torch.float32, nullcontext()
    stored, computed = training.storage_dtype, training.torch_compute_dtype
    return stored, nullcontext() if stored == computed else torch.autocast(device.type, computed)


class Validator:
    def __init__(self, resolved: ResolvedRun) -> None:
        recipe, primary_valid, training = (
            resolved.recipe,
            resolved.corpora.primary_valid,
            resolved.recipe.training,
        )
        rule = BatchRule(training.valid_batch_size, training.batch_type)
        corpora = sorted(resolved.corpora.validation, key=lambda corpus: corpus is not primary_valid)
        self._sets = [
            EvalSet(corpus, resolved.codec, recipe.context_length, rule, training.masks_prompts)
            for corpus in corpora
        ]
        self._description = resolved.description
        self._decoding = resolved.description.inference
        if resolved.defaults == 1:  # Its best score so far was reached under these limits.
            self._decoding = self._decoding.with_first_limits()
        self._training = training
        self._metrics = recipe.metrics
        self._score = partial(score, translates_all=recipe.scoring_debug)
        self._comm = resolved.world.control
        self._grid = grid = training.grid(self._comm.size)
        self._is_sharded = training.zero_stage == 3 and training.shards(grid.holders) > 1
        for eval_set in self._comm.share(self._sets):
            eval_set.check_not_empty()

    def run(
        self,
        state: TrainingState,
        sequence: "SequenceSharder | None",
        planner: MemoryPlanner,
        is_stopped: Callable[[], bool],
    ) -> list[Scores] | None:
        """The scores of the very weights that a save would write, the judging set's first.

        None if any rank `is_stopped` before they are complete.
        """
        if not self._sets:
            return []
        description, comm = self._description, self._comm
        dtype, computing = scoring_precision(self._training, state.model.device)
        model = meta_model(description, dtype)
        attach_frozen(model, state.frozen, dtype)
        model.allow_fused_attention = state.model.allow_fused_attention
        loan = GatheredWeights(
            model, state.model_weights, state.layout, comm, dtype, by_block=self._lends_by_block(model)
        )
        groups = self._grid.groups("sequence")
        data_rank = DataRank(
            next(number for number, each in enumerate(groups) if comm.rank in each), len(groups)
        )
        feed = partial(sequence.feed, trains=False) if sequence else NativeModel.inputs
        eval_ranks = EvalRanks(
            comm, data_rank, feed, loan.settle, is_stopped, in_lockstep=sequence is not None
        )
        all_scores = []
        with suppress(EvalInterrupted):
            for each in self._sets:
                each.divide = planner.for_scoring
                with computing:
                    all_scores.append(
                        self._score(model, description, each, self._metrics, self._decoding, eval_ranks)
                    )
        loan.end()
        return all_scores if len(all_scores) == len(self._sets) else None

    def _lends_by_block(self, model: NativeModel) -> bool:
        grid = self._grid
        if grid.is_split and sum(each.nbytes for each in model.parameters()) <= SMALL_MODEL_BYTES:
            return False
        return self._is_sharded or grid.holders < grid.ranks
