"""Fills a recipe's unset keys from its `train_from` model, before the recipe is validated."""

import logging
from pathlib import Path
from typing import Any

from trainkit.config.loading.compose import is_fragment
from trainkit.config.loading.document import Document
from trainkit.config.loading.loader import TRAIN_FROM
from trainkit.config.sections.data import is_validation
from trainkit.config.sections.optimizer import OptimizerConfig
from trainkit.config.sections.tokenizers import SAMPLING_KEYS
from trainkit.config.sections.transform_options import AFFIX_KEYS
from trainkit.config.sections.transforms import (
    FILE_KEYS_BY_NAME,
    SUBWORD_TOKENIZERS,
    TOKENIZERS,
    with_tokenizer,
)
from trainkit.data.codec.base import TextCodec
from trainkit.errors import UserError
from trainkit.families.registry import read_config, with_fused_parts
from trainkit.formats.description import CONFIG_FILE, HFOrigin, ModelDescription
from trainkit.formats.opening import StoredModel, check_backend, open_model
from trainkit.options import KeyPath
from trainkit.runs.folder import SavedStep
from trainkit.specs.backend import TransformersSpec
from trainkit.specs.experts import expert_layers
from trainkit.specs.model import ModelSpec

logger = logging.getLogger(__name__)

InheritedSettings = dict[str, Any]
"""What a run takes over from `train_from`. Each manifest keeps it, so resuming does without that model."""

KEEPS_STEP = ("none", "states")
_DROPOUT_KEYS = ("dropout", "attention_dropout")
_FRAGMENTS_HINT = "extend `lora`, `qlora` or `full-finetune`, or set them"


def inherit(document: Document, saved: SavedStep | None) -> None:
    """Adds the inherited keys, and pins `train_from` to one commit or step. Errors join `document.problems`.

    `saved` is the run's newest checkpoint.
    """
    written, training = document.get(TRAIN_FROM), document.get(("training",))
    recorded = saved and saved.manifest.inherited
    if not isinstance(training, dict | None) or not isinstance(written, str | None):
        return
    training = document.values.setdefault("training", {})
    adapts = any(_is_on(training.get(key)) for key in ("lora_layers", "lora_embedding", "quant_layers"))
    # A wrong name is reported with the recipe's other problems.
    backend = str(training["backend"]) if training.get("backend") in ("native", "transformers") else "auto"
    try:
        if saved:
            inherited = recorded or inherited_settings(open_model(saved.path), adapts=adapts) | {
                "optimizer": None,
                "adapter": None,
            }
            check_backend(kept := inherited.get("backend", "native"), backend, str(saved.path))
            training["train_from"] = _resumed_train_from(written, saved, kept, adapts=adapts)
            _keep_recorded(document, saved)
        else:
            parent = open_model(str(written), backend=backend)
            inherited, training["train_from"] = inherited_settings(parent, adapts=adapts), parent.name
    except UserError as error:
        document.problems.append(document.problem(TRAIN_FROM, str(error)))
        return
    if inherited.get("backend") == "transformers":
        _take_backend(document, inherited["model"])
    _inherit_model(document, inherited["model"])
    _check_task_tags(document, [] if saved else inherited["tags"])
    _inherit_transforms(document, inherited)
    if _is_on(training.get("update_vocab")) and not saved:
        _check_subword_model(document, inherited["tokenizer"], parent.folder)
    _inherit_dropout(training, inherited["dropout"])
    for key in ("activation_dropout", "embedding_dropout", "router_aux_loss_coef"):
        if (value := inherited.get(key)) is not None:
            training.setdefault(key, value)
    if adapter := inherited.get("adapter"):
        _inherit_adapter(document, **adapter)
    for key in ("lora_layers", "quant_layers", "modules_to_save"):
        names = training.get(key) if isinstance(training.get(key), list) else [training.get(key)]
        if all(isinstance(each, str) for each in names):
            completed = with_fused_parts(names, inherited.get("model_type"))
            training |= {key: completed} if completed != names else {}
    _inherit_optimizer(document, inherited, resumes=saved is not None)


