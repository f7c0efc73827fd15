"""Translates between a Hugging Face model's generation settings and the `inference:` section."""

import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from trainkit.config.sections.inference import InferenceConfig
from trainkit.errors import UserError
from trainkit.families.registry import CONFIG_FILE, FAMILIES
from trainkit.storage import read_json

logger = logging.getLogger(__name__)

GENERATION_FILE = "generation_config.json"

_TOKEN_KEYS = (
    "bos_token_id",
    "eos_token_id",
    "pad_token_id",
    "decoder_start_token_id",
    "forced_bos_token_id",
)
# transformers' defaults for the settings that are translated.
_DEFAULTS: dict[str, Any] = {
    "do_sample": False,
    "temperature": 1.0,
    "top_k": 50,
    "top_p": 1.0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "num_beams": 1,
    "length_penalty": 1.0,
    "num_return_sequences": 1,
    "no_repeat_ngram_size": 0,
    "max_length": 0,
    "max_new_tokens": 0,
    "min_length": 0,
    "min_new_tokens": 0,
}
# Settings that trainkit does not support, each with the value at which it does nothing.
_UNSUPPORTED_IN_SAMPLING = {"top_h": None, "typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0}
_UNSUPPORTED_IN_BEAMS = {"early_stopping": False, "num_beam_groups": 1, "diversity_penalty": 0}
_UNSUPPORTED: dict[str, Any] = {
    "encoder_repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": 0,
    "guidance_scale": 1,
    "penalty_alpha": 0,
    "token_healing": False,
    "max_time": None,
    "dola_layers": None,
    "watermarking_config": None,
    "exponential_decay_length_penalty": None,
    "force_words_ids": [],
    "forced_decoder_ids": [],
    "sequence_bias": [],
}
_SAMPLING_KEYS = ("temperature", "top_k", "top_p", "min_p", *_UNSUPPORTED_IN_SAMPLING)
_BEAM_KEYS = ("length_penalty", *_UNSUPPORTED_IN_BEAMS)
_TOKEN_RULE_KEYS = (
    "suppress_tokens",
    "begin_suppress_tokens",
    "bad_words_ids",
    "forced_bos_token_id",
    "forced_eos_token_id",
    "renormalize_logits",
)
_KEYS = (
    *_TOKEN_KEYS,
    *_TOKEN_RULE_KEYS,
    "stop_strings",
    *_DEFAULTS,
    *_UNSUPPORTED,
    *_UNSUPPORTED_IN_SAMPLING,
    *_UNSUPPORTED_IN_BEAMS,
)
_RENAMED = {
    "repetition_penalty": "repetition_penalty",
    "stop_strings": "stop_strings",
    "n_best": "num_return_sequences",
    "block_ngram_repeat": "no_repeat_ngram_size",
    "max_length": "max_new_tokens",
    "min_length": "min_new_tokens",
}


@dataclass(frozen=True)
class Generation:
    """A model's generation settings.

    `raw` is generation_config.json or, without that file, the generation keys of config.json. `ignored` names
    the settings that take effect in transformers, but that trainkit does not support.
    """

    end_ids: tuple[int, ...]
    decoder_start_id: int | None
    forced_first_id: int | None
    inference: dict[str, Any]
    ignored: tuple[str, ...]
    raw: dict[str, Any]


@dataclass(frozen=True)
class TokenRules:
    """The ids that are banned from an output (anywhere, first or as a sequence), or forced in it.

    With `renormalizes`, the other tokens share out their probability, as if the bans preceded the softmax.
    """

    banned: tuple[int, ...] = ()
    banned_first: tuple[int, ...] = ()
    banned_runs: tuple[tuple[int, ...], ...] = ()
    forced_first: tuple[int, ...] = ()
    forced_last: tuple[int, ...] = ()
    renormalizes: bool = False


def read_generation(folder: Path, config: Mapping[str, Any]) -> Generation:
    path = folder / CONFIG_FILE
    family = FAMILIES.get(config["model_type"])
    model = {**(family.defaults if family else {}), **config}
    if (folder / GENERATION_FILE).exists():
        path = folder / GENERATION_FILE
        if not isinstance(raw := read_json(path), dict):
            raise UserError(f"{path}: must hold a JSON object")
    else:
        raw = {key: model[key] for key in _KEYS if model.get(key) is not None}
    _check_types(raw, path)
    try:
        token_rules(raw, ())
    except (TypeError, ValueError) as error:
        raise UserError(f"{path}: {error}; correct or remove that setting") from error
    if model["model_type"] == "marian" and (padding := _ids(model, "pad_token_id", folder / CONFIG_FILE)):
        # The original has no `<pad>`. The conversion gives it a logit of 0, which is often among the highest.
        runs = [each for each in raw.get("bad_words_ids") or () if each != list(padding)]
        raw |= {"bad_words_ids": [*runs, list(padding)], "renormalize_logits": True}
    translates = bool(model.get("is_encoder_decoder"))
    inference = _inference(raw, translates=translates)
    _check_inference(inference, path)
    ends = _ids(raw, "eos_token_id", path) or _ids(model, "eos_token_id", folder / CONFIG_FILE)
    start_key = "decoder_start_token_id"
    starts = _ids(raw, start_key, path) or _ids(model, start_key, folder / CONFIG_FILE)
    starts = starts or (_ids(model | raw, "bos_token_id", path) if translates else ())  # As `generate` does.
    forced = _ids(raw, "forced_bos_token_id", path)
    return Generation(
        end_ids=ends,
        decoder_start_id=starts[0] if starts and translates else None,
        forced_first_id=forced[0] if forced else None,
        inference=inference,
        ignored=tuple(_ignored(raw, translates=translates)),
        raw=raw,
    )


def generation_config(
    raw: Mapping[str, Any], inference: InferenceConfig, end_ids: Sequence[int]
) -> dict[str, Any]:
    """The generation_config.json of an export: `raw`, changed where `inference` differs from it."""
    config = deepcopy(dict(raw))
    # This flag would let transformers 4 put the keys of config.json in place of these.
    config.pop("_from_model_config", None)
    if end_ids:
        config["eos_token_id"] = list(end_ids) if len(end_ids) > 1 else end_ids[0]
    given = _inference(raw, translates=raw.get("decoder_start_token_id") is not None)
    before, choices = InferenceConfig.model_construct(**given), inference.model_dump(exclude_unset=True)
    after = InferenceConfig.model_construct(**before.defaults_under(choices) | choices)
    if _strategy_keys(after) != _strategy_keys(before):
        config.update(_strategy_keys(after))
    for native, hf in _RENAMED.items():
        unset = None if native == "max_length" else getattr(before, native)
        if native in choices and choices[native] != given.get(native, unset):
            config[hf] = choices[native]
            if native != hf:
                config.pop(native, None)  # transformers' max_length and min_length would compete.
    if not config.get("stop_strings"):
        config.pop("stop_strings", None)  # Even an empty list makes `generate` demand a tokenizer.
    if after.strategy == "beam" and after.length_penalty == "wu":
        logger.warning("transformers lacks inference.length_penalty: wu, so the export drops it")
    return _without_unused_keys(config)


def token_rules(raw: Mapping[str, Any], end_ids: Sequence[int]) -> TokenRules:
    def ids(key: str, value: Any) -> tuple[int, ...]:
        if not _are_ids(value):
            raise ValueError(f"{key} must hold tokens' ids")
        return tuple(as_list(value))

    # transformers bans no end token by this key.
    runs = [ids("bad_words_ids", each) for each in raw.get("bad_words_ids") or ()]
    return TokenRules(
        banned=ids("suppress_tokens", raw.get("suppress_tokens")),
        banned_first=ids("begin_suppress_tokens", raw.get("begin_suppress_tokens")),
        banned_runs=tuple(each for each in runs if len(each) > 1 or (each and each[0] not in end_ids)),
        forced_first=ids("forced_bos_token_id", raw.get("forced_bos_token_id")),
        forced_last=ids("forced_eos_token_id", raw.get("forced_eos_token_id")),
        renormalizes=bool(raw.get("renormalize_logits")),
    )


def with_acting_settings(
    raw: Mapping[str, Any], inference: dict[str, Any], lacking: list[str]
) -> tuple[dict[str, Any], list[str]]:
    """Updates a stored model's `inference` and `lacking` with the settings that trainkit now supports."""
    supported = [key for key in lacking if key in InferenceConfig.model_fields and key != "min_length"]
    samples = InferenceConfig.model_construct(**inference).strategy == "sample"
    restored = {key: raw[key] for key in supported if key in raw and (samples or key != "min_p")}
    return restored | inference, [key for key in lacking if key not in (*supported, *_TOKEN_RULE_KEYS)]


def _check_types(raw: Mapping[str, Any], path: Path) -> None:
    kinds = {bool: "true or false", int: "a whole number", float: "a number"}
    for key, default in _DEFAULTS.items():
        allowed = (int, float) if isinstance(default, float) else (type(default),)
        if raw.get(key) is not None and type(raw[key]) not in allowed:
            raise UserError(f"{path}: {key} is {json.dumps(raw[key])}; it must be {kinds[type(default)]}")


def _check_inference(inference: dict[str, Any], path: Path) -> None:
    try:
        InferenceConfig.model_validate(inference)
    except ValidationError as error:
        names = {"beam_size": "num_beams", **_RENAMED}
        first = error.errors()[0]
        key = "".join(f"{names.get(str(each), each)}: " for each in first["loc"])
        reason = first["msg"].removeprefix("Value error, ")
        raise UserError(f"{path}: {key}{reason}; correct or remove that setting") from error


def as_list(ids: Any) -> list[Any]:
    """A setting that may be unset, one id, or a list of them."""
    return [] if ids is None else ids if isinstance(ids, list) else [ids]


def _are_ids(value: Any) -> bool:
    return all(type(each) is int and each >= 0 for each in as_list(value))


def _ids(values: Mapping[str, Any], key: str, path: Path) -> tuple[int, ...]:
    if not _are_ids(value := values.get(key)):
        raise UserError(f"{path}: {key} is {json.dumps(value)}; it must be a token's id, or a list of them")
    return tuple(dict.fromkeys(as_list(value)))


def _with_defaults(raw: Mapping[str, Any]) -> dict[str, Any]:
    return _DEFAULTS | {key: value for key, value in raw.items() if value is not None}


def _inference(raw: Mapping[str, Any], *, translates: bool) -> dict[str, Any]:
    values = _with_defaults(raw)
    inference = _sampling(values) if values["do_sample"] else _beams(values)
    if translates:
        inference["max_length_ratio"] = 0
        # These two count the decoder's start token. In a language model they count the whole prompt.
        inference |= {key: values[key] - 1 for key in ("max_length", "min_length") if values[key] > 1}
    inference |= {
        native: values[key]
        for native, key in _RENAMED.items()
        if values.get(key) not in (_DEFAULTS.get(key), [])
    }
    return inference


def _sampling(values: Mapping[str, Any]) -> dict[str, Any]:
    if values["top_p"] == 0:  # transformers then keeps the likeliest token alone.
        return {"beam_size": 1, "top_k": 1}
    neutral = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0}
    active = {key: values[key] for key, value in neutral.items() if values[key] != value}
    # trainkit samples only if one of these is set, and a top_p of 1 filters nothing.
    return {"beam_size": 1, **(active or {"top_p": 1.0})}


