"""A model that trainkit can run, as a source in trainkit's layout or in Hugging Face's."""

import json
from dataclasses import replace
from functools import partial
from typing import Any

from trainkit.config.adapters import QUANTIZING_KEYS
from trainkit.config.model import ModelSpec
from trainkit.data.codec import TextCodec
from trainkit.data.published_codec import HFCodec
from trainkit.errors import UserError
from trainkit.formats.families import arithmetic_of
from trainkit.formats.opening import StoredModel
from trainkit.formats.weights import InMemoryWeights, MergedLoraWeights, canonical_name
from trainkit.merging.side_files import takes_pieces
from trainkit.merging.source import Source, TokenizerInfo, Tokens
from trainkit.text.pipeline import PIPELINE_FILE

# The tensors show all of these.
_FREE_KEYS = ("layers", "n_positions", "share_embeddings", "share_decoder_embeddings")


def native_source(model: StoredModel, label: str) -> Source:
    description, weights = model.description.folded, model.weights()
    codec, architecture = description.codec, description.architecture
    output_tables = ("decoder.embeddings.weight", "generator.weight", "generator.bias")
    sides = {"encoder.embeddings.weight": "src"} | dict.fromkeys(output_tables, codec.output_side)
    return Source(
        label,
        model.name,
        model.folders,
        weights.meta_tensors,
        weights.read,
        partial(canonical_name, architecture),
        {name: side for name, side in sides.items() if name in weights.meta_tensors},
        settings_of(architecture),
        tokenizer_info_of(codec),
        description,
    )


def settings_of(architecture: ModelSpec) -> dict[str, Any]:
    values = arithmetic_of(architecture)
    return {key: value for key, value in values.items() if key.rpartition(".")[2] not in _FREE_KEYS}


def tokenizer_info_of(codec: TextCodec) -> TokenizerInfo:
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
            whole=frozenset(filter(None, (tokenizer.tokens[each] for each in tokenizer.added_ids))),
            takes_pieces=takes_pieces(json.loads(tokenizer.files().get(PIPELINE_FILE, b"{}"))),
        )
    tokens: dict[str, Tokens] = {}
    for side, vocabulary in codec.vocabularies.items():
        fillers = set(vocabulary.filler_ids())
        tokens[side] = [None if index in fillers else each for index, each in enumerate(vocabulary.tokens)]
    return TokenizerInfo(tokens, ends=ends, can_grow=True)


def common_base(adapters: list[StoredModel]) -> StoredModel:
    """The base as those adapters were trained on it: under QLoRA, with its weights rounded."""
    bases, forms = [each.base() for each in adapters], [_quantization(each) for each in adapters]
    base, adapter = bases[0], adapters[0].description.adapter
    if any(each.name != base.name for each in bases) or any(each != forms[0] for each in forms):
        raise UserError(
            "these adapters have different bases, or quantize theirs differently; name the --base"
        )
    assert adapter
    if not adapter.adaptation.quantized:
        return base
    rounding = replace(adapter, adaptation=type(adapter.adaptation)(**forms[0]))
    rounded = MergedLoraWeights(
        base.native_weights(),
        InMemoryWeights({}),
        replace(base.description, adapter=rounding),
        quantizes=True,
    )
    return replace(base, native_weights=lambda: rounded)


def _quantization(model: StoredModel) -> dict[str, Any]:
    assert model.description.adapter
    return model.description.adapter.adaptation.model_dump(include=set(QUANTIZING_KEYS))
