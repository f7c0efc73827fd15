"""A family that is only registered works in every command. This one is Phi-3, whose layers are fused."""

from pathlib import Path

import pytest
import torch

import trainkit
from tests import published
from tests.merging.support import assert_close, assert_refused, tensors_of
from tests.tokenizers import SENTENCES
from tests.tuning import assert_same_logits, our_logits, their_logits, write_published
from trainkit.families.base import PROJECTIONS, WeightMap
from trainkit.families.llama import LLAMA, LlamaLike
from trainkit.families.registry import FAMILIES
from trainkit.formats.opening import open_model
from trainkit.quantization import quantizer

FUSED = {
    "self_attn.qkv_proj": [f"self_attn.{name}" for name in PROJECTIONS.values()],
    "self_attn.o_proj": ["self_attn.final_linear"],
    "mlp.gate_up_proj": ["mlp.gate_up_proj", "mlp.up_proj"],
    "mlp.down_proj": ["mlp.down_proj"],
}


class Phi3(LlamaLike):
    def read_own(self, settings):
        settings.require("num_key_value_heads", settings.get("num_attention_heads"), "unequal fused parts")
        return {}

    def write_own(self, stack, config):
        pass

    def linear_weight_maps(self, architecture):
        for layer in range(architecture.decoder.layers):
            for theirs, ours in FUSED.items():
                yield WeightMap(
                    f"model.layers.{layer}.{theirs}", tuple(f"decoder.layers.{layer}.{n}" for n in ours)
                )
        yield WeightMap("lm_head", ("generator",))


@pytest.fixture(autouse=True)
def phi3(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(FAMILIES, "phi3", Phi3("phi3", "Phi3ForCausalLM", LLAMA.defaults))
    monkeypatch.setitem(published._SHAPES, "phi3", published._SHAPES["llama"])
    for seed, name in enumerate("ab"):
        write_published(Path(name), "phi3", num_key_value_heads=4, pad_token_id=0, seed=seed)


def test_it_is_run_merged_and_exported():
    trainkit.merge(["a", "b"], "merged")
    assert_same_logits(our_logits("merged"), their_logits(published.load_oracle(Path("merged"))))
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