def _beams(values: Mapping[str, Any]) -> dict[str, Any]:
    penalty = values["length_penalty"]
    is_active = values["num_beams"] > 1 and penalty != 1 and penalty >= 0
    return {"beam_size": values["num_beams"], **({"alpha": penalty} if is_active else {})}


def _ignored(raw: Mapping[str, Any], *, translates: bool) -> Iterator[str]:
    values, unsupported = _with_defaults(raw), dict(_UNSUPPORTED)
    if values["do_sample"]:
        unsupported |= _UNSUPPORTED_IN_SAMPLING | {"num_beams": 1}
    elif values["num_beams"] > 1:
        unsupported |= _UNSUPPORTED_IN_BEAMS | {"length_penalty": max(values["length_penalty"], 0)}
    if not translates and not values["min_new_tokens"]:
        unsupported["min_length"] = 0
    return (key for key, neutral in unsupported.items() if values.get(key, neutral) != neutral)


def _strategy_keys(inference: InferenceConfig) -> dict[str, Any]:
    """The decoding strategy, in transformers' keys."""
    if inference.strategy == "sample":
        filters = {
            "top_k": inference.top_k,
            "top_p": inference.top_p or 1.0,
            "min_p": inference.min_p or None,
        }
        return {"do_sample": True, "num_beams": 1, "temperature": inference.temperature, **filters}
    if inference.strategy == "greedy":
        return {"do_sample": False, "num_beams": 1}
    penalty = {"avg": inference.alpha, "none": 0.0, "wu": 1.0}[inference.length_penalty]
    return {"do_sample": False, "num_beams": inference.beam_size, "length_penalty": penalty}


def _without_unused_keys(config: dict[str, Any]) -> dict[str, Any]:
    """Drops the keys that the decoding strategy does not use: transformers will not save them."""
    values = _with_defaults(config)
    samples, has_beams = values["do_sample"], values["num_beams"] > 1
    unused = [*(() if samples else _SAMPLING_KEYS), *(() if has_beams else _BEAM_KEYS)]
    if not samples and values["num_return_sequences"] > values["num_beams"]:
        unused.append("num_return_sequences")
    return {key: value for key, value in config.items() if key not in unused}
