"""The transforms that change an example: normalization, affixes and noise."""

import math
import re
import unicodedata
from collections.abc import Iterable
from functools import cached_property
from random import Random

from trainkit.config.sections.tokenizers import SIDES, Side
from trainkit.config.sections.transform_options import NormalizeConfig
from trainkit.data.transforms.base import Texts, TextTransform, Tokens, TokenTransform, TransformContext
from trainkit.errors import UserError
from trainkit.readers.words import NEWLINE, split_words

PROMPT_MARK = "｟_mask_before_｠"
"""Stands at a prompt's end while a pipeline runs. The model never sees it."""

MASK = "<mask>"


class Normalize(TextTransform):
    def __init__(self, options: NormalizeConfig) -> None:
        try:
            from sacremoses import MosesPunctNormalizer
        except ImportError as error:
            hint = "install trainkit's `moses` extra (`pip install sacremoses`)"
            raise UserError(f"the transform normalize needs sacremoses; {hint}") from error
        switches = options.model_dump(exclude={"src_lang", "tgt_lang"})
        self._normalizers = {
            side: MosesPunctNormalizer(getattr(options, f"{side}_lang"), **switches) for side in SIDES
        }

    def apply(self, example: Texts, random: Random) -> Texts:
        return {side: self._normalizers[side].normalize(text) for side, text in example.items()}


class Uppercase(TextTransform):
    """Special tokens that a text spells out, such as `</s>`, keep their case, as placeholders do."""

    is_random = True

    def __init__(self, share: float, specials: frozenset[str]) -> None:
        self._share = share
        spelt = map(re.escape, sorted(specials, key=lambda token: (-len(token), token)))
        self._kept = re.compile(f"({'|'.join(['｟[^｟｠]*｠', *spelt])})")

    def apply(self, example: Texts, random: Random) -> Texts:
        if random.random() >= self._share:
            return example
        return {side: self._in_capitals(text) for side, text in example.items()}

    def _in_capitals(self, text: str) -> str:
        parts = self._kept.split(text)
        parts[::2] = ["".join(map(_capital, unicodedata.normalize("NFC", part))) for part in parts[::2]]
        return "".join(parts)


def _capital(character: str) -> str:
    """Only letters that have a case lose their accents: in other scripts, such marks are vowels."""
    if character.upper() == character.lower():
        return character
    parts = unicodedata.normalize("NFD", character.upper())
    return "".join(part for part in parts if unicodedata.category(part) != "Mn")


class MarkPromptEnd(TextTransform):
    """Marks the prompt's end at the last match, so that no prompt in a multi-turn line is trained on."""

    def __init__(self, patterns: list[str]) -> None:
        self._patterns = [pattern.replace("\n", NEWLINE) for pattern in patterns]

    def apply(self, example: Texts, random: Random) -> Texts:
        text = example["src"]
        ends = [text.rindex(pattern) + len(pattern) for pattern in self._patterns if pattern in text]
        if "tgt" in example or PROMPT_MARK in text or not ends:
            return example
        return {"src": text[: max(ends)] + PROMPT_MARK + text[max(ends) :]}


class TextAffix(TextTransform):
    """`prefix` or `suffix` before the tokenizer, as text."""

    def __init__(self, affixes: Texts, *, is_prefix: bool) -> None:
        self._affixes = {side: text.replace("\n", NEWLINE).strip(" ") for side, text in affixes.items()}
        self._is_prefix = is_prefix

    def apply(self, example: Texts, random: Random) -> Texts:
        return {side: self._attached(self._affixes[side], text) for side, text in example.items()}

    def _attached(self, affix: str, text: str) -> str:
        first, second = (affix, text) if self._is_prefix else (text, affix)
        is_apart = not (first and second) or first.endswith(NEWLINE) or second.startswith(NEWLINE)
        return first + second if is_apart else f"{first} {second}"

    def restore(self, output: str, side: Side) -> str:
        affix = self._affixes[side]
        if affix and not self._is_prefix and output.endswith(affix):
            return output.removesuffix(affix).removesuffix(" ")
        # The continuation of a line does not hold that line's prefix.
        if affix and self._is_prefix and side == "tgt" and output.lstrip(" ").startswith(affix):
            return output.lstrip(" ").removeprefix(affix).removeprefix(" ")
        return output


