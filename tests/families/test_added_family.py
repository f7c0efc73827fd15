"""One more file in the package is a family that works in every command. This one is `added/phi3.py`."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch

import trainkit
from tests import hf_models
from tests.merging.support import assert_close, assert_refused, tensors_of
from tests.tokenizers import SENTENCES
from tests.tuning import assert_same_logits, our_logits, their_logits, write_published
from trainkit import families
from trainkit.families.registry import FAMILIES, find_families, module_aliases, read_config
from trainkit.formats.opening import open_model
from trainkit.quantization import quantizer


@pytest.fixture(autouse=True)
def phi3(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(families, "__path__", [*families.__path__, str(Path(__file__).parent / "added")])
    monkeypatch.setitem(FAMILIES, "phi3", find_families()["phi3"])
    for seed, name in enumerate("ab"):
        write_published(Path(name), "phi3", seed=seed)


def test_it_changes_neither_the_export_of_other_models_nor_the_names_of_their_modules():
    assert list(find_families()).index("phi3") > list(find_families()).index("qwen3")
    aliases = module_aliases(read_config({"model_type": "llama"}, "").architecture)
    assert "gate_up_proj" not in aliases and len(aliases["qkv_proj"]) == 3


def test_a_name_on_which_families_disagree_goes_by_the_nearest(monkeypatch):
    names = {"post_attention_layernorm": "self_attn_norm"}
    monkeypatch.setitem(FAMILIES, "qwen3", replace(FAMILIES["qwen3"], block_weights=names))
    for family, meaning in (("llama", "mlp_norm"), ("qwen3", "self_attn_norm")):
        aliases = module_aliases(read_config({"model_type": family}, "").architecture)
        assert aliases["post_attention_layernorm"] == {meaning}


def test_it_is_run_merged_and_exported():
    trainkit.merge(["a", "b"], "merged")
    assert_same_logits(our_logits("merged"), their_logits(hf_models.load_oracle(Path("merged"))))
    trainkit.export("merged", "exported")
    assert_close(tensors_of("exported"), tensors_of("merged"), 0)
    assert_refused("and not for phi3", trainkit.export, "a", "out", format="gguf")


@pytest.mark.parametrize("method", ["gptq", "awq_gemm"])
def test_a_fused_layer_is_quantized_as_its_parts_are(method, monkeypatch):
    Path("text").write_text("\n".join(SENTENCES))
    options = {"method": method, "calibration": "text", "group_size": 32, "window": 32, "windows": 4}
    assert trainkit.quantize("a", "fused", **options)["layout"] == "hf"
    monkeypatch.setattr(quantizer, "_hf_config", lambda model, settings: None)
    assert trainkit.quantize("a", "apart", **options)["layout"] == "trainkit"
    fused, apart = (open_model(name).weights() for name in ("fused", "apart"))
    assert all(torch.equal(fused.read(name), apart.read(name)) for name in apart.meta_tensors)
