"""Finds the sentences of a text, and joins their translations."""

import re
from collections.abc import Callable, Iterator
from itertools import pairwise

import regex

from trainkit.readers.words import NEWLINE

Span = tuple[int, int]
"""The start and the end of a stretch of characters."""

_POSSIBLE_END = regex.compile(
    r"([.!?…।؟۔։።])[\"'”’“»«)\]]*\s+(?=\S)|[。！？][」』”）)]*\s*(?=[^」』”）)。！？])"
)
_CLAUSE_END = re.compile(r"[,;:]\s+|[，；、]")
_LINE = re.compile(rf"{NEWLINE}|((?:(?!{NEWLINE}).)+)")
LETTER = regex.compile(r"\p{L}")
_LOWER_CASE_START = regex.compile(r"[\"'“‘„«(\[]*\p{Ll}")
_UNSPACED = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}。！？，；、」』）]")

# What follows these is nearly always a name or the rest of a phrase.
_TITLES = """mr mrs ms dr prof sr jr st mt ft gen col lt sgt capt gov sen rep rev hon pres messrs vs cf approx
    dept univ inc ltd corp co bros ave blvd hr fr bzw ca vgl ggf evtl inkl sog zzgl str mio mrd dipl ing mme
    mlle mm ste sra srta dra ud uds sig dott avv dhr mevr bijv np tzw ul г гг ул им см тов проф"""
_BEFORE_NUMBERS = """no nos nr num p pp s fig figs eq art sec ch chap vol ed tab abb abs bd kap tel ref est al
    jan feb mar apr jun jul aug sep sept oct okt nov dec dez"""
# German writes an ordinal with a point: `am 3. Oktober`.
_BEFORE_ORDINALS = "am im vom zum zur beim der die das den dem des bis seit ab seinen ihren"
# These begin a sentence even after an abbreviation: `on Main St. Two dogs run.`
_OPENERS = """A An The This That These Those There It He She They We I You His Her Their Our Its One Two Three
    Some Many In On At But And Then However If When While What Please Der Die Das Ein Eine Er Sie Es Wir Ich
    Dann Aber Zwei Les Une Il Elle Nous"""


def _any_of(words: str) -> str:
    return f"(?i:{'|'.join(words.split())})"


_ABBREVIATION = regex.compile(
    rf"(?<=(?<![\w'’])(?:{_any_of(_TITLES)}|\p{{Lu}}|\p{{L}}\. ?\p{{L}}|Ph\.D|[zdu](?=\. \p{{L}}\.)"
    rf"|{_any_of(_BEFORE_NUMBERS)}(?=\.\s+\d)|{_any_of(_BEFORE_ORDINALS)} \d\d?))\."
)
_OPENER = regex.compile(
    rf"(?<!(?i:e\. ?g|i\. ?e|z\. ?b|d\. ?h|vs|cf|vgl|bzw|sog)\.\s+|\d\.\s+)"
    rf"(?:{'|'.join(_OPENERS.split())}),? "
)


def sentence_spans(text: str) -> Iterator[Span]:
    """Without the white space around them. A line break always ends one."""
    for line in _LINE.finditer(text):
        for start, end in pairwise([0, *_starts(line[0]), len(line[0])] if line[1] else []):
            yield from trimmed(text, line.start() + start, line.start() + end)


def _starts(line: str) -> Iterator[int]:
    """Of all sentences but the first. Each has a letter."""
    has_case, start = line != line.lower(), 0
    for end in _POSSIBLE_END.finditer(line):
        if end[1] and has_case and _LOWER_CASE_START.match(line, end.end()):
            continue
        if end[1] == "." and _ABBREVIATION.match(line, end.start()) and not _OPENER.match(line, end.end()):
            continue
        if LETTER.search(line, start, end.start()) and LETTER.search(line, end.end()):
            yield (start := end.end())


def trimmed(text: str, start: int, end: int) -> list[Span]:
    """The span without white space at its ends, unless that leaves nothing."""
    part = text[start:end]
    return [(end - len(part.lstrip()), start + len(part.rstrip()))] if part.strip() else []


def fitting(text: str, span: Span, fits: Callable[[Span], bool]) -> list[Span]:
    """Halves a span of `text` until each part fits: between clauses, or else between words."""
    start, end = span
    if end - start < 2 or fits(span):
        return [span]
    middle = (start + end) // 2
    patterns = _CLAUSE_END, re.compile(r"\s+")
    places = ([each.end() for each in pattern.finditer(text, start, end - 1)] for pattern in patterns)
    at = min(next(filter(None, places), [middle]), key=lambda place: abs(place - middle))
    halves = *trimmed(text, start, at), *trimmed(text, at, end)
    return [each for half in halves for each in fitting(text, half, fits)]


def is_unspaced(character: str) -> bool:
    """Whether it belongs to a script that has no spaces between words or sentences."""
    return _UNSPACED.match(character) is not None
