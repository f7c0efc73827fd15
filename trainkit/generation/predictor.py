"""Text in and text out: tokenizes lines, batches them for a `Generator`, and detokenizes its outputs."""

import logging
import re
import sys
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import groupby, islice, tee
from statistics import fmean

import numpy as np
import torch

from trainkit.config.sections.inference import InferenceConfig
from trainkit.config.sections.transform_options import TransformKeys
from trainkit.data.codec.base import TextCodec
from trainkit.data.corpus.span import Conversation
from trainkit.errors import UserError
from trainkit.formats.description import ModelDescription
from trainkit.formats.hf.generation import token_rules
from trainkit.generation.generator import Generator
from trainkit.generation.request import Completion, FinishReason, Request, SamplingParams
from trainkit.models.base import Model
from trainkit.models.transformer import sequence_means
from trainkit.readers.words import NEWLINE, is_blank, join_sentences, split_sentences
from trainkit.records import Batch
from trainkit.seeds import derive_seed
from trainkit.tokenization.chat.format import ChatFormat

logger = logging.getLogger(__name__)

LINES_AT_ONCE = 4096
"""Lines that are read together, and sorted by length to make batches."""

_BYTE_TOKEN = re.compile("<0x[0-9A-F]{2}>")
_RATIO_SLACK = 5
# Unless the user sets a limit, a translation this much longer than its source counts as a runaway.
_RUNAWAY_RATIO, _RUNAWAY_SLACK = 4, 40
# A runaway is nearly always a loop, which is taken to begin where so many tokens first come again.
_LOOP_TOKENS = 4
# A language model may fill its context, within these bounds.
_USUAL_OUTPUT, _LONGEST_OUTPUT = 250, 8192
# However short a line is, each of its hypotheses needs a row of logits.
_LEAST_LINE_COST = 8
# Lines join once the batch is down to this share. Joining one by one, each would need a pass for its prompt.
_REFILL_SHARE = 0.25

# A part of a line, and its outputs. None stands for a line break between two parts.
Piece = tuple[Request | None, list[Completion]]


class PromptTooLong(UserError):
    pass


@dataclass(frozen=True)
class Prediction:
    """One output. `estimate` is the quality estimator's, if the model has one and scores are asked for."""

    text: str
    score: float
    estimate: float | None = None
    finish_reason: FinishReason = "stop"

    @property
    def with_scores(self) -> str:
        scores = [f"{each:.4f}" for each in (self.score, self.estimate) if each is not None]
        return "\t".join([self.text, *scores])


def chat_format(codec: TextCodec, config: InferenceConfig) -> ChatFormat | None:
    """The chat template to apply to prompts, if any. Raises if `chat` is set and the model has none."""
    chat = None if config.chat is False else codec.chat
    if chat is None and config.chat:
        raise UserError("this model has no chat template; leave out --chat")
    return chat


