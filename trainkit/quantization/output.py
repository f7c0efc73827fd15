"""Decides which model a quantized folder describes, and whether it can be a Hugging Face folder."""

import logging
from collections.abc import Mapping
from typing import Any

import torch

from trainkit.errors import UserError
from trainkit.families.granitemoe import GRANITEMOE
from trainkit.families.registry import linear_weight_maps, weight_maps
from trainkit.formats.description import ModelDescription
from trainkit.formats.hf.folder import hf_config
from trainkit.formats.weights import Weights
from trainkit.quantization.equivalents import as_mixtral, rotated, with_own_head
from trainkit.quantization.settings import QuantizeSettings
from trainkit.specs.backend import TransformersSpec

logger = logging.getLogger(__name__)

_NO_ADAPTERS = "The original's adapters will not fit the output; to keep one, quantize the adapter itself"


def output_model(
    stored: ModelDescription, weights: Weights, settings: QuantizeSettings, device: torch.device
) -> tuple[ModelDescription, Weights, dict[str, Any] | None]:
    """The model to quantize, and its config.json, or None if transformers could not load it."""
    description = merged = stored.folded
    if isinstance(description.architecture, TransformersSpec):
        return description, weights, hf_config(stored)
    if settings.rotate:
        description, weights = rotated(description, weights, device)
        logger.info(_NO_ADAPTERS)
        if merged.architecture.share_decoder_embeddings:
            logger.warning("--rotate gives the tied output layer its own weights, so the model grows")
    elif settings.lm_head:
        # An embedding is never quantized.
        description, weights = with_own_head(description, weights)
    try:
        config = hf_config(stored if description is merged else description)
    except UserError as error:
        if stored.lineage:
            logger.warning("Only trainkit can load the output: %s", str(error).partition("\n")[0])
        return description, weights, None
    is_granite = config["model_type"] == GRANITEMOE.model_type and not config["attention_bias"]
    if is_granite and _has_packed_experts(settings):
        logger.info("The output is the equivalent Mixtral, as transformers unpacks no experts of GraniteMoE")
        logger.info(_NO_ADAPTERS)
        description, weights = as_mixtral(description, weights)
        config = hf_config(description)
    if problem := _why_unloadable(config, settings):
        logger.warning("Only trainkit can load the output, as %s", problem)
    return description, weights, None if problem else config


def _has_packed_experts(settings: QuantizeSettings) -> bool:
    """Whether transformers reads experts in the method's format."""
    return settings.layout == "compressed-tensors" and settings.method != "w8a8"


def _why_unloadable(config: Mapping[str, Any], settings: QuantizeSettings) -> str | None:
    """Where transformers cannot unpack a layer, it fails, or else leaves random weights there."""
    layers, family, layout = linear_weight_maps(config), config["model_type"], settings.layout
    if layout != "bitsandbytes" and any(each.transposed for each in layers):
        return f"{layout} does not support {family}'s layers; nf4, fp4 and int8 load in transformers"
    has_experts = any(each.stacked for each in weight_maps(config, in_memory=True))
    if has_experts and not _has_packed_experts(settings):
        loaded = "rtn, gptq, awq, tuned and fp8"
        return f"transformers reads no experts in {settings.method}'s format; it loads {loaded}"
    if any(each.stacked for each in layers):
        return f"no format packs {family}'s stacked experts; for llama.cpp, export it with --format gguf"
    return None
