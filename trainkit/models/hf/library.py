"""Builds transformers' config and model from a config.json, on the meta device and with no remote code."""

import json
import os
import re
import tempfile
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers import initialization

from trainkit.errors import UserError

VERSION: str = transformers.__version__

# With the `kernels` package installed, some models would download their kernels, which is code, from the hub.
os.environ.setdefault("USE_HUB_KERNELS", "0")

# An `implementation` may name a kernel on the hub, which transformers would download and run.
_IGNORED_KEY = re.compile(r"auto_map|custom_pipelines|quantization_config|fusion_config|.*implementation.*")
_OTHER_MODALITY = re.compile(r"vision|visual|image|video|audio|speech|acoustic|semantic|codec|vq|depth")
# A recipe's key for a config's rate is the first whose pattern is found in its name.
_RATE_KEYS = {
    "activation_dropout": re.compile(r"(activation|relu)_dropout"),
    "attention_dropout": re.compile(r"att(entio)?n\w*_p?drop"),
    "embedding_dropout": re.compile(r"^emb\w*_p?drop"),
    "dropout": re.compile(r"dropout|pdrop"),
}
_IDLE_RATE = re.compile(r"classifier|summary|classif_|qa_|token_dropout")
_LAYER_DROP = re.compile(r"layer_?drop")


@contextmanager
def quietly() -> Iterator[None]:
    """Hides transformers' advice, which is about its own interface."""
    before = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        transformers.logging.set_verbosity(before)


