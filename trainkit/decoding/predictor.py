"""From lines of text to lines of text."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch

from trainkit.config.inference import InferenceConfig
from trainkit.config.transform_options import TransformKeys
from trainkit.data.batching import BatchRule, cut_batches
from trainkit.data.codec import TextCodec
from trainkit.data.conversation import Conversation
from trainkit.decoding.beam import beam_search
from trainkit.decoding.rules import Hypothesis, Rules
from trainkit.decoding.sampling import sample
from trainkit.decoding.stepper import Request
from trainkit.errors import UserError
from trainkit.formats.description import ModelDescription
from trainkit.model.estimator import sequence_means
from trainkit.model.transformer import Transformer
from trainkit.records import Batch
from trainkit.text.chat import ChatFormat
from trainkit.text.words import NEWLINE, is_blank

logger = logging.getLogger(__name__)

LINES_AT_ONCE = 4096
"""Lines that are read together, and sorted by length to make batches."""

_RATIO_SLACK = 5
# However short a line is, each of its hypotheses needs a row of logits.
_LEAST_LINE_COST = 8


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
        model: Transformer,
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
        self._rules = Rules(config, codec.end_ids, [*codec.unwritable_ids(), *banned])

    @property
    def is_fp16(self) -> bool:
        return next(self._model.parameters()).dtype == torch.float16

    def predict(
        self,
        lines: Iterable[str | Conversation],
        name: str | None = None,
        at_once: int = LINES_AT_ONCE,
        *,
        unit: str = "line",
    ) -> Iterator[list[Prediction]]:
        """Exactly `n_best` predictions for each line, in order. With a `name`, cut lines are warned of.

        `unit` is what a warning counts the lines as.
        """
        before, after = (":", ": this line") if unit == "line" else (f": {unit} ", "")
        numbered, alarm = enumerate(lines, start=1), None
        while some := list(islice(numbered, at_once)):
            requests = [
                self._request(line, name and f"{name}{before}{number}{after}") for number, line in some
            ]
            if name and not alarm and (alarm := self._alarm(requests)):
                logger.warning("%s: %s", name, alarm)
            found = iter(self._search([request for request in requests if request]))
            for request in requests:
                own = [self._as_text(each, request) for each in next(found)] if request else []
                filler = Prediction("", -np.inf if request else 0.0, np.nan if self._estimator else None)
                yield own + [filler] * (self._config.n_best - len(own))

    def _alarm(self, requests: list[Request | None]) -> str | None:
        ids = [token for each in requests if each for token in each.source or each.prefix[1:]]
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

    def _ids(self, line: str | Conversation, subject: str | None) -> tuple[list[int], list[int]]:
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

    def _request(self, line: str | Conversation, subject: str | None) -> Request | None:
        """None for a line with nothing to translate. `subject` is what a warning calls the line."""
        codec, config = self._codec, self._config
        opening, ids = self._ids(line, subject)
        around = (
            codec.framed_source([], config.src_lang, self._context_length) if codec.translates else opening
        )
        room = max(0, self._context_length - len(around) - (0 if codec.translates else len(self._forced)))
        if len(ids) > room:
            if subject:
                part = "first" if codec.translates else "last"
                logger.warning("%s has %d tokens, so only its %s %d are read", subject, len(ids), part, room)
            ids = ids[:room] if codec.translates else ids[len(ids) - room :]
        if codec.translates and not ids:
            return None
        source = codec.framed_source(ids, config.src_lang, self._context_length) if codec.translates else []
        prefix = [*(opening if codec.translates else [*opening, *ids]), *self._forced] or [codec.end_id]
        limit = config.max_length
        if source and config.max_length_ratio:
            limit = min(
                limit, max(config.min_length, int(config.max_length_ratio * len(source)) + _RATIO_SLACK)
            )
        if positions := self._model.architecture.n_positions:
            limit = min(limit, positions - len(prefix) + 1)
        return Request(source, prefix, limit)

    @torch.no_grad()
    def _search(self, requests: list[Request]) -> list[list[Hypothesis]]:
        config = self._config
        search = beam_search if config.strategy == "beam" else sample
        costs = np.array(
            [max(_LEAST_LINE_COST, len(each.source) or len(each.prefix) + each.limit) for each in requests],
            dtype=np.int64,
        )
        results: dict[int, list[Hypothesis]] = {}
        for batch in cut_batches(costs, costs, BatchRule(config.batch_size, config.batch_unit)):
            indices = batch.tolist()
            results.update(
                zip(
                    indices,
                    search(self._model, [requests[index] for index in indices], self._rules),
                    strict=True,
                )
            )
        return [results[index] for index in range(len(requests))]
