"""Mistral 3: a Mistral or a Ministral 3, with a vision tower."""

from trainkit.families.ministral3 import MINISTRAL3
from trainkit.families.mistral import MISTRAL
from trainkit.families.wrapper import TEXT_KEY, TINY_VISION, wrapper

_DEFAULT_TEXT = {
    "vocab_size": 131072,
    "hidden_size": 5120,
    "intermediate_size": 32768,
    "num_hidden_layers": 40,
    "head_dim": 128,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e9,
    "sliding_window": None,
}

MISTRAL3 = wrapper(
    "mistral3",
    "Mistral3ForConditionalGeneration",
    [MISTRAL, MINISTRAL3],
    defaults={TEXT_KEY: _DEFAULT_TEXT},
    tiny={
        TEXT_KEY: {"model_type": "ministral3", **MINISTRAL3.tiny},
        "vision_config": TINY_VISION | {"head_dim": 8},
        "tie_word_embeddings": False,
    },
)
