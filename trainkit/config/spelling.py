"""Guesses at what a misspelt name was meant to be."""

from collections.abc import Collection, Iterable
from difflib import get_close_matches


def closest(word: str, known: Iterable[str], cutoff: float = 0.65) -> str | None:
    by_folded = {name.lower(): name for name in known}
    matches = get_close_matches(word.lower().replace("-", "_"), by_folded, n=1, cutoff=cutoff)
    return by_folded[matches[0]] if matches else None


def did_you_mean(word: str, known: Iterable[str]) -> str | None:
    guess = closest(word, known)
    return f"did you mean `{guess}`?" if guess else None


def guess_or_choices(word: str, choices: Collection[str]) -> str:
    return did_you_mean(word, choices) or f"choose from {', '.join(choices)}"
