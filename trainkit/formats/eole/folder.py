"""Describes the model in an eole folder, and the run that trained it."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from safetensors import SafetensorError, safe_open

from trainkit.config.sections.inference import InferenceConfig
from trainkit.config.sections.optimizer import OptimizerConfig
from trainkit.data.codec.hf import HFCodec
from trainkit.errors import UserError
from trainkit.families.base import ConfigReader
from trainkit.formats.description import ModelDescription
from trainkit.formats.eole.architecture import read_architecture, skipped_positions
from trainkit.formats.eole.codec import EoleTransforms, EoleVocabulary
from trainkit.hub.weight_files import check_header
from trainkit.options import dotted
from trainkit.runs.folder import CONFIG_FILE, OPTIMIZER_FILE, VOCABULARY_FILE, WEIGHT_FILES, eole_step

# eole's keys that change an output, and that trainkit does not support, with their neutral values.
_UNSUPPORTED = {
    "ratio": 0,
    "stepwise_penalty": False,
    "ignore_when_blocking": [],
    "phrase_table": "",
    "estim_only": False,
    "report_align": False,
    "optional_eos": [],
}

_DROPOUT_DEFAULTS = {"dropout": [0.3], "attention_dropout": [0.1], "dropout_steps": [0]}


@dataclass(frozen=True)
class EoleFolder:
    """An opened eole folder.

    `recipe` has what a run may inherit, laid out as in a checkpoint's manifest. `lacking` are the decoding
    keys that trainkit does not support.
    """

    path: Path
    config: dict[str, Any]
    description: ModelDescription
    recipe: dict[str, Any]
    skipped_positions: int
    lacking: list[str]

    @property
    def has_optimizer(self) -> bool:
        return (self.path / OPTIMIZER_FILE).exists()

    @property
    def is_converted(self) -> bool:
        """Whether it is, or comes from, a Hugging Face model."""
        return bool(self.config["model"].get("huggingface_model"))

    @classmethod
    def read(cls, path: Path, config: dict[str, Any]) -> "EoleFolder":
        try:
            return cls._read(path, config)
        except ValidationError as invalid:
            error = invalid.errors()[0]
            reason = ": ".join(filter(None, (dotted(error["loc"]), error["msg"])))
            raise UserError(
                f"{path / CONFIG_FILE}: trainkit cannot run this eole model: {reason}"
            ) from invalid

    @classmethod
    def _read(cls, path: Path, config: dict[str, Any]) -> "EoleFolder":
        reader = ConfigReader(config, {})
        training, inference = _read_training(reader), dict(reader.section("inference", {}).given)
        transforms = EoleTransforms.read(reader, path)
        shape = read_architecture(reader, _tensor_names(path))
        if shape is None or reader.problems:
            listed = "".join(f"\n  {key}: {problem}" for key, problem in reader.problems.items())
            raise UserError(f"{path / CONFIG_FILE}: trainkit cannot run this eole model:{listed}")
        architecture, context_length = shape
        vocabulary = EoleVocabulary.read(path / VOCABULARY_FILE, translates=architecture.encoder is not None)
        codec = transforms.codec(vocabulary, inference, config["model"].get("huggingface_model"))
        decoding, lacking = _read_decoding(inference)
        if isinstance(codec, HFCodec):
            # eole's `predict` gives a model its lines as they are, even if it has a template.
            decoding |= {"chat": False} if codec.chat else {}
            lacking = [key for key in lacking if key != "optional_eos"]
        description = ModelDescription(
            architecture,
            codec,
            context_length,
            InferenceConfig.model_validate(decoding),
            eole_step(path),
            dropout={key: training[key][-1] for key in ("dropout", "attention_dropout")},
        )
        recipe = {
            "seed": reader.integer("seed", -1, minimum=-(2**63)),
            "training": training,
            **transforms.recipe,
        }
        return cls(path, config, description, recipe, skipped_positions(reader), lacking)


def _read_decoding(given: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """The `InferenceConfig` keys that decode as eole would, and eole's keys that trainkit does not support.

    Its other keys affect only how an output is computed.
    """
    values = {key: given[key] for key in InferenceConfig.model_fields if given.get(key) is not None}
    if not (values.get("top_k") or values.get("top_p")):
        values.pop("temperature", None)  # In eole, only those two make it sample.
    else:
        values.pop("beam_size", None)
    if values.get("top_k") == -1:
        values |= {"top_k": 0, "top_p": values.get("top_p") or 1.0}
    if "batch_size" not in values:
        values.pop("batch_type", None)
    searches = not (values.get("top_k") or values.get("top_p") or values.get("beam_size") == 1)
    if not (searches and values.get("beta") and values.get("coverage_penalty", "none") != "none"):
        values = {key: each for key, each in values.items() if key not in ("coverage_penalty", "beta")}
    return values, [key for key, off in _UNSUPPORTED.items() if given.get(key) not in (off, None)]


def _tensor_names(folder: Path) -> set[str]:
    """The stored tensors' names, read without torch. A damaged file is reported when its weights are read."""
    names: set[str] = set()
    for path in folder.glob(WEIGHT_FILES):
        with suppress(OSError, SafetensorError):
            check_header(path)
            with safe_open(path, framework="numpy") as file:
                names.update(file.keys())
    return names


def _read_training(config: ConfigReader) -> dict[str, Any]:
    """The keys of the optimizer and of dropout."""
    training = config.section("training", _DROPOUT_DEFAULTS)
    # With bitsandbytes, eole stores plain weights and quantizes them as it loads them.
    if not str(training.get("quant_type") or "bnb_").startswith("bnb_"):
        training.check_equal("quant_type", "", "weights that eole has packed")
    for key in _DROPOUT_DEFAULTS:
        values = training.get(key)
        if not (isinstance(values, list) and values and all(type(each) in (int, float) for each in values)):
            training.reject(key, "must be a list of numbers")
    keys = [*_DROPOUT_DEFAULTS, *(key for key in OptimizerConfig.model_fields if key in training.given)]
    return {key: training.get(key) for key in keys}
