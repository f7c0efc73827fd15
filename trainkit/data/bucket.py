"""Gathers encoded spans into one set of rows."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from trainkit.data.codec import TextCodec
from trainkit.data.corpus import Corpus
from trainkit.data.encoding import Drops, Encoded
from trainkit.data.packing import pack_windows
from trainkit.data.rows import Rows, unmask_tokens


@dataclass(frozen=True)
class Bucket:
    """The rows of all corpora, corpus after corpus, with each corpus's number of rows and its drops."""

    rows: Rows
    sizes: dict[str, int]
    drops: dict[str, Drops]

    def alarms(self, codec: TextCodec) -> Iterator[tuple[str, str]]:
        """Each side of a corpus in which many tokens are unknown, with what to say of it."""
        sides = {
            "source": (self.rows.source, codec.vocabularies["src"]),
            "target": (self.rows.labels, codec.output_vocabulary),
        }
        first = 0
        for name, size in self.sizes.items():
            for side, (ids, vocabulary) in sides.items():
                start, stop = ids.lengths[:first].sum(), ids.lengths[: first + size].sum()
                if alarm := vocabulary.alarm(unmask_tokens(ids.values[start:stop])):
                    yield f"corpus {name}, {side} side" if codec.translates else f"corpus {name}", alarm
            first += size


def build_bucket(
    encoded: Iterable[Encoded],
    corpora: Mapping[str, Corpus],
    window: int,
    codec: TextCodec,
    first_line: int = 0,
) -> Bucket:
    """Running text is packed into windows here; `pack_windows` explains `first_line`."""
    parts: dict[str, list[Encoded]] = {}
    drops: dict[str, Drops] = {}
    for part in encoded:
        parts.setdefault(part.corpus, []).append(part)
        drops.setdefault(part.corpus, Drops()).update(part.drops)
    rows = {
        name: [pack_windows(own, window, codec, first_line)]
        if corpora[name].is_running_text
        else [part.rows for part in own]
        for name, own in parts.items()
    }
    sizes = {name: sum(map(len, own)) for name, own in rows.items()}
    return Bucket(Rows.joined([each for own in rows.values() for each in own]), sizes, drops)