class Predictor:
    """Translates, continues or answers lines of text, for `predict` and for validation.

    Given a corpus's `transforms` and `keys`, it applies those in place of the model's transforms and of the
    prefixes and suffixes in `config`. Once `is_stopped` returns true, the remaining outputs are empty.
    """

    def __init__(
        self,
        model: Model,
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
        self._input_pipeline = self._pipeline.without("suffix") if codec.continues_lines else self._pipeline
        self._forced = codec.forced_ids(self._pipeline)
        unknown = codec.output_vocabulary.unknown_id
        rules = token_rules(description.lineage.generation if description.lineage else {}, codec.end_ids)
        banned = (
            *codec.unwritable_ids(),
            *([unknown] if config.ban_unk_token and unknown is not None else []),
            *(each for each in rules.banned if each < codec.sizes[1]),
        )
        params = SamplingParams.from_config(
            config,
            end_ids=tuple(codec.end_ids),
            max_length=0,  # Set for each request.
            stop=self._has_stop_string if config.stop_strings else None,
            token_rules=replace(rules, banned=banned),
        )
        self._params_for = cache(lambda max_length: replace(params, max_length=max_length))
        self._tokenizer_only = pipeline.only()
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

        With a `name`, warnings list the lines that lose anything, counting them as `unit`s. If `lines` are
        one rank's shard, `repeats` is the same shard of `repeats_among` all the lines.
        """
        if repeats is None:
            lines, copies = tee(lines)
            repeats = repeats_among(copies) if self._config.strategy == "sample" else (0 for _ in copies)
        numbered, vocabulary_warning = enumerate(zip(lines, repeats, strict=True), start=1), None
        while chunk := list(islice(numbered, at_once)):
            by_line = {
                number: self.requests_for(
                    line, f"{name}:{number}: this line" if unit == "line" else f"{name}: {unit} {number}"
                )
                for number, (line, _) in chunk
            }
            requests = [(each, repeat) for number, (_, repeat) in chunk for each in by_line[number] if each]
            if name and not vocabulary_warning:
                ids = np.array([i for each, _ in requests for i in each.source or each.prompt[1:]], np.int64)
                if vocabulary_warning := self._codec.vocabularies["src"].unknown_warning(ids):
                    logger.warning("%s: %s", name, vocabulary_warning)
            outputs = iter(self._generate(requests))
            results = {
                number: [(each, next(outputs) if each else []) for each in pieces]
                for number, pieces in by_line.items()
            }
            if name:
                self._warn_of_unreadable(name, unit, {number: line for number, (line, _) in chunk})
                self._warn_of_length(name, unit, results)
            yield from map(self.predictions_of, results.values())

    def _tokenize(self, line: str | Conversation, subject: str) -> tuple[list[int], list[int]]:
        """The decoder's start tokens, and the line's tokens. `subject` names the line in errors."""
        codec, config = self._codec, self._config
        if self._chat is None and isinstance(line, str):
            is_empty = codec.translates and is_blank(line)
            opening = codec.opening(config.tgt_lang)
            return opening, [] if is_empty else codec.encode_input(line, self._input_pipeline)
        if self._chat is None:
            raise UserError(f"{subject} is a conversation, which needs a chat template, and no --raw")
        if isinstance(line, str):
            line = Conversation([{"role": "user", "content": line.replace(NEWLINE, "\n")}])
        try:
            ids = self._chat.prompt(*line.unanswered(config.system_prompt))
            return [], self._chat.tokenizer.within(ids, codec.sizes[0])
        except UserError as error:
            raise UserError(f"{subject} cannot be put in the chat template: {error}") from error

    def requests_for(self, line: str | Conversation, subject: str) -> list[Request | None]:
        """One for each piece of the line: a source that is too long is split. None is a line break."""
        codec, config = self._codec, self._config
        opening, ids = self._tokenize(line, subject)
        if not codec.translates:
            prompt = [*opening, *ids, *self._forced] or [codec.end_id]
            self.check_fits(prompt, subject)
            return [self.request(prompt, None)]
        prompt = [*opening, *self._forced] or [codec.end_id]
        room = self._context_length - len(codec.framed_source([], config.src_lang, self._context_length))
        parts: list[list[int] | None] = [ids] if ids else []
        if len(ids) > room:
            pieces = split_sentences(str(line), lambda text: len(self._tokenize(text, subject)[1]) <= room)
            parts = [None if each == NEWLINE else self._tokenize(each, subject)[1] for each in pieces]
        sources = (
            each and codec.framed_source(each, config.src_lang, self._context_length)
            for each in parts
            if each != []
        )
        return [self.request(prompt, each) if each else None for each in sources]

    @property
    def most_tokens(self) -> int:
        """In a language model's prompt."""
        return self._model.architecture.n_positions or self._context_length

    def check_fits(self, prompt: Sequence[int], subject: str) -> None:
        if len(prompt) > self.most_tokens:
            fault = f"{subject} has {len(prompt)} tokens, and the model reads {self.most_tokens}"
            raise PromptTooLong(f"{fault}; shorten it")

    def request(self, prompt: list[int], source: list[int] | None) -> Request:
        """Sets `max_length` from the lengths of the prompt and the source."""
        config, ratio = self._config, self._config.max_length_ratio
        limit = config.max_length
        if source and ratio:
            limit = min(limit or sys.maxsize, int(ratio * len(source)) + _RATIO_SLACK)
        elif source and ratio is None and limit is None:
            limit = _RUNAWAY_RATIO * len(source) + _RUNAWAY_SLACK
        elif limit is None:
            limit = min(max(self._context_length - len(prompt), _USUAL_OUTPUT), _LONGEST_OUTPUT)
        limit = max(limit, config.min_length)
        if positions := self._model.architecture.n_positions:
            limit = min(limit, positions - len(prompt) + 1)
        return Request(prompt, source, self._params_for(limit))

    def _generate(self, requests: list[tuple[Request, int]]) -> list[list[Completion]]:
        """Up to `n_best` outputs for each request, which comes with its line's count from `repeats_among`."""
        config, generator = self._config, Generator(self._model)
        usual = config.max_length or _USUAL_OUTPUT
        lengths = [
            len(each.source) if each.source else len(each.prompt) + min(each.params.max_length, usual)
            for each, _ in requests
        ]
        costs = np.maximum(np.array(lengths, np.int64), _LEAST_LINE_COST)
        waiting = deque(np.argsort(costs, kind="stable").tolist())
        sizes = costs.tolist() if config.batch_unit == "tokens" else [1] * len(requests)
        refill_at = config.batch_size * _REFILL_SHARE * generator.shares_passes
        ids: list[list[int]] = [[] for _ in requests]
        owners, done, load = dict[int, int](), dict[int, Completion](), 0
        while (waiting or generator.has_requests) and not self.is_stopped():
            is_refilled = load <= refill_at
            # A line over the budget goes alone.
            while is_refilled and waiting and (not load or load + sizes[waiting[0]] <= config.batch_size):
                index = waiting.popleft()
                ids[index] = [generator.add(each) for each in self._samples(*requests[index])]
                owners |= dict.fromkeys(ids[index], index)
                load += sizes[index]
            for delta in generator.step(streams=False):
                if delta.completion:
                    done[delta.request_id], index = delta.completion, owners[delta.request_id]
                    load -= sizes[index] * all(each in done for each in ids[index])
        bests = ([done[each] for each in samples if each in done] for samples in ids)
        return [[each for best in found for each in (best, *best.runners_up)] for found in bests]

    def _samples(self, request: Request, repeat: int) -> list[Request]:
        """A request for each sample. Its seed depends on the line's content, not on its position."""
        config, count = self._config, self._config.n_best
        if config.strategy != "sample":
            return [request]
        return [
            sampled(request, config.seed, f"{repeat}.{index}" if repeat else index) for index in range(count)
        ]

    def _has_stop_string(self, ids: Sequence[int]) -> bool:
        """Whether the last token has completed a stop string."""
        strings = self._config.stop_strings
        # Each token holds a byte at least.
        tail = ids[-max(len(each.encode()) for each in strings) - 1 :]
        text = self._codec.decode_output(tail, self._tokenizer_only, tail).replace(NEWLINE, "\n")
        return any(each in text for each in strings)

    def predictions_of(self, pieces: list[Piece]) -> list[Prediction]:
        """A line's `n_best` predictions. The nth joins the nth of each piece, and averages their scores."""
        filler = Prediction("", -np.inf, np.nan if self._estimator else None)
        lists = [
            [self._as_text(each, request) for each in found] + [filler] * (self._config.n_best - len(found))
            for request, found in pieces
            if request
        ]
        if len(pieces) == 1 or not lists:
            return lists[0] if lists else [replace(filler, score=0.0)] * self._config.n_best
        predictions = []
        for parts in zip(*lists, strict=True):
            texts = (each.text for each in parts)
            text = join_sentences([next(texts) if request else NEWLINE for request, _ in pieces])
            estimate = fmean(each.estimate or 0 for each in parts) if self._estimator else None
            reason = min(each.finish_reason for each in parts)  # `length`, if any part was cut.
            predictions.append(Prediction(text, fmean(each.score for each in parts), estimate, reason))
        return predictions

    def _as_text(self, completion: Completion, request: Request) -> Prediction:
        ids = completion.tokens
        if ids and ids[-1] in request.params.end_ids:
            ids = ids[:-1]
        has_default_limit = self._config.max_length is None and self._config.max_length_ratio is None
        if request.source and has_default_limit and completion.finish_reason == "length":
            ids = _before_loop(ids)
        text = self.text_of(ids, request)
        return Prediction(text, completion.score, self._estimate(ids, request), completion.finish_reason)

    def text_of(self, ids: Sequence[int], request: Request) -> str:
        """The start of a request's output, as one line."""
        continued = [] if self._chat or request.source else request.prompt[: -len(self._forced) or None]
        text = self._codec.decode_output([*self._forced, *ids], self._pipeline, continued)
        return self._codec.cleaned_up(text)

    def spelled(self, ids: Sequence[int], after: Sequence[int]) -> str:
        """What `ids` add to the text of the tokens before them, by the tokenizer alone."""
        before, both = (
            self._codec.decode_output(each, self._tokenizer_only) for each in (after, [*after, *ids])
        )
        return both[len(before) :].replace(NEWLINE, "\n")

    def is_byte(self, token: int) -> bool:
        return _BYTE_TOKEN.fullmatch(self._codec.output_vocabulary.tokens[token]) is not None

    @property
    def rewrites_output(self) -> bool:
        """Whether a later token may change an output's earlier text."""
        others = set(self._codec.transforms) - {"sentencepiece", "huggingface_tokenize", "characters"}
        return bool(others and not self._chat) or self._codec.cleaned_up("a .") != "a ."

    @torch.no_grad()
    def _estimate(self, ids: list[int], request: Request) -> float | None:
        """The estimator's score of an output, which it reads as training would read a target."""
        if self._estimator is None:
            return None
        inputs = np.array([*request.prompt, *ids][: self._model.architecture.n_positions])
        source = np.array(request.source) if request.source else None
        source_lengths = None if source is None else np.array([len(source)])
        batch = Batch(source, source_lengths, inputs, inputs, np.array([len(inputs)]), rows=1)
        hidden = self._model(batch)
        return float(self._estimator(sequence_means(hidden, batch.target_lengths).to(hidden.dtype)))

    def _warn_of_unreadable(self, name: str, unit: str, lines: dict[int, str | Conversation]) -> None:
        found: dict[int, Iterable[str]] = {}
        for number, line in lines.items():
            if isinstance(line, str):
                text = self._input_pipeline.rewrite({"src": line}, None)[0]["src"]
                if unknown := self._codec.unreadable(text, "src"):
                    found[number] = unknown
        if found:
            characters, numbers = " ".join(sorted(set().union(*found.values()))), _as_ranges(list(found))
            logger.warning("%s: %s %s: the model cannot read %s", name, unit, numbers, characters)

    def _warn_of_length(self, name: str, unit: str, results: dict[int, list[Piece]]) -> None:
        split = [number for number, pieces in results.items() if len(pieces) > 1]
        truncated = [
            number
            for number, pieces in results.items()
            if any(each.finish_reason == "length" for _, outputs in pieces for each in outputs)
        ]
        for numbers, message in (
            (split, f"translated in pieces, being over {self._context_length} tokens"),
            (truncated, "the output was truncated at its length limit; --max-length sets another"),
        ):
            if numbers:
                logger.warning("%s: %s %s: %s", name, unit, _as_ranges(numbers), message)


def sampled(request: Request, seed: int, number: int | str) -> Request:
    """The request for that sample of its prompt."""
    return replace(request, seed=derive_seed(seed, number, *(request.source or ()), "|", *request.prompt))


def repeats_among(lines: Iterable[str | Conversation]) -> Iterator[int]:
    """For each line, how many equal ones came before it. Equal lines get different samples by this count."""
    counts = Counter[int]()
    for line in lines:
        asked = Conversation([{"role": "user", "content": line}]) if isinstance(line, str) else line
        yield counts[key := derive_seed(repr(asked))]
        counts[key] += 1


def _before_loop(ids: list[int]) -> list[int]:
    firsts: dict[tuple[int, ...], int] = {}
    for start in range(len(ids) - _LOOP_TOKENS + 1):
        if firsts.setdefault(tuple(ids[start : start + _LOOP_TOKENS]), start) < start:
            return ids[:start]
    return ids


def _as_ranges(numbers: list[int]) -> str:
    """[1, 2, 3, 7] -> `1-3, 7`"""
    groups = groupby(enumerate(numbers), lambda each: each[1] - each[0])
    runs = ([number for _, number in run] for _, run in groups)
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
