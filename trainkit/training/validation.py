"""Scores the model in training on each validation set."""

from trainkit.checkpoint.state import TrainingState
from trainkit.data.batching import BatchRule
from trainkit.data.scoring_set import ScoringSet
from trainkit.evaluation.scores import Scores, score
from trainkit.formats.description import ModelDescription
from trainkit.model.transformer import Transformer
from trainkit.parallel.borrowing import Loan
from trainkit.training.preparation import Setup


class Validator:
    def __init__(self, setup: Setup, description: ModelDescription) -> None:
        recipe, judge, training = setup.recipe, setup.corpora.judge, setup.recipe.training
        rule = BatchRule(training.valid_batch_size, training.batch_type)
        corpora = sorted(setup.corpora.validation, key=lambda corpus: corpus is not judge)
        self._sets = [ScoringSet(corpus, setup.codec, recipe.context_length, rule) for corpus in corpora]
        self._description = description
        self._metrics = recipe.metrics
        self._peers = setup.team.control
        self._by_block = training.zero_stage == 3 and training.shards(self._peers.size) > 1
        for scoring_set in self._peers.share(self._sets):
            scoring_set.refuse_if_empty()

    def run(self, state: TrainingState) -> list[Scores]:
        """The scores of the very weights that a save would write, the judging set's first."""
        if not self._sets:
            return []
        description = self._description
        model = Transformer(description.architecture, *description.codec.sizes)
        model.allow_fused_attention = state.model.allow_fused_attention
        loan = Loan(model, state.model_weights, state.layout, self._peers, by_block=self._by_block)
        all_scores = [
            score(model, description, each, self._metrics, description.inference, self._peers, loan.settle)
            for each in self._sets
        ]
        loan.end()
        return all_scores
