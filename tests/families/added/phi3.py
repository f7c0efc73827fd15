"""Phi-3, whose layers are fused, as far as the tests need it."""

from trainkit.families import llama
from trainkit.families.base import QKV, Family


def _from_hf(config):
    config.check_equal("num_key_value_heads", config.get("num_attention_heads"), "unequal fused parts")
    return llama.read_decoder(config)


PHI3 = Family(
    model_type="phi3",
    model_class="Phi3ForCausalLM",
    defaults=llama.DEFAULTS
    | {"vocab_size": 32064, "hidden_size": 3072, "intermediate_size": 8192}
    | {"max_position_embeddings": 4096, "rms_norm_eps": 1e-5, "eos_token_id": 32000},
    from_hf=_from_hf,
    to_hf=llama.write_decoder,
    weights=llama.WEIGHTS,
    block_weights={
        "input_layernorm": "self_attn_norm",
        "self_attn.qkv_proj": QKV,
        "self_attn.o_proj": "self_attn.final_linear",
        "post_attention_layernorm": "mlp_norm",
        "mlp.gate_up_proj": ("mlp.gate_up_proj", "mlp.up_proj"),
        "mlp.down_proj": "mlp.down_proj",
    },
    tiny=llama.TINY | {"num_key_value_heads": 4, "pad_token_id": 0},
)
