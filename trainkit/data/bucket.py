"""Gathers encoded spans into one set of rows."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from trainkit.data.corpus import Corpus
from trainkit.data.encoding import Drops, Encoded
from trainkit.data.packing import pack_windows
from trainkit.data.rows import Rows


@dataclass(frozen=True)
class Bucket:
    """The rows of all corpora, corpus after corpus, with each corpus's number of rows and its drops."""

    rows: Rows
    sizes: dict[str, int]
    drops: dict[str, Drops]


def gather(
    encoded: Iterable[Encoded], corpora: Mapping[str, Corpus], window: int, end_id: int, first_line: int = 0
) -> Bucket:
    """Running text is packed into windows here; `pack_windows` explains `first_line`."""
    parts: dict[str, list[Encoded]] = {}
    drops: dict[str, Drops] = {}
    for part in encoded:
        parts.setdefault(part.corpus, []).append(part)
        drops.setdefault(part.corpus, Drops()).update(part.drops)
    rows = {
        name: [pack_windows(own, window, end_id, first_line)]
        if corpora[name].is_running_text
        else [part.rows for part in own]
        for name, own in parts.items()
    }
    sizes = {name: sum(map(len, own)) for name, own in rows.items()}
    return Bucket(Rows.joined([each for own in rows.values() for each in own]), sizes, drops)
