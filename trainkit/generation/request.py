"""What a `Generator` takes and returns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

from trainkit.config.sections.inference import MBR_MIN_P, InferenceConfig
from trainkit.formats.hf.generation import TokenRules

FinishReason = Literal["stop", "length"]
Alternatives = Sequence[tuple[int, float]]
"""The likeliest tokens at one place, in order, with their log-probabilities."""


@dataclass(frozen=True)
class SamplingParams:
    """How to decode one request. A field means what the key of its name does in a recipe's `inference:`.

    A `beam_size` above 1 is beam search. Otherwise a `temperature` of 0 is greedy, and any other samples.
    `n_best` is for beam search: each sample is a request. An output ends with any of `end_ids`, after
    `max_length` tokens, or once `stop` is true of its tokens. Unless it is a beam search, each delta lists
    the `top_logprobs` likeliest tokens.
    """

    end_ids: tuple[int, ...]
    max_length: int
    min_length: int = 0
    stop: Callable[[Sequence[int]], bool] | None = None
    beam_size: int = 1
    n_best: int = 1
    length_penalty: Literal["avg", "wu", "none"] = "avg"
    alpha: float = 1.0
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 0.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    block_ngram_repeat: int = 0
    token_rules: TokenRules = field(default_factory=TokenRules)
    top_logprobs: int = 0

    @classmethod
    def from_config(cls, config: InferenceConfig, **others: Any) -> "SamplingParams":
        """`others` are the fields that depend on the tokenizer or the prompt, such as `max_length`."""
        keys = {"min_length", "length_penalty", "alpha", "repetition_penalty", "block_ngram_repeat"}
        if config.strategy == "greedy":
            return cls(**config.model_dump(include=keys), temperature=0, **others)
        is_beam = config.strategy == "beam"
        keys |= {"beam_size", "n_best"} if is_beam else {"temperature", "top_k", "top_p", "min_p"}
        values = config.model_dump(include=keys)
        if config.coverage_penalty != "none":  # It may favour any hypothesis of the beam.
            values["n_best"] = config.beam_size
        if config.mbr and not config.filters_samples:
            values["min_p"] = MBR_MIN_P
        return cls(**values, **others)

    @cached_property
    def search_key(self) -> "SamplingParams":
        """Requests with equal keys can share a search, which lets only their `max_length` differ."""
        return replace(self, max_length=0)

    def length_divisor(self, length: int) -> float:
        """The length penalty, by which a log-probability is divided. `length` counts the end token."""
        base = {"avg": length, "wu": (5 + length) / 6, "none": 1}[self.length_penalty]
        return base**self.alpha


@dataclass(frozen=True)
class Request:
    """`prompt` is the decoder's first tokens, and `source` the encoder's input, if the model has an encoder.

    A sample's random numbers come from `seed` alone, so no other request changes them.
    """

    prompt: list[int]
    source: list[int] | None
    params: SamplingParams
    seed: int = 0


@dataclass(frozen=True)
class Completion:
    """A request's output. `tokens` include the end token, if there was one.

    `logprobs` are the tokens' after any repetition penalty, and before temperature, top-k and the like.
    `score` is their sum over the length penalty, and is not finite if the model overflowed. `runners_up` are
    the rest of a beam's `n_best`, in order.
    """

    tokens: list[int]
    logprobs: list[float]
    score: float
    finish_reason: FinishReason
    runners_up: Sequence["Completion"] = ()


@dataclass(slots=True)
class Delta:
    """What a step added to a request's output. Its last delta has the `completion`.

    That is a beam search's only delta, since any token may be replaced until the search ends.
    """

    request_id: int
    tokens: list[int]
    logprobs: list[float]
    completion: Completion | None = None
    alternatives: Alternatives = ()

    @property
    def finish_reason(self) -> FinishReason | None:
        return self.completion.finish_reason if self.completion else None
