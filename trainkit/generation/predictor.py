"""From lines of text to lines of text."""

import logging
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, islice, tee
from statistics import fmean

import numpy as np
import torch

from trainkit.config.sections.inference import InferenceConfig
from trainkit.config.sections.transform_options import TransformKeys
from trainkit.data.batching import BatchRule, cut_batches
from trainkit.data.codec.base import TextCodec
from trainkit.data.corpus.span import Conversation
from trainkit.errors import UserError
from trainkit.formats.description import ModelDescription
from trainkit.formats.hf.generation import token_rules
from trainkit.generation.beam import beam_search
from trainkit.generation.decode_batch import Request
from trainkit.generation.logits import HistoryRules, Hypothesis, LogitsProcessor
from trainkit.generation.sampling import sample
from trainkit.models.transformer import NativeModel, sequence_means
from trainkit.readers.words import NEWLINE, is_blank, join_sentences, split_sentences
from trainkit.records import Batch
from trainkit.seeds import derive_seed
from trainkit.tokenization.chat.format import ChatFormat

logger = logging.getLogger(__name__)

LINES_AT_ONCE = 4096
"""Lines that are read together, and sorted by length to make batches."""

_RATIO_SLACK = 5
# Without a limit of the user's, a translation this much longer than its source is taken for a runaway.
_RUNAWAY_RATIO, _RUNAWAY_SLACK = 4, 40
# A language model may fill its context, within these bounds.
_USUAL_OUTPUT, _LONGEST_OUTPUT = 250, 8192
# However short a line is, each of its hypotheses needs a row of logits.
_LEAST_LINE_COST = 8

_Piece = tuple[Request | None, list[Hypothesis]]


@dataclass(frozen=True)
class Prediction:
    """`estimate` is the estimator's, if the model has one and scores are asked for."""

    text: str
    score: float
    estimate: float | None = None

    @property
    def with_scores(self) -> str:
        return "\t".join(
            [self.text, *(f"{each:.4f}" for each in (self.score, self.estimate) if each is not None)]
        )


def chat_format(codec: TextCodec, config: InferenceConfig) -> ChatFormat | None:
    """The template that prompts go through, if they do. Refuses `chat` for a model without one."""
    chat = None if config.chat is False else codec.chat
    if chat is None and config.chat:
        raise UserError("this model has no chat template; leave out --chat")
    return chat


