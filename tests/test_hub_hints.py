"""A data set that is named like a model, and a model that is named like a data set."""

import pytest

import trainkit
from tests.hub import serving
from tests.merging.support import assert_refused
from tests.support import write_lines
from trainkit.config.loading.paths import files_named
from trainkit.data.corpus.sources import local_file

HINT = "write hf://datasets/openai/gsm8k/FILES"


def test_a_bare_data_set_name_gets_its_address(tuning):
    assert_refused(HINT, tuning.recipe, "data.main.path=openai/gsm8k")
    assert_refused(HINT, trainkit.evaluate, "base", "openai/gsm8k")
    assert_refused(HINT, trainkit.quantize, "base", "small", method="gptq", calibration="openai/gsm8k")
    assert_refused(HINT, local_file, "datasets/openai/gsm8k")
    assert_refused("hf://datasets/teknium/OpenHermes-2.5/FILES", local_file, "teknium/OpenHermes-2.5")


def test_the_hinted_address_lists_the_files(tmp_path):
    (tmp_path / "set").mkdir()
    write_lines(tmp_path / "set/train.jsonl", ["{}"])
    with serving(tmp_path / "home") as hub:
        hub.add("datasets/openai/gsm8k", tmp_path / "set")
        assert_refused("the data set has train.jsonl", local_file, "hf://datasets/openai/gsm8k")


@pytest.mark.parametrize(
    "name", ["data/train.jsonl", "here/train", "a/b/c", "train", "datasets/x", "/no/such"]
)
def test_a_mistyped_path_gets_no_such_hint(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "here").mkdir()
    with pytest.raises(trainkit.UserError, match="no such file") as raised:
        files_named([name])
    assert "hf://" not in str(raised.value)


def test_a_model_s_address_gets_its_name(tuning):
    assert_refused("write org/tiny@v1", trainkit.export, "hf://org/tiny@v1", "out")
    assert_refused("write org/tiny", trainkit.export, "https://huggingface.co/org/tiny/tree/main", "out")
    assert_refused("write org/tiny", tuning.train, "training.train_from=hf://org/tiny")
    assert_refused("write org/tiny", trainkit.merge, ["base", "hf://models/org/tiny"], "out")
    assert_refused("a data set's address", trainkit.export, "hf://datasets/org/tiny", "out")
