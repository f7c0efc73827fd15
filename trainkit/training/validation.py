"""Scores the model in training on each validation set."""

from trainkit.checkpoint.state import TrainingState
from trainkit.data.batching import BatchRule
from trainkit.data.scoring_set import ScoringSet
from trainkit.evaluation.scores import Scores, score
from trainkit.formats.description import ModelDescription
from trainkit.model.placement import in_fp32
from trainkit.training.preparation import Setup


class Validator:
    def __init__(self, setup: Setup, description: ModelDescription) -> None:
        recipe, judge = setup.recipe, setup.corpora.judge
        rule = BatchRule(recipe.training.valid_batch_size, recipe.training.batch_type)
        corpora = sorted(setup.corpora.validation, key=lambda corpus: corpus is not judge)
        self._sets = [ScoringSet(corpus, setup.codec, recipe.context_length, rule) for corpus in corpora]
        self._description = description
        self._metrics = recipe.metrics

    def run(self, state: TrainingState) -> list[Scores]:
        """The scores of the very weights that a save would write, the judging set's first."""
        if not self._sets:
            return []
        description = self._description
        with state.average.applied(), in_fp32(state.model):
            return [
                score(state.model, description, each, self._metrics, description.inference)
                for each in self._sets
            ]
