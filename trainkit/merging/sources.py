"""`Source`, a model as a merge sees it: tensors by name, its tokens, and the settings that must agree.

The names are the native ones or Hugging Face's. Under the latter, a model may be of any family.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trainkit.config.sections.adapters import QUANTIZING_KEYS, AdapterSpec
from trainkit.data.codec.base import TextCodec
from trainkit.data.codec.hf import HFCodec
from trainkit.errors import UserError
from trainkit.families.registry import FAMILIES, effective_settings, read_config
from trainkit.formats.description import CONFIG_FILE, HFOrigin, ModelDescription
from trainkit.formats.hf.carried import carried_weights, copy_processor_files, with_stored_head
from trainkit.formats.hf.folder import hf_config, write_settings
from trainkit.formats.hf.weights import DERIVED_BUFFER, AsHFWeights, HFWeights, as_hf_weights
from trainkit.formats.opening import StoredModel
from trainkit.formats.tensor_files import TYPE_NAMES, TensorFiles
from trainkit.formats.weights import MergedLoraWeights, Weights, WeightsView, canonical_name, in_memory
from trainkit.merging.side_files import (
    TokenizerInfo,
    Tokens,
    copy_side_files,
    read_tokenizer_info,
    takes_pieces,
)
from trainkit.specs.model import ModelSpec
from trainkit.storage import read_json
from trainkit.tokenization.hf_settings import PIPELINE_FILE

_LAYER = re.compile(r"(?:(.*?)\.)?(\d+)\.(.+)")
_HEAD = re.compile(r"lm_head|embed_out|predictions|(^|\.)output(_layer)?\.")
_EMBEDDING = re.compile(r"embed|wte|wpe|shared")
_NOT_BY_TOKEN = re.compile(r"pos|wpe|norm|type|patch|dense|transform\.", re.IGNORECASE)

# Recipe keys that may differ between inputs, since the tensors show them.
_FREE_KEYS = ("layers", "n_positions", "share_embeddings", "share_decoder_embeddings")
# The recipe keys that list layers by number.
LAYER_LISTS = ("full_attention_layers", "nope_layers", "dense_layers")
_BODY = re.compile(r"^(model|transformer|gpt_neox)\.")

TIE_KEY = "tie_word_embeddings"
UNQUANTIZED_HINT = "merge the unquantized models, and quantize the result"
# Keys of a config that do not change what the tensors compute, or that the tensors show.
_FREE_KEY = re.compile(
    r"^_|version|dtype|token_id|drop|init|cache|layers?$|layer_types|vocab_size|max_position|n_positions"
    r"|^architectures|label|auto_map|^output_|^return_|pretraining_tp|checkpointing|task_specific|unsloth"
    r"|\.js_config|length|do_sample|temperature|top_[kp]$|penalty|beam|coef$|" + TIE_KEY
)


@dataclass(frozen=True)
class HFFiles:
    """What a Hugging Face output inherits. `write_side_files` writes tokenizer and generation settings.

    A model that trainkit runs has its `description` too.
    """

    config: dict[str, Any]
    write_side_files: Callable[[Path], None]
    description: ModelDescription | None = None


@dataclass(frozen=True, eq=False)
class Source:
    """An input model.

    `label` is for messages, and `name` is its permanent identifier. `folders` hold all that it reads.
    `vocab_tensors` gives the side of each tensor whose rows are tokens. `stored_name` maps a tied tensor to
    the one that is stored. `settings` are what affects its outputs, besides the tensors. `carried` are the
    modules beside a wrapper's text model.
    """

    label: str
    name: str
    folders: list[Path]
    meta_tensors: Mapping[str, Tensor] = field(repr=False)
    read: Callable[[str], Tensor]
    stored_name: Callable[[str], str]
    vocab_tensors: Mapping[str, str]
    settings: Mapping[str, Any]
    tokenizer: TokenizerInfo = field(repr=False)
    metadata: HFFiles | ModelDescription = field(repr=False)
    system_prompt: str | None = None
    carried: tuple[str, ...] = ()

    @property
    def is_native(self) -> bool:
        """Whether its `settings` are a recipe's keys, and not those of its config.json."""
        return "architecture" in self.settings

    def is_carried(self, name: str) -> bool:
        return name.partition(".")[0] in self.carried

    def layer_lists(self, name: str) -> set[str]:
        """Those of `LAYER_LISTS` that hold this tensor's layer."""
        if not self.is_native or self.is_carried(name) or not (layer := layer_of(name)):
            return set()
        lists = {key for key in LAYER_LISTS if layer.number in (self._setting(name, key) or ())}
        return lists if self._setting(name, "sliding_window") else lists | {"full_attention_layers"}

    def is_offset_gain(self, name: str) -> bool:
        """Whether the tensor is the w of a norm whose gain is 1 + w."""
        is_norm = name.endswith("norm.weight") and not name.startswith("vision_tower.")
        return is_norm and self._setting(name, "layer_norm") == "gemma-rms"

    def _setting(self, name: str, key: str) -> Any:
        """A setting of the stack that this tensor is in."""
        return self.settings.get(f"{name.partition('.')[0]}.{key}", self.settings.get(key))

    @cached_property
    def depths(self) -> dict[str, int]:
        """The number of layers in each stack."""
        depths: dict[str, int] = {}
        for layer in filter(None, map(layer_of, self.meta_tensors)):
            depths[layer.stack] = max(depths.get(layer.stack, 0), layer.number + 1)
        return depths

    def rows(self, side: str) -> int:
        """How many tokens of that side it has room for."""
        embedding = next((name for name, each in self.vocab_tensors.items() if each == side), None)
        embedding = embedding or next(iter(self.vocab_tensors), None)
        return len(self.meta_tensors[embedding]) if embedding else 0


