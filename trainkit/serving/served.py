"""A loaded model, and how a request's body becomes its `Request`s."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from trainkit.config.sections.inference import InferenceConfig
from trainkit.data.corpus.span import Conversation
from trainkit.formats.description import ModelDescription
from trainkit.generation.predictor import Predictor, sampled
from trainkit.generation.request import Request, SamplingParams
from trainkit.models.base import Model
from trainkit.readers.conversations import conversation, tool_schemas
from trainkit.readers.words import NEWLINE
from trainkit.seeds import draw_seed
from trainkit.serving.protocol import (
    MOST_OUTPUTS,
    ApiError,
    ChatBody,
    CompletionBody,
    SamplingBody,
    TranslateBody,
)
from trainkit.serving.translations import Translations

Configure = Callable[[ModelDescription, dict[str, Any]], InferenceConfig]

_FILTERS = ("top_k", "top_p", "min_p")
_KEPT_PREDICTORS, _KEPT_TOKENS = 32, 2**14


@dataclass(frozen=True)
class Prepared:
    """`requests` has the `n` samples of each prompt in turn. With no tokens asked for, none is run."""

    predictor: Predictor
    requests: list[Request]
    prompt_tokens: int


class ServedModel:
    def __init__(self, name: str, model: Model, description: ModelDescription, configure: Configure) -> None:
        self.name, self.model = name, model
        self._description, self._codec, self._configure = description, description.codec, configure
        self._predictor = lru_cache(_KEPT_PREDICTORS)(self._new_predictor)
        self.token_text = lru_cache(_KEPT_TOKENS)(self._token_text)
        self.context_length = description.context_length
        if not self._codec.translates:
            self._predictor(chat=False)  # A model that cannot be served should fail now.

    def _new_predictor(self, **choices: Any) -> Predictor:
        config = self._configure(self._description, choices)
        self._codec.check_affixes(config)
        # A beam cannot be streamed.
        fixed = {"n_best": 1, "with_score": False} | (
            {"seed": 0} if self._codec.translates else {"beam_size": 1}
        )
        return Predictor(self.model, self._description, config.model_copy(update=fixed))

    def _token_text(self, token: int) -> str:
        """With its leading space, which decoders drop at a text's start."""
        return self._predictor(chat=False).spelled([token], [token])

    def spelled(self, tokens: list[int]) -> str:
        return self._predictor(chat=False).spelled(tokens, ())

    def completion(self, body: CompletionBody) -> Prepared:
        self._check_is_language_model()
        if len(body.prompts) * body.n > MOST_OUTPUTS:
            raise ApiError(400, f"a request may ask for {MOST_OUTPUTS} outputs; send fewer prompts", "prompt")
        predictor, requests = self._predictor(chat=False), []
        for prompt in body.prompts:
            if isinstance(prompt, str):
                requests.append(predictor.request_for(prompt.replace("\n", NEWLINE), "the prompt"))
            elif max(prompt) < self._codec.sizes[0]:
                requests.append(predictor.request(prompt, None))
            else:
                raise ApiError(400, f"the model has no token {max(prompt)}", "prompt")
        if body.max_tokens == 0 and not body.echo:
            raise ApiError(400, "`max_tokens` may be 0 only with `echo`", "max_tokens")
        return self._sampled(predictor, requests, body, body.max_tokens, body.logprobs)

    def chat(self, body: ChatBody) -> tuple[Prepared, list[dict[str, Any]]]:
        """Also returns the tools that the model is offered."""
        self._check_is_language_model()
        if (template := self._codec.chat) is None:
            raise ApiError(400, f"{self.name} has no chat template; use /v1/completions", "model")
        limits = {body.max_tokens, body.max_completion_tokens} - {None}
        if len(limits) > 1 or 0 in limits:
            raise ApiError(400, "give one positive `max_completion_tokens` or `max_tokens`", "max_tokens")
        if body.top_logprobs and not body.logprobs:
            raise ApiError(400, "`top_logprobs` needs `logprobs: true`", "top_logprobs")
        messages = conversation(body.messages, "messages")
        if "developer" not in (template.tokenizer.chat_template or ""):  # OpenAI's newer name for it.
            messages = [
                each | {"role": "system"} if each["role"] == "developer" else each for each in messages
            ]
        if messages[-1]["role"] == "assistant":
            raise ApiError(400, "the last message is the assistant's, which cannot be continued", "messages")
        tools = tool_schemas(body.tools, "tools") if body.tool_choice == "auto" else []
        if not all(
            isinstance(each.get("function"), dict) and isinstance(each["function"].get("name"), str)
            for each in tools
        ):
            raise ApiError(400, "each tool must be a function with a name", "tools")
        if tools and not body.parallel_tool_calls:
            raise ApiError(
                400, "a model cannot be held to one call", "parallel_tool_calls", "unsupported_parameter"
            )
        predictor = self._predictor(chat=True)
        requests = [predictor.request_for(Conversation(messages, tools or None), "the conversation")]
        if tools and template.prompt(messages, tools) == template.prompt(messages):
            raise ApiError(400, f"the chat template of {self.name} takes no tools", "tools")
        return self._sampled(predictor, requests, body, next(iter(limits), None), body.top_logprobs), tools

    def translation(self, body: TranslateBody) -> Translations:
        if not self._codec.translates:
            raise ApiError(
                400, f"{self.name} is a language model; use /v1/chat/completions or /v1/completions"
            )
        choices = body.model_dump(exclude={"model", "text", "document", "glossary"}, exclude_none=True)
        return Translations(self._predictor(**choices), body)

    def _check_is_language_model(self) -> None:
        if self._codec.translates:
            raise ApiError(400, f"{self.name} is an encoder-decoder; use /translate", "model")

    def _sampled(
        self,
        predictor: Predictor,
        prompts: list[Request],
        body: SamplingBody,
        limit: int | None,
        top: int | None,
    ) -> Prepared:
        seed, requests = draw_seed() if body.seed is None else body.seed, []
        for request in prompts:
            room = self.context_length - len(request.prompt)
            if (needed := 1 if limit is None else limit) > room:
                sizes = f"the prompt has {len(request.prompt)} tokens, and the output may have {needed}"
                raise too_long(f"{sizes}, but the model's context holds {self.context_length}")
            most = min(request.params.max_length, room) if limit is None else limit
            if (body.min_tokens or 0) > most:
                raise ApiError(
                    400, f"`min_tokens` is more than the {most} that the output may have", "min_tokens"
                )
            params = replace(_with_choices(request.params, body), max_length=most, top_logprobs=top or 0)
            requests += [sampled(replace(request, params=params), seed, index) for index in range(body.n)]
        return Prepared(predictor, requests, sum(len(each.prompt) for each in requests[:: body.n]))


def too_long(message: str) -> ApiError:
    return ApiError(400, message, code="context_length_exceeded")


def _with_choices(params: SamplingParams, body: SamplingBody) -> SamplingParams:
    """What the body leaves out is as in `predict`. A filter or `n` asks a greedy model to sample."""
    choices = body.model_dump(include={"temperature", "repetition_penalty", *_FILTERS}, exclude_none=True)
    filters = 0 < (body.top_p or 1) < 1 or (body.top_k or 0) > 0 or body.min_p
    if not params.temperature and (body.n > 1 or filters):
        choices.setdefault("temperature", 1.0)
    choices |= {} if body.min_tokens is None else {"min_length": body.min_tokens}
    params = replace(params, **choices)
    # Equal settings let greedy requests share one search.
    return params if params.temperature else replace(params, top_k=0, top_p=0.0, min_p=0.0)
