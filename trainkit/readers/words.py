"""Splits text into words or characters, and joins it again."""

from collections.abc import Iterable

NEWLINE = "｟newline｠"
"""Stands for a line break in all line-based input and output. It is always a separate token."""

SPACE, TAB = "｟space｠", "｟tab｠"
"""A vocabulary file cannot hold these two as they are. No text splits into a name this long, so text
that spells one out needs no escaping."""

# A stray CR is a space, as it is between words: in the output it could pass for a line's end.
_NAMES = {" ": SPACE, "\t": TAB, "\r": SPACE}
_NAMED = {SPACE: " ", TAB: "\t"}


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


def split_characters(text: str) -> list[str]:
    """One token for each code point, but `NEWLINE` is one token."""
    tokens: list[str] = []
    for line in text.split(NEWLINE):
        tokens += map(_NAMES.get, line, line)
        tokens.append(NEWLINE)
    return tokens[:-1]


def join_characters(tokens: Iterable[str]) -> str:
    return "".join(_NAMED.get(token, token) for token in tokens)
