"""Records, and the spans in which they are read."""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from trainkit.config.sections.tokenizers import Side
from trainkit.data.corpus.index import Extent, FileIndex, Kind
from trainkit.readers.conversations import is_trained
from trainkit.readers.examples import BAD, read_score
from trainkit.records import Integers

_CHECKED_FOLDER = "scores-1"

UNITS: dict[Kind, str] = {"text": "line", "fasta": "record", "table": "row"}
_SIDES: dict[str, Side] = {"src": "src", "text": "src", "prompt": "src", "tgt": "tgt", "response": "tgt"}


class Conversation(NamedTuple):
    """A table's example as a chat template takes it."""

    messages: list[dict[str, Any]]
    tools: list[Any] | None = None

    @classmethod
    def of(cls, example: dict[str, Any]) -> "Conversation | None":
        if "messages" in example:
            return cls(example["messages"], example.get("tools"))
        if "prompt" not in example:
            return None
        turns = [("system", example.get("system") or None)]
        for prompt, response in (*example.get("history", ()), (example["prompt"], example.get("response"))):
            turns += [("user", prompt), ("assistant", response)]
        messages = [{"role": role, "content": text} for role, text in turns if text is not None]
        if "reasoning" in example:
            messages[-1]["reasoning_content"] = example["reasoning"]
        return cls(messages)

    @property
    def beyond_plain_text(self) -> str | None:
        """What it has that only a chat template can write."""
        if self.messages[0]["role"] == "system":
            return "a system prompt"
        return "a history" if len(self.messages) > 2 else "reasoning" if len(self.messages[-1]) > 2 else None

    def unanswered(self, system: str | None) -> "Conversation":
        """Without the replies at its end, and with `system` as its system turn if it has none."""
        messages = list(self.messages)
        while len(messages) > 1 and messages[-1]["role"] == "assistant":
            messages.pop()
        if system and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": system})
        return Conversation(messages, self.tools)


def texts_of(example: dict[str, Any]) -> dict[Side, str]:
    """What a model is given, and what it is to answer. Of a conversation, only emptiness can be read here."""
    if "messages" not in example:
        return {side: example[role] for role, side in _SIDES.items() if role in example}
    replies = filter(is_trained, example["messages"])
    said = (json.dumps(each["tool_calls"]) if each.get("tool_calls") else each["content"] for each in replies)
    return {"src": " ".join(said)}


@dataclass(frozen=True)
class Record:
    """A line, a FASTA record or a row of each side. `lines` has the number of its first line in each file.

    A prompt and its response are both `texts` and a `conversation`, as the model may lack a template.
    A bad row that is to be skipped has only its `fault`. In post-training, it may have the record of a
    `rejected` reply, and the `extra` of its example.
    """

    number: int
    texts: dict[Side, str]
    lines: dict[Side, int]
    ends_document: bool
    conversation: Conversation | None = None
    score: float | None = None
    fault: str | None = None
    rejected: "Record | None" = None
    extra: dict[str, Any] | None = None

    def scores_below(self, threshold: float | None) -> bool:
        return self.score is not None and threshold is not None and self.score < threshold


@dataclass(frozen=True)
class Span:
    """Some records of one block. It is small, and a worker needs nothing else to read them.

    rows: [records], their places in the block.
    neighbours: under `docify`, the places of all the block's records that may be joined with them, in order.
    """

    corpus: str
    epoch: int
    extents: Mapping[Side, Extent]
    first_record: int
    file_lines: int
    rows: Integers
    scores: Extent | None = None
    neighbours: Integers | None = None

    @property
    def is_fasta(self) -> bool:
        return self.extents["src"].kind == "fasta"

    @property
    def holds_documents(self) -> bool:
        """Whether, as running text, each record is a separate document."""
        return self.extents["src"].kind != "text"

    def unit(self, side: Side) -> str:
        return UNITS[self.extents.get(side, self.extents["src"]).kind]

    def records(self) -> Iterator[Record]:
        blocks = {side: extent.read() for side, extent in self.extents.items()}
        is_fasta, is_table = self.is_fasta, self.extents["src"].kind == "table"
        scores = _read_scores(self.scores, self.rows.tolist()) if self.scores else {}
        for row in self.rows.tolist():
            number, score = self.first_record + row, scores.get(row)
            texts = {side: block.texts[row] for side, block in blocks.items()}
            lines = {side: block.lines[row] for side, block in blocks.items()}
            if is_table:
                example = json.loads(texts["src"])
                score = example.get("score", score)
                record = Record(
                    number, texts_of(example), lines, True, Conversation.of(example), score, example.get(BAD)
                )
                if "extra" in example:
                    worse = example.get("rejected")
                    rejected = worse and replace(
                        record, texts=texts_of(worse), conversation=Conversation.of(worse)
                    )
                    record = replace(record, rejected=rejected, extra=example["extra"])
                yield record
            else:
                yield Record(number, texts, lines, is_fasta or lines["src"] == self.file_lines, None, score)

    def where(self, record: Record, side: Side = "src") -> str:
        side = side if side in self.extents else "src"
        return f"{self.extents[side].path}:{record.lines[side]}"


def _read_scores(extent: Extent, rows: Iterable[int]) -> dict[int, float]:
    block, name = extent.read(), str(extent.path)
    return {row: read_score(block.texts[row], f"{name}:{block.lines[row]}") for row in rows}


def check_scores(index: FileIndex, cache: Path) -> None:
    """Parses a `path_sco` file once, so that a bad score stops a run at its start, not hours later."""
    mark = cache / _CHECKED_FOLDER / f"{index.fingerprint}-{index.lines}"
    if mark.exists():
        return
    for block, first in enumerate(range(0, index.lines, index.block_lines)):
        _read_scores(index.extent(block), range(min(index.block_lines, index.lines - first)))
    with suppress(OSError):
        mark.parent.mkdir(exist_ok=True)
        mark.touch()
