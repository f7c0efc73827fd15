"""Text in and text out: tokenizes lines, batches them for a `Generator`, and detokenizes its outputs."""

import logging
import math
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from itertools import count, islice, tee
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
from trainkit.generation.alignment import Aligner, Translation, pharaoh
from trainkit.generation.documents.glossary import Glossary
from trainkit.generation.documents.passages import Passage
from trainkit.generation.documents.projection import project
from trainkit.generation.documents.sentence import Sentence, sentences_of
from trainkit.generation.ensemble import Ensemble
from trainkit.generation.generator import Generator
from trainkit.generation.pieces import Parts, Piece, pieces_in, warn_of_faults
from trainkit.generation.request import Completion, FinishReason, Request, SamplingParams
from trainkit.generation.reranking import by_expected_chrf, with_coverage_penalty
from trainkit.generation.scheduling import USUAL_OUTPUT, generate_all
from trainkit.models.base import Model
from trainkit.models.transformer import sequence_means
from trainkit.readers.sentences import is_unspaced
from trainkit.readers.words import NEWLINE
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
# A language model may fill its context, up to this.
_LONGEST_OUTPUT = 8192
TRUNCATED = "the output was truncated at its length limit; --max-length sets another"

Line = str | Conversation | Passage


class PromptTooLong(UserError):
    pass


