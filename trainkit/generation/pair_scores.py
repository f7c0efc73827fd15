"""Forced decoding: how likely a translation model finds given targets."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, zip_longest
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from trainkit.config.sections.inference import InferenceConfig
from trainkit.data.batching import BatchRule, batch_by_length
from trainkit.data.corpus.span import Conversation
from trainkit.errors import UserError
from trainkit.formats.description import ModelDescription
from trainkit.generation.ensemble import Ensemble
from trainkit.generation.predictor import LINES_AT_ONCE, Prediction
from trainkit.generation.request import SamplingParams
from trainkit.models.base import Model
from trainkit.records import IGNORED, Batch, Integers

logger = logging.getLogger(__name__)


class PairScorer:
    """It scores the tokens that a search would have chosen: the end token, but no language or prefix."""

    def __init__(
        self, model: Model | Ensemble, description: ModelDescription, config: InferenceConfig
    ) -> None:
        self._ensemble = model if isinstance(model, Ensemble) else Ensemble([model])
        self._config, self._limit = config, description.context_length
        self._codec = codec = description.codec.settled(config)
        self._pipeline = codec.pipeline()
        self._given = len(codec.opening(config.tgt_lang)) + len(codec.forced_ids(self._pipeline))

    def predictions(
        self, sources: Iterable[str | Conversation], targets: Iterable[str], name: str
    ) -> Iterator[Prediction]:
        """Each target, with the score that a search would give it. One that cannot be read gets NaN."""
        params = SamplingParams.from_config(self._config, end_ids=(), max_length=0)
        lines: Iterator[tuple[int, Any]] = enumerate(zip_longest(sources, targets), start=1)
        while some := list(islice(lines, LINES_AT_ONCE)):
            if ended := next((number for number, pair in some if None in pair), None):
                raise UserError(
                    f"{name} and its targets must match line for line, and one has no line {ended}"
                )
            if chat := next((number for number, (source, _) in some if not isinstance(source, str)), None):
                raise UserError(f"{name}: input {chat} is a conversation, and only plain sources are scored")
            encoded = {number: ids for number, pair in some if (ids := self.encode(*pair))}
            totals, counts = self.logprobs(list(encoded.values()))
            if not np.isfinite(totals).all():
                raise UserError("the model's scores are not finite; check it with `evaluate`")
            scores = dict(
                zip(encoded, totals / list(map(params.length_divisor, counts.tolist())), strict=True)
            )
            if lost := [number for number, _ in some if number not in scores]:
                message = "%s: %d pair(s), from line %d on, have no source or over %d tokens, and get nan"
                logger.warning(message, name, len(lost), lost[0], self._limit)
            yield from (Prediction(target, float(scores.get(number, np.nan))) for number, (_, target) in some)

    def encode(self, source: str, target: str) -> tuple[list[int], list[int]] | None:
        """None if a side is longer than the model's context, or the source has no token."""
        codec, config = self._codec, self._config
        tokens = self._pipeline.apply({"src": source, "tgt": target}).tokens
        ids = {side: codec.vocabularies[side].ids_of(each) for side, each in tokens.items()}
        read = codec.framed_source(ids["src"], config.src_lang, self._limit + 1)
        written = codec.framed_target(ids["tgt"], config.tgt_lang)
        written = written if self._given else [codec.end_id, *written]
        return (read, written) if 0 < len(read) <= self._limit and len(written) <= self._limit + 1 else None

    @torch.no_grad()
    def logprobs(self, pairs: Sequence[tuple[list[int], list[int]]]) -> tuple[NDArray[np.float64], Integers]:
        """For encoded pairs: each target's log-probability, and its number of scored tokens."""
        sources, targets = (np.array([len(each[side]) for each in pairs], np.int64) for side in (0, 1))
        given = max(self._given, 1)
        totals, counts = np.zeros(len(pairs)), targets - given
        for rows in batch_by_length(
            sources, targets, BatchRule(self._config.batch_size, self._config.batch_unit)
        ):
            read, written = zip(*(pairs[each] for each in rows), strict=True)
            labels = [[IGNORED] * (given - 1) + each[given:] for each in written]
            batch = Batch.of([each[:-1] for each in written], labels, read)
            each_token = self._ensemble.token_logprobs(batch)
            owners = np.repeat(np.arange(len(rows)), counts[rows])
            totals[rows] = np.bincount(owners, each_token.cpu().numpy(), len(rows))
        return totals, counts
