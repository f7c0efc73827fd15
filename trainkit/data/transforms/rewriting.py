"""The transforms that rewrite text."""

import re
import unicodedata
from random import Random

from trainkit.config.tokenizer_options import SIDES
from trainkit.config.transform_options import NormalizeConfig
from trainkit.data.transforms.base import Texts, TextTransform
from trainkit.errors import UserError
from trainkit.text.words import NEWLINE

PROMPT_MARK = "｟_mask_before_｠"
"""Stands at a prompt's end while a pipeline runs. The model never sees it."""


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
    """At the last match, so that no prompt of a conversation in one line is ever trained on."""

    def __init__(self, patterns: list[str]) -> None:
        self._patterns = [pattern.replace("\n", NEWLINE) for pattern in patterns]

    def apply(self, example: Texts, random: Random) -> Texts:
        text = example["src"]
        ends = [text.rindex(pattern) + len(pattern) for pattern in self._patterns if pattern in text]
        if "tgt" in example or PROMPT_MARK in text or not ends:
            return example
        return {"src": text[: max(ends)] + PROMPT_MARK + text[max(ends) :]}
