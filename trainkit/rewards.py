"""Rewards, for GRPO and as metrics: those built in, the user's in Python, and reward models."""

import asyncio
import inspect
import math
import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from numbers import Real
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import AfterValidator

from trainkit.config.sections.metrics import is_code, is_reward_mapping
from trainkit.data.encoding import check_languages
from trainkit.errors import RewardError, UserError
from trainkit.formats.model_folder import auto_compute_type, read_model
from trainkit.formats.opening import StoredModel, open_model
from trainkit.models.base import Model
from trainkit.options import did_you_mean, guess_or_choices
from trainkit.records import Answer, Batch
from trainkit.scores import final_number, sentence_score
from trainkit.user_code import describe_failure, load_named

_SHOWN_CHARACTERS = 200
_OF_GRPO = "objective.rewards"
_ARGUMENTS = (
    "prompts",
    "completions",
    "completion_ids",
    "reference",
    "trainer_state",
    "log_metric",
    "log_extra",
)
# A truncated sample has given no answer: what it ends on is an accident of the length limit.
_BUILT_IN: dict[str, Callable[["Sample", str], float]] = {
    "exact_match": lambda sample, reference: float(
        not sample.is_truncated and sample.text.strip() == reference.strip()
    ),
    "final_number": lambda sample, reference: float(
        not sample.is_truncated and final_number(sample.text) == final_number(reference)
    ),
    "chrf": lambda sample, reference: sentence_score("chrf", sample.text, reference) / 100,
    "bleu": lambda sample, reference: sentence_score("bleu", sample.text, reference) / 100,
}


def _check_spelling(written: Any) -> Any:
    if (isinstance(written, str) and written in _BUILT_IN) or is_code(written) or is_reward_mapping(written):
        return written
    forms = f"{', '.join(_BUILT_IN)}, FILE.py:NAME, {{regex: PATTERN}} or {{model: MODEL}}"
    raise ValueError(f"is no reward; {did_you_mean(str(written), _BUILT_IN) or f'write {forms}'}")


RewardSpec = Annotated[Any, AfterValidator(_check_spelling)]


@dataclass(frozen=True)
class Sample:
    """A completion, and its prompt's `extra`: `prompt`, `reference`, `columns`, and `where` it is."""

    text: str
    ids: list[int]
    is_truncated: bool
    extra: dict[str, Any]

    @property
    def completion(self) -> str | list[dict[str, str]]:
        """In the form that its prompt has."""
        return (
            self.text
            if isinstance(self.extra["prompt"], str)
            else [{"role": "assistant", "content": self.text}]
        )


Scorer = Callable[[Sequence[Sample], dict[str, Any]], Any]
"""From samples, and TRL's other keyword arguments, to a number or None for each."""


@dataclass(frozen=True)
class Reward:
    """`file` is that of a function in Python."""

    name: str
    scorer: Scorer
    file: Path = Path()

    def __call__(self, samples: Sequence[Sample], others: dict[str, Any]) -> NDArray[np.float64]:
        """[samples], with NaN for None."""
        try:
            values = self.scorer(samples, others)
            values = values.tolist() if hasattr(values, "tolist") else values
        except Exception as error:
            culprit = next((each for each in samples if self._fails_alone(each, others, type(error))), None)
            raise self._error(
                f"raised {describe_failure(error, self.file)}", culprit or samples[0]
            ) from error
        if not isinstance(values, Sequence) or len(values) != len(samples):
            found = f"{len(values)} values" if isinstance(values, Sequence) else f"a {type(values).__name__}"
            raise self._error(
                f"must return a list of {len(samples)} rewards, and returned {found}", samples[0]
            )
        values = [each.item() if hasattr(each, "item") else each for each in values]
        for value, each in zip(values, samples, strict=True):
            if value is not None and not (isinstance(value, Real) and math.isfinite(value)):
                raise self._error(f"returned {value!r:.60}, which is no finite number", each)
        return np.array(values, np.float64)

    def _fails_alone(self, sample: Sample, others: dict[str, Any], kind: type[Exception]) -> bool:
        try:
            self.scorer([sample], others)
        except Exception as error:
            return isinstance(error, kind)
        return False

    def _error(self, fault: str, sample: Sample) -> RewardError:
        shown = sample.text[:_SHOWN_CHARACTERS]
        place = f"for the prompt at {sample.extra['where']} and the completion {shown!r}"
        return RewardError(f"the reward {self.name} {fault}, {place}")


def load_rewards(specs: Sequence[Any], device: torch.device, key: str = _OF_GRPO) -> list[Reward]:
    """A reward model's weights are read when it first scores. A name that repeats is numbered.

    Errors name the `key` that listed them.
    """
    rewards, seen = [], Counter[str]()
    for spec in specs:
        name, scorer, file = _resolved(spec, device, key)
        seen[name] += 1
        rewards.append(Reward(name if seen[name] == 1 else f"{name}_{seen[name]}", scorer, file))
    return rewards


