"""The rewrites that come before quantization change no logit."""

from pathlib import Path

import pytest
import torch

import trainkit
from tests.hf_models import mostly_slow
from tests.merging.support import edit_tensors, json_of, tensors_of
from tests.quantization.test_outputs import distance, in_transformers, quantize
from tests.tuning import assert_same_logits, our_logits, their_logits, write_published
from trainkit.formats.model_folder import write_model
from trainkit.formats.opening import open_model
from trainkit.quantization.equivalents import as_mixtral, rotated

ROTATABLE = ["granite", "llama", "qwen2", "qwen3_moe", "olmoe", "phi3", "granitemoe"]


def logits_after(rewrite, *arguments):
    stored = open_model("model")
    description, weights = rewrite(stored.description, stored.weights(), *arguments)
    write_model(Path("rewritten"), description, weights.meta_tensors, map(weights.read, weights.meta_tensors))
    return our_logits("rewritten")


@pytest.mark.parametrize("family", mostly_slow(ROTATABLE, "granite"))
def test_a_rotated_model_gives_the_same_logits(here, family):
    write_published(Path("model"), family)
    assert_same_logits(logits_after(rotated, torch.device("cpu")), their_logits(in_transformers("model")))


@pytest.mark.parametrize("tied", [True, False])
def test_granite_as_mixtral_gives_the_same_logits(here, tied):
    # An epsilon that is large enough to show if it is not scaled with the stream.
    write_published(Path("model"), "granitemoe", tie_word_embeddings=tied, rms_norm_eps=0.1)
    assert_same_logits(logits_after(as_mixtral), their_logits(in_transformers("model")))


@pytest.mark.slow
def test_granite_is_written_as_mixtral_unless_its_attention_has_biases(here, caplog):
    write_published(Path("model"), "granitemoe")
    quantize(bits=8)
    config = json_of("out/config.json")
    assert config["model_type"] == "mixtral" and not any("multiplier" in key for key in config)
    assert distance(our_logits("out"), our_logits("model")) < 0.05
    write_published(Path("biased"), "granitemoe", attention_bias=True)
    assert quantize("biased", "other_out")["layout"] == "trainkit" and "stacked experts" in caplog.text


def test_a_rotation_spreads_out_a_channel_of_large_weights(here):
    write_published(Path("model"))
    name = "model.layers.0.mlp.up_proj.weight"
    edit_tensors(
        "model", **{name: tensors_of("model")[name] * torch.ones(64).index_fill(0, torch.tensor(3), 50)}
    )
    peaks = {}
    for rotate in (False, True):
        quantize(rotate=rotate, force=True)
        weight = open_model("out").weights().read("decoder.layers.0.mlp.up_proj.weight")
        peaks[rotate] = weight.abs().max() / weight.square().mean().sqrt()
    assert peaks[True] < 0.6 * peaks[False]


@pytest.mark.parametrize(
    ("family", "obstacle"),
    [
        ("gpt2", "standard norms"),
        ("gemma2", "gemma-rms"),
        ("olmo2", "norms elsewhere"),
        ("mistral3", "vision"),
    ],
)
def test_a_model_that_no_rotation_folds_into_is_refused(here, family, obstacle):
    write_published(Path("model"), family)
    with pytest.raises(trainkit.UserError, match=f"{obstacle}.*leave out --rotate"):
        quantize(rotate=True)
