"""The bodies that the server takes, their limits, and its errors in OpenAI's format."""

import json
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

MOST_BODY_BYTES = 2**20
MOST_OUTPUTS = 256
"""Of one request: its prompts times `n`, or its lines to translate."""
MOST_SENTENCES = 4096
_KINDS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}

Stop = Annotated[str, Field(min_length=1, max_length=256)]
TopCount = Annotated[int, Field(ge=0, le=20)]
TokenIds = Annotated[list[Annotated[int, Field(ge=0)]], Field(min_length=1)]


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        kind = "server_error" if status >= 500 else _KINDS.get(status, "invalid_request_error")
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


class Body(BaseModel):
    """`neutral` has the parameters that are not supported, each with the values that ask for nothing."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)
    neutral: ClassVar[dict[str, tuple[Any, ...]]] = {}

    model: str | None = None

    @classmethod
    def parse(cls, data: bytes) -> Self:
        try:
            values = json.loads(data)
            json.dumps(values, ensure_ascii=False).encode()  # Half of a surrogate pair is no text.
        except (ValueError, RecursionError) as error:
            raise ApiError(
                400, f"the body is not valid JSON: {type(error).__name__}: {error}"[:200]
            ) from None
        if not isinstance(values, dict):
            raise ApiError(400, "the body must be a JSON object")
        asked = {
            key: each
            for key, each in values.items()
            if each is not None and each not in cls.neutral.get(key, ())
        }
        if unknown := next((key[:100] for key in asked if key not in cls.model_fields), None):
            default = f", except as {json.dumps(cls.neutral[unknown][0])}" if unknown in cls.neutral else ""
            raise ApiError(400, f"`{unknown}` is not supported{default}", unknown, "unsupported_parameter")
        try:
            return cls.model_validate(asked)
        except ValidationError as error:
            # Of a union's branches, the one that got furthest says most.
            fault = max(
                error.errors(), key=lambda each: (not each["type"].endswith("_type"), len(each["loc"]))
            )
            name = str(fault["loc"][0])
            raise ApiError(400, f"`{name}`: {fault['msg']}", name) from None


class StreamOptions(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    include_usage: bool = False


class SamplingBody(Body):
    neutral: ClassVar[dict[str, tuple[Any, ...]]] = {
        "frequency_penalty": (0,),
        "presence_penalty": (0,),
        "logit_bias": ({},),
    }

    max_tokens: Annotated[int, Field(ge=0)] | None = None
    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    min_tokens: Annotated[int, Field(ge=0)] | None = None
    n: Annotated[int, Field(ge=1, le=MOST_OUTPUTS)] = 1
    stop: Stop | Annotated[list[Stop], Field(max_length=16)] = []
    seed: int | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    # It names the end user to OpenAI's monitoring, and asks nothing of a model.
    user: str | None = None

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop


class CompletionBody(SamplingBody):
    neutral: ClassVar[dict[str, tuple[Any, ...]]] = SamplingBody.neutral | {"best_of": (1,), "suffix": ("",)}

    prompt: (
        str
        | Annotated[list[str], Field(min_length=1)]
        | TokenIds
        | Annotated[list[TokenIds], Field(min_length=1)]
    )
    echo: bool = False
    logprobs: TopCount | None = None

    @property
    def prompts(self) -> list[Any]:
        is_one = isinstance(self.prompt, str) or isinstance(self.prompt[0], int)
        return [self.prompt] if is_one else list(self.prompt)


class ChatBody(SamplingBody):
    neutral: ClassVar[dict[str, tuple[Any, ...]]] = SamplingBody.neutral | {
        "response_format": ({"type": "text"},),
        "store": (False,),
        "modalities": (["text"],),
    }

    messages: Annotated[list[dict[str, Any]], Field(min_length=1)]
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: TopCount | None = None
    tools: list[dict[str, Any]] = []
    parallel_tool_calls: bool = True
    # The others need constrained decoding.
    tool_choice: Literal["auto", "none"] = "auto"


class TranslateBody(Body):
    text: str | list[str]
    document: bool = False
    glossary: dict[str, str] = {}
    split_sentences: bool | None = None
    src_lang: str | None = None
    tgt_lang: str | None = None
    src_prefix: Annotated[str, Field(max_length=256)] | None = None
    tgt_prefix: Annotated[str, Field(max_length=256)] | None = None
    beam_size: Annotated[int, Field(ge=1, le=16)] | None = None
    max_length: Annotated[int, Field(ge=1, le=8192)] | None = None
