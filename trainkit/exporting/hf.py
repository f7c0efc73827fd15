"""Exports a Hugging Face folder. An adapter is merged into its base."""

import logging
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trainkit.errors import UserError
from trainkit.families.registry import read_config
from trainkit.formats.description import CONFIG_FILE, ModelDescription
from trainkit.formats.hf.carried import carried_weights, copy_processor_files
from trainkit.formats.hf.folder import hf_codec, hf_config, with_dtype, write_settings
from trainkit.formats.hf.weights import as_hf_weights, write_shards
from trainkit.formats.opening import StoredModel
from trainkit.formats.weights import Weights, WeightsView, checked_finite
from trainkit.specs.model import StackConfig
from trainkit.specs.modules import SCORE
from trainkit.storage import write_json
from trainkit.tokenization.hf import HFTokenizer

logger = logging.getLogger(__name__)

_OUTPUT_LAYER = re.compile(r"(language_model\.)?(lm_head|embed_out)\.")
_ROTATED = {"linear_query", "linear_keys", "query_norm", "key_norm"}


def write_hf_model(
    model: StoredModel, folder: Path, dtype: torch.dtype | None, *, original_base: bool
) -> None:
    """Writes the folder. With no `dtype`, a Hugging Face model is not cast, and a trained one is fp32."""
    model = with_rotary_halves(model, original_base=original_base)
    description, config = model.description.folded, hf_config(model.description)
    weights = model.weights(original_base=original_base)
    dtype = dtype or (None if model.is_hf else torch.float32)
    checked = WeightsView(weights.meta_tensors, checked_cast(weights.read, dtype))
    if description.architecture.add_score:
        config, renamed = _as_classifier(description, config, checked, dtype)
    else:
        renamed = as_hf_weights(description, config, checked, dtype)
    carried = carried_weights(description.lineage)
    integers = (name for name, each in carried.meta_tensors.items() if not each.is_floating_point())
    if model.backend == "native" and (packed := next(integers, None)):
        raise UserError(
            f"{packed} is quantized, and only a text model is unpacked; start from the unquantized model"
        )
    tensors = (each.read(name) for each in (renamed, carried) for name in each.meta_tensors)
    write_shards(folder, {**renamed.meta_tensors, **carried.meta_tensors}, tensors)
    types = [dtype or each.dtype for each in weights.meta_tensors.values()]
    write_json(folder / CONFIG_FILE, with_dtype(config, types))
    write_settings(folder, description)
    copy_processor_files(description.lineage, folder)
    if HFTokenizer.load(folder).fingerprint != hf_codec(description).tokenizer.fingerprint:
        raise UserError(
            f"transformers gives a {config['model_type']} model that family's tokenization, which is"
            " not this tokenizer's, so the export would get different ids from those used in training"
        )


def _as_classifier(
    description: ModelDescription, config: dict[str, Any], weights: Weights, dtype: torch.dtype | None
) -> tuple[dict[str, Any], Weights]:
    """A reward model as transformers has one: a sequence classifier with one label, and no output layer."""
    from trainkit.models.hf.library import last_token_classifier  # It loads transformers.

    if description.architecture.encoder or not (name := last_token_classifier(config)):
        raise UserError(f"transformers has no {config['model_type']} class that scores a text's last token")
    plain = replace(description, architecture=description.architecture.without_heads)
    body = {key: each for key, each in weights.meta_tensors.items() if key != SCORE}
    renamed = as_hf_weights(plain, config, WeightsView(body, weights.read), dtype)
    kept = {key: each for key, each in renamed.meta_tensors.items() if not _OUTPUT_LAYER.match(key)}
    score, codec = weights.read(SCORE).to(dtype), hf_codec(description)
    # transformers scores the last token that is not padding, and so would skip an end token that is.
    if (pad_id := codec.tokenizer.pad_id) in (None, *codec.end_ids):
        pad_id = None
        logger.warning(
            "The tokenizer has no padding token of its own, so transformers scores one text at a time"
        )
    keys = {
        "architectures": [name],
        "id2label": {"0": "LABEL_0"},
        "label2id": {"LABEL_0": 0},
        "pad_token_id": pad_id,
    }
    return config | keys, WeightsView(
        kept | {SCORE: score.to("meta")}, lambda key: score if key == SCORE else renamed.read(key)
    )


def with_rotary_halves(model: StoredModel, *, original_base: bool) -> StoredModel:
    """Converts interleaved RoPE to the layout of transformers, which pairs a head's two halves.

    The model computes the same, as attention scores do not change if queries and keys are permuted alike.
    """
    description = model.description.folded
    architecture, stack = description.architecture, description.architecture.decoder
    rotates = architecture.position_encoding_type == "Rotary"
    if not (rotates and stack.rope_config.rotary_interleave) or architecture.encoder:
        return model
    origin = description.lineage and read_config(description.lineage.config, CONFIG_FILE).architecture
    if origin and origin.decoder.rope_config.rotary_interleave:
        return model  # Its family interleaves too.
    rope = stack.rope_config.model_copy(update={"rotary_interleave": False})
    architecture = architecture.model_copy(update={"decoder": stack.model_copy(update={"rope_config": rope})})
    return replace(
        model,
        description=replace(description, architecture=architecture),
        native_weights=lambda: _deinterleaved(model.weights(original_base=original_base), stack),
    )


def _deinterleaved(weights: Weights, stack: StackConfig) -> Weights:
    """Puts the even ones of each head's rotated rows first, and then the odd ones."""
    width = stack.rotary_width
    order = [*range(0, width, 2), *range(1, width, 2), *range(width, stack.head_width)]

    def read(name: str) -> Tensor:
        tensor = weights.read(name)
        if name.split(".")[-2] not in _ROTATED:
            return tensor
        return tensor.unflatten(0, (-1, stack.head_width))[:, order].flatten(0, 1)

    return WeightsView(weights.meta_tensors, read)


def checked_cast(read: Callable[[str], Tensor], dtype: torch.dtype | None) -> Callable[[str], Tensor]:
    """Wraps `read` to reject a weight that is not finite, or would overflow `dtype`. It casts nothing."""

    def checked(name: str) -> Tensor:
        tensor = checked_finite(read(name), name)
        if dtype == torch.float16 and (largest := tensor.abs().max().item()) > torch.finfo(dtype).max:
            raise UserError(f"{name} holds {largest:.3g}, which fp16 cannot; choose --dtype bf16 or fp32")
        return tensor

    return checked
