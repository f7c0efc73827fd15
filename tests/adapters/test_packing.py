"""A loaded model's packed and fused layers, against the same model without them."""

import pytest
import torch

import trainkit
from tests.support import sentence_pairs
from tests.tuning import assert_same_logits, our_logits, write_published
from trainkit.api.models import load_model
from trainkit.formats.opening import open_model
from trainkit.kernels.packed import PackedFloat
from trainkit.kernels.weight_only import PackedGroups


def products(kind, monkeypatch):
    """The list that gets an item for each call of that product."""
    calls, call = [], kind.__call__
    monkeypatch.setattr(kind, "__call__", lambda *each, **keys: calls.append(1) or call(*each, **keys))
    return calls


@pytest.mark.skipif(not PackedFloat.fits(torch.empty(1024, 1024)), reason="needs oneDNN")
@pytest.mark.parametrize("family", ["llama", "gpt2", "m2m_100", "mixtral"])
def test_large_fp32_layers_are_packed(tmp_path, monkeypatch, family):
    write_published(tmp_path / "model", family)
    expected, calls = our_logits(tmp_path / "model"), products(PackedFloat, monkeypatch)
    monkeypatch.setattr("trainkit.kernels.packed._LEAST_PACKED_FLOATS", 0)
    assert_same_logits(our_logits(tmp_path / "model"), expected)
    assert calls


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"method": "rtn", "lm_head": True}, {"method": "int8"}, {"method": "awq_gemm"}], ids=str
)
def test_a_large_quantized_model_and_its_adapter_compute_from_the_codes(tuning, monkeypatch, options):
    calibration = {"calibration": tuning.folder / "train.jsonl"} if "awq" in options["method"] else {}
    small, lines = tuning.folder / "small", [source for source, _ in sentence_pairs(3, seed=1)]
    trainkit.quantize(tuning.base, small, **options, **calibration)
    tuning.train("training={train_from: small, lora_layers: [q_proj, down_proj]}")

    def results():
        texts = [
            list(trainkit.predict(each, lines, beam_size=1, max_length=6)) for each in (small, tuning.run)
        ]
        return texts, torch.stack([our_logits(small), our_logits(tuning.run)])

    (texts, logits), calls = results(), products(PackedGroups, monkeypatch)
    monkeypatch.setattr("trainkit.adapters.packing.LEAST_COMPILED_WEIGHTS", 0)
    found_texts, found_logits = results()
    assert_same_logits(found_logits, logits)
    assert found_texts == texts and calls


def test_dynamic_int8_translates_nearly_as_fp32_does(trained):
    lines = [source for source, _ in sentence_pairs(30, seed=5)]

    def scored(**keys):
        outputs = trainkit.predict(trained.run, lines, device="cpu", with_score=True, **keys)
        texts, scores = zip(*(each.split("\t") for each in outputs), strict=True)
        return texts, torch.tensor(list(map(float, scores)))

    (texts, scores), (rounded_texts, rounded_scores) = scored(), scored(compute_dtype="dynamic-int8")
    assert sum(map(str.__eq__, texts, rounded_texts)) >= 25
    assert 0 < (scores - rounded_scores).abs().mean() < 0.02


def test_dynamic_int8_merges_an_adapter_and_refuses_a_quantized_model(tuning):
    tuning.train()
    base, tuned, rounded = (
        trainkit.evaluate(model, tuning.folder / "valid.jsonl", compute_dtype=dtype)["nll"]
        for model, dtype in ((tuning.base, "fp32"), (tuning.run, "fp32"), (tuning.run, "dynamic-int8"))
    )
    assert 0 < abs(rounded - tuned) < abs(base - tuned) / 5
    trainkit.quantize(tuning.base, tuning.folder / "small", method="rtn")
    with pytest.raises(trainkit.UserError, match="quantized already; leave out --compute-dtype dynamic-int8"):
        load_model(open_model(tuning.folder / "small"), "cpu", "dynamic-int8")
