"""A multimodal model's vision weights and processor reach every export unchanged."""

import json
import shutil

import pytest
import torch

import trainkit
from tests.families.test_families import tensors_in
from tests.hf_models import config_of, load_oracle
from tests.marks import slow
from tests.tuning import IN_FULL, assert_same_logits, our_logits, their_logits
from trainkit.errors import UserError

PROCESSOR = "preprocessor_config.json"


def wrapped(make_tuning, family):
    tuning = make_tuning(family, dtype=torch.bfloat16)
    (tuning.base / PROCESSOR).write_text('{"size": 16}')
    stored = tensors_in(tuning.base)
    return tuning, {
        name: each.clone() for name, each in stored.items() if not name.startswith("language_model")
    }


def assert_is_whole(tuning, vision, run="run"):
    tuning.export(f"{run}_hf", run)
    folder = tuning.folder / f"{run}_hf"
    exported = tensors_in(folder)
    assert vision and (folder / PROCESSOR).read_text() == '{"size": 16}'
    torch.testing.assert_close({name: exported[name] for name in vision}, vision, atol=0, rtol=0)
    assert_same_logits(our_logits(run), their_logits(load_oracle(folder)))


@pytest.mark.parametrize("family", ["gemma3", slow("mistral3")])
def test_a_run_needs_neither_its_source_nor_its_first_checkpoint(make_tuning, family):
    tuning, vision = wrapped(make_tuning, family)
    keys = IN_FULL, "training={keep_checkpoint: 1, save_checkpoint_steps: 1}", "data.valid="
    tuning.train(*keys, "training.train_steps=1")
    shutil.rmtree(tuning.base)
    tuning.train(*keys, "training.train_steps=4")
    assert tuning.steps() == [4]
    assert_is_whole(tuning, vision)
    shutil.copytree(tuning.run / "step_4/model", "moved", ignore=shutil.ignore_patterns("carried.*"))
    with pytest.raises(UserError, match=r"carried\.safetensors"):
        tuning.export("without", "moved")


@pytest.mark.slow
def test_an_adapter_is_merged_into_the_whole_model_and_trained_on(make_tuning):
    tuning, vision = wrapped(make_tuning, "gemma3")
    tuning.train()
    assert_is_whole(tuning, vision)
    tuning.train(IN_FULL, "training={train_from: run, reset_optim: all}", run="next")
    shutil.rmtree(tuning.base)
    shutil.rmtree(tuning.run)
    assert_is_whole(tuning, vision, "next")


@pytest.mark.parametrize(("is_tied", "size"), [(False, "1GB"), slow(False, "40KB"), slow(True, "1GB")])
def test_ties_that_disagree_go_by_the_stored_head(make_tuning, is_tied, size):
    tuning = make_tuning("mistral3", tie_word_embeddings=is_tied, shard_size=size)
    expected, config = their_logits(load_oracle(tuning.base)), config_of(tuning.base)
    del config["tie_word_embeddings"]
    (tuning.base / "config.json").write_text(json.dumps(config))
    assert_same_logits(our_logits(tuning.base), expected)
    trainkit.export(tuning.base, "again")
    config = config_of(tuning.folder / "again")
    assert config["tie_word_embeddings"] == config["text_config"]["tie_word_embeddings"] == is_tied
