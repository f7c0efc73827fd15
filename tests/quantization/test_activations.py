"""fp8 and w8a8, which round each layer's input too."""

import json
from pathlib import Path

import pytest
import torch

import trainkit
from tests.marks import quick_or_slow
from tests.merging.support import assert_refused, edit_json, edit_tensors, json_of, tensors_of
from tests.quantization.test_outputs import PAIRS, distance, in_transformers, packed_layers
from tests.tuning import our_logits, their_logits, write_published

CALIBRATED = {"calibration": "text", "window": 64, "windows": 8}
CASES = [
    (family, method)
    for family in ("llama", "gemma3", "phi3", "gpt_neox", "m2m_100")
    for method in ("fp8", "calibrated fp8", "w8a8")
]


@pytest.mark.parametrize(("family", "method"), quick_or_slow(CASES, *CASES[:3]))
def test_transformers_gives_our_logits(here, family, method):
    write_published(Path("model"), family)
    options = {} if method == "fp8" else CALIBRATED | (PAIRS if family == "m2m_100" else {})
    assert trainkit.quantize("model", "out", method=method.split()[-1], **options)["layout"] == "hf"
    trainkit.export("out", "weights-only")
    ours = our_logits("out")
    # A value that rounding tips to the next code moves the logits, but far less than all the codes do.
    assert distance(ours, their_logits(in_transformers("out"))) < 0.3 * distance(
        ours, our_logits("weights-only")
    )
    assert distance(ours, our_logits("model")) < (0.05 if method == "w8a8" else 0.3)


@pytest.mark.parametrize(("method", "preset"), [("fp8", "FP8_DYNAMIC"), ("w8a8", "W8A8")])
def test_the_scheme_and_the_rounding_are_those_of_compressed_tensors(here, method, preset):
    from compressed_tensors import quantization
    from compressed_tensors.quantization.utils import compute_dynamic_scales_and_zp

    write_published(Path("model"))
    trainkit.quantize("model", "out", method=method, **CALIBRATED)
    [group] = json_of("out/config.json")["quantization_config"]["config_groups"].values()
    ours, theirs = (
        quantization.QuantizationScheme(**group),
        quantization.preset_name_to_scheme(preset, ["Linear"]),
    )
    assert (ours.weights, ours.input_activations) == (theirs.weights, theirs.input_activations)
    tokens = (
        torch.randn(1, 9, 64, generator=torch.Generator().manual_seed(0)) * torch.arange(9.0)[:, None] ** 3
    )
    grid = compute_dynamic_scales_and_zp(tokens, theirs.input_activations, None)
    wanted = quantization.fake_quantize(tokens, *grid, theirs.input_activations)
    torch.testing.assert_close(packed_layers("out")[0].rounded_input(tokens), wanted)


def test_smoothing_undoes_a_channel_of_outliers(here):
    write_published(Path("model"))
    before = trainkit.quantize("model", "plain", method="w8a8", eval="text", **CALIBRATED)["eval"]
    tensors = tensors_of("model")
    tensors["model.layers.0.post_attention_layernorm.weight"][3] *= 200
    for name in ("gate", "up"):
        tensors[f"model.layers.0.mlp.{name}_proj.weight"][:, 3] /= 200
    edit_tensors("model", **tensors)
    after = trainkit.quantize("model", "out", method="w8a8", eval="text", **CALIBRATED)["eval"]
    assert after["divergence"] < 1.5 * before["divergence"]


def test_calibration_helps_fp8(here):
    write_published(Path("model"))
    plain, calibrated = (
        trainkit.quantize("model", "out", method="fp8", eval="text", force=True, **keys)["eval"]["divergence"]
        for keys in (CALIBRATED | {"calibration": None}, CALIBRATED)
    )
    assert calibrated < 0.9 * plain


@pytest.mark.slow
def test_experts(here, caplog):
    write_published(Path("model"), "mixtral")
    trainkit.quantize("model", "out", method="fp8")
    # transformers leaves the experts' inputs as they are.
    assert distance(our_logits("out"), their_logits(in_transformers("out"))) < distance(
        our_logits("out"), our_logits("model")
    )
    assert trainkit.quantize("model", "integers", method="w8a8", **CALIBRATED)["layout"] == "trainkit"
    assert "reads no experts" in caplog.text and distance(our_logits("integers"), our_logits("model")) < 0.2


def test_static_scales_and_adapters_are_refused(tuning):
    trainkit.quantize("base", "small", method="fp8")
    assert_refused("train the adapter on the original", tuning.train, "training.train_from=small")
    config = json.dumps(json_of("small/config.json")["quantization_config"])
    edit_json("small/config.json", quantization_config=json.loads(config.replace('"token"', '"tensor"')))
    assert_refused("lacks input_activations with strategy: tensor", our_logits, "small")
