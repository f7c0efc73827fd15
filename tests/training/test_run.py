"""When a run reports, validates, saves and ends."""

import logging
import os
import pty
import subprocess
import sys
from contextlib import suppress

import pytest
import torch

import trainkit
from tests.support import sentence_pairs
from trainkit.errors import UserError
from trainkit.training.progress import BestScore


def test_rows_and_checkpoints_come_on_time_and_at_the_end(project):
    result = project.train(
        "training={train_steps: 7, valid_steps: 4, save_checkpoint_steps: 3}", "report_every=3"
    )
    assert [row["step"] for row in project.rows("train")] == [3, 6, 7]
    assert [row["step"] for row in project.rows("valid")] == [4, 7]
    assert project.steps() == [3, 4, 6, 7]
    assert (result.step, result.best_step) == (7, 7)
    assert (project.run / "latest").resolve().name == (project.run / "best").resolve().name == "step_7"
    assert all(path.suffix in (".json", ".safetensors") for path in (project.run / "step_7").rglob("*.*"))


@pytest.mark.parametrize(("keys", "passes"), [("single_pass: true", 1), ("epochs: 2", 2)])
def test_epochs_train_on_each_token_that_often_and_set_the_schedule_s_length(project, keys, passes):
    schedule = "decay_method: linear, warmup_ratio: 0.25, accum_count: 4"
    last = project.train(f"training={{train_steps: null, {keys}, {schedule}}}", "report_every=1").step
    rows = project.rows("train")
    assert sum(row["tokens"] for row in rows) == passes * sum(
        len(line.split()) + 1 for line in project.lines("train.tgt")
    )
    warmup = round(last / 4)
    left = [max(last - step, 0.5) for step in range(1, last + 1)]  # The last step still learns.
    expected = [0.003 * min(step / warmup, each / (last - warmup)) for step, each in enumerate(left, 1)]
    assert [row["learning_rate"] for row in rows] == pytest.approx(expected)
    assert project.rows("valid")[-1]["step"] == project.steps()[-1] == last


def test_steps_or_epochs_whichever_end_first(project):
    assert project.train("training={train_steps: 3, epochs: 1}", run="steps").step == 3
    assert project.train("training={train_steps: 500, epochs: 1}", run="epochs").step < 40


def test_early_stopping_keeps_the_best_besides_the_newest(project, caplog):
    caplog.set_level(logging.INFO)
    keys = "training={learning_rate: 0, train_steps: 50, valid_steps: 2, early_stopping: 3}"
    overrides = keys, "training={save_checkpoint_steps: 1, keep_checkpoint: 2}"
    result = project.train(*overrides)
    assert (result.step, result.best_step, project.steps()) == (8, 2, [2, 7, 8])
    assert project.train(*overrides).step == 8
    assert "Nothing to do" in caplog.text and "no better perplexity in 3 validations" in caplog.text


@pytest.mark.parametrize(("criterion", "best"), [("perplexity", 2), ("ter", 2), ("accuracy", 3), ("bleu", 3)])
def test_each_criterion_knows_its_direction(criterion, best):
    ranking = BestScore()
    for step, score in enumerate([20.0, 10.0, 30.0, 20.0], start=1):
        ranking = ranking.after(step, criterion, score, scheduled=True)
    assert (ranking.best_step, ranking.waited) == (best, 4 - best)


def test_a_metric_as_the_criterion_is_computed_and_each_set_gets_a_row(project):
    project.write_pairs("extra", sentence_pairs(1, seed=4))
    project.train(
        "training.early_stopping_criteria=chrF", "data.valid_extra={path_src: extra.src, path_tgt: extra.tgt}"
    )
    assert [(row["corpus"], "chrf" in row) for row in project.rows("valid")] == [
        ("valid", True),
        ("valid_extra", True),
    ]


def test_a_run_may_have_no_validation_or_hold_its_own_out(project):
    assert project.train("data.valid=", run="none").best_step is None
    assert project.rows("valid", "none") == []
    project.train("data.valid=", "data.main.valid_fraction=0.1")
    (row,) = project.rows("valid")
    assert row["tokens"] == sum(len(line.split()) + 1 for line in project.lines("train.tgt")[9::10])


