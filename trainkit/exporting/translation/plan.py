"""Decides how a model is exported, or refuses it with all that stands in the way."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from trainkit.config.sections.inference import InferenceConfig
from trainkit.config.sections.transforms import acts_outside_training
from trainkit.data.codec.base import NativeCodec, TextCodec
from trainkit.data.codec.hf import HFCodec
from trainkit.errors import UserError
from trainkit.exporting.affixes import Affix, affixes_of
from trainkit.exporting.translation.shape import Target, shape_obstacles, target_of
from trainkit.exporting.translation.splitters import SPLITTERS
from trainkit.exporting.translation.tokenizer import ConvertedTokenizer, PublishedTokenizer
from trainkit.formats.description import ModelDescription
from trainkit.formats.opening import StoredModel

_TOKENIZERS = (*SPLITTERS, "huggingface_tokenize")


@dataclass(frozen=True)
class Plan:
    """`first_ids` has the export's id for each language or target prefix that an output can open with.

    `first` is the key of the default one, if there is one.
    """

    description: ModelDescription
    target: Target
    tokenizer: ConvertedTokenizer | PublishedTokenizer
    affixes: Mapping[str, Affix]
    first_ids: Mapping[str, int]
    first: str | None


def is_scratch_translator(description: ModelDescription) -> bool:
    """A model that comes from a Hugging Face one keeps that one's family and tokenizer."""
    return description.codec.translates and not (description.lineage or description.architecture.add_score)


def plan_export(model: StoredModel) -> Plan:
    description, affixes = model.description.folded, affixes_of(model)
    architecture, codec = description.architecture, description.codec
    obstacles = [*shape_obstacles(architecture), *_transform_obstacles(codec)]
    tokenizer: ConvertedTokenizer | PublishedTokenizer | None = None
    prefixes: dict[str, list[int]] = {}
    if isinstance(codec, HFCodec):
        tokenizer = PublishedTokenizer(codec, affixes)
    elif isinstance(codec, NativeCodec) and codec.tokenizer_name in SPLITTERS:
        tokenizer = ConvertedTokenizer(codec, affixes)
        prefixes = {each: _forced_ids(codec, each) for each in affixes["tgt_prefix"].known}
    obstacles += tokenizer.obstacles() if tokenizer else ()
    obstacles += (
        f"tgt_prefix: {text} is {len(ids)} tokens, and `generate` can force one; use one word, and list"
        " prefix after the tokenizer"
        for text, ids in prefixes.items()
        if len(ids) != 1
    )
    if codec.start_id is None:
        obstacles.append("an empty decoder_start_token")
    if obstacles or not tokenizer:
        listed = "".join(f"\n  {each}" for each in dict.fromkeys(obstacles))
        raise UserError(
            f"no translation model of transformers can express this one, because of:{listed}\n"
            "Train without these, for example with `extends: transformer-marian` and"
            " `transforms: [sentencepiece]`, or try --format ctranslate2"
        )
    table = tokenizer.table
    other_uses = [table.target_ids[each] for each in (*codec.opening(), codec.end_id)]
    pad_id = None if tokenizer.pad_id in other_uses else tokenizer.pad_id
    target = target_of(architecture, pad_id, needs_bias=bool(table.not_in_target))
    first_ids = codec.languages or {text: table.target_ids[ids[0]] for text, ids in prefixes.items()}
    first = description.inference.tgt_lang if codec.languages else affixes["tgt_prefix"].default
    return Plan(description, target, tokenizer, affixes, first_ids, first if first in first_ids else None)


def _transform_obstacles(codec: TextCodec) -> Iterator[str]:
    for name in filter(acts_outside_training, codec.transforms):
        if name not in (*_TOKENIZERS, "prefix", "suffix"):
            yield f"the transform {name}, which a tokenizer of transformers cannot apply"
        elif codec.transforms.count(name) > 1:
            yield f"the transform {name}, which is listed more than once"


def _forced_ids(codec: TextCodec, prefix: str) -> list[int]:
    chosen = codec.settled(InferenceConfig(tgt_prefix=prefix))
    names = [each for each in chosen.transforms if each in (*_TOKENIZERS, "prefix")]
    return chosen.forced_ids(chosen.pipeline(names))