@dataclass(frozen=True)
class Prediction:
    """One output. `estimate` is the quality estimator's, if the model has one and scores are asked for.

    `links` align each word with one of the source, by the characters at which the two start.
    """

    text: str
    score: float
    estimate: float | None = None
    finish_reason: FinishReason = "stop"
    links: Sequence[tuple[int, int]] = ()

    @property
    def with_scores(self) -> str:
        scores = [f"{each:.4f}" for each in (self.score, self.estimate) if each is not None]
        return "\t".join([self.text, *scores])

    def alignment(self, source: str) -> str:
        return pharaoh(self.links, source.replace("\n", NEWLINE), self.text)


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
        model: Model | Ensemble,
        description: ModelDescription,
        config: InferenceConfig,
        transforms: Sequence[str] | None = None,
        keys: TransformKeys | None = None,
    ) -> None:
        self._ensemble = model if isinstance(model, Ensemble) else Ensemble([model])
        self._model = model = self._ensemble.models[0]
        limits = (each.architecture.n_positions for each in self._ensemble.models)
        self._positions = min(filter(None, limits), default=None)
        self._splits = description.splits_sentences(config)
        # `docify` has taught it to translate several lines together.
        self._reads_context = "docify" in description.codec.transforms and not config.split_sentences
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
        self.reports_links = False
        # A sentence is encoded to see whether it fits, and then for its request.
        self._encode = lru_cache(64)(lambda text: codec.encode_input(text, self._input_pipeline))
        masks = [each for each in (codec.vocabularies["src"].unknown_id, codec.end_id) if each is not None]
        self._aligner = Aligner(model, self._source_of, self.text_of, masks)

    def predict(
        self,
        lines: Iterable[Line],
        name: str | None = None,
        at_once: int = LINES_AT_ONCE,
        *,
        unit: str = "line",
        repeats: Iterable[int] | None = None,
        glossary: Glossary | None = None,
        numbers: Iterable[int] | None = None,
    ) -> Iterator[list[Prediction]]:
        """Exactly `n_best` predictions for each line, in order.

        With a `name`, warnings list the lines that lose anything, as `unit`s with those `numbers`. If `lines`
        are one rank's shard, `repeats` is the same shard of `repeats_among` all the lines.
        """
        if repeats is None:
            lines, copies = tee(lines)
            repeats = repeats_among(copies) if self._config.strategy == "sample" else (0 for _ in copies)
        numbered, vocabulary_warning = zip(zip(lines, repeats, strict=True), numbers or count(1)), None  # noqa: B905
        while chunk := list(islice(numbered, at_once)):
            subject = "{}:{}: this line" if unit == "line" else f"{{}}: {unit} {{}}"
            by_line = [
                (number, self.parts_of(line, subject.format(name, number), glossary), repeat)
                for (line, repeat), number in chunk
            ]
            pieces = [(each, repeat) for _, parts, repeat in by_line for each in pieces_in(parts)]
            if name and not vocabulary_warning:
                plainest = (
                    each.requests[each.sentence.plainest if each.sentence else 0] for each, _ in pieces
                )
                ids = np.array([i for each in plainest for i in each.source or each.prompt[1:]], np.int64)
                if vocabulary_warning := self._codec.vocabularies["src"].unknown_warning(ids):
                    logger.warning("%s: %s", name, vocabulary_warning)
            groups = [self.samples(each, repeat) for piece, repeat in pieces for each in piece.requests]
            outputs = iter(generate_all(Generator(self._ensemble), groups, self._config, self.is_stopped))
            for piece, _ in pieces:
                piece.outputs = list(islice(outputs, len(piece.requests)))
            predictions = [self.predictions_of(parts) for _, parts, _ in by_line]
            if name:
                warn_of_faults([(number, parts) for number, parts, _ in by_line], f"{name}: {unit}")
            yield from predictions
        if glossary and not glossary.has_matched:
            logger.warning("%s: no term is in the input; the source's terms come first", glossary.name)

    def parts_of(self, line: Line, subject: str, glossary: Glossary | None = None) -> Parts:
        """`subject` names the line in errors."""
        if not isinstance(line, Passage) and not (self._codec.translates and isinstance(line, str)):
            unreadable = self._unreadable(line) if isinstance(line, str) else []
            return [Piece([self.request_for(line, subject)], unreadable=unreadable)]
        room = self._context_length - len(self._framed([]))
        is_context = self._reads_context and isinstance(line, str) and NEWLINE in line.replace("\n", NEWLINE)
        splits = self._splits and not is_context
        parts = sentences_of(line, glossary, lambda text: len(self._encode(text)) <= room, splits=splits)
        return [each if isinstance(each, str) else self._piece_of(each) for each in parts]

    def _piece_of(self, sentence: Sentence) -> str | Piece:
        if not all(self._encode(each.text) for each in sentence.wordings):
            return sentence.original or ""
        prompt = [*self._codec.opening(self._config.tgt_lang), *self._forced] or [self._codec.end_id]
        requests = [self.request(prompt, self._source_of(each.text)) for each in sentence.wordings]
        faults = [f"translated in pieces, being over {self._context_length} tokens"] * sentence.is_cut
        unreadable = self._unreadable(sentence.wordings[sentence.plainest].text)
        return Piece(requests, sentence, faults=faults, unreadable=unreadable)

    def _source_of(self, text: str) -> list[int]:
        return self._framed(self._encode(text))

    def _framed(self, ids: list[int]) -> list[int]:
        return self._codec.framed_source(ids, self._config.src_lang, self._context_length)

    def _unreadable(self, text: str) -> list[str]:
        return self._codec.unreadable(self._input_pipeline.rewrite({"src": text}, None)[0]["src"], "src")

    def request_for(self, line: str | Conversation, subject: str) -> Request:
        """That of a language model's prompt."""
        codec, config = self._codec, self._config
        if self._chat is None and isinstance(line, str):
            ids = [*codec.opening(config.tgt_lang), *self._encode(line)]
        elif self._chat is None:
            raise UserError(f"{subject} is a conversation, which needs a chat template, and no --raw")
        else:
            if isinstance(line, str):
                line = Conversation([{"role": "user", "content": line.replace(NEWLINE, "\n")}])
            try:
                ids = self._chat.prompt(*line.unanswered(config.system_prompt))
                ids = self._chat.tokenizer.within(ids, codec.sizes[0])
            except UserError as error:
                raise UserError(f"{subject} cannot be put in the chat template: {error}") from error
        prompt = [*ids, *self._forced] or [codec.end_id]
        self.check_fits(prompt, subject)
        return self.request(prompt, None)

    @property
    def most_tokens(self) -> int:
        """In a language model's prompt."""
        return self._positions or self._context_length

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
            limit = min(max(self._context_length - len(prompt), USUAL_OUTPUT), _LONGEST_OUTPUT)
        limit = max(limit, config.min_length)
        if positions := self._positions:
            limit = min(limit, positions - len(prompt) + 1)
        return Request(prompt, source, self._params_for(limit))

    def samples(self, request: Request, repeat: int = 0) -> list[Request]:
        """A request for each sample. Its seed depends on the line's content and its `repeat` count."""
        config = self._config
        if config.strategy != "sample":
            return [request]
        return [
            sampled(request, config.seed, f"{repeat}.{index}" if repeat else index)
            for index in range(config.mbr or config.n_best)
        ]

    def _has_stop_string(self, ids: Sequence[int]) -> bool:
        """Whether the last token has completed a stop string."""
        strings = self._config.stop_strings
        # Each token holds a byte at least.
        tail = ids[-max(len(each.encode()) for each in strings) - 1 :]
        text = self._codec.decode_output(tail, self._tokenizer_only, tail).replace(NEWLINE, "\n")
        return any(each in text for each in strings)

    def predictions_of(self, parts: Parts) -> list[Prediction]:
        """A line's `n_best` predictions. The nth joins the nth of each piece, and averages their scores."""
        for piece in pieces_in(parts):
            piece.outputs = list(map(self._ranked, piece.requests, piece.outputs))
        return [self._joined(parts, rank) for rank in range(self._config.n_best)]

    def _ranked(self, request: Request, outputs: list[Completion]) -> list[Completion]:
        config = self._config
        if not (outputs and all(math.isfinite(each.score) for each in outputs)):
            return outputs
        if config.mbr:
            return by_expected_chrf(
                outputs, [self.text_of(self._ids(each, request), request) for each in outputs]
            )
        if config.coverage_penalty != "none":
            return with_coverage_penalty(self._model, request, outputs, config.coverage_penalty, config.beta)
        return outputs

    def _joined(self, parts: Parts, rank: int) -> Prediction:
        text, found, links, follows_piece = "", [], list[tuple[int, int]](), False
        for part in parts:
            if isinstance(part, str):
                text, follows_piece = text + part, follows_piece and not part
                continue
            found.append(each := self._prediction(part, rank))
            text += " " * bool(follows_piece and each.text and not is_unspaced(text[-1]))
            start = part.sentence.start if part.sentence else 0
            links += ((start + source, len(text) + target) for source, target in each.links)
            text, follows_piece = text + each.text, follows_piece or bool(each.text)
        if not found:
            return Prediction(text, 0.0, np.nan if self._estimator else None)
        estimate = fmean(each.estimate or 0 for each in found) if self._estimator else None
        reason = min(each.finish_reason for each in found)  # `length`, if any part was cut.
        return Prediction(text, fmean(each.score for each in found), estimate, reason, links)

    def _prediction(self, piece: Piece, rank: int) -> Prediction:
        if rank >= min(map(len, piece.outputs)):
            return Prediction("", -np.inf, np.nan if self._estimator else None)
        outputs, chosen, links = [each[rank] for each in piece.outputs], 0, []
        ids = list(map(self._ids, outputs, piece.requests))
        if sentence := piece.sentence:
            translations = [
                Translation(self._aligner, wording.text, request, tokens)
                for wording, request, tokens in zip(sentence.wordings, piece.requests, ids, strict=True)
            ]
            if self._config.replace_unk and (unknown := self._codec.output_vocabulary.unknown_id) is not None:
                for each in translations:
                    each.replace_unknowns(unknown)
            chosen = sentence.choose([each.text for each in translations])
            links = list(translations[chosen].links()) if self.reports_links else []
            text, faults = project(sentence, sentence.wordings[chosen], translations[chosen])
            piece.faults += faults
        else:
            text = self.text_of(ids[0], piece.requests[0])
        output = outputs[chosen]
        piece.best = piece.best or output
        piece.faults += [TRUNCATED] * (output.finish_reason == "length")
        estimate = self._estimate(ids[chosen], piece.requests[chosen])
        return Prediction(text, output.score, estimate, output.finish_reason, links)

    def _ids(self, completion: Completion, request: Request) -> list[int]:
        """Without the end token, or the loop of a runaway translation."""
        ids = completion.tokens
        if ids and ids[-1] in request.params.end_ids:
            ids = ids[:-1]
        has_default_limit = self._config.max_length is None and self._config.max_length_ratio is None
        is_runaway = request.source and has_default_limit and completion.finish_reason == "length"
        return _before_loop(ids) if is_runaway else ids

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


def sampled(request: Request, seed: int, number: int | str) -> Request:
    """The request for that sample of its prompt."""
    return replace(request, seed=derive_seed(seed, number, *(request.source or ()), "|", *request.prompt))


def repeats_among(lines: Iterable[Line]) -> Iterator[int]:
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
