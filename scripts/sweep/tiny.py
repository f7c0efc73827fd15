"""Tiny random models of any type, made by shrinking the type's default config."""

import dataclasses
import re

import torch
import transformers
from transformers.models.auto import modeling_auto

from sweep.settings import SETTINGS

LAYERS = 4
_AUTO = {
    "causal": (transformers.AutoModelForCausalLM, modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
    "seq2seq": (
        transformers.AutoModelForSeq2SeqLM,
        modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    ),
}
_DEPTH = r"(num|n)_(hidden_|encoder_|decoder_)?(layers?|blocks)|(encoder|decoder)_layers|depth"
# The first pattern that matches a key gives its value.
_SIZES = {
    _DEPTH: LAYERS,
    # Fewer would leave it to ties, which fall otherwise at each length, what a token attends to.
    r"index_topk": 64,
    r"(index|indexer)_(n_|num_)?heads": 2,
    r"(mamba_|linear_)?(n_|num_)?groups?|topk_group|o_groups|mamba_ngroups": 1,
    r"mamba_(n_|num_)heads|n_mamba_heads": 8,
    r".*(key_value|kv|key)_heads|num_query_groups": 2,
    r".*_heads?": 4,
    r"qk_rope_head_dim|qk_nope_head_dim|mamba_d_head|mamba_head_?dim": 8,
    r".*head_dim|d_kv|d_head|dim_head|.*head_size|kv_channels": 16,
    r"rotary_dim": 4,
    r".*(experts_per_tok(en)?|top_?k|k_experts)|moe_k": 2,
    r".*shared_experts?": 1,
    r".*experts|.*expert_num": 4,
    r"first_k_dense_replace|num_dense_layers": 1,
    r".*(intermediate|ffn|_ff|ff_|inner|feed_forward|dff|mlp_dim).*": 48,
    r".*(hidden_size|hidden_dim|embed_dim|embedding_size|embedding_dim|emb_dim|_width).*|d_model|n_embd": 32,
    r"(input|output|projection|proj)_(dim|size)|word_embed_proj_dim": 32,
    r".*_rank": 16,
    r".*(d_state|state_size|chunk_size)": 8,
    r"sliding_window(_size)?|window_size|attention_window_size": 6,
    r"max_(position_embeddings|seq_len|target_positions|source_positions)|n_positions": 128,
}
_TOKENS = {"pad": 0, "bos": 1, "eos": 2, "decoder_start": 1}


def all_types():
    """Each as `causal/MODEL_TYPE` or `seq2seq/MODEL_TYPE`."""
    return [f"{kind}/{name}" for kind, (_, names) in _AUTO.items() for name in names]


def auto_class(name):
    return _AUTO[name.partition("/")[0]][0]


def tiny_model(name, vocabulary_size, **changes):
    """The model that a folder of that type holds: for a wrapper, with its towers."""
    kind, _, model_type = name.partition("/")
    config_class, settings = transformers.CONFIG_MAPPING[model_type], SETTINGS.get(model_type, {})
    default = config_class()
    keys = _shrunk(default, vocabulary_size)
    if kind == "causal" and hasattr(default, "is_decoder"):
        keys["is_decoder"] = True
    config = config_class(**_merged(_merged(keys, settings), changes))
    wrappers = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    is_wrapper = kind == "causal" and model_type in wrappers and "text_config" in config.sub_configs
    auto = transformers.AutoModelForImageTextToText if is_wrapper else auto_class(name)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return _randomised(auto.from_config(config, dtype=torch.float32))


def _merged(keys, changes):
    """A value of `...` removes the key."""
    merged = dict(keys)
    for key, value in changes.items():
        is_nested = isinstance(value, dict) and isinstance(keys.get(key), dict)
        merged[key] = _merged(keys[key], value) if is_nested else value
    return {key: value for key, value in merged.items() if value is not ...}


def _shrunk(config, vocabulary_size):
    # A field may be stored under an alias.
    stored = {
        each.name: config.attribute_map.get(each.name, each.name) for each in dataclasses.fields(config)
    }
    values = {key: vars(config)[name] for key, name in stored.items() if name in vars(config)}
    depth = next((values[key] for key in values if re.fullmatch(_DEPTH, key)), None)
    by_layer = {key: each for key, each in values.items() if isinstance(each, list) and len(each) == depth}
    layers = _telling_layers(list(zip(*by_layer.values(), strict=True)))
    keys = {key: [each[layer] for layer in layers] for key, each in by_layer.items() if depth > LAYERS}
    for key, value in values.items():
        if isinstance(value, transformers.PreTrainedConfig):
            keys[key] = _shrunk(value, vocabulary_size) | {"model_type": value.model_type}
        elif key.endswith(("_token_id", "_token_index")) and (value is not None or key[:-9] in _TOKENS):
            keys[key] = _TOKENS.get(key[:-9], vocabulary_size - 1)
        elif "drop" in key and type(value) is float:
            keys[key] = 0.0
        elif "softcap" in key and value:
            keys[key] = 3.0
        elif re.search("logits?_scal|_multiplier$", key) and value == 1 and type(value) is float:
            keys[key] = 0.7
        elif type(value) is int and value > 0 and "vocab_size" in key and "type" not in key:
            keys[key] = vocabulary_size
        elif type(value) is int and value > 0:
            size = next((size for pattern, size in _SIZES.items() if re.fullmatch(pattern, key)), value)
            keys |= {key: size} if size < value else {}
    if values.get("num_key_value_heads", 0) == values.get("num_attention_heads") and "kv_lora_rank" in values:
        keys["num_key_value_heads"] = keys["num_attention_heads"]
    return keys


def _telling_layers(kinds):
    """The first layer, the last, and one of as many other kinds as there is room for."""
    firsts = [at for at, each in enumerate(kinds) if kinds.index(each) == at]
    return sorted(list(dict.fromkeys([0, len(kinds) - 1, *firsts, *range(LAYERS)]))[:LAYERS]) if kinds else []


@torch.no_grad()
def _randomised(model):
    """transformers starts gains at 1, biases at 0 and matrices near 0, which would hide most mistakes."""
    for name, each in model.state_dict(keep_vars=True).items():
        is_derived = re.search("position|decay", name) and not each.requires_grad
        if each.is_floating_point() and each.isfinite().all() and not is_derived:
            each.add_(0.12 * torch.randn(each.shape))
    return model.eval()