def reason(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def read_config(config: Mapping[str, Any]) -> Any:
    name = config.get("model_type")
    if name not in transformers.CONFIG_MAPPING:
        hint = "it needs remote code, which trainkit never runs" if config.get("auto_map") else "upgrade it"
        raise UserError(f"neither trainkit nor transformers {VERSION} has the model_type `{name}`; {hint}")
    return deepcopy(_parsed(name, json.dumps(_without_ignored(config))))


@lru_cache(4)
def _parsed(name: str, text: str) -> Any:
    """Through a file, as only that way does transformers apply all its rules for older configs."""
    with tempfile.TemporaryDirectory() as folder, quietly():
        Path(folder, "config.json").write_text(text, encoding="utf-8")
        try:
            return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:
            raise UserError(f"transformers cannot read this {name} config ({reason(error)})") from error


def _without_ignored(value: Any) -> Any:
    if not isinstance(value, Mapping):
        return value
    return {key: _without_ignored(each) for key, each in value.items() if not _IGNORED_KEY.fullmatch(key)}


def text_configs(config: Any) -> list[Any]:
    """The config and those nested in it, from the outside in, but for those of a vision or audio tower."""
    parts = (each for key, each in vars(config).items() if not _OTHER_MODALITY.search(key))
    nested = (each for each in parts if isinstance(each, transformers.PreTrainedConfig))
    return [config, *(part for each in nested for part in text_configs(each))]


def settings(config: Any, pattern: str | re.Pattern[str]) -> dict[str, Any]:
    """The text model's settings that are on, and in whose name the pattern is found."""
    found = (each for part in text_configs(config) for each in vars(part).items())
    return {key: value for key, value in found if re.search(pattern, key) and value}


def layer_drop(config: Any) -> dict[str, Any]:
    return settings(config, _LAYER_DROP)


def _rate_sites(config: Any) -> Iterator[tuple[str, Any, str]]:
    for part in text_configs(config):
        for name, value in list(vars(part).items()):
            key = next((key for key, pattern in _RATE_KEYS.items() if pattern.search(name)), None)
            if key and type(value) in (int, float) and not _IDLE_RATE.search(name):
                yield key, part, name


def dropout_rates(config: Any) -> dict[str, dict[str, float]]:
    """The config's rates, by the recipe's key that sets them."""
    rates: dict[str, dict[str, float]] = {}
    for key, part, name in _rate_sites(config):
        rates.setdefault(key, {})[name] = float(getattr(part, name))
    return rates


def set_dropout_rates(config: Any, rates: Mapping[str, float]) -> None:
    for key, part, name in _rate_sites(config):
        if key in rates:
            setattr(part, name, rates[key])
    # Ranks that skip different blocks would wait for each other's weights for ever.
    for part in text_configs(config):
        for name in layer_drop(part).keys() & vars(part).keys():
            setattr(part, name, 0.0)


def build(config: Any) -> Any:
    """The model with its parameters on the meta device. The buffers that no file holds are on the CPU."""
    # Only the plain implementation caps attention's scores.
    keys = {"attn_implementation": "eager"} if settings(config, r"att(entio)?n\w*softcap") else {}
    auto_class = _auto_class(config)
    try:
        with quietly(), torch.random.fork_rng([]):
            # Drawing weights is slow even on the meta device.
            with (
                torch.device("meta"),
                initialization.meta_device_safe_creation_ops(),
                initialization.no_init_weights(),
            ):
                model = auto_class.from_config(config, dtype=torch.float32, trust_remote_code=False, **keys)
                model.tie_weights(recompute_mapping=False)
            initialize(
                model, [name for name, _ in model.named_non_persistent_buffers(remove_duplicate=False)]
            )
    except Exception as error:
        raise UserError(
            f"transformers cannot build this {config.model_type} model ({reason(error)})"
        ) from error
    return model.eval()


def _auto_class(config: Any) -> Any:
    """The one that gives the class which the config names, and else the first that has the type."""
    autos = [transformers.AutoModelForSeq2SeqLM]
    if not config.is_encoder_decoder:
        autos = [transformers.AutoModelForCausalLM, *autos, transformers.AutoModelForImageTextToText]
    if not (autos := [each for each in autos if type(config) in each._model_mapping]):
        fault = f"transformers has no class that generates text from text for {config.model_type}"
        raise UserError(f"{fault}; trainkit runs no encoder-only, vision or speech model")
    named = config.architectures or ()
    return next((each for each in autos if each._model_mapping[type(config)].__name__ in named), autos[0])


def last_token_classifier(config: Mapping[str, Any]) -> str | None:
    """The name of the family's sequence classifier, if that has a `score` layer."""
    parsed, auto_class = read_config(config), transformers.AutoModelForSequenceClassification
    if type(parsed) not in auto_class._model_mapping:
        return None
    with quietly(), torch.device("meta"), initialization.no_init_weights():
        model = auto_class.from_config(parsed, trust_remote_code=False)
    return type(model).__name__ if isinstance(getattr(model, "score", None), nn.Linear) else None


def initialize(model: Any, names: list[str]) -> None:
    """Puts those tensors on the CPU, with the values that transformers derives from the config."""
    for each in (*model.parameters(), *model.buffers()):
        each._is_hf_initialized = True
    for name in names:
        path, _, attribute = name.rpartition(".")
        old = getattr(owner := model.get_submodule(path), attribute)
        new = torch.zeros_like(old, device="cpu") if old.is_meta else old
        setattr(owner, attribute, nn.Parameter(new, False) if isinstance(old, nn.Parameter) else new)
    # One module may fill those within it.
    holders = {name.rsplit(".", depth)[0] for name in names for depth in range(1, name.count(".") + 1)}
    for path, module in model.named_modules():
        module._is_hf_initialized = bool(path) and path not in holders
    model.initialize_weights()


def loads_without_weights(model: Any, layers: Iterable[str]) -> bool:
    """Takes those layers' weights out. `from_pretrained` fails if the model's initialization uses them."""
    for path in layers:
        del model.get_submodule(path).weight
    for module in model.modules():
        module._is_hf_initialized = False
    try:
        with torch.random.fork_rng([]):
            model.initialize_weights()
    except AttributeError:
        return False
    return True


def is_submodel(module: nn.Module) -> bool:
    return isinstance(module, transformers.PreTrainedModel)


def is_conv1d(module: nn.Module) -> bool:
    """Whether it is GPT-2's linear layer, whose matrix is [inputs, outputs]."""
    return type(module) is transformers.pytorch_utils.Conv1D


def is_block(module: nn.Module, model: Any) -> bool:
    is_named = type(module).__name__ in (model._no_split_modules or ())
    return is_named or isinstance(module, transformers.modeling_layers.GradientCheckpointingLayer)