def inherited_settings(parent: StoredModel, *, adapts: bool) -> InheritedSettings:
    description = parent.description if adapts else parent.description.folded
    codec, recipe = description.codec, parent.recipe
    training = recipe["training"] if recipe else {key: [rate] for key, rate in description.dropout.items()}
    # The recipe's list has the filters and the noise too, but its corpora may have replaced it.
    is_complete = recipe and set(codec.transforms) - set(TOKENIZERS) <= set(recipe["transforms"])
    transforms = recipe["transforms"] if recipe and is_complete else list(codec.transforms)
    return {
        "backend": parent.backend,
        "model": _model_keys(description.architecture),
        "share_vocab": codec.translates
        and codec.vocabularies["src"].tokens == codec.output_vocabulary.tokens,
        "tokenizer": codec.tokenizer_name,
        "transforms": transforms,
        "transforms_configs": _transform_options(codec, recipe["transforms_configs"] if recipe else {}),
        "dropout": {key: training[key] for key in (*_DROPOUT_KEYS, "dropout_steps") if key in training},
        "tags": _tags(recipe) if recipe else [],
        "activation_dropout": _activation_dropout(description, recipe),
        "router_aux_loss_coef": _balancing_weight(description, recipe),
        "embedding_dropout": _embedding_dropout(description, recipe),
        "model_type": (lineage := _native_lineage(description)) and lineage.config.get("model_type"),
        "inference": description.inference.model_dump(exclude_unset=True),
        "is_published": description.lineage is not None or bool(parent.eole and parent.eole.is_converted),
        "adapter": description.adapter
        and {
            "lora": description.adapter.adaptation.lora_keys(description.architecture),
            "quantizing": description.adapter.adaptation.quantizing_keys(description.architecture),
        },
        "seed": recipe and recipe["seed"],
        "optimizer": {key: training.get(key) for key in OptimizerConfig.model_fields if key != "reset_optim"}
        if parent.has_training_state
        else None,
    }


def _tags(recipe: dict[str, Any]) -> list[str]:
    """The prefixes that distinguished the parent's tasks."""
    corpora = (each for name, each in recipe.get("data", {}).items() if not is_validation(name))
    return sorted({" ".join(filter(None, map(each.get, ("src_prefix", "tgt_prefix")))) for each in corpora})


def _check_task_tags(document: Document, tags: list[str]) -> None:
    corpora = document.get(("data",))
    if (
        len(tags) < 2
        or document.get(("transforms",)) is not None
        or document.get(("transforms_configs", "prefix"))
    ):
        return
    for name, corpus in corpora.items() if isinstance(corpora, dict) else ():
        if isinstance(corpus, dict) and not {"src_prefix", "tgt_prefix", "transforms"} & corpus.keys():
            fault = f"train_from's model tells its tasks apart by a tag: {', '.join(map(repr, tags))}"
            hint = "give this corpus its src_prefix or tgt_prefix, or `transforms` without `prefix`"
            document.problems.append(document.problem(("data", name), f"{fault}; {hint}"))


def _activation_dropout(description: ModelDescription, recipe: dict[str, Any] | None) -> float | None:
    if recipe and "activation_dropout" in recipe["training"]:
        return float(recipe["training"]["activation_dropout"])
    lineage = _native_lineage(description)
    return read_config(lineage.config, CONFIG_FILE).activation_dropout if lineage else None


def _balancing_weight(description: ModelDescription, recipe: dict[str, Any] | None) -> float | None:
    key = "router_aux_loss_coef"
    if not expert_layers(description.architecture):
        return None
    if recipe and key in recipe["training"]:
        return float(recipe["training"][key])
    lineage = description.lineage
    return read_config(lineage.config, CONFIG_FILE).router_aux_loss_coef if lineage else None


def _embedding_dropout(description: ModelDescription, recipe: dict[str, Any] | None) -> float | None:
    if recipe:
        rate = recipe["training"].get("embedding_dropout")
        return None if rate is None else float(rate)
    lineage = _native_lineage(description)
    return read_config(lineage.config, CONFIG_FILE).embedding_dropout if lineage else None


def _native_lineage(description: ModelDescription) -> HFOrigin | None:
    """On the back end, a rate that the recipe leaves unset is the config's own anyway."""
    return None if isinstance(description.architecture, TransformersSpec) else description.lineage


