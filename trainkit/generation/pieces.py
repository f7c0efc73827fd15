"""The pieces that a line is decoded in, and the warnings about what they lose."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from trainkit.generation.documents.sentence import Sentence
from trainkit.generation.request import Completion, Request

logger = logging.getLogger(__name__)


@dataclass
class Piece:
    """A prompt, or a sentence with a request for each of its wordings. Each request gets its `outputs`.

    Once they are text, `best` is the output that was used first, and `faults` say what was lost.
    """

    requests: list[Request]
    sentence: Sentence | None = None
    outputs: list[list[Completion]] = field(default_factory=list)
    best: Completion | None = None
    faults: list[str] = field(default_factory=list)
    unreadable: list[str] = field(default_factory=list)


Parts = list[str | Piece]
"""A line: its pieces, and the text around them that is kept."""


def pieces_in(parts: Parts) -> list[Piece]:
    return [each for each in parts if isinstance(each, Piece)]


def faults_by_line(lines: Iterable[tuple[int, Parts]]) -> dict[str, list[int]]:
    """Each warning, and the numbers of its lines."""
    pieces = [(number, each) for number, parts in lines for each in pieces_in(parts)]
    characters = " ".join(sorted({character for _, each in pieces for character in each.unreadable}))
    found: dict[str, list[int]] = {}
    for number, piece in pieces:
        for fault in [f"the model cannot read {characters}"] * bool(piece.unreadable) + piece.faults:
            found.setdefault(fault, []).append(number)
    return found


def warn_of_faults(lines: Iterable[tuple[int, Parts]], where: str) -> None:
    for fault, numbers in faults_by_line(lines).items():
        logger.warning("%s %s: %s", where, as_ranges(numbers), fault)


def as_ranges(numbers: Iterable[int]) -> str:
    """[1, 2, 3, 7] -> `1-3, 7`"""
    groups = groupby(enumerate(sorted(set(numbers))), lambda each: each[1] - each[0])
    runs: Iterable[Sequence[int]] = ([number for _, number in run] for _, run in groups)
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