def test_a_drawn_seed_is_recorded_and_the_saved_recipe_repeats_the_run(project):
    project.train("seed=")
    assert trainkit.load_recipe(project.run / "recipe.yaml").seed >= 0
    trainkit.train(project.run / "recipe.yaml", ["training.model_path=again"])
    project.assert_same_run("run", "again")


def test_the_padding_token_may_be_the_end_token(project):
    project.train("pad_token=</s>", "training={train_steps: 150, learning_rate: 0.01}")
    assert project.rows("valid")[0]["tokens"] == sum(
        len(line.split()) + 1 for line in project.lines("valid.tgt")
    )
    assert len(next(trainkit.predict(project.run, ["dog"], max_length_ratio=0)).split()) < 10


def test_the_log_file_and_the_sample(project):
    project.train("log_file=logs/train.log", "save_data=samples", "n_sample=5")
    assert any("Step 6/6" in line for line in project.lines("logs/train.log"))
    sampled = list(zip(project.lines("samples/main.src"), project.lines("samples/main.tgt"), strict=True))
    assert len(sampled) == 5 and set(sampled) <= set(sentence_pairs(300, seed=1))
    with pytest.raises(UserError, match="set overwrite: true"):
        project.train("save_data=samples", "n_sample=4", run="other")


def test_a_folder_with_someone_else_s_files_is_left_alone(project):
    before = project.recipe_file.read_text()
    with pytest.raises(UserError, match=r"recipe\.yaml that is not a trainkit run's"):
        project.train(run=".")
    assert project.recipe_file.read_text() == before


@pytest.mark.skipif(torch.accelerator.is_available(), reason="needs a machine with no accelerator")
def test_asking_for_a_missing_gpu_names_the_way_out(project):
    with pytest.raises(UserError, match=r"training\.device=cpu"):
        project.train("training={gpu_ranks: [0], device: auto}")
    assert project.train("training={gpu_ranks: [0], device: cpu}").step == 6


@pytest.mark.skipif(not torch.accelerator.is_available(), reason="needs an accelerator")
def test_an_accelerator_is_taken_and_trains_the_cpu_s_model(project):
    plain = "training={optim: sgd, learning_rate: 0.1, dropout: 0, attention_dropout: 0}"
    project.train(plain, run="cpu")
    project.train(plain, "training.device=auto")
    torch.testing.assert_close(project.tensors(), project.tensors(run="cpu"), atol=1e-4, rtol=0)


def test_a_terminal_gets_the_live_display(project):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "trainkit", "train", "-c", "recipe.yaml"]
    process = subprocess.Popen(
        command, stderr=theirs, stdout=subprocess.PIPE, env=os.environ | {"TERM": "xterm"}
    )
    os.close(theirs)
    shown = b""
    with suppress(OSError):  # How Linux says that the other end has closed.
        while chunk := os.read(ours, 4096):
            shown += chunk
    os.close(ours)
    assert (process.communicate()[0], process.returncode) == (b"", 0)
    assert "━" in shown.decode() and "Step 6/6" in shown.decode()


def test_a_vocabulary_made_for_other_text_is_warned_of_by_every_command(project, caplog):
    project.train(run="fitting")
    assert "not in the vocabulary" not in caplog.text
    (project.folder / "other.vocab").write_text("eins\nzwei\n")
    for command in (
        lambda: project.train("src_vocab=other.vocab", "data.valid="),
        lambda: trainkit.evaluate(project.run, "valid.src", "valid.tgt", metrics=[]),
        lambda: list(trainkit.predict(project.run, ["red dog"])),
    ):
        caplog.clear()
        command()
        assert caplog.text.count("100% of the tokens are not in the vocabulary") == 1


def test_a_corpus_cannot_be_its_own_vocabulary(project):
    with pytest.raises(UserError, match=r"src_vocab: .* is also text of corpus main"):
        trainkit.build_vocab(project.recipe_file, ["src_vocab=train.src"], force=True)


def test_files_that_are_paired_across_their_names_are_warned_of(project, caplog):
    for name in ("a.en", "b.en", "c.en", "a.de", "c.de", "d.de"):
        (project.folder / name).write_text("dog\n")
    trainkit.check(project.recipe_file, ["data.main.path_src=*.en", "data.main.path_tgt=*.de"])
    assert f"c.en is paired with {project.folder}/d.de, not with {project.folder}/c.de" in caplog.text
