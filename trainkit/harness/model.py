"""The model that the harness calls."""

import logging
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, cast

from lm_eval.api.model import TemplateLM
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from trainkit.config.sections.inference import InferenceConfig
from trainkit.errors import UserError
from trainkit.generation.request import Request, SamplingParams
from trainkit.harness.decoding import StopStrings, TaskDecoding
from trainkit.harness.generating import generate
from trainkit.harness.scoring import Continuation, score
from trainkit.harness.text import TaskText
from trainkit.models.base import Model
from trainkit.seeds import derive_seed

logger = logging.getLogger(__name__)


class HarnessModel(TemplateLM):
    """Answers the harness's three kinds of request. Its base class splits a context from its continuation.

    Of `config` it reads the batch size and the seed. `overflow_cause` explains a score that is not finite.
    """

    def __init__(
        self,
        model: Model,
        text: TaskText,
        decoding: TaskDecoding,
        config: InferenceConfig,
        overflow_cause: str,
    ) -> None:
        super().__init__()
        self._model = model
        self._text = text
        self._decoding = decoding
        self._config = config
        self._overflow_cause = overflow_cause

    @property
    def eot_token_id(self) -> int:
        return self._text.codec.end_id

    @property
    def prefix_token_id(self) -> int:
        return self._text.prefix_id

    @property
    def tokenizer_name(self) -> str:
        """Only the key of the harness's cache of prompts, which is never turned on."""
        return "trainkit"

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        return self._text.render(chat_history, asks_for_reply=add_generation_prompt)

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        if add_special_tokens is None:
            # A chat template writes the start token itself.
            add_special_tokens = not self._text.begins_with(string, self._text.prefix_id)
        return self._text.encode(string, adds_special_tokens=add_special_tokens)

    def loglikelihood(self, requests: list[Any], disable_tqdm: bool = True) -> list[tuple[float, bool]]:
        if blank := next((each for each in requests if not any(each.args)), None):
            raise UserError(f"task {blank.task_name} has an example with no text to score; correct its data")
        scores: list[tuple[float, bool]] = super().loglikelihood(requests, disable_tqdm)
        return scores

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        """Each request is its two texts, the context's ids and the continuation's."""
        limit, continuations, truncated = self._text.context_length, [], 0
        for (question, answer), context, labels in requests:
            if not 0 < len(labels) <= limit:
                fault = f"the continuation {answer[:40]!r} after {question[-40:]!r} has {len(labels)} tokens"
                hint = "correct the task's choices or its target_delimiter"
                raise UserError(f"{fault} of its own, and the model can score 1 to {limit}; {hint}")
            # A context of spaces alone has given them all to its continuation.
            continuations.append(Continuation.of(context or [self._text.prefix_id], labels, limit))
            truncated += len(context) + len(labels) - 1 > limit
        _warn_of_truncation(truncated, len(requests), limit)
        return self._score(continuations)

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = True) -> list[float]:
        limit, owners, continuations = self._text.context_length, [], []
        for number, request in enumerate(requests):
            ids = self.tok_encode(request.args[0])
            for window in get_rolling_token_windows(ids, self._text.prefix_id, limit, context_len=1):
                context, labels = make_disjoint_window(window)
                continuations.append(Continuation.of(context, labels, limit))
                owners.append(number)
        totals = [0.0] * len(requests)
        for number, (logprob, _) in zip(owners, self._score(continuations), strict=True):
            totals[number] += logprob
        return totals

    def generate_until(self, requests: list[Any], disable_tqdm: bool = True) -> list[str]:
        by_settings: dict[str, SamplingParams] = {}
        repeats, ours, cuts = Counter[int](), [], []
        for request in requests:
            context, settings = request.args[:2]
            if (key := repr(settings)) not in by_settings:
                by_settings[key] = self._decoding.params(request.task_name, settings)
            params, has_start = by_settings[key], self._text.begins_with(context, self._text.tokenizer.bos_id)
            ids = self._text.encode(context, adds_special_tokens=not has_start) or [self._text.prefix_id]
            if len(ids) > (room := self._text.context_length - params.max_length):
                cuts.append(room)
            # A sample depends on its prompt and on how often that has come, so no other task changes it.
            seed = derive_seed(max(self._config.seed, 0), request.task_name, *ids)
            ours.append(Request(ids[-room:], None, params, derive_seed(seed, repeats[seed])))
            repeats[seed] += 1
        _warn_of_truncation(len(cuts), len(requests), min(cuts, default=0))
        completions = generate(self._model, ours, self._config)
        self._check_finite(each.score for each in completions)
        return [
            cast(StopStrings, request.params.stop).answer(completion.tokens)
            for request, completion in zip(ours, completions, strict=True)
        ]

    def _score(self, continuations: Sequence[Continuation]) -> list[tuple[float, bool]]:
        scores = score(self._model, continuations, self._config)
        self._check_finite(logprob for logprob, _ in scores)
        return scores

    def _check_finite(self, scores: Iterable[float]) -> None:
        """The harness would take the first choice among NaNs, and report an accuracy."""
        if not all(map(math.isfinite, scores)):
            raise UserError(f"an example gets no finite score: {self._overflow_cause}")


def _warn_of_truncation(count: int, total: int, room: int) -> None:
    if count:
        message = (
            "%d of %d prompts lose their start, as the model has room for %d tokens; lower --num-fewshot"
        )
        logger.warning(message, count, total, room)
