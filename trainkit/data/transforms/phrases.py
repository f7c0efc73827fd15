"""Finds listed phrases in a text, as whole words."""

import unicodedata
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache, lru_cache
from typing import NamedTuple

import regex

from trainkit.errors import UserError

HIDDEN = "\0"
"""Takes the place of each character that no phrase may match."""

# These scripts put no spaces between words, so a phrase may start at any of their characters.
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
_LETTERS = rf"[\w--{_UNSPACED}]+"
_WORD = regex.compile(rf"(?V1)｟[^｟｠]*｠|{HIDDEN}+|{_LETTERS}(?:-{_LETTERS})*|\S\p{{M}}*")
_CACHED_WORDS = 2**16


class Match(NamedTuple):
    """Where a phrase stands in the text, and the places in the list of all phrases that match there."""

    start: int
    end: int
    entries: list[int]


@dataclass(slots=True)
class _Node:
    entries: list[int] = field(default_factory=list)
    following: dict[str, "_Node"] = field(default_factory=dict)


def count_words(text: str) -> int:
    return len(_WORD.findall(text))


class Phrases:
    """A trie of words. Case is ignored, but an acronym such as `IT` matches only capitals.

    With a `language`, a phrase also matches its inflected forms.
    """

    def __init__(self, phrases: Iterable[str], language: str | None = None) -> None:
        self._lemma = lemmatizer(language) if language else str
        self._root = _Node()
        self._forms = lru_cache(_CACHED_WORDS)(self._forms_of)
        for entry, phrase in enumerate(phrases):
            words = _WORD.findall(phrase)
            self._add(entry, words)
            # Words of a phrase agree with each other. A single one is left: `building` is not `built`.
            if len(words) > 1 and (lemmas := list(map(self._lemma, words))) != words:
                self._add(entry, lemmas)

    def _add(self, entry: int, words: list[str]) -> None:
        node = self._root
        for word in words:
            key = word if len(word) > 1 and word.isupper() else word.casefold()
            node = node.following.setdefault(key, _Node())
        node.entries.append(entry)

    def _forms_of(self, word: str) -> list[str]:
        word = unicodedata.normalize("NFC", word)
        return list(dict.fromkeys([word, word.casefold(), self._lemma(word).casefold()]))

    def every(self, text: str) -> Iterator[Match]:
        """All matches, by their start and then their end. Entries that match as written come first."""
        words = list(_WORD.finditer(text))
        forms = [self._forms(word[0]) for word in words]
        for first, word in enumerate(words):
            nodes = [self._root]
            for last in range(first, len(words)):
                nodes = [each for node in nodes for form in forms[last] if (each := node.following.get(form))]
                if not nodes:
                    break
                if entries := [entry for node in nodes for entry in node.entries]:
                    yield Match(word.start(), words[last].end(), entries)


def leftmost_longest(matches: Iterable[Match]) -> list[Match]:
    """Matches that do not overlap."""
    kept: list[Match] = []
    for match in sorted(matches, key=lambda each: (each.start, -each.end)):
        if not kept or match.start >= kept[-1].end:
            kept.append(match)
    return kept


@cache
def lemmatizer(language: str) -> Callable[[str], str]:
    try:
        import simplemma
    except ImportError as error:
        hint = "install trainkit's `lemmas` extra (`pip install simplemma`)"
        raise UserError(f"the transform terminology needs simplemma for inflected forms; {hint}") from error
    # spaCy has a code for Croatian alone.
    code = {"hr": "hbs"}.get(language, language)
    try:
        simplemma.lemmatize("a", code)
    except ValueError as error:
        hint = "leave that side's spacy_language_model out, to match terms as they are written"
        raise UserError(f"the transform terminology has no lemmas for `{language}`; {hint}") from error
    return lambda word: word if word.isupper() or not word[0].isalpha() else simplemma.lemmatize(word, code)
