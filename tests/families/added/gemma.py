"""The first Gemma, as far as the tests need it."""

from trainkit.families import llama
from trainkit.families.base import Family


def _from_hf(config):
    scale = config.integer("hidden_size") ** 0.5
    return llama.read_decoder(config, layer_norm="gemma-rms", embedding_scale=scale)


GEMMA = Family(
    model_type="gemma",
    model_class="GemmaForCausalLM",
    defaults=llama.DEFAULTS | {"hidden_act": "gelu_pytorch_tanh", "tie_word_embeddings": True},
    from_hf=_from_hf,
    to_hf=llama.write_decoder,
    weights=llama.WEIGHTS,
    block_weights=llama.BLOCK_WEIGHTS,
    tiny=llama.TINY | {"head_dim": 16},
)
