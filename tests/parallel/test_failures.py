"""What ranks do when one of them fails, lags or differs."""

import os
import signal
import time

import pytest

import trainkit
from tests.marks import slow
from tests.ranks import answers_of, on_ranks, start_ranks
from tests.support import write_lines
from trainkit.checkpoint import tensors
from trainkit.errors import Interrupted, RunError, UserError
from trainkit.models.transformer import NativeModel
from trainkit.training import validation
from trainkit.training.engine import Engine
from trainkit.training.run import resolve

KEYS = ("training={timeout: 3, save_checkpoint_steps: 2, micro_batches_per_step: 3}",)


def is_rank(number):
    return os.environ["RANK"] == str(number)


def before(owner, name, action):
    original = getattr(owner, name)
    setattr(owner, name, lambda *arguments, **named: action(*arguments) or original(*arguments, **named))


def fail(*_):
    raise ZeroDivisionError("the first error")


def train_failing(recipe, place, stage):
    if is_rank(1) and place == "forward":
        before(NativeModel, "forward", fail)
    elif is_rank(1) and place == "backward":
        forward = NativeModel.forward
        NativeModel.forward = lambda *arguments: (
            (hidden := forward(*arguments)).register_hook(fail) and hidden
        )
    elif is_rank(1):
        before(tensors, "save_tensors", fail)
    trainkit.train(recipe, [*KEYS, f"training.zero_stage={stage}"])


@pytest.mark.parametrize(("place", "stage"), [slow("forward", 0), ("backward", 3), slow("saving", 1)])
def test_an_exception_on_one_rank_ends_all_and_is_in_every_log(project, place, stage):
    first, failed, last = answers_of(start_ranks(3, train_failing, project.recipe_file, place, stage))
    assert isinstance(failed, ZeroDivisionError)
    assert (first.code, last.code) == (1, 1)
    for rank in range(3):
        assert "ZeroDivisionError: the first error" in "\n".join(project.lines(f"run/logs/rank_{rank}.log"))
    assert project.steps() == []
    assert project.train().step == 6


def train_slowly(recipe):
    def once(owner, name):
        pauses = [4]
        before(owner, name, lambda *_: time.sleep(pauses.pop()) if pauses else None)

    if is_rank(0):
        once(resolve, "build_vocabularies")
        once(validation, "score")
    else:
        once(Engine, "forward_backward")
        once(tensors, "save_tensors")
    return trainkit.train(recipe, KEYS).step


@pytest.mark.slow
def test_slow_preparing_steps_validation_and_saving_do_not_trip_the_timeout(project):
    assert on_ranks(2, train_slowly, project.recipe_file) == [6, 6]


def train_signalled(recipe, victim, number):
    if is_rank(victim):
        before(Engine, "apply", lambda _, step, __: os.kill(os.getpid(), number) if step == 3 else None)
    trainkit.train(recipe, KEYS)


@pytest.mark.parametrize(
    ("victim", "number", "fate"),
    [
        (1, signal.SIGSTOP, "has been silent for 3 s"),
        slow(0, signal.SIGSTOP, "has been silent for 3 s"),
        (2, signal.SIGKILL, "went away"),
    ],
    ids=["frozen", "frozen with the store", "killed"],
)
def test_a_frozen_or_killed_rank_is_named_with_its_host(project, victim, number, fate):
    ranks = start_ranks(3, train_signalled, project.recipe_file, victim, number)
    process, _ = ranks.pop(victim)
    try:
        assert [answer.code for answer in answers_of(ranks)] == [1, 1]
    finally:
        process.kill()
    for rank in {0, 1, 2} - {victim}:
        assert f"rank {victim} on {os.uname().nodename} {fate}" in "\n".join(
            project.lines(f"run/logs/rank_{rank}.log")
        )


def test_a_signal_to_any_one_rank_makes_all_save_and_stop(project):
    answers = answers_of(start_ranks(2, train_signalled, project.recipe_file, 1, signal.SIGTERM))
    assert [(type(each), each.signal_number) for each in answers] == [(Interrupted, signal.SIGTERM)] * 2
    assert project.steps() == [2, 3]


@pytest.mark.parametrize("absent", [slow(0), 2])
def test_a_rank_that_never_joins_is_named(project, absent):
    answers = answers_of(start_ranks(3, trainkit.train, project.recipe_file, KEYS, absent=[absent]))
    assert all(isinstance(each, RunError) and str(each).startswith(f"rank {absent} ") for each in answers)
    assert all("never joined" in str(each) for each in answers)


def train_apart(recipe, change):
    trainkit.train(recipe, [*KEYS, change] if is_rank(2) else KEYS)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ("training.learning_rate=0.5", "training.learning_rate is 0.5, but on rank 0"),
        ("training.zero_stage=2", "training.zero_stage is 2"),
        ("data.main.path_src=other.src", "corpus main is 300 lines with the fingerprint"),
        pytest.param(
            "training.model_path=elsewhere", "elsewhere is not the folder that rank 0", marks=pytest.mark.slow
        ),
    ],
)
def test_the_rank_that_sees_something_else_is_named(project, change, complaint):
    write_lines(project.folder / "other.src", ["dog", *project.lines("train.src")[1:]])
    error, *others = answers_of(start_ranks(3, train_apart, project.recipe_file, change))
    assert isinstance(error, UserError) and str(error).startswith("rank 2 on ") and complaint in str(error)
    assert [each.code for each in others] == [2, 2]


def test_a_launcher_s_size_must_be_the_recipe_s(project):
    with pytest.raises(UserError, match=r"started 2 ranks, but training\.world_size is 4"):
        on_ranks(2, trainkit.train, project.recipe_file, ["training.world_size=4"])