@dataclass(frozen=True)
class Layer:
    """A parsed tensor name, in any family.

    `model.layers.3.mlp.weight` is the `rest` mlp.weight of layer 3 in the `stack` model.layers.
    """

    stack: str
    number: int
    rest: str

    def renumbered(self, number: int) -> str:
        return f"{self.stack}.{number}.{self.rest}".removeprefix(".")


def layer_of(name: str) -> Layer | None:
    match = _LAYER.fullmatch(name)
    return Layer(match[1] or "", int(match[2]), match[3]) if match else None


def is_head(name: str) -> bool:
    return not layer_of(name) and bool(_HEAD.search(name))


def precedes_layers(name: str) -> bool:
    return not layer_of(name) and not is_head(name) and bool(_EMBEDDING.search(name))


def may_have_token_rows(name: str) -> bool:
    """Whether the name suggests a tensor with a row for each token."""
    return (is_head(name) or precedes_layers(name)) and not _NOT_BY_TOKEN.search(name)


def in_model_order(name: str) -> tuple[int, str, int, str]:
    """A sort key. It keeps embeddings and head, the largest tensors, from being in memory together."""
    if layer := layer_of(name):
        return 1, layer.stack, layer.number, layer.rest
    return 0 if precedes_layers(name) else 2, "", 0, name


def native_source(model: StoredModel, label: str) -> Source:
    """A model that trainkit runs, under the native names."""
    return _with_carried(_text_source(model, label), model.description)


def _with_carried(source: Source, description: ModelDescription) -> Source:
    weights = _joined(source, carried_weights(description.lineage))
    modules = _carried_modules(description.lineage.config) if description.lineage else ()
    return replace(source, meta_tensors=weights.meta_tensors, read=weights.read, carried=modules)


def _joined(text: Weights, carried: Weights) -> Weights:
    return WeightsView(
        {**text.meta_tensors, **carried.meta_tensors},
        lambda name: (carried if name in carried.meta_tensors else text).read(name),
    )


def _carried_modules(config: Mapping[str, Any]) -> tuple[str, ...]:
    family = FAMILIES.get(str(config.get("model_type")))
    return family.carried if family else ()


def _text_source(model: StoredModel, label: str) -> Source:
    description, weights = model.description.folded, model.weights()
    codec, architecture = description.codec, description.architecture
    output_tensors = ("decoder.embeddings.weight", "generator.weight", "generator.bias")
    sides = {"encoder.embeddings.weight": "src"} | dict.fromkeys(output_tensors, codec.output_side)
    return Source(
        label,
        model.name,
        model.folders,
        weights.meta_tensors,
        weights.read,
        partial(canonical_name, architecture),
        {name: side for name, side in sides.items() if name in weights.meta_tensors},
        _spec_settings(architecture),
        _tokenizer_info(codec),
        description,
        description.inference.system_prompt,
    )


def _spec_settings(architecture: ModelSpec) -> dict[str, Any]:
    values = effective_settings(architecture)
    return {key: value for key, value in values.items() if key.rpartition(".")[2] not in _FREE_KEYS}


def _tokenizer_info(codec: TextCodec) -> TokenizerInfo:
    ends = tuple(codec.output_vocabulary.tokens_of(each for each in codec.end_ids if each < codec.sizes[1]))
    if isinstance(codec, HFCodec):
        tokenizer = codec.tokenizer
        return TokenizerInfo(
            dict.fromkeys(codec.vocabularies, tokenizer.tokens),
            frozenset(filter(None, (tokenizer.tokens[each] for each in tokenizer.special_ids))),
            ends,
            tokenizer.chat_template,
            can_chat=not codec.translates,
            can_grow=PIPELINE_FILE in tokenizer.files(),
            added_tokens=frozenset(filter(None, (tokenizer.tokens[each] for each in tokenizer.added_ids))),
            takes_pieces=takes_pieces(json.loads(tokenizer.files().get(PIPELINE_FILE, b"{}"))),
        )
    tokens: dict[str, Tokens] = {}
    for side, vocabulary in codec.vocabularies.items():
        fillers = set(vocabulary.filler_ids())
        tokens[side] = [None if index in fillers else each for index, each in enumerate(vocabulary.tokens)]
    return TokenizerInfo(tokens, ends=ends, can_grow=True)


