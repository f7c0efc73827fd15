"""One more file in the package is a family that works in every command. This one is `added/gemma.py`."""

from pathlib import Path

import pytest
import torch

import trainkit
from tests import hf_models
from tests.merging.support import assert_close, assert_refused, tensors_of
from tests.tokenizers import SENTENCES
from tests.tuning import assert_same_logits, our_logits, their_logits, write_published
from trainkit import families
from trainkit.families.registry import FAMILIES, find_families
from trainkit.formats.opening import open_model
from trainkit.quantization import output


@pytest.fixture(autouse=True)
def gemma(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(families, "__path__", [*families.__path__, str(Path(__file__).parent / "added")])
    monkeypatch.setitem(FAMILIES, "gemma", find_families()["gemma"])
    for seed, name in enumerate("ab"):
        write_published(Path(name), "gemma", seed=seed)


def test_it_changes_the_export_of_no_other_model():
    assert list(find_families()).index("gemma") > list(find_families()).index("qwen3")


def test_it_is_run_merged_and_exported():
    trainkit.merge(["a", "b"], "merged")
    assert_same_logits(our_logits("merged"), their_logits(hf_models.load_oracle(Path("merged"))))
    trainkit.export("merged", "exported")
    assert_close(tensors_of("exported"), tensors_of("merged"), 0)
    assert_refused("and not for gemma", trainkit.export, "a", "out", format="gguf")


@pytest.mark.parametrize("method", ["gptq", "awq_gemm"])
def test_a_fused_layer_is_quantized_as_its_parts_are(method, monkeypatch):
    write_published(Path("a"), "phi3", num_key_value_heads=4)
    Path("text").write_text("\n".join(SENTENCES))
    options = {"method": method, "calibration": "text", "group_size": 32, "window": 32, "windows": 4}
    assert trainkit.quantize("a", "fused", **options)["layout"] == "hf"
    monkeypatch.setattr(output, "_why_unloadable", lambda config, settings: "the test says so")
    assert trainkit.quantize("a", "apart", **options)["layout"] == "trainkit"
    fused, apart = (open_model(name).weights() for name in ("fused", "apart"))
    assert all(torch.equal(fused.read(name), apart.read(name)) for name in apart.meta_tensors)
