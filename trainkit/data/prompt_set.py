"""A corpus as metrics read it: prompts to answer, each with its reference and its row's columns."""

import logging
from collections.abc import Collection
from copy import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from trainkit.config.sections.inference import InferenceConfig
from trainkit.config.sections.metrics import NAMED_METRICS
from trainkit.data.codec.base import TextCodec
from trainkit.data.corpus.corpora import Corpus, Prompting, open_corpus
from trainkit.data.corpus.span import Conversation
from trainkit.data.encoding import OVERLONG, Drops, EncodingRules
from trainkit.data.post_training import encoder_for
from trainkit.errors import UserError
from trainkit.readers.examples import BAD
from trainkit.readers.words import NEWLINE
from trainkit.records import Answer

logger = logging.getLogger(__name__)

_NO_LIMIT = 2**31


@dataclass(frozen=True)
class PromptSet:
    """`rows` are as GRPO's rewards get them: each has `prompt`, `reference`, `columns` and `where` it is."""

    corpus: Corpus
    rows: list[dict[str, Any]]
    is_chat: bool

    @classmethod
    def read(
        cls,
        corpus: Corpus,
        codec: TextCodec,
        inference: InferenceConfig,
        metrics: Collection[Any],
        longest: int,
        cache: Path,
    ) -> "PromptSet":
        """Refuses a row that lacks what `metrics` need. A language model reads `longest` tokens."""
        is_dialogue = corpus.layout in ("prompts", "conversations")
        is_chat = codec.chat is not None and (is_dialogue or inference.chat is not False)
        prompts = _as_prompts(corpus, cache)
        prompts.prompting = Prompting(inference.system_prompt, _answer_needed(metrics))
        if prompts.layout != "conversations":
            prompts.layout = "prompts" if is_chat else "pairs"
        # A translation model takes a long source in pieces.
        encoder = encoder_for(codec, [prompts], EncodingRules(_NO_LIMIT if codec.translates else longest))
        rows, drops = list[dict[str, Any]](), Drops()
        for encoded in map(encoder.encode, prompts.in_order("valid")):
            drops.update(encoded.drops)
            if count := len(encoded.rows):
                rows += list(encoded.rows.batch(np.arange(count)).by_sequence["extra"])
        encoder.check_bad_rows(corpus.name, drops)
        if not rows:
            fault = f"{corpus.describe_files()} holds no prompt that the metrics can use"
            raise UserError(f"corpus {corpus.name}: {fault}; each is empty, in a bad row or too long")
        for reason, count in drops.counts.items():
            why = {BAD: "in bad rows", OVERLONG: f"that fill all {longest} tokens"}.get(
                reason, "with no text"
            )
            message = "%s: the metrics leave out %d prompt(s) %s; this is the first"
            logger.warning(message, drops.firsts[reason], count, why)
        return cls(prompts, rows, is_chat)

    @property
    def columns(self) -> set[str]:
        return {name for row in self.rows for name in row["columns"]}

    def inputs(self) -> list[str | Conversation]:
        """The prompts, as a `Predictor` takes them."""
        turns = (Conversation(*row["conversation"]) for row in self.rows)
        return [
            each if self.is_chat else each.messages[0]["content"].replace("\n", NEWLINE) for each in turns
        ]


def _as_prompts(corpus: Corpus, cache: Path) -> Corpus:
    """Supervised training keeps none of a table's other columns, so such a table is read again."""
    if corpus.config.path and corpus.reading in ("supervised", "replies"):
        return open_corpus(corpus.name, corpus.config, corpus.transforms, cache, reading="prompts")
    prompts = copy(corpus)
    prompts.reading = "prompts"
    return prompts


def _answer_needed(metrics: Collection[Any]) -> Answer | None:
    if "final_number" in metrics:
        return "number"
    return "text" if any(each in metrics for each in NAMED_METRICS) else None
