"""`trainkit.Chat`: a conversation with a stored model."""

import logging
import math
from collections.abc import Iterator
from os import PathLike
from typing import TYPE_CHECKING, Any

from trainkit.api.models import decoding_config, load_model, overflow_cause, warn_of_lacking
from trainkit.config.sections.inference import CHAT_KEYS, InferenceConfig
from trainkit.data.corpus.span import Conversation
from trainkit.errors import UserError
from trainkit.formats.opening import open_model
from trainkit.seeds import draw_seed

if TYPE_CHECKING:
    from trainkit.generation.request import Request

logger = logging.getLogger(__name__)


class Chat:
    """`messages` is the history, which may be changed between replies. The arguments are `predict`'s."""

    def __init__(
        self,
        model: str | PathLike[str],
        *,
        base: str | PathLike[str] | None = None,
        backend: str = "auto",
        device: str = "auto",
        compute_dtype: str = "auto",
        **decoding: Any,
    ) -> None:
        if unused := [key for key in decoding if key in InferenceConfig.model_fields.keys() - CHAT_KEYS]:
            raise UserError(f"{unused[0]} has no effect in a chat; leave it out")
        stored = open_model(model, base, backend).generative("chat")
        if stored.description.codec.chat is None:
            raise UserError(f"{model} has no chat template; `trainkit predict` answers single lines")
        config = decoding_config(stored.description, decoding)
        config = config.model_copy(update={"beam_size": 1, "n_best": 1, "chat": True})
        self._seed = draw_seed() if config.seed < 0 else config.seed
        if config.strategy == "sample" and config.seed < 0:
            logger.info("Sampling with seed %d", self._seed)
        warn_of_lacking(stored)
        self._model = load_model(stored, device, compute_dtype)
        from trainkit.generation.predictor import Predictor

        self._predictor = Predictor(self._model, stored.description, config)
        self.messages: list[dict[str, Any]] = []

    def reply(self, text: str) -> Iterator[str]:
        """Yields the reply in pieces, as it is written. The history gets as much of it as was read."""
        from trainkit.generation.generator import Generator
        from trainkit.generation.text_stream import TextStream

        question, answer = {"role": "user", "content": text}, {"role": "assistant", "content": ""}
        request, generator = self._request([*self.messages, question]), Generator(self._model)
        stream = TextStream(self._predictor, request)
        generator.add(request)
        self.messages += [question, answer]
        while generator.has_requests:
            [delta] = generator.step()
            if math.isnan(delta.logprobs[0]):
                raise UserError(f"the reply gets no finite score: {overflow_cause(self._model)}")
            if piece := stream.add(delta):
                answer["content"] += piece
                yield piece
        if stream.finish_reason == "length":
            logger.warning("The reply was truncated at its length limit; --max-length sets another")

    def _request(self, messages: list[dict[str, Any]]) -> "Request":
        """Leaves out the oldest exchanges, if the model cannot read them all."""
        from trainkit.generation.predictor import PromptTooLong, sampled

        system = [each for each in messages[:1] if each["role"] == "system"]
        starts = [place for place, each in enumerate(messages) if each["role"] == "user"]
        for number, start in enumerate(starts):
            try:
                kept = [*system, *messages[start:]] if number else messages
                request = self._predictor.request_for(Conversation(kept), "this message")
            except PromptTooLong:
                if start == starts[-1]:
                    raise
            else:
                break
        if number:
            logger.warning("The first %d exchange(s) no longer fit the model's context", number)
        assert request
        return sampled(request, self._seed, 0)