def _take_backend(document: Document, keys: dict[str, Any]) -> None:
    """Records the choice, and refuses the keys of `model:`, which transformers would never see."""
    if document.get(("training", "backend")) in (None, "auto"):
        document.values["training"]["backend"] = "transformers"
    given = document.get(("model",))
    for key, value in list(given.items()) if isinstance(given, dict) else ():
        if value is not None and not (key in keys and _equal(value, keys[key])):
            message = "train_from's model runs on transformers, where its config.json alone gives its shape"
            document.problems.append(document.problem(("model", key), f"{message}; leave it out"))


def _model_keys(architecture: ModelSpec) -> dict[str, Any]:
    if isinstance(architecture, TransformersSpec):
        kind = {"architecture": "transformer" if architecture.encoder else "transformer_lm"}
        return kind | architecture.model_dump(include={"n_positions"}, exclude_none=True)
    keys = architecture.model_dump(exclude={"encoder", "decoder", "add_score"}, exclude_defaults=True)
    stacks = {name: stack.model_dump(exclude_defaults=True) for name, stack in architecture.stacks.items()}
    if architecture.encoder is None:
        return {"architecture": "transformer_lm", **keys, **stacks["decoder"]}
    return {"architecture": "transformer", **keys, **stacks}


def _transform_options(codec: TextCodec, recorded: dict[str, Any]) -> dict[str, Any]:
    """The codec's transform options over the recorded ones, less those for building a tokenizer."""
    options = {name: given for name, given in recorded.items() if name not in TOKENIZERS}
    for name in (each for each in codec.transforms if each not in TOKENIZERS):
        options[name] = codec.options.of(name, codec.keys).model_dump(
            mode="json", exclude=FILE_KEYS_BY_NAME.get(name)
        )
    for name in SUBWORD_TOKENIZERS:
        if sampling := {
            key: value for key, value in (recorded.get(name) or {}).items() if key in SAMPLING_KEYS
        }:
            options[name] = sampling
    if codec.tokenizer_name == "onmt_tokenize":
        options["onmt_tokenize"] = (
            options.get("onmt_tokenize", {}) | codec.options.of("onmt_tokenize").splitting
        )
    return options


def _is_on(value: Any) -> bool:
    return bool(value) and str(value).lower() not in ("false", "no", "off", "0")


def _resumed_train_from(written: str | None, saved: SavedStep, backend: str, *, adapts: bool) -> str:
    """The `train_from` of a resumed run: the one recorded, unless an adapter's base has moved."""
    recorded = saved.manifest.recipe["training"].get("train_from")
    is_same = recorded and (
        written is None
        or written.partition("@")[0] == recorded.partition("@")[0]
        or Path(recorded).is_relative_to(Path(written).resolve())
    )
    if is_same:
        return str(recorded)
    if adapts:
        logger.warning(
            "The run resumes from %s, so training.train_from only says where its base is", saved.path
        )
        return open_model(str(written), backend=backend).name
    logger.warning("training.train_from has no effect: the run resumes from %s", saved.path)
    return str(recorded or written)


def _keep_recorded(document: Document, saved: SavedStep) -> None:
    """These are part of the checkpoint's tokenizer, so leaving them out does not undo them."""
    for key in ("added_tokens", "chat_template", "chat_template_kwargs", "chat_date"):
        if saved.manifest.recipe.get(key):
            document.values.setdefault(key, saved.manifest.recipe[key])


def _inherit_adapter(document: Document, lora: dict[str, Any], quantizing: dict[str, Any]) -> None:
    """A continued adapter keeps its shape, which a fragment only guesses, and its base's quantization."""
    training = document.values["training"]
    if any(_is_on(training.get(key)) for key in ("lora_layers", "lora_embedding")):
        for key, value in lora.items():
            if is_fragment(document.origin_of(("training", key)).file) if key in training else value:
                training[key] = value
    if "quant_layers" not in training:
        document.underlay({"training": quantizing})


def _inherit_model(document: Document, keys: dict[str, Any]) -> None:
    given = document.get(("model",))
    if isinstance(given, dict):
        # A key that the recipe sets for the whole model must not be hidden by an inherited one for a stack.
        for part in {"encoder", "decoder"} & keys.keys():
            keys = keys | {part: {key: value for key, value in keys[part].items() if key not in given}}
    document.underlay({"model": keys})


