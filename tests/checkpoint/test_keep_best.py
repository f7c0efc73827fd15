"""`keep_best`, with validation scores that the test dictates."""

from pathlib import Path

import pytest

from trainkit.checkpoint.store import CheckpointStore
from trainkit.evaluation import Scores
from trainkit.runs.manifest import Manifest
from trainkit.training.loop import Loop

PERPLEXITIES = dict(enumerate([9, 3, 8, 2, 7, 3, 4, 1, 6, 5], start=1))
KEYS = "training={train_steps: 10, valid_steps: 1, keep_checkpoint: 1, keep_best: 3}"


class Killed(BaseException):
    pass


@pytest.fixture(autouse=True)
def dictated_scores(monkeypatch):
    record = Loop._record_validation

    def dictated(self, stop):
        perplexity = PERPLEXITIES[self.progress.step]
        self.validate = lambda _: [Scores({"corpus": "valid", "perplexity": perplexity}, [])]
        record(self, stop)

    monkeypatch.setattr(Loop, "_record_validation", dictated)


def kept(last, count, first=1):
    return sorted({last, *sorted(range(first, last + 1), key=PERPLEXITIES.get)[:count]})


@pytest.mark.parametrize("count", [1, 3, 4])
def test_the_best_steps_are_saved_and_kept(project, count):
    assert project.train(KEYS, f"training.keep_best={count}").best_step == 8
    assert project.steps() == kept(10, count)
    assert Path("run/best").resolve().name == "step_8"


@pytest.mark.parametrize(
    ("method", "call"), [("_write", 4), ("_add_model", 5), ("_link", 6), ("_discard", 2)]
)
def test_a_kill_loses_none_of_them(project, method, call):
    real, calls = getattr(CheckpointStore, method), []

    def dying(*arguments):
        calls.append(method)
        if len(calls) == call:
            raise Killed
        return real(*arguments)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Killed):
        patch.setattr(CheckpointStore, method, dying)
        project.train(KEYS)
    assert set(kept(project.steps()[-1], 3)) <= set(project.steps())
    project.train(KEYS)
    assert project.steps() == kept(10, 3)


def test_a_finished_run_can_be_pruned_to_its_best(project):
    project.train(KEYS, "training={keep_checkpoint: -1, keep_best: 1, save_checkpoint_steps: 1}")
    for count in (5, 2):
        project.train(KEYS, f"training.keep_best={count}")
        assert project.steps() == kept(10, count)


def test_a_run_from_before_the_ranking_keeps_its_best(project):
    project.train(KEYS, "training={train_steps: 5, keep_best: 1}")
    manifest = Manifest.read(folder := project.run / "step_5")
    del manifest.progress["ranking"]["ranked"], manifest.recipe["training"]["keep_best"]
    manifest.write(folder)
    project.train(KEYS)
    assert project.steps() == [4, 6, 8, 10]


def test_scores_that_are_reset_give_way_one_at_a_time(project):
    project.train(KEYS, "training.train_steps=4")
    project.train(KEYS, "training={train_steps: 5, context_length: 20}")
    assert project.steps() == [2, 4, 5]
    project.train(KEYS, "training.context_length=20")
    assert project.steps() == kept(10, 3, first=5)


def test_it_needs_a_validation_set(project, caplog):
    project.recipe("data.valid=", "training.keep_best=2")
    assert "keep_best: has no effect without a validation set" in caplog.text