def common_base(adapters: list[StoredModel]) -> StoredModel:
    """The base as those adapters were trained on it: under QLoRA, with its weights rounded."""
    bases, quantization = [each.base() for each in adapters], _quantization(adapters[0])
    base, adapter = bases[0], adapters[0].description.adapter
    if any(each.name != base.name for each in bases) or any(
        _quantization(each) != quantization for each in adapters
    ):
        raise UserError(
            "these adapters have different bases, or quantize theirs differently; name the --base"
        )
    assert adapter
    if not adapter.adaptation.quantized:
        return base
    rounding = replace(adapter, adaptation=AdapterSpec(**quantization))
    description = replace(base.description, adapter=rounding)
    rounded = MergedLoraWeights(base.native_weights(), in_memory({}), description, quantizes=True)
    return replace(base, native_weights=lambda: rounded)


def _quantization(model: StoredModel) -> dict[str, Any]:
    assert model.description.adapter
    return model.description.adapter.adaptation.model_dump(include=set(QUANTIZING_KEYS))


def folder_source(label: str, name: str, folder: Path) -> Source:
    """A Hugging Face folder of any family, under its stored names, or those that an export would give it."""
    config = read_json(folder / CONFIG_FILE)
    if not isinstance(config, dict):
        raise UserError(f"{folder / CONFIG_FILE}: must hold a JSON object")
    if any(
        each.get("quantization_config") or each.get("quantization") for each in (config, text_part(config))
    ):
        raise UserError(f"{label} is quantized, and quantized weights cannot be merged; {UNQUANTIZED_HINT}")
    stored = TensorFiles(folder)
    meta_tensors = _meta_tensors(stored, label)
    for copy in _tied_copies(meta_tensors, config, stored.mapped):
        del meta_tensors[copy]
        config = config | {TIE_KEY: True}
    config = with_stored_head(config, folder, lambda: folder) if "text_config" in config else config
    weights = _respelled(folder, config, stored, meta_tensors) or WeightsView(meta_tensors, stored.mapped)
    vocab_tensors = _vocab_tensors(weights.meta_tensors, config)
    return Source(
        label,
        name,
        [folder],
        weights.meta_tensors,
        weights.read,
        partial(_stored_name, weights.meta_tensors, vocab_tensors, config),
        vocab_tensors,
        _settings(config),
        read_tokenizer_info(folder, config),
        HFFiles(config, partial(copy_side_files, folder)),
        carried=_carried_modules(config),
    )


def _respelled(
    folder: Path, config: dict[str, Any], stored: TensorFiles, names: Iterable[str]
) -> Weights | None:
    """A native family's weights under an export's names, if the folder has others.

    transformers 5 can save experts stacked, and a wrapper's modules as it holds them in memory.
    """
    try:
        text = AsHFWeights(config, HFWeights(folder, config, stored))
    except UserError:
        return None
    weights = _joined(text, carried_weights(HFOrigin(config, {}, [], [], folder)))
    ours, theirs = ({_BODY.sub("", name) for name in each} for each in (weights.meta_tensors, names))
    return None if ours == theirs else weights


def _meta_tensors(stored: TensorFiles, label: str) -> dict[str, Tensor]:
    meta_tensors = {
        each: torch.empty(shape, dtype=dtype or stored.mapped(each).dtype, device="meta")
        for each, (shape, dtype) in stored.layouts.items()
        if not DERIVED_BUFFER.search(each)
    }
    if not meta_tensors:
        raise UserError(f"{stored.path}: holds no tensors; copy or download it again")
    plain = TYPE_NAMES.keys() - {torch.float8_e4m3fn}
    if unknown := next((each for each, meta in meta_tensors.items() if meta.dtype not in plain), None):
        raise UserError(
            f"{label} is quantized: {unknown} is stored as {meta_tensors[unknown].dtype}; {UNQUANTIZED_HINT}"
        )
    return meta_tensors


