"""The settings of a run that a Hugging Face folder has no place for, under one key of its config.json.

Other tools pass over that key. It stays out of a model's `lineage`, so that no later export has a stale copy.
"""

import json
from collections.abc import Mapping
from dataclasses import asdict, replace
from datetime import date
from pathlib import Path
from typing import Any, TypeVar, cast

from pydantic import TypeAdapter

from trainkit.config.sections.inference import InferenceConfig
from trainkit.data.codec.hf import HFCodec
from trainkit.errors import UserError
from trainkit.formats.description import (
    CONFIG_FILE,
    FORMAT_VERSION,
    DataSettings,
    ModelDescription,
    codec_settings,
    with_codec_settings,
)
from trainkit.formats.hf.generation import read_generation
from trainkit.options import Positive
from trainkit.runs.manifest import check_format_version
from trainkit.storage import read_json, write_json

_KEY = "trainkit"

Config = TypeVar("Config")


def has_own_settings(config: Any) -> bool:
    return isinstance(config, Mapping) and _KEY in config


def without_own_settings(config: Config) -> Config:
    if not isinstance(config, Mapping) or _KEY not in config:
        return config
    return cast(Config, {key: value for key, value in config.items() if key != _KEY})


def system_preamble(prompt: str) -> str:
    """What makes a chat template add that system turn to a conversation with none."""
    turn = json.dumps({"role": "system", "content": prompt}, ensure_ascii=False)
    # trim_blocks removes the last line break, and so spares one that starts the template.
    return (
        "{% if messages and messages[0]['role'] != 'system' %}"
        f"{{% set messages = [{turn}] + messages %}}{{% endif %}}\n"
    )


def add_own_settings(folder: Path, description: ModelDescription) -> None:
    """Adds them to a finished folder. What generation_config.json says rightly is left to that file."""
    config, codec = read_json(folder / CONFIG_FILE), description.codec
    assert isinstance(codec, HFCodec)
    theirs = read_generation(folder, config).inference
    ours = description.inference.model_dump(exclude_unset=True)
    settings = {
        "format_version": FORMAT_VERSION,
        "context_length": description.context_length,
        "running_text": description.knows_running_text,
        **codec_settings(codec, folder),
        "today": codec.framing.today and codec.framing.today.isoformat(),
        "inference": {key: ours.get(key) for key in ours | theirs if ours.get(key) != theirs.get(key)},
        "dropout": description.dropout,
        "reading": asdict(description.reading),
    }
    write_json(folder / CONFIG_FILE, config | {_KEY: settings})


def with_own_settings(
    published: ModelDescription, config: Mapping[str, Any], folder: Path
) -> ModelDescription:
    """`published` describes the folder as other tools read it, and `config` is its whole config.json."""
    if not has_own_settings(config):
        return published
    own, codec = config[_KEY], published.codec
    assert isinstance(codec, HFCodec)
    try:
        check_format_version(own["format_version"], FORMAT_VERSION, folder)
        keys = published.inference.model_dump(exclude_unset=True) | own["inference"]
        inference = InferenceConfig.model_validate(
            {key: each for key, each in keys.items() if each is not None}
        )
        if prompt := inference.system_prompt:  # The template has it only for other tools.
            codec = replace(codec, tokenizer=codec.tokenizer.without_preamble(system_preamble(prompt)))
        framing = replace(codec.framing, today=own["today"] and date.fromisoformat(own["today"]))
        return replace(
            published,
            codec=with_codec_settings(replace(codec, framing=framing), own, folder),
            context_length=TypeAdapter(Positive).validate_python(own["context_length"]),
            inference=inference,
            knows_running_text=own["running_text"],
            dropout=own["dropout"],
            reading=DataSettings(**own["reading"]),
        )
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        reason = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        hint = "copy the file again, or remove that key to do without the run's settings"
        raise UserError(f"{folder / CONFIG_FILE}: `{_KEY}` is damaged: {reason}; {hint}") from error