def _inherit_transforms(document: Document, inherited: InheritedSettings) -> None:
    tokenizer = inherited["tokenizer"]
    takes_list = document.get(("transforms",)) is None
    document.underlay({key: inherited[key] for key in ("share_vocab", "transforms")})
    if takes_list:
        # An inherited affix would pass for the one that this recipe means for prediction.
        replaced = _corpus_affixes(document)
        options = {
            name: given for name, given in inherited["transforms_configs"].items() if name not in replaced
        }
        document.underlay({"transforms_configs": options})
    elif splitting := inherited["transforms_configs"].get("onmt_tokenize"):
        given = {key: value for key, value in splitting.items() if key not in SAMPLING_KEYS}
        document.underlay({"transforms_configs": {"onmt_tokenize": given}})
    corpora = document.get(("data",))
    lists: list[KeyPath] = (
        [("data", name, "transforms") for name in corpora] if isinstance(corpora, dict) else []
    )
    for path in [("transforms",), *lists]:
        if not isinstance(names := document.get(path), list | str):
            continue
        names = names if isinstance(names, list) else [names]
        if other := next((name for name in names if name in TOKENIZERS and name != tokenizer), None):
            message = (
                f"lists {other}, but train_from's model splits text by {tokenizer or 'words'}; leave it out"
            )
            document.problems.append(document.problem(path, message))
        # A corpus of SentencePiece's pieces may come already split, and then lists no tokenizer.
        elif tokenizer and tokenizer not in names and (len(path) == 1 or tokenizer == "huggingface_tokenize"):
            document.get(path[:-1])[path[-1]] = with_tokenizer(names, tokenizer)


def _corpus_affixes(document: Document) -> set[str]:
    corpora = document.get(("data",))
    names = corpora if isinstance(corpora, dict) else ()
    return {
        key.partition("_")[2] for key in AFFIX_KEYS for name in names if document.get(("data", name, key))
    }


def _check_subword_model(document: Document, tokenizer: str | None, folder: Path) -> None:
    """`update_vocab` must name its subword model, or a new one would be trained where the old is expected."""
    key = ("transforms_configs", str(tokenizer), "src_subword_model")
    if tokenizer in ("sentencepiece", "bpe") and not document.get(key):
        other = "a new file to have it trained" if tokenizer == "sentencepiece" else "other codes"
        hint = f"name the one in {folder} to keep it, or {other}"
        message = f"takes the recipe's tokenizer too, so it needs {'.'.join(key)}; {hint}"
        document.problems.append(document.problem(("training", "update_vocab"), message))


def _inherit_dropout(training: dict[str, Any], rates: dict[str, list[float]]) -> None:
    if not any(key in training for key in (*_DROPOUT_KEYS, "dropout_steps")):
        training |= rates
        return
    steps = training.get("dropout_steps")
    for key in set(_DROPOUT_KEYS) & rates.keys():
        training.setdefault(key, rates[key][-1:] * (len(steps) if isinstance(steps, list) else 1))


def _inherit_optimizer(document: Document, inherited: InheritedSettings, *, resumes: bool) -> None:
    training, settings = document.values["training"], inherited["optimizer"]
    if settings and training.get("reset_optim", "none") in KEEPS_STEP:
        document.values.setdefault("seed", inherited["seed"])
        if differing := [
            key for key, value in settings.items() if key in training and not _equal(training[key], value)
        ]:
            hint = "reset_optim: keep_states or all takes the recipe's"
            logger.warning("The checkpoint of train_from decides %s; %s", ", ".join(differing), hint)
        for key, value in settings.items():
            training.pop(key, None)
            training |= {} if value is None else {key: value}
    elif inherited["is_published"] or not resumes:
        # These schedules scale a rate of 1 down by themselves.
        needs_rate = inherited["is_published"] or training.get("decay_method") not in ("noam", "noamwd")
        if missing := [key for key in ("optim", *["learning_rate"] * needs_rate) if key not in training]:
            message = (
                f"needs {' and '.join(missing)}, as the default (SGD at 1.0) would wreck a trained model"
            )
            document.problems.append(document.problem(TRAIN_FROM, f"{message}; {_FRAGMENTS_HINT}"))


def _equal(written: Any, value: Any) -> bool:
    try:
        return float(written) == float(value)
    except (TypeError, ValueError):
        return str(written) == str(value)
