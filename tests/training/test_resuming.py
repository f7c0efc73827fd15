import json
import logging
import signal

import pytest

import trainkit
from tests.support import RUNNING_TEXT, SAMPLED_SUBWORDS, SUBWORDS, sentence_pairs, write_lines
from trainkit.errors import Interrupted, UserError
from trainkit.runs.folder import RunFolder
from trainkit.training.engine import Engine

OTHER = "data.other={path_src: other.src, path_tgt: other.tgt, weight: 2}"
BUSY = (
    "training={train_steps: 12, bucket_size: 30, accum_count: [1, 2], accum_steps: [0, 4]}",
    "training.average_decay=0.1",
    "training={valid_steps: 3, early_stopping: 9, decay_method: cosine, warmup_steps: 2}",
    "report_every=5",
)


def manifest(project, run="run"):
    return json.loads((project.folder / run / "latest" / "manifest.json").read_text())


@pytest.mark.parametrize(
    "overrides",
    [
        (*BUSY, *SAMPLED_SUBWORDS, OTHER),
        (
            *RUNNING_TEXT,
            "training={train_steps: null, epochs: 2, batch_size: 400}",
            "training={decay_method: linear, warmup_ratio: 0.3}",
        ),
        (
            "training={compute_dtype: fp16, use_amp: false, average_decay: 0.1}",
            "training={normalization: sents, train_steps: 9}",
        ),
        ("training={learning_rate: 0, train_steps: 50, valid_steps: 2, early_stopping: 2}",),
    ],
    ids=["everything on", "epochs of running text", "fp16", "early stopping"],
)
def test_stopping_at_each_step_in_turn_gives_the_unbroken_run(project, monkeypatch, overrides):
    project.write_pairs("other", sentence_pairs(15, seed=9))
    last = project.train(*overrides, run="unbroken").step
    apply = Engine.apply
    monkeypatch.setattr(Engine, "apply", lambda *args: signal.raise_signal(signal.SIGTERM) or apply(*args))
    for step in range(1, last + 1):
        with pytest.raises(Interrupted):
            project.train(*overrides)
        assert project.steps()[-1] == step
    project.train(*overrides)  # The last validation gave way to the signal.
    project.assert_same_run("run", "unbroken")
    ours, theirs = (manifest(project, run)["progress"] for run in ("run", "unbroken"))
    ours["window"]["seconds"] = theirs["window"]["seconds"]
    assert ours == theirs


def test_a_finished_run_that_is_extended_has_the_unbroken_run_s_weights_and_patience(project):
    keys = "training={valid_steps: 4, early_stopping: 9}", "seed="
    for steps in (3, 5, 10):
        project.train(*keys, f"training.train_steps={steps}")
    project.train(
        *keys, "training.train_steps=10", f"seed={manifest(project)['recipe']['seed']}", run="unbroken"
    )
    ours, theirs = project.tensors(), project.tensors(run="unbroken")
    assert all(ours[name].equal(theirs[name]) for name in theirs)
    ours, theirs = (manifest(project, run)["progress"]["ranking"] for run in ("run", "unbroken"))
    # Each closing validation has a checkpoint, and so a rank.
    assert [each for each in ours.pop("ranked") if each[0] not in (3, 5)] == theirs.pop("ranked")
    assert ours == theirs


def test_more_epochs_go_on_from_the_last(project):
    for epochs, run in ((1, "run"), (1, "run"), (2, "run"), (2, "unbroken")):
        project.train(f"training={{train_steps: null, epochs: {epochs}, batch_size: 400}}", run=run)
    assert project.tensors()["weights.generator.weight"].equal(
        project.tensors(run="unbroken")["weights.generator.weight"]
    )


@pytest.mark.parametrize("steps", [6, 3])
def test_with_nothing_to_do_it_says_why_and_changes_nothing(project, caplog, steps):
    project.train()
    before = {path: path.read_bytes() for path in project.run.rglob("*") if path.is_file()}
    with caplog.at_level(logging.INFO):
        assert project.train(f"training.train_steps={steps}").step == 6
    assert f"is already at step 6, and train_steps is {steps}" in caplog.text
    assert {path: path.read_bytes() for path in project.run.rglob("*") if path.is_file()} == before


@pytest.mark.parametrize(
    "change",
    [
        "model.hidden_size=64",
        "model.heads=4",
        "model.decoder.layers=2",
        "src_vocab_size=8",
        "eos_token=<end>",
    ],
)
def test_a_change_that_does_not_fit_the_weights_is_refused_by_name(project, change):
    project.train()
    with pytest.raises(UserError, match=f"does not fit the weights(.|\n)*{change.split('=')[0]}: "):
        project.train(change, "training.train_steps=8")
    assert project.steps() == [6]


