"""OLMo 3: OLMo 2 with sliding windows. Only its full layers scale their RoPE."""

from typing import Any

from trainkit.families import llama, olmo2
from trainkit.families.base import (
    ConfigReader,
    Family,
    HFModelConfig,
)
from trainkit.families.rope import (
    read_layered_rope,
    write_layered_rope,
)
from trainkit.specs.model import ModelSpec

_THETA = 5e5


def _from_hf(config: ConfigReader) -> HFModelConfig:
    windows = llama.read_windows(config, lambda layer: (layer + 1) % 4 > 0)
    return olmo2.read_decoder(config, rope_config=read_layered_rope(config, None), **windows)


def _to_hf(architecture: ModelSpec, config: dict[str, Any]) -> None:
    olmo2.write_decoder(architecture, config)
    llama.write_windows(architecture.decoder, config)
    write_layered_rope(architecture.decoder.rope_config, config, None, _THETA)


OLMO3 = Family(
    model_type="olmo3",
    model_class="Olmo3ForCausalLM",
    defaults=olmo2.DEFAULTS | {"sliding_window": 4096, "default_theta": _THETA},
    from_hf=_from_hf,
    to_hf=_to_hf,
    weights=llama.WEIGHTS,
    block_weights=olmo2.BLOCK_WEIGHTS,
    tiny=olmo2.TINY
    | {
        "sliding_window": 5,
        "layer_types": ["sliding_attention", "full_attention"],
        "rope_scaling": {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 32},
    },
    gguf=olmo2.GGUF,
)
