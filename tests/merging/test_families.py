"""Merging what newer families add: experts, vision weights, layers of several kinds, and Gemma's norms."""

from pathlib import Path

import pytest
import torch

import trainkit
from tests.hf_models import load_oracle, mostly_slow
from tests.merging.support import (
    assert_close,
    assert_refused,
    edit_json,
    edit_tensors,
    merge_file,
    tensors_of,
    write_models,
)
from tests.tuning import assert_same_logits, our_logits, their_logits
from trainkit.formats.opening import open_model

NORM = "model.norm.weight"


def state_of(name):
    return load_oracle(Path(name)).state_dict()


def assert_mean(name, *others):
    one, other = map(state_of, others)
    assert_close(state_of(name), {key: (one[key] + other[key]) / 2 for key in one})


def slices(*groups, method="passthrough"):
    """Each group has a model and a layer for each of its sources."""
    sources = [[{"model": model, "layer_range": [at, at + 1]} for model, at in each] for each in groups]
    weights = {"parameters": {"weight": 1}} if method == "linear" else {}
    return {"merge_method": method, "slices": [{"sources": each} for each in sources], **weights}


@pytest.mark.parametrize(
    "family", mostly_slow(["mixtral", "granitemoe", "gpt_neox", "gemma3", "mistral3"], "mixtral")
)
def test_the_names_on_disk_merge_with_those_in_memory(here, family):
    write_models("a", "b", family=family)
    load_oracle(Path("a")).save_pretrained("a", save_original_format=False)
    assert tensors_of("a").keys() != tensors_of("b").keys()
    trainkit.merge(["a", "b"], "out")
    assert_mean("out", "a", "b")


@pytest.mark.parametrize(
    "family", mostly_slow(["gemma3", "phi3", "qwen3_moe", "granitemoe", "bart"], "gemma3")
)
def test_runs_adapters_and_folders_merge_with_each_other(make_tuning, family):
    tuning = make_tuning(family)
    tuning.train("training.train_steps=1")
    write_models("other", family=family)
    tuning.train("training={train_steps: 1, train_from: other}", run="second")
    for name in ("run", "second"):
        tuning.export(f"{name}-hf", run=name)
    trainkit.merge([tuning.export("adapter", format="peft"), "other"], "mixed")
    assert_mean("mixed", "run-hf", "other")
    assert trainkit.merge(["run", "second"], "own")["layout"] == "hf"
    assert_mean("own", "run-hf", "second-hf")
    assert_mean(trainkit.export("own", "exported"), "run-hf", "second-hf")


@pytest.mark.parametrize(
    "family",
    mostly_slow(["gemma2", "gemma3", "olmo3", "smollm3", "qwen3_moe", "mistral3"], "gemma3", "smollm3"),
)
def test_sliced_layers_keep_their_kind(make_tuning, family):
    """The two layers of a tiny model differ in their window, RoPE or experts."""
    make_tuning(family).train("training={train_steps: 1, learning_rate: 0}")
    blocks, order = open_model("base").description.architecture.blocks("decoder"), (1, 0, 0, 1, 0)
    for name in ("base", "run"):
        merge_file(slices(*([(name, each)] for each in order)), f"{name}-sliced")
        found = open_model(f"{name}-sliced").description.architecture.blocks("decoder")
        assert found == [blocks[each] for each in order]
        assert_same_logits(our_logits(f"{name}-sliced"), their_logits(load_oracle(Path("base-sliced"))))


def test_slices_compare_the_layers_that_they_pair(here, caplog):
    write_models("a", family="gemma2")
    write_models("b", family="gemma2", num_hidden_layers=4)
    assert_refused(
        "only one .* full_attention_layers", merge_file, slices([("a", 0), ("b", 1)], method="linear")
    )
    merge_file(slices([("a", 0), ("b", 1)], method="linear"), "forced", allow_mismatch=True)
    assert "compute differently" in caplog.text
    merge_file(slices([("a", 1), ("b", 3)], method="linear"))
    assert open_model("out").description.architecture.decoder.windows == [0]


def test_a_model_is_compared_with_one_that_trainkit_cannot_run(models):
    edit_json("b/config.json", rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4})
    assert_refused("rope_type is default and dynamic", trainkit.merge, ["a", "b"], "out")


@pytest.mark.parametrize(
    "options",
    [
        {"method": "slerp"},
        {"method": "karcher"},
        {"method": "nuslerp"},
        {"weights": [1, 2], "parameters": {"normalize": False}},
    ],
    ids=str,
)
def test_gemma_s_gains_merge_as_another_family_s_do(models, options):
    write_models("c", "d", family="gemma2")
    for plain, gemma in ("ac", "bd"):
        gains = 1 + torch.randn(64, generator=torch.Generator().manual_seed(ord(plain)))
        edit_tensors(plain, **{NORM: gains})
        edit_tensors(gemma, **{NORM: gains - 1})
    trainkit.merge(["a", "b"], "plain", **options)
    trainkit.merge(["c", "d"], "out", **options)
    assert_close(tensors_of("out")[NORM] + 1, tensors_of("plain")[NORM], 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma3", "gpt_neox", "mixtral", "granitemoe"])
def test_an_adapter_of_full_rank_holds_a_tuned_model(here, family):
    write_models("base", "tuned", family=family)
    if family == "gemma3":
        assert_refused("no vision weights", trainkit.merge, "tuned", "out", base="base", extract_lora=64)
        edit_tensors(
            "tuned", **{name: each for name, each in tensors_of("base").items() if "language" not in name}
        )
    trainkit.merge("tuned", "out", base="base", extract_lora=64)
    assert_close(our_logits("out"), our_logits("tuned"), 1e-3)