class Predictor:
    """A corpus's `transforms` and `keys` replace the model's own, and the affixes that `config` names."""

    def __init__(
        self,
        model: NativeModel,
        description: ModelDescription,
        config: InferenceConfig,
        transforms: Sequence[str] | None = None,
        keys: TransformKeys | None = None,
    ) -> None:
        self._model = model
        self._codec = codec = description.codec.settled(config) if transforms is None else description.codec
        self._context_length = description.context_length
        self._config = config
        self._estimator = model.estimator if config.with_score else None
        self._chat = chat_format(codec, config)
        pipeline = codec.pipeline(transforms, keys)
        self._pipeline = pipeline.only() if self._chat else pipeline
        # A line that is to be continued has not reached its suffix yet.
        self._reading = self._pipeline.without("suffix") if codec.continues_lines else self._pipeline
        self._forced = codec.forced_ids(self._pipeline)
        unknown = codec.output_vocabulary.unknown_id
        banned = [unknown] if config.ban_unk_token and unknown is not None else []
        tokens = token_rules(description.lineage.generation if description.lineage else {}, codec.end_ids)
        self._rules = LogitsProcessor(
            config,
            codec.end_ids,
            [*codec.unwritable_ids(), *banned, *(each for each in tokens.banned if each < codec.sizes[1])],
            HistoryRules(config.repetition_penalty, replace(tokens, banned=())),
            lambda ids: codec.decode_output(ids, pipeline.only(), ids).replace(NEWLINE, "\n"),
        )
        self.is_stopped: Callable[[], bool] = lambda: False

    def predict(
        self,
        lines: Iterable[str | Conversation],
        name: str | None = None,
        at_once: int = LINES_AT_ONCE,
        *,
        unit: str = "line",
        repeats: Iterable[int] | None = None,
    ) -> Iterator[list[Prediction]]:
        """Exactly `n_best` predictions for each line, in order.

        With a `name`, warnings name the lines that lose anything, counting them as `unit`s. `repeats` stand
        for `repeats_among(lines)`, if those are a share of more.
        """
        if repeats is None:
            lines, copies = tee(lines)
            repeats = repeats_among(copies) if self._config.strategy == "sample" else (0 for _ in copies)
        numbered, alarm = enumerate(zip(lines, repeats, strict=True), start=1), None
        while some := list(islice(numbered, at_once)):
            by_line = {
                number: self._requests(
                    line,
                    f"{name}:{number}: this line" if unit == "line" else f"{name}: {unit} {number}",
                    repeat,
                )
                for number, (line, repeat) in some
            }
            requests = [each for own in by_line.values() for each in own if each]
            if name and not alarm and (alarm := self._alarm(requests)):
                logger.warning("%s: %s", name, alarm)
            found = iter(self._search(requests))
            results = {
                number: [(each, next(found) if each else []) for each in own]
                for number, own in by_line.items()
            }
            if name:
                self._warn_of_unreadable(name, unit, {number: line for number, (line, _) in some})
                self._warn_of_losses(name, unit, results)
            yield from map(self._predictions, results.values())

    def _warn_of_unreadable(self, name: str, unit: str, lines: dict[int, str | Conversation]) -> None:
        texts = {
            number: self._reading.rewrite({"src": line}, None)[0]["src"]
            for number, line in lines.items()
            if isinstance(line, str)
        }
        found = {
            number: own for number, text in texts.items() if (own := self._codec.unreadable(text, "src"))
        }
        if found:
            characters = " ".join(sorted({each for own in found.values() for each in own}))
            logger.warning(
                "%s: %s %s: the model cannot read %s", name, unit, _as_ranges(list(found)), characters
            )

    def _warn_of_losses(self, name: str, unit: str, results: dict[int, list[_Piece]]) -> None:

        def warn(fault: str, suffers: Callable[[list[_Piece]], bool]) -> None:
            if numbers := [number for number, pieces in results.items() if suffers(pieces)]:
                logger.warning("%s: %s %s: %s", name, unit, _as_ranges(numbers), fault)

        warn(f"translated in pieces, being over {self._context_length} tokens", lambda own: len(own) > 1)
        warn(
            "the output was cut at its limit; --max-length sets another",
            lambda own: any(each.is_cut for _, found in own for each in found),
        )

    def _predictions(self, pieces: list[_Piece]) -> list[Prediction]:
        """The nth of a line is made of the nth of each of its pieces, and has the mean of their scores."""
        filler = Prediction("", -np.inf, np.nan if self._estimator else None)
        lists = [
            [self._as_text(each, request) for each in found] + [filler] * (self._config.n_best - len(found))
            for request, found in pieces
            if request
        ]
        if len(pieces) == 1 or not lists:
            return lists[0] if lists else [replace(filler, score=0.0)] * self._config.n_best
        predictions = []
        for own in zip(*lists, strict=True):
            texts = (each.text for each in own)
            text = join_sentences([next(texts) if request else NEWLINE for request, _ in pieces])
            estimate = fmean(each.estimate or 0 for each in own) if self._estimator else None
            predictions.append(Prediction(text, fmean(each.score for each in own), estimate))
        return predictions

    def _alarm(self, requests: list[Request]) -> str | None:
        ids = [token for each in requests for token in each.source or each.prefix[1:]]
        return self._codec.vocabularies["src"].alarm(np.array(ids, dtype=np.int64))

    def _as_text(self, hypothesis: Hypothesis, request: Request) -> Prediction:
        continued = [] if self._chat or request.source else request.prefix[: -len(self._forced) or None]
        text = self._codec.decode_output([*self._forced, *hypothesis.ids], self._pipeline, continued)
        return Prediction(text, hypothesis.score, self._estimate(hypothesis, request))

    @torch.no_grad()
    def _estimate(self, hypothesis: Hypothesis, request: Request) -> float | None:
        """Reads the output as training would read it as a target."""
        if self._estimator is None:
            return None
        inputs = np.array([*request.prefix, *hypothesis.ids][: self._model.architecture.n_positions])
        source, source_lengths = (
            (np.array(request.source), np.array([len(request.source)])) if request.source else (None, None)
        )
        batch = Batch(source, source_lengths, inputs, inputs, np.array([len(inputs)]), rows=1)
        hidden = self._model(batch)
        return float(self._estimator(sequence_means(hidden, batch.target_lengths).to(hidden.dtype)))

    def _ids(self, line: str | Conversation, subject: str) -> tuple[list[int], list[int]]:
        """What the decoder opens with whatever the line's length, and the line's own ids."""
        codec, config = self._codec, self._config
        if self._chat is None and isinstance(line, str):
            is_empty = codec.translates and is_blank(line)
            return codec.opening(config.tgt_lang), [] if is_empty else codec.encode_input(line, self._reading)
        if self._chat is None:
            raise UserError(f"{subject} is a conversation, which needs a chat template, and no --raw")
        if isinstance(line, str):
            line = Conversation([{"role": "user", "content": line.replace(NEWLINE, "\n")}])
        try:
            ids = self._chat.prompt(*line.unanswered(config.system_prompt))
            return [], self._chat.tokenizer.within(ids, codec.sizes[0])
        except UserError as error:
            raise UserError(f"{subject} cannot be put in the chat template: {error}") from error

    def _requests(self, line: str | Conversation, subject: str, repeat: int) -> list[Request | None]:
        """One for each piece of the line. None stands for a line break between two of them."""
        codec, config = self._codec, self._config
        opening, ids = self._ids(line, subject)
        if not codec.translates:
            prefix = [*opening, *ids, *self._forced] or [codec.end_id]
            if len(prefix) > (reach := self._model.architecture.n_positions or self._context_length):
                raise UserError(
                    f"{subject} has {len(prefix)} tokens, and the model reads {reach}; shorten it"
                )
            return [Request([], prefix, self._limit(0, len(prefix)), repeat)]
        prefix = [*opening, *self._forced] or [codec.end_id]
        room = self._context_length - len(codec.framed_source([], config.src_lang, self._context_length))
        parts: list[list[int] | None] = [ids] if ids else []
        if len(ids) > room:
            pieces = split_sentences(str(line), lambda text: len(self._ids(text, subject)[1]) <= room)
            parts = [None if each == NEWLINE else self._ids(each, subject)[1] for each in pieces]
        sources = (
            each and codec.framed_source(each, config.src_lang, self._context_length)
            for each in parts
            if each != []
        )
        return [
            Request(each, prefix, self._limit(len(each), len(prefix)), repeat) if each else None
            for each in sources
        ]

    def _limit(self, source: int, prefix: int) -> int:
        """The most tokens to add, given the numbers of those."""
        config, ratio = self._config, self._config.max_length_ratio
        limit = config.max_length
        if source and ratio:
            limit = min(limit or sys.maxsize, int(ratio * source) + _RATIO_SLACK)
        elif source and ratio is None and limit is None:
            limit = _RUNAWAY_RATIO * source + _RUNAWAY_SLACK
        elif limit is None:
            limit = min(max(self._context_length - prefix, _USUAL_OUTPUT), _LONGEST_OUTPUT)
        positions = self._model.architecture.n_positions
        return min(max(limit, config.min_length), positions - prefix + 1 if positions else sys.maxsize)

    @torch.no_grad()
    def _search(self, requests: list[Request]) -> list[list[Hypothesis]]:
        config = self._config
        search = beam_search if config.strategy == "beam" else sample
        usual = config.max_length or _USUAL_OUTPUT
        costs = np.array(
            [
                max(_LEAST_LINE_COST, len(each.source) or len(each.prefix) + min(each.limit, usual))
                for each in requests
            ],
            dtype=np.int64,
        )
        results: dict[int, list[Hypothesis]] = {}
        for batch in cut_batches(costs, costs, BatchRule(config.batch_size, config.batch_unit)):
            if self.is_stopped():
                break
            indices = batch.tolist()
            results.update(
                zip(
                    indices,
                    search(self._model, [requests[index] for index in indices], self._rules),
                    strict=True,
                )
            )
        return [results.get(index, []) for index in range(len(requests))]


def repeats_among(lines: Iterable[str | Conversation]) -> Iterator[int]:
    """For each line, how many equal ones came before it."""
    counts = Counter[int]()
    for line in lines:
        yield counts[key := derive_seed(repr(line))]
        counts[key] += 1


def _as_ranges(numbers: list[int]) -> str:
    """[1, 2, 3, 7] -> `1-3, 7`"""
    runs = (
        [number for _, number in run]
        for _, run in groupby(enumerate(numbers), lambda each: each[1] - each[0])
    )
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
