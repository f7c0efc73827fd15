"""A recipe does what was typed, and outside services are used as their own docs say."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import trainkit
from tests.hub import serving
from tests.ranks import on_ranks
from trainkit.config.launcher import rank_env
from trainkit.errors import Interrupted, UserError
from trainkit.generation.predictor import Predictor
from trainkit.hub import client, models
from trainkit.kernels.dropout import Dropout


def lora(*keys):
    recipe = {"extends": "lora", "report_every": 1, "data": {"main": {"path": "valid.jsonl"}}}
    Path("lora.yaml").write_text(
        json.dumps(recipe | {"training": {"train_from": "base", "model_path": "run"}})
    )
    return trainkit.train("lora.yaml", keys)


def test_a_run_of_one_step_learns(tuning):
    assert lora().step == 1
    assert all(each.any() for name, each in tuning.tensors(part="model").items() if "lora_B" in name)


@pytest.mark.parametrize("schedule", ["cosine", "linear", "wsd"])
def test_the_users_steps_beat_the_fragments_epochs_and_each_has_a_rate(tuning, caplog, schedule):
    assert lora(f"training={{train_steps: 4, decay_method: {schedule}, optim: sgd}}").step == 4
    assert all(row["learning_rate"] > 0 for row in tuning.rows("train"))
    assert not [each for each in caplog.records if each.levelname == "WARNING"]


def test_the_users_warm_up_beats_the_fragments(project, caplog):
    keys = "extends=adamw-cosine", "training={warmup_steps: 4, decay_method: linear}"
    assert project.recipe(*keys).training.warmup_for(6) == 4 and not caplog.text
    assert project.recipe("training={epochs: 2, train_steps: 9}").training.epochs == 2


def test_a_trained_model_is_not_given_sgd_at_1(project, trained):
    trainkit.merge([trained.run], "merged")
    keys = "model=", "training={train_from: merged, optim: null, learning_rate: null}"
    with pytest.raises(UserError, match="needs optim and learning_rate"):
        project.recipe(*keys)


def test_a_run_with_powersgd_resumes_bit_for_bit(project):
    keys = ["training={gradient_compression: powersgd, micro_batches_per_step: 2}", "data.valid="]
    for steps, run in ((6, "whole"), (4, "run"), (6, "run")):
        on_ranks(
            2, trainkit.train, "recipe.yaml", [*keys, f"training={{train_steps: {steps}, model_path: {run}}}"]
        )
    project.assert_same_run("run", "whole")


@pytest.mark.parametrize(("keys", "is_dropped"), [([], False), (["training.activation_dropout=0.2"], True)])
def test_gpt2_drops_nothing_inside_its_feed_forward_layer(make_tuning, monkeypatch, keys, is_dropped):
    tuning, sites, mask = make_tuning("gpt2"), set(), Dropout.mask

    def noting(dropout, like, site):
        sites.update([site] * bool(dropout.rate))
        return mask(dropout, like, site)

    monkeypatch.setattr(Dropout, "mask", noting)
    tuning.train("training.train_steps=1", *keys)
    assert "output" in sites and ("hidden" in sites) == is_dropped


def test_a_previewed_example_makes_the_batch_that_training_would(tuning):
    example = trainkit.preview("recipe.yaml", count=1)["examples"][0]
    with trainkit.Trainer("recipe.yaml") as trainer:
        step = trainer.step(trainkit.Batch.of([example["input_ids"]], [example["labels"]]))
    assert step.tokens == sum(example["loss_mask"]) < len(example["labels"])


@pytest.mark.parametrize("step", [4, 6])
def test_a_signal_saves_without_validating_and_the_next_start_makes_up_for_it(project, monkeypatch, step):
    keys = "training={valid_steps: 2, epochs: 1}", "valid_metrics=[chrF]", "inference.max_length=4"
    project.train(*keys, run="whole")
    predict, calls = Predictor.predict, iter(range(2, 99, 2))

    def interrupted(*arguments, **options):
        if next(calls) == step:
            os.kill(os.getpid(), signal.SIGTERM)
        return predict(*arguments, **options)

    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr(Predictor, "predict", interrupted)
        project.train(*keys)
    assert (project.steps()[-1], project.rows("valid")[-1]["step"]) == (step, step - 2)
    assert project.train(*keys).best_step == project.train(*keys).best_step == 6
    project.assert_same_run("run", "whole")


SLURM = {"SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "4", "SLURM_LOCALID": "1"}


@pytest.mark.parametrize(
    ("variables", "place"),
    [
        ({"SLURM_PTY_PORT": "4000"}, None),
        ({"SLURM_PTY_PORT": "4000", "PMI_RANK": "1", "PMI_SIZE": "4"}, None),
        ({"PMI_RANK": "1", "PMI_SIZE": "4"}, ("srun", 1, 4, 1)),
        ({"PMI_RANK": "11", "PMI_SIZE": "32", "MPI_LOCALRANKID": "3"}, ("mpiexec", 11, 32, 3)),
    ],
)
def test_the_launcher_within_slurm_decides(monkeypatch, variables, place):
    for name, value in (SLURM | variables).items():
        monkeypatch.setenv(name, value)
    found = rank_env()
    assert (found and (found.launcher, found.rank, found.size, found.local_rank)) == place


@pytest.mark.parametrize(("refusals", "delays"), [(1, [7]), (9, [7] * 4)])
def test_a_busy_hub_is_asked_again_when_it_says(tuning, monkeypatch, refusals, delays):
    slept, busy = [], [(429, {"Retry-After": "7"}, b"{}", None)] * refusals
    monkeypatch.setattr(client.time, "sleep", slept.append)
    with serving(tuning.folder / "home") as served:
        commit, answer = served.add("org/model", "base"), served.answer
        served.answer = lambda *request: busy.pop() if busy else answer(*request)
        if refusals == 1:
            assert models.fetch_model("org/model", weights=False).commit == commit
        else:
            with pytest.raises(UserError, match=r"^org/model: the hub answered with status 429"):
                models.fetch_model("org/model", weights=False)
    assert [each for each in slept if each] == delays


def test_ranks_that_start_together_ask_the_hub_once(tuning):
    program = "from trainkit.hub.models import fetch_model; input(); fetch_model('org/model', weights=False)"
    with serving(tuning.folder / "home") as served:
        served.add("org/model", "base")
        ranks = [subprocess.Popen([sys.executable, "-c", program], stdin=subprocess.PIPE) for _ in range(2)]
        for each in ranks:
            each.communicate(b"\n")
        assert [each.returncode for each in ranks] == [0, 0]
        asked = [each for each in served.requests if "/api/" in each]
        assert len(asked) == len(set(asked)) == 2  # For the commit, and for its list of files.