def converted_source(model: StoredModel, label: str) -> Source:
    """A model that trainkit runs, under its family's names."""
    try:
        config = hf_config(model.description)
    except UserError as error:
        raise UserError(f"{label} cannot be merged with Hugging Face models: {error}") from error
    native = _text_source(model, label)
    weights = as_hf_weights(model.description.folded, config, native)
    vocab_tensors = _vocab_tensors(weights.meta_tensors, config)
    # The merge writes the system prompt itself, once it has chosen the chat template.
    inference = model.description.inference.model_copy(update={"system_prompt": None})
    description = replace(model.description.folded, inference=inference)

    def write_side_files(folder: Path) -> None:
        write_settings(folder, description)
        copy_processor_files(description.lineage, folder)

    renamed = replace(
        native,
        meta_tensors=weights.meta_tensors,
        read=weights.read,
        stored_name=partial(_stored_name, weights.meta_tensors, vocab_tensors, config),
        vocab_tensors=vocab_tensors,
        settings=_settings(config),
        tokenizer=replace(native.tokenizer, tokens={"src": native.tokenizer.tokens["src"]}),
        metadata=HFFiles(config, write_side_files, model.description.folded),
    )
    return _with_carried(renamed, description)


def with_prefix_of(source: Source, like: Source) -> Source:
    """Restores the first part of each name, which a model that was saved without its head lacks."""
    for prefix in ("model.", "transformer.", "gpt_neox."):
        meta_tensors = {prefix + name: meta for name, meta in source.meta_tensors.items()}
        has_prefix = any(name.startswith(prefix) for name in source.meta_tensors)
        if like.meta_tensors.keys() & meta_tensors.keys() and not has_prefix:
            break
    else:
        return source
    assert isinstance(source.metadata, HFFiles)
    vocab_tensors = _vocab_tensors(meta_tensors, source.metadata.config)
    return replace(
        source,
        meta_tensors=meta_tensors,
        read=lambda name: source.read(name.removeprefix(prefix)),
        stored_name=partial(_stored_name, meta_tensors, vocab_tensors, source.metadata.config),
        vocab_tensors=vocab_tensors,
    )


def text_part(config: dict[str, Any]) -> dict[str, Any]:
    """The section that describes the language model."""
    return config["text_config"] if isinstance(config.get("text_config"), dict) else config


def _vocab_tensors(meta_tensors: Mapping[str, Tensor], config: dict[str, Any]) -> dict[str, str]:
    """The tensors whose rows are tokens, the input embeddings first."""
    names = [name for name in sorted(meta_tensors, key=in_model_order) if may_have_token_rows(name)]
    sizes = [len(meta_tensors[name]) for name in names if meta_tensors[name].ndim == 2]
    stated = text_part(config).get("vocab_size")
    rows = stated if stated in sizes else max(sizes, default=None)
    vocab_tensors = [name for name in names if meta_tensors[name].shape[:1] == (rows,)]
    return dict.fromkeys(sorted(vocab_tensors, key=lambda name: (is_head(name), "shared" not in name)), "src")


def _may_be_tied(config: dict[str, Any]) -> bool:
    return text_part(config).get(TIE_KEY, config.get(TIE_KEY)) is not False


def _tied_copies(
    meta_tensors: Mapping[str, Tensor], config: dict[str, Any], read: Callable[[str], Tensor]
) -> list[str]:
    """The duplicates of a tied embedding, which pickled weights hold under each of its names."""
    vocab_tensors = [name for name in _vocab_tensors(meta_tensors, config) if meta_tensors[name].ndim == 2]
    are_tied = _may_be_tied(config) and all(
        torch.equal(read(name), read(vocab_tensors[0])) for name in vocab_tensors[1:]
    )
    return vocab_tensors[1:] if are_tied else []


def _stored_name(
    meta_tensors: Mapping[str, Tensor], vocab_tensors: Mapping[str, str], config: dict[str, Any], name: str
) -> str:
    is_tied = may_have_token_rows(name) and name.endswith(".weight") and _may_be_tied(config)
    return next(iter(vocab_tensors), name) if is_tied and name not in meta_tensors else name


def _settings(config: dict[str, Any]) -> dict[str, Any]:
    try:
        return _spec_settings(read_config(config, CONFIG_FILE).architecture)
    except UserError:
        return config_settings(config)


def config_settings(config: dict[str, Any]) -> dict[str, Any]:
    """What affects the outputs of a model that trainkit cannot run, by the keys of its config.json."""
    settings = {"rope_type": "default"} | dict(_flattened(config))
    # T5 and its kin scale their output only when the head is tied.
    return settings | ({TIE_KEY: _may_be_tied(config)} if config.get("is_encoder_decoder") else {})


def _flattened(section: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in section.items():
        if _FREE_KEY.search(key):
            continue
        if key in ("rope_scaling", "rope_parameters"):
            # Versions of transformers keep the same facts in different places.
            rope = value if isinstance(value, dict) else {}
            yield from _flattened(
                {"rope_type" if name == "type" else name: rope[name] for name in rope}, prefix
            )
        elif isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
