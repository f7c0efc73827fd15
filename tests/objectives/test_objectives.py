"""The user's own objective, as `FILE.py:NAME`."""

import pytest
import torch

import trainkit
from tests.marks import slow
from tests.parallel.test_model_parallel import COMMON
from tests.ranks import train_on
from tests.support import RUNNING_TEXT, sentence_pairs
from trainkit.records import Cursor

KEYS = (*COMMON, "model.layers=1", "training={label_smoothing: 0, train_steps: 2}")

SCALED = """
from pydantic import field_validator

from trainkit import Objective, Term


class Scaled(Objective):
    class Options(Objective.Options):
        factor: float = 0.5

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


SCALING = "objective.type=scaled.py:Scaled"


@pytest.fixture
def added(project):
    (project.folder / "scaled.py").write_text(SCALED)


@pytest.mark.parametrize("layout", [None, "tensor_parallel_size: 2", slow("pipeline_parallel_size: 2")])
def test_an_added_objective_trains_by_its_formula(project, added, layout):
    project.train(*KEYS, "training.learning_rate=0.15", run="sft")
    keys = [*KEYS, SCALING, "training.learning_rate=0.1"]
    if layout:
        train_on(2, project, *keys, f"training={{{layout}}}")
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
        (["objective.type=dop"], "objective.type.*did you mean `dpo`"),
        (["objective.type=scaled.py:Scale"], "objective.type.*defines no `Scale`; it has Scaled"),
        (["objective.type=scaled.py:Term"], "must be a subclass of trainkit.Objective"),
        (["objective.type=scales.py:Scaled"], "no such file"),
        (["objective={type: scaled.py:Scaled, factr: 1}"], "objective.factr.*did you mean `factor`"),
        (["objective={type: scaled.py:Scaled, factor: much}"], "objective.factor"),
        (
            ["objective={type: scaled.py:Scaled, factor: -1}"],
            "objective.factor: would train away from the data$",
        ),
        (["objective.factor=1"], "objective.factor"),
        ([SCALING, "training.label_smoothing=0.1"], "label_smoothing.*does not apply"),
        ([SCALING, "training={world_size: 2, sequence_parallel_size: 2}"], "full sequences"),
    ],
)
def test_what_an_objective_would_ignore_is_refused(project, added, keys, message):
    with pytest.raises(trainkit.UserError, match=message):
        project.recipe(*KEYS, *keys)


def test_a_stored_run_never_runs_its_objective_s_file(project, added):
    project.train(*KEYS, SCALING)
    (project.folder / "scaled.py").write_text("raise SystemExit('it ran')")
    trainkit.quantize(
        project.run, project.folder / "small", method="gptq", group_size=16, windows=1, window=32
    )
    project.train(*KEYS, f"training={{train_from: {project.run}, reset_optim: all}}", run="next")
    assert len(list(trainkit.predict(project.folder / "small", ["red dog"], max_length=2))) == 1


def test_a_step_counts_the_sequences_of_its_packed_rows(project):
    for number in range(6):
        project.write_pairs(f"documents/{number}", sentence_pairs(1, seed=number))
    with project.stream(*RUNNING_TEXT, "data.main.path_txt=documents", "training.context_length=30") as (
        stream,
        _,
    ):
        step = next(stream.steps(Cursor(), 1, lambda _: 2))
    assert step.sequences == sum(len(each.target_lengths) for each in step.batches) > step.rows