def test_any_other_change_takes_effect_and_is_reported(project, caplog):
    project.train()
    project.train(
        "training={train_steps: 8, learning_rate: 0.5, optim: sgd, average_decay: 0.1, accum_count: 3}"
    )
    assert "training.learning_rate: 0.003 -> 0.5" in caplog.text
    assert "training.micro_batches_per_step: [1] -> [3]" in caplog.text
    last = project.rows("train")[-1]
    assert (last["learning_rate"], last["tokens"] > 4 * 64) == (0.5, True)
    assert {name.partition(".")[0] for name in project.tensors()} == {"weights", "average"}


def test_a_change_that_cannot_act_says_so(project, caplog):
    project.train(*SUBWORDS)
    project.train(*SUBWORDS, "src_vocab_size=64", "training.train_steps=7")
    assert "src_vocab_size: 48 -> 64, which has no effect: a run keeps its vocabulary" in caplog.text
    assert "train_steps: 6 -> 7\n" in caplog.text


def test_in_a_new_mix_known_corpora_go_on_and_a_new_one_starts_at_0(project):
    project.write_pairs("other", sentence_pairs(100, seed=9))
    one_batch_a_bucket = "training={bucket_size: 6, batch_size: 500}"
    project.train(one_batch_a_bucket)
    project.train(one_batch_a_bucket, OTHER, "training.train_steps=8")
    assert manifest(project)["progress"]["cursor"]["read"] == {"main": 36 + 4, "other": 8}


def test_a_new_batch_size_skips_no_example(project, caplog):
    project.train("training.epochs=1")
    project.train("training={epochs: 1, train_steps: null, batch_size: 400}")
    assert "from the start of the current bucket" in caplog.text
    tokens = sum(row["tokens"] for row in project.rows("train") if row["step"] > 6)
    assert tokens == sum(len(line.split()) + 1 for line in project.lines("train.tgt"))


def test_text_that_changed_under_a_corpus_is_refused_but_moved_files_are_not(project):
    project.train("training.train_steps=8", run="unbroken")
    project.train()
    original = project.lines("train.src")
    write_lines(project.folder / "train.src", ["dog", *original[1:]])
    with pytest.raises(UserError, match=r"train\.src .* changed since"):
        project.train("training.train_steps=8")
    write_lines(project.folder / "moved.src", original)
    project.train("training.train_steps=8", "data.main.path_src=moved.src")
    assert project.rows("train") == project.rows("train", "unbroken")


def test_a_new_seed_skips_no_example(project):
    keys = "training={epochs: 1, bucket_size: 20}"
    project.train(keys)
    project.train(keys, "training.train_steps=", "seed=8")
    tokens = sum(row["tokens"] for row in project.rows("train") if row["step"] > 6)
    assert tokens == sum(len(line.split()) + 1 for line in project.lines("train.tgt"))


def test_under_epochs_a_new_corpus_joins_the_open_one(project):
    project.write_pairs("other", sentence_pairs(100, seed=9))
    keys = "training={train_steps: null, batch_size: 400}"
    before = project.train(keys, "training.epochs=2").step
    project.train(keys, "training.epochs=3", OTHER)
    tokens = sum(row["tokens"] for row in project.rows("train") if row["step"] > before)
    assert tokens == sum(
        len(line.split()) + 1 for line in project.lines("train.tgt") + project.lines("other.tgt")
    )


@pytest.mark.parametrize("change", ["training.early_stopping_criteria=accuracy", "training.context_length=4"])
def test_other_judging_keeps_the_old_best_until_there_is_a_new_one(project, caplog, change):
    keys = "training={learning_rate: 0, valid_steps: 2, keep_checkpoint: 1}"
    project.train(keys)
    assert project.train(keys, change).best_step == 2
    assert "the best score is reset" in caplog.text
    assert (project.steps(), (project.run / "best").resolve().name) == ([2, 6], "step_2")
    assert project.train(keys, change, "training.train_steps=8").best_step == 8


def test_a_start_that_was_cut_short_blocks_nothing(project, monkeypatch):
    keys = "n_sample=5", "save_data=samples"
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(RunFolder, "write_recipe", lambda *_: 1 / 0)
        project.train(*keys)
    assert project.train(*keys).step == 6


def test_a_vocabulary_that_checkpoints_need_is_not_counted_again(project):
    project.train()
    with pytest.raises(UserError, match=r"checkpoints .* need"):
        trainkit.build_vocab(project.recipe_file, ["n_sample=1"], force=True)
