"""Turns a validation error into a message with a hint, also for eole's keys that trainkit lacks."""

import re
from collections.abc import Iterable, Iterator
from typing import Any, get_args, get_origin

from pydantic import ValidationError
from pydantic_core import ErrorDetails, PydanticKnownError

from trainkit.options import Diagnostic, KeyPath, Section, closest, did_you_mean, dotted

_NOT_OFFERED = "is an eole option that trainkit does not offer"

_EOLE_SUBWORDS = """replace_newline_sentinel src_subword_vocab tgt_subword_vocab src_vocab_threshold
    tgt_vocab_threshold"""
_EOLE_STACK = """max_position_embeddings relative_positions_buckets shared_layer_norm ffn_layernorm
    value_norm qk_norm_post_rope attn_scaling q_gating interpolate_mode num_shared_experts
    shared_expert_gate first_k_dense_replace moe_softmax_after add_key_bias"""

# eole's keys for features that trainkit lacks, by section class. They are reported as such, not as typos.
_EOLE_KEYS = {
    "Recipe": """both_embeddings src_embeddings tgt_embeddings embeddings_type scorer_modules scorer_configs
        wer_normalize comet_compute_dtype metricx_model dump_preds
        tensorboard_log_dir_dated trackio trackio_project trackio_run_name verbose""",
    "TrainingConfig": """adafactor_d adafactor_beta2 adafactor_eps quant_exclude_modules empty_cache_steps
        autoround_sym autoround_packing_format rl_algorithm rl_baseline rl_kl_coef rl_num_rollouts
        rl_reference_model rl_reward_metric rl_gen_temperature rl_gen_top_k rl_gen_top_p rl_gen_max_length""",
    "CorpusConfig": "name path_align lang_id",
    **dict.fromkeys(("SentencePieceConfig", "BpeConfig", "OnmtTokenizeConfig"), _EOLE_SUBWORDS),
    "OnmttokOptions": "case_feature",
    "CleanConfig": "langid",
    "ModelConfig": f"""{_EOLE_STACK} input_feed generator_function adapter_bias projector_activation_fn
        spatial_merge_size estimator_type left_pad huggingface_model eole_version""",
    "EncoderConfig": f"{_EOLE_STACK} encoder_layer_style final_encoder_layer_norm",
    "DecoderConfig": f"""{_EOLE_STACK} coverage_attn with_cross_attn lambda_coverage global_attention
        global_attention_function aan_useffn alignment_layer alignment_heads full_context_alignment
        lambda_align LM_type layer_types num_mtp_heads mtp_lambda""",
    "EmbeddingsConfig": "embedding_type normalize embedding_layer_norm token_type_vocab_size",
    "RopeConfig": """alpha xdrope_section interleave_local tmax_index rotary_dim_global
        partial_rotary_factor multidimensional_rope""",
    "InferenceConfig": """ratio stepwise_penalty ignore_when_blocking phrase_table dump_beam verbose
        estim_only attn_debug align_debug gold_align report_time optional_eos tgt_file_prefix engine""",
}
_EOLE_KEYS["PredictConfig"] = _EOLE_KEYS["InferenceConfig"]

# An unsupported key is harmless at these values, which turn its feature off.
_OFF = {
    **dict.fromkeys(("src_vocab_threshold", "tgt_vocab_threshold"), "0"),
    **dict.fromkeys(("src_subword_vocab", "tgt_subword_vocab"), ""),
    "replace_newline_sentinel": "true",
    "case_feature": "false",
    "langid": "[]",
}

_EOLE_VALUES = {
    "valid_metrics": "metricx metricx-qe wer",
    "architecture": "rnn cnn transformer_encoder vision_transformer_lm whisper custom",
    "encoder_type": "rnn brnn cnn mean vision whisper",
    "decoder_type": "rnn cnn",
    "position_encoding_type": "relative alibi",
    "layer_norm": "standardfp32",
    "mlp_activation_fn": "quick_gelu fused-gated-gelu fused-gated-gelu-tanh fused-gated-silu",
    "scaling_type": "gemma3 dynamic xdrope",
}

# Keys of older eole recipes, each with its replacement.
_RETIRED_KEYS = {
    "param_init_glorot": "`param_init_method: xavier_uniform`",
    "model_dtype": "`compute_dtype`",
    "apex_opt_level": "`use_amp`",
}
_RETIRED_VALUES = {("optim", "fusedadam"): "`adam` or `adamw`"}
_RETIRED = "comes from an older eole, and {} has replaced it"

# Other toolkits' names for the same keys, which no edit distance would find.
_OTHER_NAMES = {
    "lr": "learning_rate",
    "optimizer": "optim",
    "max_steps": "train_steps",
    "num_epochs": "epochs",
    "num_train_epochs": "epochs",
    "save_model": "model_path",
    "output_dir": "model_path",
    "save_steps": "save_checkpoint_steps",
    "gradient_accumulation_steps": "accum_count",
    "base_model": "train_from",
    "model_name_or_path": "train_from",
    "lora_r": "lora_rank",
    "target_modules": "lora_layers",
    "lora_target_modules": "lora_layers",
    "use_rslora": "lora_rank_stabilized",
    "gradient_checkpointing": "use_ckpting",
    "max_seq_length": "context_length",
    "d_model": "hidden_size",
}

_EXPECTED = {
    "int": "a whole number",
    "float": "a number",
    "finite": "a finite number",
    "bool": "true or false",
    "string": "text",
    "list": "a list, such as [a, b]",
    "dict": "a section of indented keys",
    "model": "a section of indented keys",
}