def _resolved(spec: Any, device: torch.device, key: str) -> tuple[str, Scorer, Path]:
    if isinstance(spec, dict) and "regex" in spec:
        pattern = re.compile(spec["regex"], re.DOTALL)
        return (
            "regex",
            lambda samples, _: [float(bool(pattern.search(each.text))) for each in samples],
            Path(),
        )
    if isinstance(spec, dict):
        return "model", RewardModel(open_reward_model(spec["model"], key), device), Path()
    if spec in _BUILT_IN:
        return spec, partial(_against_references, _BUILT_IN[spec]), Path()
    if not callable(function := load_named(spec)):
        raise UserError(f"{key}: {spec} is no function")
    file, _, name = spec.rpartition(":")
    return name, partial(_call, function), Path(file).resolve()


def answer_needed(specs: Sequence[Any]) -> Answer | None:
    """What each row must have for those rewards to compare with."""
    return (
        "number" if "final_number" in specs else "text" if any(each in specs for each in _BUILT_IN) else None
    )


def check_arguments(specs: Sequence[Any], columns: Collection[str], key: str = _OF_GRPO) -> None:
    """Refuses a function that needs an argument which no column gives it."""
    known = {*columns, *_ARGUMENTS}
    for spec in (each for each in specs if isinstance(each, str) and each not in _BUILT_IN):
        for name, each in inspect.signature(load_named(spec)).parameters.items():
            if (
                each.default is each.empty
                and each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
                and name not in known
            ):
                fault = f"{spec} takes `{name}`, which is no column of the first rows"
                raise UserError(f"{key}: {fault}; {guess_or_choices(name, sorted(known))}")


def _against_references(
    compare: Callable[[Sample, str], float], samples: Sequence[Sample], _: dict[str, Any]
) -> list[float]:
    return [compare(each, each.extra["reference"]) for each in samples]


def _call(function: Callable[..., Any], samples: Sequence[Sample], others: dict[str, Any]) -> Any:
    """As TRL calls it, but a function without `**kwargs` gets only the arguments that it names."""
    rows = [{"reference": each.extra["reference"], **each.extra["columns"]} for each in samples]
    arguments = {
        name: [each.get(name) for each in rows] for name in dict.fromkeys(key for row in rows for key in row)
    }
    arguments |= others | {
        "prompts": [each.extra["prompt"] for each in samples],
        "completions": [each.completion for each in samples],
        "completion_ids": [list(each.ids) for each in samples],
    }
    parameters = inspect.signature(function).parameters
    if not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        arguments = {name: each for name, each in arguments.items() if name in parameters}
    result = function(**arguments)
    return asyncio.run(result) if inspect.iscoroutine(result) else result


def open_reward_model(name: str, key: str = _OF_GRPO) -> StoredModel:
    stored = open_model(name)
    if not stored.description.architecture.add_score:
        hint = "train one with `objective: {type: reward}`, or call yours from a function in Python"
        raise UserError(f"{key}: {stored.name} is not a reward model of trainkit's; {hint}")
    return stored


@dataclass
class RewardModel:
    """Reads each prompt and completion with its own tokenizer, as it was trained to."""

    stored: StoredModel
    device: torch.device

    @cached_property
    def _model(self) -> Model:
        return read_model(self.stored, self.device, auto_compute_type(self.stored, self.device))

    @torch.no_grad()
    def __call__(self, samples: Sequence[Sample], _: dict[str, Any]) -> list[float]:
        model, scores = self._model, list[float]()
        for first in range(0, len(samples), 8):
            sources, texts = zip(*map(self._ids, samples[first : first + 8]), strict=True)
            batch = Batch.of(texts, texts, sources if sources[0] else None)
            scores += model.score(model(batch), batch.target_lengths).tolist()
        return scores

    def _ids(self, sample: Sample) -> tuple[list[int], list[int]]:
        """Nothing is truncated, as that would hide the very text that is to be judged."""
        source, ids = self._tokenized(sample)
        limit = self.stored.description.architecture.n_positions
        if limit and (size := max(len(source), len(ids))) > limit:
            raise ValueError(
                f"it reads {limit} tokens, and this sample has {size}; lower training.context_length"
            )
        return source, ids

    def _tokenized(self, sample: Sample) -> tuple[list[int], list[int]]:
        description, extra = self.stored.description, sample.extra
        codec, (turns, tools) = description.codec, extra["conversation"]
        if codec.chat and description.inference.chat:
            return [], codec.chat.encode_unmasked(
                [*turns, {"role": "assistant", "content": sample.text}], tools
            )
        if len(turns) > 1:
            raise ValueError("it was trained on plain text, and this prompt is a conversation")
        tokens = codec.pipeline().apply({"src": turns[0]["content"], "tgt": sample.text}).tokens
        first, reply = (
            codec.vocabularies["src"].ids_of(tokens["src"]),
            codec.output_vocabulary.ids_of(tokens["tgt"]),
        )
        if not codec.translates:
            return [], [*codec.opening(), *first, *reply, codec.end_id]
        languages = {
            key: extra[key] or getattr(description.inference, key) for key in ("src_lang", "tgt_lang")
        }
        check_languages(codec, languages if codec.languages else {})
        return codec.framed_source(first, languages["src_lang"], 2**31), codec.framed_target(
            reply, languages["tgt_lang"]
        )