class TokenAffix(TokenTransform):
    """`prefix` or `suffix` after the tokenizer, as tokens."""

    def __init__(self, affixes: Texts, *, is_prefix: bool) -> None:
        self._affixes = {side: split_words(text) for side, text in affixes.items()}
        self._is_prefix = is_prefix

    def apply(self, example: Tokens, random: Random) -> Tokens:
        if self._is_prefix:
            return {side: self._affixes[side] + tokens for side, tokens in example.items()}
        return {side: tokens + self._affixes[side] for side, tokens in example.items()}

    def restore(self, output: list[str], side: Side) -> list[str]:
        affix = self._affixes[side]
        if affix and not self._is_prefix and output[-len(affix) :] == affix:
            return output[: -len(affix)]
        if self._is_prefix and side == "tgt" and output[: len(affix)] == affix:
            return output[len(affix) :]
        return output

    def added_tokens(self, side: Side) -> Iterable[str]:
        return self._affixes[side]


def _sample_positions(tokens: list[str], temperature: float, random: Random) -> list[int]:
    """k of n positions, with P(k) proportional to exp(-k x temperature). As k < n, one token always stays."""
    positions = [place for place, token in enumerate(tokens) if token != PROMPT_MARK]
    if not positions:
        return []
    weights = [math.exp(-count * temperature) for count in range(len(positions))]
    return random.sample(positions, random.choices(range(len(positions)), weights)[0])


class _Noise(TokenTransform):
    """The base of the transforms that corrupt a few tokens of each training example."""

    is_random = True

    def __init__(self, temperature: float, context: TransformContext) -> None:
        self._temperature = temperature
        self._context = context


class SwitchOut(_Noise):
    def apply(self, example: Tokens, random: Random) -> Tokens:
        return {side: self._switched(list(tokens), side, random) for side, tokens in example.items()}

    def _switched(self, tokens: list[str], side: Side, random: Random) -> list[str]:
        choices = self._ordinary[self._context.owner(side)]
        for place in _sample_positions(tokens, self._temperature, random):
            two = random.sample(choices, min(2, len(choices)))
            tokens[place] = next((token for token in two if token != tokens[place]), tokens[place])
        return tokens

    @cached_property
    def _ordinary(self) -> dict[Side, list[str]]:
        return {side: ordinary_tokens(self._context, side) for side in self._context.vocabularies}


def ordinary_tokens(context: TransformContext, side: Side) -> list[str]:
    """An end token amid a target would teach the model to stop there, and a filler or a marker is no text."""
    vocabulary = context.vocabularies[side]
    barred = {*context.specials, MASK, *context.all_markers, *vocabulary.tokens_of(vocabulary.filler_ids())}
    return [token for token in vocabulary.tokens if token not in barred]


class TokenDrop(_Noise):
    def apply(self, example: Tokens, random: Random) -> Tokens:
        return {side: self._thinned(tokens, random) for side, tokens in example.items()}

    def _thinned(self, tokens: list[str], random: Random) -> list[str]:
        dropped = set(_sample_positions(tokens, self._temperature, random))
        return [token for place, token in enumerate(tokens) if place not in dropped]


class TokenMask(_Noise):
    def apply(self, example: Tokens, random: Random) -> Tokens:
        masked = set(_sample_positions(example["src"], self._temperature, random))
        return example | {"src": [MASK if at in masked else token for at, token in enumerate(example["src"])]}

    def added_tokens(self, side: Side) -> Iterable[str]:
        return [MASK] if side == "src" else []
