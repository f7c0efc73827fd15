"""Writes the folder: the weights, config.json, the tokenizer and the generation settings."""

import logging
from pathlib import Path
from typing import Any

import torch

from trainkit.exporting.decoding import warn_of_lost_settings
from trainkit.exporting.hf import checked_cast
from trainkit.exporting.translation.plan import Plan, plan_export
from trainkit.exporting.translation.shape import MARIAN
from trainkit.exporting.translation.weights import Rewriter
from trainkit.families.m2m100 import write_stacks
from trainkit.formats.description import CONFIG_FILE
from trainkit.formats.hf.folder import FRAMING_KEY, with_dtype
from trainkit.formats.hf.generation import GENERATION_FILE, generation_config
from trainkit.formats.hf.weights import write_shards
from trainkit.formats.opening import StoredModel
from trainkit.formats.weights import WeightsView
from trainkit.storage import write_json

logger = logging.getLogger(__name__)

# trainkit's sinusoids have no end, so a translation may be longer than the context.
_MIN_POSITIONS = 1024
# `generate` has one limit for all lines, and a batch waits for its runaway.
_USUAL_OUTPUT = 512
# transformers 4 would tie the source's embeddings to the target's in silence. It refuses this class.
_NEEDS_VERSION_5 = "TokenizersBackend"


def write_translation_model(
    model: StoredModel, folder: Path, dtype: torch.dtype, *, original_base: bool
) -> None:
    """Writes the folder, with the full model in memory."""
    plan = plan_export(model)
    description, stored = plan.description, model.weights(original_base=original_base)
    positions = description.architecture.n_positions or max(description.context_length, _MIN_POSITIONS)
    weights = WeightsView(stored.meta_tensors, checked_cast(stored.read, None))
    rewriter = Rewriter(description.architecture, weights, plan.target, plan.tokenizer.table, positions)
    tensors = rewriter.tensors()
    read = checked_cast(tensors.__getitem__, dtype)
    meta_tensors = {name: each.to("meta", dtype) for name, each in tensors.items()}
    write_shards(folder, meta_tensors, (read(name).to(dtype) for name in tensors))
    write_json(folder / CONFIG_FILE, with_dtype(_config(plan, rewriter), [dtype]))
    write_json(folder / GENERATION_FILE, _generation(plan, positions))
    options: dict[str, Any] = {"model_max_length": description.context_length}
    options |= {} if rewriter.shares_embeddings else {"tokenizer_class": _NEEDS_VERSION_5}
    plan.tokenizer.write(folder, description.inference, options)
    logger.info("In transformers, the model is a %s", plan.target.model_class)
    _warn(plan)


def _token_ids(plan: Plan) -> dict[str, Any]:
    codec, ids = plan.description.codec, plan.tokenizer.table.target_ids
    start = ids[codec.opening()[0]]
    return {
        "bos_token_id": start,
        "decoder_start_token_id": start,
        "eos_token_id": ids[codec.end_id],
        "pad_token_id": plan.tokenizer.pad_id,
    }


def _config(plan: Plan, rewriter: Rewriter) -> dict[str, Any]:
    description, size = plan.description, len(plan.tokenizer.table.tokens)
    config: dict[str, Any] = {
        "model_type": plan.target.model_type,
        "architectures": [plan.target.model_class],
    }
    write_stacks(description.architecture, config)
    config.update(
        {key: description.dropout.get(key, 0.0) for key in ("dropout", "attention_dropout")},
        vocab_size=size,
        max_position_embeddings=rewriter.positions,
        scale_embedding=rewriter.scales_embeddings,
        tie_word_embeddings=rewriter.is_tied,
        encoder_layerdrop=0.0,
        decoder_layerdrop=0.0,
        forced_eos_token_id=None,
    )
    if plan.target == MARIAN:
        config.update(decoder_vocab_size=size, share_encoder_decoder_embeddings=rewriter.shares_embeddings)
    return config | _token_ids(plan) | ({} if description.codec.languages else {FRAMING_KEY: True})


def _generation(plan: Plan, positions: int) -> dict[str, Any]:
    codec, inference, keys = plan.description.codec, plan.description.inference, _token_ids(plan)
    unknown = codec.output_vocabulary.unknown_id
    banned = [
        *codec.unwritable_ids(),
        *([unknown] if inference.ban_unk_token and unknown is not None else []),
    ]
    if banned:
        keys["suppress_tokens"] = [plan.tokenizer.table.target_ids[each] for each in banned]
    if plan.first:
        keys["forced_bos_token_id"] = plan.first_ids[plan.first]
    # transformers counts a forced token among the new ones.
    forced = bool(plan.first_ids)
    limit = inference.max_length or max(_USUAL_OUTPUT, inference.min_length)
    keys["max_length"] = 1 + min(limit + forced, positions)
    # An unset beam_size would be transformers' default, and not trainkit's.
    changes = {
        "beam_size": inference.beam_size,
        "min_length": inference.min_length and inference.min_length + forced,
    }
    chosen: dict[str, Any] = inference.model_dump(exclude_unset=True, exclude={"max_length"}) | changes
    return generation_config(keys, type(inference).model_construct(**chosen), ())


def _warn(plan: Plan) -> None:
    if plan.description.architecture.add_estimator:
        logger.warning("No family has an estimator, so the output leaves that head out")
    warn_of_lost_settings(plan.description.inference, "transformers", ("n_best", "min_p", "stop_strings"))
    for key, place in (("src_prefix", "start"), ("src_suffix", "end")):
        if (affix := plan.affixes[key]).default is None:
            listed = " or ".join(affix.known)
            logger.warning(
                "No %s is the default, so in transformers %s each text with %s", key, place, listed
            )
    if plan.first_ids and not plan.first:
        logger.warning("No target language is the default, so give `generate` a forced_bos_token_id")
