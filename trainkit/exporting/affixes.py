"""The prefixes and suffixes that a model predicts with, such as language tags, as an export needs them."""

from collections.abc import Iterator
from dataclasses import dataclass

from trainkit.config.sections.tokenizers import Side
from trainkit.config.sections.transform_options import AFFIX_KEYS
from trainkit.config.sections.transforms import with_tokenizer
from trainkit.data.codec.base import NativeCodec, TextCodec
from trainkit.formats.opening import StoredModel
from trainkit.readers.words import NEWLINE, split_words
from trainkit.tokenization.sentencepiece import SubwordModel


@dataclass(frozen=True)
class Affix:
    """`default` is None if the caller must choose. `known` are the values that the model was trained with.

    With `is_text` it is attached before the tokenizer runs, and otherwise each of its words is a token.
    """

    default: str | None = ""
    known: tuple[str, ...] = ()
    is_text: bool = True


def listed_transforms(codec: TextCodec) -> list[str]:
    """Those of prediction, with the tokenizer in its place. An empty name splits text into words."""
    return with_tokenizer(codec.transforms, codec.tokenizer_name or "")


def affixes_of(model: StoredModel) -> dict[str, Affix]:
    """By key, such as `src_prefix`. The dict has all four."""
    inference = model.description.inference
    codec = model.description.codec.settled(inference)
    names, affixes = listed_transforms(codec), dict.fromkeys(AFFIX_KEYS, Affix())
    corpora = (model.recipe or {}).get("data", {}).values()
    for key in AFFIX_KEYS:
        if (name := key.partition("_")[2]) not in names:
            continue
        side: Side = "tgt" if key.startswith("tgt") and codec.translates else "src"
        is_text = not codec.tokenizer_name or names.index(name) < names.index(codec.tokenizer_name)
        default, choices = _tidy(getattr(codec.options.of(name), key)), codec.affix_choices.get(key, [])
        values = [default, *choices, *(each.get(key) or "" for each in corpora)]
        if not (corpora or choices or is_text):
            values += _tags_like(default, codec, side)
        known = [each for each in dict.fromkeys(map(_tidy, values)) if each]
        if not is_text:
            known = [each for each in known if all(w in codec.vocabularies[side] for w in split_words(each))]
        must_choose = bool(choices) and getattr(inference, key) is None
        affixes[key] = Affix(None if must_choose else default, tuple(known), is_text)
    return affixes


def _tidy(affix: str) -> str:
    return affix.replace("\n", NEWLINE).strip(" ")


def _tags_like(tag: str, codec: TextCodec, side: Side) -> Iterator[str]:
    """A merge has no recipe to list its tags. They are the tokens in `tag`'s brackets that no text gives."""
    if not (tag and isinstance(codec, NativeCodec) and codec.tokenizer_name == "sentencepiece"):
        return
    model, vocabulary = codec.subwords[side], codec.vocabularies[side]
    assert isinstance(model, SubwordModel)
    fillers = vocabulary.tokens_of(vocabulary.filler_ids())
    others = {*model.pieces(), *codec.specials.special_tokens(), *fillers, NEWLINE, "<mask>"}
    yield from (
        each for each in vocabulary.tokens if each not in others and (each[0], each[-1]) == (tag[0], tag[-1])
    )
