"""`quantize` on the `transformers` back end: that library loads the output, and trainkit runs it packed."""

import pytest
import torch

import trainkit
from tests.backend.support import Tuned
from tests.marks import quick_or_slow
from tests.merging.support import edit_json, json_of, tensors_of
from tests.quantization.test_outputs import distance, in_transformers, packed_layers
from tests.tuning import assert_same_logits, our_logits, their_logits
from trainkit.formats.opening import open_model

DENSE = "causal/qwen3_5", "causal/gemma4", "causal/falcon_h1", "causal/cohere", "causal/opt"
CASES = [(name, method) for name in DENSE for method in ("rtn", "nf4")]
CASES += [
    ("causal/cohere", "fp8"),
    ("causal/cohere", "int8"),
    ("causal/gpt_oss", "rtn"),
]
CASES += [
    ("seq2seq/t5", "nf4"),
    ("causal/deepseek_v3", "rtn"),
    ("causal/deepseek_v3", "nf4"),
    ("causal/qwen2_moe", "rtn"),
]


@pytest.mark.parametrize(("name", "method"), quick_or_slow(CASES, ("causal/cohere", "rtn")))
def test_transformers_loads_the_output_and_gives_the_same_logits(tmp_path, caplog, name, method):
    base, out = Tuned(tmp_path, name).base, tmp_path / "out"
    report = trainkit.quantize(base, out, method=method)
    assert report["layout"] == "hf" and report["bytes_after"] < report["bytes_before"]
    ours, theirs = our_logits(out), their_logits(in_transformers(out))
    if method == "int8":  # There, the activations are quantized too.
        assert distance(ours, theirs) < 0.08
    else:
        assert_same_logits(ours, theirs)
    assert 1e-5 < distance(ours, our_logits(base)) < 0.7 and packed_layers(out)
    assert "fails to load" not in caplog.text
    if name.endswith(("deepseek_v3", "qwen2_moe")):
        is_packed = any(".experts." in each and each.endswith("_packed") for each in tensors_of(out))
        assert is_packed == (method == "rtn") == ("stay as they are" not in caplog.text)


@pytest.mark.slow
def test_a_quantized_model_takes_an_adapter_and_exports_dequantized(tmp_path):
    tuned = Tuned(tmp_path, "causal/cohere")
    trainkit.quantize(tuned.base, out := tmp_path / "out", method="rtn")
    tuned.train(f"training.train_from={out}", "training.lora_layers=all-linear")
    trainkit.export(tuned.run, tmp_path / "merged", format="hf", dtype="fp32")
    assert_same_logits(our_logits(tuned.run), their_logits(tuned.load(tmp_path / "merged")))
    assert not torch.equal(our_logits(tuned.run), our_logits(out))
    with pytest.raises(trainkit.UserError, match="quantized already"):
        trainkit.quantize(out, tmp_path / "again", method="rtn")
    section = json_of(out / "config.json")["quantization_config"]
    edit_json(out / "config.json", quantization_config=section | {"ignore": ["Linear"]})
    with pytest.raises(trainkit.UserError, match=r"do not fit config\.json"):
        our_logits(out)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["seq2seq/t5", "causal/falcon"])
def test_a_model_that_transformers_cannot_load_packed_gets_a_warning(tmp_path, caplog, name):
    base, out = Tuned(tmp_path, name).base, tmp_path / "out"
    trainkit.quantize(base, out, method="rtn", bits=8)
    assert "transformers fails to load" in caplog.text and packed_layers(out)
    before, after = (open_model(each).weights() for each in (base, out))
    assert all(distance(after.read(each), before.read(each)) < 0.01 for each in before.meta_tensors)
    with pytest.raises(AttributeError, match="weight"):
        in_transformers(out)
