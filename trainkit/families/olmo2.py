"""OLMo 2: norms on each sublayer's output and none on its input, and QK norms that span all heads."""

from typing import Any

from trainkit.families import llama
from trainkit.families.base import (
    ConfigReader,
    Family,
    GGUFArchitecture,
    HFModelConfig,
)
from trainkit.specs.model import ModelSpec

DEFAULTS: dict[str, Any] = llama.DEFAULTS | {"vocab_size": 50304, "rms_norm_eps": 1e-5, "eos_token_id": 50279}
BLOCK_WEIGHTS = {
    **{hf: native for hf, native in llama.BLOCK_WEIGHTS.items() if hf != "input_layernorm"},
    **llama.QK_NORMS,
    "post_attention_layernorm": "self_attn_output_norm",
    "post_feedforward_layernorm": "mlp_output_norm",
}
TINY = llama.TINY | {"head_dim": 32, "pad_token_id": None}
GGUF = GGUFArchitecture(
    "olmo2",
    fixed={"norm_position": "output"}
    | dict.fromkeys(("query_norm", "key_norm", "qk_norm_across_heads"), True),
    slides=True,
    plain_local_rope=True,
    needs_head=True,
)


def read_decoder(config: ConfigReader, **stack_keys: Any) -> HFModelConfig:
    norms = dict.fromkeys(("query_norm", "key_norm", "qk_norm_across_heads"), True)
    biases = llama.read_attention_biases(config)
    return llama.read_decoder(config, None, norm_position="output", **norms, **biases, **stack_keys)


def write_decoder(architecture: ModelSpec, config: dict[str, Any]) -> None:
    llama.write_decoder(architecture, config)
    config["attention_bias"] = architecture.decoder.add_qkvbias


def _from_hf(config: ConfigReader) -> HFModelConfig:
    llama.refuse_window(config)
    return read_decoder(config)


OLMO2 = Family(
    model_type="olmo2",
    model_class="Olmo2ForCausalLM",
    defaults=DEFAULTS,
    from_hf=_from_hf,
    to_hf=write_decoder,
    weights=llama.WEIGHTS,
    block_weights=BLOCK_WEIGHTS,
    tiny=TINY | {"attention_bias": True},
    gguf=GGUF,
)
