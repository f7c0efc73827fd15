"""An entry of the `data:` section: one corpus."""

from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import Field

from trainkit.config.sections.transform_options import TransformKeys
from trainkit.config.sections.transforms import (
    ListedTransform,
    transform_conflicts,
)
from trainkit.options import Diagnostic, OneOrMore, Positive, Section, Text, option

Role = Literal[
    "src",
    "tgt",
    "text",
    "prompt",
    "response",
    "messages",
    "system",
    "tools",
    "score",
    "reasoning",
    "history",
    "chosen",
    "rejected",
    "label",
    "margin",
]
Paths = Annotated[OneOrMore[Text], Field(min_length=1)]

PATH_KEYS = ("path", "path_src", "path_tgt", "path_txt", "path_sco")


def is_validation(corpus_name: str) -> bool:
    return corpus_name == "valid" or corpus_name.startswith("valid_")


class CorpusSource(Section):
    """Where a corpus is, and how it is read."""

    path: Paths | None = option(None, "Examples by row, in JSON Lines, JSON, CSV, TSV or Parquet.")
    fields: dict[Role, Text] = option(
        {},
        "The column of `path` for each role, as in `{prompt: question, response: answer}`. Unset: by name.",
    )
    on_bad_row: Literal["error", "skip"] = option(
        "error", "Whether a row of `path` that cannot be read ends the run, or is counted and left out."
    )
    path_src: Paths | None = option(None, "The source side, or a language model's lines.")
    path_tgt: Paths | None = option(None, "The target side, line for line with `path_src`.")
    path_txt: Paths | None = option(None, "Running text, packed into windows. Each file is a document.")
    path_sco: Paths | None = option(None, "A score for each example, one per line.")
    weight: Positive = option(1, "Lines taken from this corpus in each round-robin turn.")
    transforms: OneOrMore[ListedTransform] | None = option(None, "Replaces the recipe's list of transforms.")
    valid_fraction: float = option(
        0.0, "The fraction held out for validation: evenly spread, or running text's end.", ge=0, lt=1
    )


class CorpusConfig(TransformKeys, CorpusSource):
    """A corpus. Each path is a file, a folder, a glob or a list of those, plain or compressed.

    A record of a FASTA file counts as one line, and in running text as a document.
    """

    @property
    def paths(self) -> dict[str, list[str]]:
        return {key: getattr(self, key) for key in PATH_KEYS if getattr(self, key)}

    @property
    def has_scores(self) -> bool:
        return bool(self.path_sco) or "score" in self.fields

    @property
    def has_answers(self) -> bool:
        """Whether it may hold two sides. A tabular file's columns decide, once it is read."""
        return bool(self.path_tgt or self.path)

    def conflicts(self) -> Iterator[Diagnostic]:
        yield from transform_conflicts(self.transforms or [])
        if self.path_sco and self.path_txt:
            yield Diagnostic("path_sco", "scores examples, and running text has none; use path_src")
        if self.path_sco and "score" in self.fields:
            yield Diagnostic(
                "path_sco", "cannot be combined with a `score` among the fields; keep one of the two"
            )
        if self.path_txt and (self.path_src or self.path_tgt):
            yield Diagnostic(
                "path_txt", "cannot be combined with path_src and path_tgt; make them two corpora"
            )
        if self.path and (self.path_src or self.path_tgt or self.path_txt):
            yield Diagnostic(
                "path", "cannot be combined with path_src, path_tgt and path_txt; make them two corpora"
            )
        if not (self.path or self.path_txt or self.path_src):
            message = "is missing: a corpus needs path_src, path_txt or path"
            yield Diagnostic("path_src", message, ("path_txt", "path"))
        if self.on_bad_row == "skip" and not self.path:
            yield Diagnostic("on_bad_row", "is for the rows of a table, so it needs path", ("path",))
        if self.fields and not self.path:
            yield Diagnostic("fields", "names the columns of a table, so it needs path", ("path",))
