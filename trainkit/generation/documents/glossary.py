"""Terms whose translations are given."""

import re
from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import NamedTuple

from trainkit.data.transforms.phrases import Phrases, leftmost_longest
from trainkit.errors import UserError
from trainkit.readers.pairs import read_pairs, tidy
from trainkit.readers.sentences import Span, is_unspaced

# An ending of up to so many letters inflects a term, and a longer one makes another word.
_LONGEST_ENDING = 3


class Term(NamedTuple):
    """Where a term stands in a sentence, and its translation."""

    span: Span
    target: str


class Glossary:
    def __init__(self, pairs: Iterable[tuple[str, str]], name: str) -> None:
        targets: dict[str, str] = {}
        for source, target in pairs:
            if not (isinstance(source, str) and isinstance(target, str) and tidy(source) and tidy(target)):
                raise UserError(f"{name}: a term and its translation must be text, not {(source, target)!r}")
            if "\n" in source + target:
                raise UserError(f"{name}: the term {source!r} has a line break; take it out")
            if (first := targets.setdefault(tidy(source), tidy(target))) != tidy(target):
                raise UserError(f"{name}: `{source}` is translated as `{first}` and as `{target}`; keep one")
        self._sources, self._targets = list(targets), list(targets.values())
        self._phrases = Phrases(self._sources)
        self.name, self.has_matched = name, False

    @classmethod
    def of(cls, terms: str | PathLike[str] | Mapping[str, str]) -> "Glossary":
        if isinstance(terms, Mapping):
            return cls(terms.items(), "glossary")
        return cls(read_pairs(Path(terms)), str(terms))

    def terms_in(self, text: str) -> list[Term]:
        """Of entries that differ only in case, such as `apple` and `Apple`, the one as written wins."""
        terms = []
        for start, end, entries in leftmost_longest(self._phrases.every(text)):
            entry = next((each for each in entries if self._sources[each] == text[start:end]), entries[0])
            terms.append(Term((start, end), self._targets[entry]))
        self.has_matched |= bool(terms)
        return terms


def occurrences(target: str, text: str) -> list[Span]:
    """Where `text` has the word, with any ending, or with the capital that begins a sentence."""
    forms = "|".join(map(re.escape, {target, capitalized(target)}))
    before = "" if is_unspaced(target[0]) else r"(?<![^\W\u3040-\u9fff])"
    after = "" if is_unspaced(target[-1]) else rf"[^\W\d_A-Z]{{0,{_LONGEST_ENDING}}}(?![^\W\u3040-\u9fff])"
    return [each.span() for each in re.finditer(f"{before}(?:{forms}){after}", text)]


def capitalized(term: str) -> str:
    """A name such as `iPhone` stays as it is."""
    return term[0].upper() + term[1:] if term.split()[0].islower() else term
