"""Reads the blocks of a `path_sco` file, and vets the whole file once."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from trainkit.data.index import Extent, FileIndex
from trainkit.text.scores import read_score

_VETTED_FOLDER = "scores-1"


def read_scores(extent: Extent, rows: Iterable[int]) -> dict[int, float]:
    block, name = extent.read(), str(extent.path)
    return {row: read_score(block.texts[row], f"{name}:{block.lines[row]}") for row in rows}


def check_scores(index: FileIndex, cache: Path) -> None:
    """A bad score must stop a run at its start, not hours later. The cache remembers the sound files."""
    mark = cache / _VETTED_FOLDER / f"{index.fingerprint}-{index.lines}"
    if mark.exists():
        return
    for block, first in enumerate(range(0, index.lines, index.block_lines)):
        read_scores(index.extent(block), range(min(index.block_lines, index.lines - first)))
    with suppress(OSError):
        mark.parent.mkdir(exist_ok=True)
        mark.touch()
