"""What holds for every objective, and for one that is added as a file."""

import sys

import pytest
import torch

import trainkit
import trainkit.objectives
from tests.marks import slow
from tests.parallel.test_model_parallel import COMMON
from tests.ranks import on_ranks, train_on
from tests.support import RUNNING_TEXT, sentence_pairs
from trainkit.config.sections.objective import objective_names
from trainkit.records import Cursor

KEYS = (*COMMON, "model.layers=1", "training={label_smoothing: 0, train_steps: 2}")

SCALED = """
from pydantic import field_validator

from trainkit.objectives.base import Objective, Term
from trainkit.options import Section, option


class Scaled(Objective):
    class Options(Section):
        factor: float = option(0.5, "The weight of a second term, which is the same as the first.")

        @field_validator("factor")
        @classmethod
        def _check_sign(cls, factor):
            if factor < 0:
                raise ValueError("would train away from the data")
            return factor

    def terms(self, step):
        return {"once": Term(step.tokens), "again": Term(2 * step.tokens, 2 * self.options.factor)}

    def loss(self, hidden, inputs, head):
        logprobs, metrics = head.token_logprobs(hidden, inputs.labels)
        return {"once": -logprobs.sum(), "again": -logprobs.sum()}, metrics
"""


@pytest.fixture
def added(tmp_path, monkeypatch):
    """The folder of one more objective, `scaled`."""
    (folder := tmp_path / "objectives").mkdir()
    (folder / "scaled.py").write_text(SCALED)
    monkeypatch.setattr(trainkit.objectives, "__path__", [*trainkit.objectives.__path__, str(folder)])
    yield folder
    sys.modules.pop("trainkit.objectives.scaled", None)


def train_with(folder, recipe, keys):
    trainkit.objectives.__path__.append(str(folder))
    trainkit.train(recipe, keys)


@pytest.mark.parametrize("layout", ["tensor_parallel_size: 2", slow("zero_stage: 3"), slow("zero_stage: 0")])
@pytest.mark.parametrize("name", objective_names())
def test_two_ranks_give_the_updates_of_one(project, name, layout):
    project.train(*KEYS, f"objective.type={name}", run="alone")
    train_on(2, project, *KEYS, f"objective.type={name}", f"training={{{layout}}}")
    project.assert_same_curve("run", "alone")


@pytest.mark.parametrize("layout", [None, "tensor_parallel_size: 2", slow("pipeline_parallel_size: 2")])
def test_an_added_objective_trains_by_its_formula(project, added, layout):
    project.train(*KEYS, "training.learning_rate=0.15", run="sft")
    keys = [*KEYS, "objective.type=scaled", "training.learning_rate=0.1"]
    if layout:
        on_ranks(2, train_with, added, project.recipe_file, [*keys, f"training={{{layout}}}"])
    else:
        project.train(*keys)
    torch.testing.assert_close(project.tensors(part="model"), project.tensors(run="sft", part="model"))
    for ours, theirs in zip(project.rows("train"), project.rows("train", "sft"), strict=True):
        assert ours["loss"] == pytest.approx(1.5 * theirs["loss"], rel=1e-5)
        assert (ours["nll"], ours["accuracy"]) == pytest.approx((theirs["nll"], theirs["accuracy"]), rel=1e-5)
    assert trainkit.load_recipe(project.run / "recipe.yaml").objective.factor == 0.5


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["objective.type=scale"], "objective.type.*did you mean `scaled`"),
        (["objective={type: scaled, factr: 1}"], "objective.factr.*did you mean `factor`"),
        (["objective={type: scaled, factor: much}"], "objective.factor"),
        (["objective={type: scaled, factor: -1}"], "objective.factor: would train away from the data$"),
        (["objective.factor=1"], "objective.factor"),
        (["objective.type=scaled", "training.label_smoothing=0.1"], "label_smoothing.*does not apply"),
        (["objective.type=scaled", "training={world_size: 2, sequence_parallel_size: 2}"], "full sequences"),
    ],
)
def test_what_an_objective_would_ignore_is_refused(project, added, keys, message):
    with pytest.raises(trainkit.UserError, match=message):
        project.recipe(*KEYS, *keys)


def test_a_step_counts_the_sequences_of_its_packed_rows(project):
    for number in range(6):
        project.write_pairs(f"documents/{number}", sentence_pairs(1, seed=number))
    with project.stream(*RUNNING_TEXT, "data.main.path_txt=documents", "training.context_length=30") as (
        stream,
        _,
    ):
        step = next(stream.steps(Cursor(), 1, lambda _: 2))
    assert step.sequences == sum(len(each.target_lengths) for each in step.batches) > step.rows
