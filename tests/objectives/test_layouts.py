"""Each objective makes the same updates on any ranks, in any micro-batches, and across a restart."""

import re

import pytest
import torch

import trainkit
from tests.marks import slow
from tests.objectives.support import GRPO, IN_FULL, METHODS, SGD, with_data
from tests.ranks import train_on
from tests.tuning import QLORA, write_published
from trainkit.training.memory.planner import MemoryBudget

# Three micro-batches leave a rank with a filler.
THREE = SGD, "training={batch_size: 2, micro_batches_per_step: 3}"
BACKEND = "training.backend=transformers"


def methods(*quick):
    return [each if each in quick else slow(each) for each in METHODS]


@pytest.mark.parametrize(
    ("method", "size", "keys"),
    [
        ("grpo", 2, ("training.zero_stage=3",)),
        slow("kto", 2, ()),
        *(slow(each, 4, (IN_FULL, "training.zero_stage=3")) for each in METHODS),
        slow("dpo", 2, (BACKEND, "training.zero_stage=3")),
        slow("dpo", 2, (QLORA, "training.zero_stage=1")),
        slow("reward", 2, (IN_FULL,)),
        slow("grpo", 2, (BACKEND, IN_FULL, "training.zero_stage=2")),
    ],
)
def test_ranks_give_the_updates_of_one_process(make_tuning, method, size, keys):
    tuning = with_data(make_tuning())
    tuning.train(*METHODS[method], *THREE, *(each for each in keys if "zero" not in each), run="alone")
    train_on(size, tuning, *METHODS[method], *THREE, *keys)
    tuning.assert_same_curve("run", "alone", 1e-4)


@pytest.mark.parametrize("method", methods("dpo", "kto", "grpo", "mixed distill"))
def test_the_micro_batches_of_a_step_do_not_matter(make_tuning, method):
    tuning = with_data(make_tuning(), rows=6)
    keys = *METHODS[method], SGD, "training.bucket_size=6"
    tuning.train(*keys, "training.batch_size=6", run="whole")
    tuning.train(*keys, "training={batch_size: 2, micro_batches_per_step: 3}")
    torch.testing.assert_close(tuning.tensors(), tuning.tensors(run="whole"), atol=1e-5, rtol=0)
    assert tuning.rows("train")[0]["loss"] == pytest.approx(
        tuning.rows("train", "whole")[0]["loss"], abs=1e-5
    )


@pytest.mark.parametrize("method", methods("dpo", "grpo"))
def test_a_resume_is_exact(make_tuning, method):
    tuning, keys = with_data(make_tuning()), (*METHODS[method], "data.valid=")
    tuning.train(*keys, run="whole")
    tuning.train(*keys, "training.train_steps=2")
    tuning.train(*keys)
    tuning.assert_same_run("run", "whole")


@pytest.mark.parametrize("method", ["dpo", slow("grpo")])
def test_passes_keep_a_pair_together(make_tuning, monkeypatch, method):
    tuning, keys = with_data(make_tuning()), (*METHODS[method], SGD, "training.batch_size=16")
    memory = trainkit.check(tuning.recipe_file, keys)["memory_bytes"]
    assert memory["reference"] == memory["weights"] and (memory.get("rollouts", 0) > 0) == (method == "grpo")
    tuning.train(*keys, run="whole")
    limit = sum(size for key, size in memory.items() if key not in ("activations", "heap", "runtime"))
    limit += memory["activations"] // 5 * (method == "dpo") + 2**16
    monkeypatch.setattr(MemoryBudget, "of", lambda *_: MemoryBudget(limit, 0, limit))
    assert trainkit.check(tuning.recipe_file, keys)["fit"]["passes"] > 1
    tuning.train(*keys)
    tuning.assert_same_curve("run", "whole", 1e-4)


@pytest.mark.parametrize(
    ("method", "keys", "message"),
    [
        (
            "dpo",
            ["training={world_size: 2, tensor_parallel_size: 2}"],
            "tensor_parallel_size: must be 1 under",
        ),
        (
            "distill",
            ["training={world_size: 2, pipeline_parallel_size: 2}"],
            "pipeline_parallel_size: must be 1",
        ),
        ("dpo", ["training.label_smoothing=0.1"], "does not apply"),
        ("dpo", ["objective.loss_weights=[1]"], r"needs 2 value\(s\)"),
        (
            "dpo",
            ["data.valid={path: null, path_src: pairs.jsonl}"],
            "reads a table, with the columns prompt, chosen",
        ),
        ("dpo", ["training.early_stopping_criteria=ppl"], "choose from loss"),
        ("dpo", ["objective={type: sft, beta: null, loss_type: null}"], "with objective.type dpo"),
        ("grpo", ["objective.rewards=[exactmatch]"], "did you mean `exact_match`"),
        ("grpo", ["objective.rewards=rewards.py:long"], "defines no `long`; it has vowels, graded, short"),
        ("grpo", ["objective.rewards={model: base}"], "is not a reward model"),
        ("grpo", ["objective.rewards=chrf", "data.main.path=pairs.jsonl"], "needs an answer to compare with"),
        (
            "grpo",
            ["objective.rewards=final_number"],
            r"train.jsonl:\d+: its answer, .* ends in no plain number",
        ),
        ("grpo", ["objective.rewards=rewards.py:graded"], "takes `solution`, which is no column"),
        ("grpo", ["objective.rewards="], "objective.rewards: is missing"),
    ],
)
def test_what_cannot_work_is_refused_by_check(make_tuning, method, keys, message):
    with pytest.raises(trainkit.UserError, match=message):
        trainkit.check(with_data(make_tuning()).recipe_file, [*METHODS[method], *keys])


def test_a_run_cannot_lose_its_reference(make_tuning):
    tuning = with_data(make_tuning())
    tuning.train(*METHODS["dpo"], "training.train_steps=1")
    with pytest.raises(trainkit.UserError, match="the objective does not fit the run"):
        tuning.train(*METHODS["cached dpo"])


def test_a_resume_refuses_a_teacher_with_other_weights(make_tuning):
    tuning = with_data(make_tuning())
    tuning.train(*METHODS["distill"], "training.train_steps=1")
    write_published(tuning.folder / "teacher", spare_rows=8, seed=6)
    with pytest.raises(trainkit.UserError, match="teacher, whose weights changed since"):
        tuning.train(*METHODS["distill"])


def test_a_resume_reports_a_reward_model_that_has_moved_on(make_tuning, caplog):
    tuning, keys = with_data(make_tuning()), (GRPO, "objective.rewards={model: judge}", "data.valid=")
    for steps in (1, 2):
        tuning.train(*METHODS["reward"], f"training.train_steps={steps}", run="judge")
        tuning.train(*keys, f"training.train_steps={steps}")
    assert re.search(r"Changed since step 1: objective.rewards.*step_1.* -> .*step_2", caplog.text)
    with pytest.raises(trainkit.UserError, match="is a reward model, which cannot learn to write"):
        tuning.train(*METHODS["dpo"], "training.train_from=judge", run="other")
