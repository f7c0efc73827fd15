"""Cuts a text that is too long for a model into pieces that it can translate, and joins what comes back."""

import re
from collections.abc import Callable, Sequence

import regex

from trainkit.text.words import NEWLINE

_SENTENCE_END = regex.compile(
    r"(?<=[.!?…।؟][\"'”’»)\]]*\s+)(?=[^\s\p{Ll}])|(?<=[。！？][」』”）]*)(?=[^」』”）])"
)
_CLAUSE_END = re.compile(r"[,;:]\s+|[，；、]")
_UNSPACED = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}。！？，；、」』）]")


def split_sentences(text: str, fits: Callable[[str], bool]) -> list[str]:
    """Its sentences, with any that is still too long cut further. A line break is a piece of its own."""
    pieces: list[str] = []
    for line in text.replace("\n", NEWLINE).split(NEWLINE):
        pieces += (each for sentence in _SENTENCE_END.split(line) for each in _halved(sentence.strip(), fits))
        pieces.append(NEWLINE)
    return pieces[:-1]


def _halved(text: str, fits: Callable[[str], bool]) -> list[str]:
    if len(text) < 2 or fits(text):
        return [text] if text else []
    middle = len(text) // 2
    ends = ([each.end() for each in re.finditer(pattern, text[:-1])] for pattern in (_CLAUSE_END, r"\s+"))
    cut = min(next(filter(None, ends), [middle]), key=lambda place: abs(place - middle))
    return [*_halved(text[:cut].strip(), fits), *_halved(text[cut:].strip(), fits)]


def join_sentences(pieces: Sequence[str]) -> str:
    text = ""
    for piece in filter(None, pieces):
        is_tight = not text or piece == NEWLINE or text.endswith(NEWLINE) or _UNSPACED.match(text[-1])
        text += piece if is_tight else f" {piece}"
    return text
