"""Scores the model in training on each validation set."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import TYPE_CHECKING

import torch

from trainkit.adapters.adapting import attach
from trainkit.checkpoint.state import TrainingState
from trainkit.config.training import TrainingConfig
from trainkit.data.batching import BatchRule
from trainkit.data.scoring_set import ScoringSet
from trainkit.evaluation.scores import Abandoned, Scorers, Scores, score
from trainkit.formats.weights import skeleton
from trainkit.model.transformer import Transformer
from trainkit.parallel.borrowing import Loan
from trainkit.peers import Seat
from trainkit.training.memory.fitting import Fitter
from trainkit.training.preparation import Setup

if TYPE_CHECKING:
    from trainkit.parallel.sequence.feeding import SequenceSplit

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
    def __init__(self, setup: Setup) -> None:
        recipe, judge, training = setup.recipe, setup.corpora.judge, setup.recipe.training
        rule = BatchRule(training.valid_batch_size, training.batch_type)
        corpora = sorted(setup.corpora.validation, key=lambda corpus: corpus is not judge)
        self._sets = [
            ScoringSet(corpus, setup.codec, recipe.context_length, rule, training.masks_prompts)
            for corpus in corpora
        ]
        self._description = setup.description
        self._decoding = setup.description.inference
        if setup.defaults == 1:  # Its best score so far was reached under these limits.
            self._decoding = self._decoding.with_first_limits()
        self._training = training
        self._metrics = recipe.metrics
        self._score = partial(score, translates_all=recipe.scoring_debug)
        self._peers = setup.team.control
        self._grid = grid = training.grid(self._peers.size)
        self._is_sharded = training.zero_stage == 3 and training.shards(grid.holders) > 1
        for scoring_set in self._peers.share(self._sets):
            scoring_set.refuse_if_empty()

    def run(
        self,
        state: TrainingState,
        sequence: "SequenceSplit | None",
        fitter: Fitter,
        is_stopped: Callable[[], bool],
    ) -> list[Scores] | None:
        """The scores of the very weights that a save would write, the judging set's first.

        None if any rank `is_stopped` before they are complete.
        """
        if not self._sets:
            return []
        description, peers = self._description, self._peers
        dtype, computing = scoring_precision(self._training, state.model.device)
        model = skeleton(description, dtype)
        attach(model, state.frozen, dtype)
        model.allow_fused_attention = state.model.allow_fused_attention
        loan = Loan(
            model, state.model_weights, state.layout, peers, dtype, by_block=self._lends_by_block(model)
        )
        groups = self._grid.groups("sequence")
        seat = Seat(next(number for number, each in enumerate(groups) if peers.rank in each), len(groups))
        feed = partial(sequence.feed, trains=False) if sequence else Transformer.feed
        scorers = Scorers(peers, seat, feed, loan.settle, is_stopped, in_lockstep=sequence is not None)
        all_scores = []
        with suppress(Abandoned):
            for each in self._sets:
                each.divide = fitter.for_scoring
                with computing:
                    all_scores.append(
                        self._score(model, description, each, self._metrics, self._decoding, scorers)
                    )
        loan.end()
        return all_scores if len(all_scores) == len(self._sets) else None

    def _lends_by_block(self, model: Transformer) -> bool:
        grid = self._grid
        if grid.is_split and sum(each.nbytes for each in model.parameters()) <= SMALL_MODEL_BYTES:
            return False
        return self._is_sharded or grid.holders < grid.ranks
