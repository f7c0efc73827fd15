"""Nothing of the user's is deleted, overwritten or exposed."""

import json
import os
import shutil
import signal
import stat
import time
from pathlib import Path

import pytest

import trainkit
from tests.merging.support import edit_json
from tests.support import write_lines
from trainkit.cli.main import run
from trainkit.data.corpus.index import Extent
from trainkit.errors import Interrupted, UserError
from trainkit.training import signals

ADAPTER = ("model=", "training={train_from: run, reset_optim: all, lora_layers: all-linear, train_steps: 2}")


def mode(path):
    return stat.S_IMODE(Path(path).stat().st_mode)


def test_an_adapter_outlives_the_pruning_of_its_base(project):
    project.train("training={train_steps: 2, keep_checkpoint: 1}")
    project.train(*ADAPTER, run="adapter")
    before = trainkit.evaluate("adapter", "valid.src", "valid.tgt", metrics=[])
    project.train("training={train_steps: 4, keep_checkpoint: 1}")
    assert project.steps() == [4]
    assert project.train(*ADAPTER, "training.train_steps=3", run="adapter").step == 3
    shutil.move("adapter", "moved")
    assert trainkit.evaluate("moved/step_2", "valid.src", "valid.tgt", metrics=[]) == before


def test_a_run_removes_only_its_own_files(project):
    project.train("training={train_steps: 2, save_checkpoint_steps: 1}")
    theirs = (".notes.tmp", ".export.0123abcd.tmp", "step_1/output.txt", "validation/step_9/notes")
    ours = (".step_3.tmp/state/part", ".recipe.yaml.0123abcd.tmp")
    for name in (*theirs, *ours):
        write_lines(project.run / name, ["text"])
    project.train("training={train_steps: 3, keep_checkpoint: 1}")
    assert [name for name in (*theirs, *ours) if (project.run / name).exists()] == list(theirs)
    assert project.steps() == [1, 3]


@pytest.mark.parametrize(
    ("keys", "what"),
    [
        (["data.train={path_src: train.src, path_tgt: train.tgt}", "save_data=.", "n_sample=5"], "corpus"),
        (["log_file=recipe.yaml"], "the recipe"),
        (["src_vocab=recipe.yaml"], "the recipe"),
        (["src_vocab=words", "log_file=words"], "a vocabulary"),
    ],
)
@pytest.mark.parametrize("command", [trainkit.train, trainkit.build_vocab])
def test_a_recipe_writes_over_none_of_its_inputs(project, keys, what, command):
    write_lines(project.folder / "words", ["a"])
    with pytest.raises(UserError, match=f"could write to .* {what}"):
        command("recipe.yaml", [*keys, "overwrite=true"])


def test_predict_writes_over_none_of_its_inputs(trained, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(trained.run / "step_200", "step")
    write_lines(Path("in.txt"), ["red dog"])
    write_lines(Path("options.yaml"), ["beam_size: 1"])
    for output in ("in.txt", "options.yaml", "step/model/vocab.json", "step/manifest.json"):
        before = Path(output).read_bytes()
        with Path("in.txt").open() as redirected:
            monkeypatch.setattr("sys.stdin", redirected)
            assert run(["predict", "step", "-c", "options.yaml", "-o", output, "--force"]) == 2
        assert Path(output).read_bytes() == before and "choose another --output" in capsys.readouterr().err
    Path("private.txt").touch(0o600)
    assert run(["predict", "step", "--src", "in.txt", "-o", "private.txt", "--force"]) == 0
    assert mode("private.txt") == 0o600


@pytest.mark.parametrize("keys", [[], ["cache_dir=home/chosen"]])
def test_only_its_user_can_reach_a_copy_in_the_cache(project, monkeypatch, keys):
    monkeypatch.setenv("XDG_CACHE_HOME", str(project.folder / "home"))
    (project.folder / "home" / "trainkit").mkdir(0o755, parents=True)
    write_lines(Path("a.jsonl"), [json.dumps({"src": "red", "tgt": "rot"})])
    trainkit.preview("recipe.yaml", ["data.other.path=a.jsonl", *keys])
    (copy,) = Path("home").rglob("*.blocks")
    assert any(mode(each) == 0o700 for each in copy.parents[:-1])


def test_what_is_made_to_be_passed_on_does_not_tell_where_it_was_made(tuning):
    edit_json("base/tokenizer_config.json", name_or_path=str(tuning.base), vocab_file=str(tuning.base / "a"))
    edit_json("base/config.json", _name_or_path=str(tuning.base))
    tuning.train()
    out = tuning.folder / "out"
    trainkit.export("run", out / "whole")
    trainkit.export("run", out / "adapter", format="peft")
    trainkit.merge([tuning.base, out / "whole"], out / "merged")
    trainkit.quantize("run", out / "small", method="rtn", group_size=16)
    trainkit.report("run", out / "report.html")
    files = (each for each in out.rglob("*") if each.is_file())
    telling = [each for each in files if os.fsencode(tuning.folder) in each.read_bytes()]
    assert telling == [out / "adapter" / "adapter_config.json"]  # PEFT opens the base by it.
    again = trainkit.merge(config=out / "merged" / "merge.yaml", output="again")
    assert (
        Path(again["output"], "model.safetensors").read_bytes()
        == (out / "merged/model.safetensors").read_bytes()
    )


def test_a_read_that_hangs_is_named_and_a_signal_ends_it(project, monkeypatch, capsys):
    read = Extent.read

    def hang(extent):
        if (project.run / "step_1").exists():
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(100)
        return read(extent)

    monkeypatch.setattr(Extent, "read", hang)
    monkeypatch.setattr(signals, "LEAST_PATIENCE_SECONDS", 0.1)
    with pytest.raises(Interrupted):
        project.train("data.valid=", "training={bucket_size: 20, save_checkpoint_steps: 1, train_steps: 99}")
    assert "rank 0 on" in capsys.readouterr().err


@pytest.mark.parametrize(("key", "value"), [("num_hidden_layers", 100_000), ("vocab_size", 30_000_000)])
def test_a_config_of_no_real_model_is_refused(tuning, key, value):
    edit_json("base/config.json", **{key: value})
    with pytest.raises(UserError, match=f"{key}: {value} is over"):
        trainkit.export("base", "out")
