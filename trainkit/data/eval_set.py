"""A corpus as validation and `evaluate` read it: in full, in order, with no sampling and no filters."""

import logging
import math
from collections.abc import Callable, Iterator
from itertools import islice

from trainkit.comm import SINGLE_PROCESS, Comm, DataRank
from trainkit.config.sections.transforms import PROMPT_END
from trainkit.data.batching import BatchRule, all_gather_spans, batch_by_length, build_bucket
from trainkit.data.codec.base import TextCodec
from trainkit.data.corpus.corpora import Corpus
from trainkit.data.corpus.span import Record
from trainkit.data.encoding import (
    ALL_PROMPT,
    EMPTY,
    EQUAL_REPLIES,
    NO_RESPONSE,
    OVERLONG,
    Drops,
    EncodingRules,
)
from trainkit.data.post_training import encoder_for
from trainkit.data.prompt_set import PromptSet
from trainkit.errors import UserError
from trainkit.readers.examples import BAD
from trainkit.records import Batch

logger = logging.getLogger(__name__)

_SPANS_AT_ONCE = 64


class EvalSet:
    """An evaluation corpus. With `max_tokens`, it ends with the row that reaches that many target tokens.

    `divide` may be set to split each batch into parts that fit in memory, and `prompts` for metrics.
    """

    def __init__(
        self,
        corpus: Corpus,
        codec: TextCodec,
        context_length: int,
        rule: BatchRule,
        masks_prompts: bool | None = None,
        max_tokens: int | None = None,
    ) -> None:
        self._max_tokens = max_tokens or math.inf
        self.corpus = corpus
        self._encoder = encoder_for(
            codec, [corpus], EncodingRules(context_length, masks_prompts=masks_prompts)
        )
        self._rule = rule
        self._has_warned = False
        self.divide: Callable[[Batch], list[Batch]] = lambda batch: [batch]
        self.prompts: PromptSet | None = None

    def check_not_empty(self) -> None:
        corpus = self.corpus
        for encoded in map(self._encoder.encode, corpus.in_order("valid")):
            self._encoder.check_bad_rows(corpus.name, encoded.drops)
            if len(encoded.rows):
                break
        else:
            or_long = ", or prompts that fill the context" * (corpus.layout in ("prompts", "conversations"))
            or_long += ", or lines that match no response_patterns" * (PROMPT_END in corpus.transforms)
            raise UserError(
                f"corpus {corpus.name}: {corpus.describe_files()} holds only empty examples{or_long}"
            )

    def records(self) -> Iterator[Record]:
        spans = self.corpus.in_order("valid")
        return (record for span in spans for record in self._encoder.records(span) if not record.fault)

    def batches(self, comm: Comm = SINGLE_PROCESS, data_rank: DataRank = SINGLE_PROCESS) -> Iterator[Batch]:
        """The batches of `data_rank`. The ranks of `comm` share the tokenizing, which changes no batch."""
        codec, name, window = self._encoder.codec, self.corpus.name, self._encoder.rules.length_limit
        spans, drops, warnings = self.corpus.in_order("valid"), Drops(), dict[str, str]()
        tokens_left = self._max_tokens
        while tokens_left > 0 and (some := list(islice(spans, _SPANS_AT_ONCE))):
            encoded = all_gather_spans(map(self._encoder.encode, comm.share(some)), comm)
            bucket = build_bucket(encoded, {name: self.corpus}, window, codec)
            drops.update(bucket.drops[name])
            self._encoder.check_bad_rows(name, drops)
            warnings.update(bucket.unknown_warnings(codec))
            sources, targets = bucket.rows.source.lengths, bucket.rows.labels.lengths
            rows = int((targets.cumsum() - targets < tokens_left).sum())
            tokens_left -= int(targets.sum())
            for indices in data_rank.share(batch_by_length(sources[:rows], targets[:rows], self._rule)):
                yield from self.divide(bucket.rows.batch(indices))
        if not self._has_warned:
            self._has_warned = True
            self._warn(drops, warnings)

    def _warn(self, drops: Drops, warnings: dict[str, str]) -> None:
        window = self._encoder.rules.length_limit
        for where, warning in warnings.items():
            logger.warning("%s: %s", where, warning)
        fates = {
            BAD: "leaves out {} in bad rows",
            EMPTY: "leaves out {} with an empty line",
            EQUAL_REPLIES: "leaves out {} with two equal replies",
            OVERLONG: f"leaves out {{}} whose prompt fills all {window} tokens",
            NO_RESPONSE: "leaves out {} with none of the response_patterns",
            ALL_PROMPT: f"leaves out {{}} whose prompt fills all {window} tokens",
        }
        for reason, total in drops.counts.items():
            fate = fates.get(reason, f"counts {{}} truncated to {window} tokens").format(
                f"{total:,} example(s)"
            )
            score = "the perplexity" if self.corpus.reading == "supervised" else "validation"
            logger.warning("%s: %s %s; this is the first", drops.firsts[reason], score, fate)