def _unsupported_key_reason(section: str, key: str) -> str | None:
    if section == "TrainingConfig" and key in _RETIRED_KEYS:
        return _RETIRED.format(_RETIRED_KEYS[key])
    return _NOT_OFFERED if key in _EOLE_KEYS.get(section, "").split() else None


def _unsupported_value_reason(key: str, value: Any) -> str | None:
    if successor := _RETIRED_VALUES.get((key, str(value).lower())):
        return _RETIRED.format(successor)
    return _NOT_OFFERED if str(value).lower() in _EOLE_VALUES.get(key, "").split() else None


def is_switched_off(section: str, key: str, value: Any) -> bool:
    """Whether an unsupported key is turned off, or holds the options of an unsupported transform."""
    if _unsupported_key_reason(section, key) is None:
        return False
    return section == "TransformsConfig" or _OFF.get(key) == str(value).lower()


def diagnose(root: type[Section], error: ErrorDetails) -> str:
    """The message for one of pydantic's errors, without the key's name."""
    path, value = error["loc"], error["input"]
    if error["type"] == "extra_forbidden":
        return _unknown_key(root, path)
    if error["type"] == "literal_error":
        return _unknown_choice(path, value, re.findall(r"'([^']*)'", error["ctx"]["expected"]))
    if error["type"] == "missing":
        return "is missing"
    if error["type"] == "value_error":
        return str(error["ctx"]["error"])
    if error["type"] in ("string_too_short", "too_short"):
        return "must not be empty"
    expected = _EXPECTED.get(error["type"].split("_")[0])
    wanted = f"must be {expected}" if expected else error["msg"].replace("Input should", "must")
    return f"{wanted}, not {_format_value(value)}"


def check_choice(name: str, choices: Iterable[str]) -> str:
    """Validate `name` as a `Literal` would, for choices that are known only at run time."""
    if name not in (known := list(dict.fromkeys(choices))):
        raise PydanticKnownError("literal_error", {"expected": ", ".join(map(repr, known))})
    return name


def typed_options(options: type[Section], values: Any) -> Any:
    """A plugin's or an objective's options as JSON values, with their defaults, for a run to record.

    Invalid ones stay as written, for `option_errors` to report.
    """
    try:
        return options.model_validate(values).model_dump(mode="json")
    except ValidationError:
        return values


def option_errors(owner: str, options: type[Section], values: Any) -> Iterator[Diagnostic]:
    """What is wrong with the options of the plugin or objective `owner`."""
    try:
        options.model_validate(values)
    except ValidationError as invalid:
        for error in invalid.errors():
            if error["type"] == "extra_forbidden":
                known = f"{owner} has {', '.join(options.model_fields) or 'no options'}"
                guess = did_you_mean(str(error["loc"][-1]), options.model_fields)
                message = f"unknown key; {known}" + (f"; {guess}" if guess else "")
            else:
                message = diagnose(options, error)
            yield Diagnostic(error["loc"], message)


def section_at(root: type[Section], path: KeyPath) -> type[Section]:
    """The class of the section that holds the last key of `path`."""
    section, keys = root, (key for key in path[:-1] if isinstance(key, str))
    for key in keys:
        annotation = section.model_fields[key].annotation
        if get_origin(annotation) is dict:
            next(keys)
        section = _nested(annotation) or section
    return section


def _nested(annotation: Any) -> type[Section] | None:
    candidates = (annotation, *get_args(annotation))
    return next((each for each in candidates if isinstance(each, type) and issubclass(each, Section)), None)


def _all_keys(section: type[Section], path: KeyPath = ()) -> Iterator[KeyPath]:
    """Every key of the schema, those of outer sections first."""
    yield from ((*path, name) for name in section.model_fields)
    for name, field in section.model_fields.items():
        if nested := _nested(field.annotation):
            named = ("<name>",) if get_origin(field.annotation) is dict else ()
            yield from _all_keys(nested, (*path, name, *named))


def _unknown_key(root: type[Section], path: KeyPath) -> str:
    section, key = section_at(root, path), str(path[-1])
    if reason := _unsupported_key_reason(section.__name__, key):
        instead = ", and set `report_to: trackio`" if key.startswith("trackio") else ""
        return f"{reason}; remove it{instead}"
    if "." in key:
        places = "dotted keys work on the command line and at the top of a Python dict"
        return f"unknown key; {places}, but here each part is a section of its own"
    key_paths: dict[str, KeyPath] = {}
    for key_path in _all_keys(root):
        key_paths.setdefault(str(key_path[-1]), key_path)
    if key in key_paths:
        return f"is in the wrong section; did you mean `{dotted(key_paths[key])}`?"
    guess = _OTHER_NAMES.get(key) or closest(key, [*section.model_fields, *(() if path[1:] else ["extends"])])
    if guess in section.model_fields or guess == "extends":
        return f"unknown key; did you mean `{guess}`?"
    if (guess := guess or closest(key, key_paths, cutoff=0.75)) in key_paths:
        return f"unknown key; did you mean `{dotted(key_paths[guess])}`?"
    return "unknown key; `trainkit schema` lists the known ones"


def _unknown_choice(path: KeyPath, value: Any, choices: list[str]) -> str:
    key = next(key for key in reversed(path) if isinstance(key, str))
    listed = f"choose from {', '.join(choice for choice in choices if choice)}"
    if reason := _unsupported_value_reason(key, value):
        return f"{_format_value(value)} {reason}; {listed}"
    return f"{_format_value(value)} is not a choice; {did_you_mean(str(value), choices) or listed}"


def _format_value(value: Any) -> str:
    if isinstance(value, dict | list):
        return "a section" if isinstance(value, dict) else "a list"
    return "an empty value" if value in (None, "") else f"`{str(value)[:60]}`"
