"""A multimodal model around a text model. Only that trains, and the other weights are carried along."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from trainkit.families.base import ConfigReader, Family, HFModelConfig
from trainkit.specs.model import ModelSpec

TEXT_KEY, TIE_KEY = "text_config", "tie_word_embeddings"
TINY_VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 16,
    "patch_size": 4,
}


def wrapper(
    model_type: str,
    model_class: str,
    texts: Sequence[Family],
    defaults: Mapping[str, Any],
    tiny: Mapping[str, Any],
) -> Family:
    """`texts` are the families that `text_config` may name, the default first. They name weights alike."""
    by_type, first = {each.model_type: each for each in texts}, texts[0]

    def from_hf(config: ConfigReader) -> HFModelConfig:
        text = config.section(TEXT_KEY, {"model_type": first.model_type}).choice("model_type", by_type)
        parsed = text.read(config.section(TEXT_KEY, text.defaults))
        # The head is the wrapper's own: it has its own tie, and no cap.
        head = {"share_decoder_embeddings": config.flag(TIE_KEY), "logit_softcap": None}
        return replace(parsed, architecture=parsed.architecture.model_copy(update=head))

    def to_hf(architecture: ModelSpec, config: dict[str, Any]) -> None:
        section = dict(config.get(TEXT_KEY) or defaults.get(TEXT_KEY, {}))
        # transformers 4 and 5 each go by another of the two ties.
        section |= {"vocab_size": config.pop("vocab_size"), TIE_KEY: config[TIE_KEY]}
        by_type[section.setdefault("model_type", first.model_type)].to_hf(architecture, section)
        config[TEXT_KEY] = section

    return Family(
        model_type=model_type,
        model_class=model_class,
        defaults={TIE_KEY: True, "eos_token_id": first.defaults["eos_token_id"], **defaults},
        from_hf=from_hf,
        to_hf=to_hf,
        weights={f"language_model.{hf}": native for hf, native in first.weights.items()},
        memory_weights={
            hf.replace("model.", "model.language_model."): native for hf, native in first.weights.items()
        },
        block_weights=first.block_weights,
        carried=("vision_tower", "multi_modal_projector"),
        tiny=tiny,
    )
