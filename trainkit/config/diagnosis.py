"""Words a validation error as what is wrong and how to mend it."""

import re
from collections.abc import Iterator
from typing import Any, get_args, get_origin

from pydantic_core import ErrorDetails

from trainkit.config import absent
from trainkit.config.section import KeyPath, Section, dotted
from trainkit.config.spelling import closest, did_you_mean

# What other toolkits call the same thing. No distance between spellings would find these.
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


def diagnose(root: type[Section], error: ErrorDetails) -> str:
    path, value = error["loc"], error["input"]
    if error["type"] == "extra_forbidden":
        return _unknown_key(root, path)
    if error["type"] == "literal_error":
        return _unknown_choice(path, value, re.findall(r"'([^']*)'", error["ctx"]["expected"]))
    if error["type"] in ("string_too_short", "too_short"):
        return "must not be empty"
    expected = _EXPECTED.get(error["type"].split("_")[0])
    wanted = f"must be {expected}" if expected else error["msg"].replace("Input should", "must")
    return f"{wanted}, not {_shown(value)}"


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
    if reason := absent.unsupported_key_reason(section.__name__, key):
        return f"{reason}; remove it"
    if "." in key:
        return "unknown key; dotted keys work on the command line, but in a file each part is indented"
    homes: dict[str, KeyPath] = {}
    for home in _all_keys(root):
        homes.setdefault(str(home[-1]), home)
    if key in homes:
        return f"is in the wrong section; did you mean `{dotted(homes[key])}`?"
    guess = _OTHER_NAMES.get(key) or closest(key, [*section.model_fields, *(() if path[1:] else ["extends"])])
    if guess in section.model_fields or guess == "extends":
        return f"unknown key; did you mean `{guess}`?"
    if (guess := guess or closest(key, homes, cutoff=0.75)) in homes:
        return f"unknown key; did you mean `{dotted(homes[guess])}`?"
    return "unknown key; `trainkit schema` lists the known ones"


def _unknown_choice(path: KeyPath, value: Any, choices: list[str]) -> str:
    key = next(key for key in reversed(path) if isinstance(key, str))
    listed = f"choose from {', '.join(choice for choice in choices if choice)}"
    if reason := absent.unsupported_value_reason(key, value):
        return f"{_shown(value)} {reason}; {listed}"
    return f"{_shown(value)} is not a choice; {did_you_mean(str(value), choices) or listed}"


def _shown(value: Any) -> str:
    if isinstance(value, dict | list):
        return "a section" if isinstance(value, dict) else "a list"
    return "an empty value" if value in (None, "") else f"`{str(value)[:60]}`"
