"""Records, and the spans in which they are read."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from trainkit.config.data import Side
from trainkit.data.conversation import Conversation, texts_of
from trainkit.data.index import Extent, Kind
from trainkit.data.score_files import read_scores
from trainkit.records import Integers
from trainkit.text.examples import BAD

UNITS: dict[Kind, str] = {"text": "line", "fasta": "record", "table": "row"}


@dataclass(frozen=True)
class Record:
    """A line, a FASTA record or a row of each side. `lines` has the number of its first line in each file.

    A prompt and its response are both `texts` and a `conversation`, as the model may lack a template.
    A bad row that is to be skipped has only its `fault`.
    """

    number: int
    texts: dict[Side, str]
    lines: dict[Side, int]
    ends_document: bool
    conversation: Conversation | None = None
    score: float | None = None
    fault: str | None = None

    def scores_below(self, threshold: float | None) -> bool:
        return self.score is not None and threshold is not None and self.score < threshold


@dataclass(frozen=True)
class Span:
    """Some records of one block. It is small, and a worker needs nothing else to read them.

    rows: [records], their places in the block.
    """

    corpus: str
    epoch: int
    extents: Mapping[Side, Extent]
    first_record: int
    file_lines: int
    rows: Integers
    scores: Extent | None = None

    @property
    def is_fasta(self) -> bool:
        return self.extents["src"].kind == "fasta"

    @property
    def holds_documents(self) -> bool:
        """Whether, as running text, each record is a document of its own."""
        return self.extents["src"].kind != "text"

    def unit(self, side: Side) -> str:
        return UNITS[self.extents.get(side, self.extents["src"]).kind]

    def records(self) -> Iterator[Record]:
        blocks = {side: extent.read() for side, extent in self.extents.items()}
        is_fasta, is_table = self.is_fasta, self.extents["src"].kind == "table"
        scores = read_scores(self.scores, self.rows.tolist()) if self.scores else {}
        for row in self.rows.tolist():
            number, score = self.first_record + row, scores.get(row)
            texts = {side: block.texts[row] for side, block in blocks.items()}
            lines = {side: block.lines[row] for side, block in blocks.items()}
            if is_table:
                example = json.loads(texts["src"])
                score = example.get("score", score)
                yield Record(
                    number, texts_of(example), lines, True, Conversation.of(example), score, example.get(BAD)
                )
            else:
                yield Record(number, texts, lines, is_fasta or lines["src"] == self.file_lines, None, score)

    def where(self, record: Record, side: Side = "src") -> str:
        side = side if side in self.extents else "src"
        return f"{self.extents[side].path}:{record.lines[side]}"
