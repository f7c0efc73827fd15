"""Splits text into words, characters or sentences, and joins it again."""

import re
from collections.abc import Callable, Iterable, Sequence

import regex

NEWLINE = "｟newline｠"
"""Stands for a line break in all line-based input and output. It is always a separate token."""

SPACE, TAB = "｟space｠", "｟tab｠"
"""A vocabulary file cannot hold these two as they are. No text splits into a name this long, so text
that spells one out needs no escaping."""

# A stray CR is a space, as it is between words: in the output it could pass for a line's end.
_NAMES = {" ": SPACE, "\t": TAB, "\r": SPACE}
_NAMED = {SPACE: " ", TAB: "\t"}

_SENTENCE_END = regex.compile(
    r"(?<=[.!?…।؟][\"'”’»)\]]*\s+)(?=[^\s\p{Ll}])|(?<=[。！？][」』”）]*)(?=[^」』”）])"
)
_CLAUSE_END = re.compile(r"[,;:]\s+|[，；、]")
_UNSPACED = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}。！？，；、」』）]")


def split_words(line: str) -> list[str]:
    """Splits on ASCII spaces alone: a no-break or ideographic space stays inside its word."""
    line = line.replace("\n", NEWLINE).replace(NEWLINE, f" {NEWLINE} ").replace("\t", " ").replace("\r", " ")
    return [word for word in line.split(" ") if word]


def is_blank(line: str) -> bool:
    """Whether `split_words` finds nothing."""
    return not line.strip(" \t\r")


def join_words(words: list[str]) -> str:
    return NEWLINE.join(" ".join(part) for part in split_at_newlines(words))


def split_at_newlines(tokens: list[str]) -> list[list[str]]:
    if NEWLINE not in tokens:
        return [tokens]
    parts: list[list[str]] = [[]]
    for token in tokens:
        if token == NEWLINE:
            parts.append([])
        else:
            parts[-1].append(token)
    return parts


def split_sentences(text: str, fits: Callable[[str], bool]) -> list[str]:
    """Splits a text into sentences, and halves any that does not fit. A line break is a separate piece."""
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
    at = min(next(filter(None, ends), [middle]), key=lambda place: abs(place - middle))
    return [*_halved(text[:at].strip(), fits), *_halved(text[at:].strip(), fits)]


def join_sentences(pieces: Sequence[str]) -> str:
    text = ""
    for piece in filter(None, pieces):
        is_tight = not text or piece == NEWLINE or text.endswith(NEWLINE) or _UNSPACED.match(text[-1])
        text += piece if is_tight else f" {piece}"
    return text


def split_characters(text: str) -> list[str]:
    """One token for each code point, but `NEWLINE` is one token."""
    tokens: list[str] = []
    for line in text.split(NEWLINE):
        tokens += map(_NAMES.get, line, line)
        tokens.append(NEWLINE)
    return tokens[:-1]


def join_characters(tokens: Iterable[str]) -> str:
    return "".join(_NAMED.get(token, token) for token in tokens)
