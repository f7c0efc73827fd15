"""All of a model folder but its weights: `config.json`, the vocabularies and the subword models."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainkit.config.data import Side, TransformsConfig
from trainkit.config.inference import InferenceConfig
from trainkit.config.model import Architecture
from trainkit.config.recipe import Recipe, SpecialTokens
from trainkit.data.codec import TextCodec
from trainkit.errors import UserError
from trainkit.runs.manifest import refuse_newer
from trainkit.text.subwords import SubwordModel
from trainkit.text.vocabulary import Vocabulary

FORMAT_VERSION = 1

_CONFIG_FILE, _VOCABULARY_FILE = "config.json", "vocab.json"
# The folder has its own copies, and must not point at the machine that it was trained on.
_PATHS = {"sentencepiece": {"src_subword_model", "tgt_subword_model"}}


@dataclass(frozen=True)
class ModelDescription:
    architecture: Architecture
    codec: TextCodec
    context_length: int
    inference: InferenceConfig
    step: int = 0
    knows_running_text: bool = False

    @classmethod
    def of(cls, recipe: Recipe, codec: TextCodec) -> "ModelDescription":
        packs = any(corpus.path_txt for corpus in recipe.training_corpora.values())
        return cls(recipe.model.resolved(), codec, recipe.context_length, recipe.inference, 0, packs)

    def write(self, folder: Path) -> None:
        codec = self.codec
        subword_files: dict[bytes, str] = {}
        for side, model in codec.subwords.items():
            name = subword_files.setdefault(model.serialized, f"sentencepiece.{side}.model")
            (folder / name).write_bytes(model.serialized)
        config = {
            "format": "trainkit",
            "format_version": FORMAT_VERSION,
            "step": self.step,
            "architecture": self.architecture.model_dump(),
            "context_length": self.context_length,
            "running_text": self.knows_running_text,
            "special_tokens": codec.specials.model_dump(),
            "subword_models": {
                side: subword_files[model.serialized] for side, model in codec.subwords.items()
            },
            "transforms": list(codec.transforms),
            "transforms_configs": codec.options.model_dump(exclude=_PATHS, exclude_defaults=True),
            "inference": self.inference.model_dump(exclude_unset=True),
        }
        _write_json(folder / _CONFIG_FILE, config)
        _write_json(
            folder / _VOCABULARY_FILE, {side: each.tokens for side, each in codec.vocabularies.items()}
        )

    @classmethod
    def read(cls, folder: Path) -> "ModelDescription":
        config = _read_json(folder / _CONFIG_FILE)
        if not isinstance(config, dict) or config.get("format") != "trainkit":
            raise UserError(f"{folder} was not written by trainkit; reading other formats is not built yet")
        try:
            refuse_newer(config["format_version"], FORMAT_VERSION, folder)
            architecture = Architecture.model_validate(config["architecture"])
            inference = InferenceConfig.model_validate(config["inference"])
            return cls(
                architecture,
                _read_codec(folder, config),
                config["context_length"],
                inference,
                config["step"],
                config.get("running_text", False),
            )
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            reason = f"{error} is missing" if isinstance(error, KeyError) else str(error)
            raise UserError(f"{folder}: {_CONFIG_FILE} or {_VOCABULARY_FILE} is damaged: {reason}") from error


def _read_codec(folder: Path, config: dict[str, Any]) -> TextCodec:
    specials = SpecialTokens.model_validate(config["special_tokens"])
    tokens: dict[Side, list[str]] = _read_json(folder / _VOCABULARY_FILE)
    return TextCodec(
        vocabularies={side: Vocabulary(own, specials.unk_token) for side, own in tokens.items()},
        subwords={
            side: SubwordModel.load(folder / Path(name).name)
            for side, name in config["subword_models"].items()
        },
        specials=specials,
        transforms=config["transforms"],
        options=TransformsConfig.model_validate(config["transforms_configs"]),
    )


def _write_json(path: Path, content: Any) -> None:
    path.write_text(json.dumps(content, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")


def _read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        raise UserError(f"{path}: cannot read this file: {error.strerror}") from error
    except ValueError as error:
        raise UserError(f"{path}: is not valid JSON: {error}") from error
