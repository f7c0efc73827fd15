"""Turns a task's `generation_kwargs`, over the model's own generation settings, into `SamplingParams`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from trainkit.errors import UserError
from trainkit.formats.hf.generation import generation_config, token_rules
from trainkit.formats.opening import StoredModel
from trainkit.generation.request import SamplingParams
from trainkit.harness.text import TaskText

# The harness's names for one setting. The first that is given wins.
_LENGTH_KEYS = "max_gen_toks", "max_new_tokens", "max_tokens", "max_completion_tokens"
_USUAL_LENGTH = 256
# The settings that only sampling reads, each with the values at which greedy decoding loses nothing.
_OF_SAMPLING = {"temperature": (0, 1), "top_k": (0, 1), "top_p": (1,), "min_p": (0,)}
_ALWAYS_THE_TASKS = "do_sample", "temperature"


class _Settings(BaseModel):
    """The keys of transformers' `generate` that trainkit follows, with that function's defaults."""

    model_config = ConfigDict(extra="forbid")

    do_sample: bool | None = None
    temperature: float = Field(0.0, ge=0)
    top_k: int = Field(50, ge=0)
    top_p: float = Field(1.0, gt=0, le=1)
    min_p: float = Field(0.0, ge=0, le=1)
    num_beams: int = Field(1, ge=1)
    length_penalty: float = 1.0
    repetition_penalty: float = Field(1.0, gt=0)
    min_new_tokens: int = Field(0, ge=0)

    @property
    def samples(self) -> bool:
        return self.temperature > 0 if self.do_sample is None else self.do_sample


@dataclass(frozen=True)
class StopStrings:
    """Ends an output. Equal ones compare equal, so that their requests can share a search."""

    strings: tuple[str, ...]
    text: TaskText

    def __call__(self, ids: Sequence[int]) -> bool:
        tails = {reach: self.text.decode(ids[-reach:]) for reach in set(self._reaches.values())}
        return any(each in tails[reach] for each, reach in self._reaches.items())

    def answer(self, ids: Sequence[int]) -> str:
        """An output's text, without special tokens, up to its first stop string."""
        answer = self.text.decode(ids, keeps_special_tokens=False)
        for each in filter(None, self.strings):
            answer = answer.partition(each)[0]
        return answer

    @cached_property
    def _reaches(self) -> dict[str, int]:
        """The last tokens in which the harness looks for each. Among invalid bytes, more could hide one."""
        return {each: len(self.text.tokenizer.encode(each)) + 2 for each in self.strings}


class TaskDecoding:
    """`inherited` are the model's settings that hold wherever a task does not replace them.

    `lacking` are those of its settings that transformers would follow, and trainkit does not.
    """

    def __init__(self, stored: StoredModel, text: TaskText) -> None:
        description, codec = stored.description, text.codec
        adapter, lineage = description.adapter, description.lineage
        # transformers does not know which token ends a turn, unless a folder says so, as our exports do.
        is_foreign = stored.is_hf or (adapter is not None and adapter.base_fingerprint is None)
        ends = [codec.end_id, *codec.framing.stop_ids] if is_foreign else codec.end_ids
        self._end_ids = tuple(dict.fromkeys(ends))
        raw = lineage.generation if lineage else {}
        if not is_foreign:
            raw = generation_config(raw, description.inference, self._end_ids)
        self._token_rules = token_rules(raw, self._end_ids)
        self.inherited = {
            key: raw[key]
            for key, field in _Settings.model_fields.items()
            if key not in _ALWAYS_THE_TASKS and raw.get(key) not in (None, field.default)
        }
        # trainkit's `block_ngram_repeat` is not the same, as it leaves the prompt's n-grams out.
        self.lacking = [*stored.lacking, *(key for key in ("no_repeat_ngram_size",) if raw.get(key))]
        self._text = text

    def params(self, task: str, given: Mapping[str, Any]) -> SamplingParams:
        """Refuses any of the `given` settings that would have no effect."""
        where = f"task {task}: generation_kwargs"
        own = {key: each for key, each in given.items() if each is not None}
        stop = self._stop_strings(where, own.pop("until", []))
        length = self._length(where, [own.pop(key) for key in _LENGTH_KEYS if key in own])
        settings = _validated(where, self.inherited | own)
        _check_all_act(where, own, settings)
        filters: dict[str, Any] = {"temperature": 0}
        if settings.samples:
            filters = settings.model_dump(include=set(_OF_SAMPLING))
        return SamplingParams(
            end_ids=self._end_ids,
            max_length=length,
            min_length=min(settings.min_new_tokens, length),
            stop=stop,
            beam_size=settings.num_beams,
            alpha=settings.length_penalty,
            repetition_penalty=settings.repetition_penalty,
            token_rules=self._token_rules,
            **filters,
        )

    def inherited_by(self, given: Mapping[str, Any], params: SamplingParams) -> dict[str, Any]:
        """The model's settings that take effect in a task."""
        idle = () if params.temperature else _OF_SAMPLING
        return {key: each for key, each in self.inherited.items() if key not in (*given, *idle)}

    def _stop_strings(self, where: str, until: Any) -> StopStrings:
        strings = until if isinstance(until, list) else [until]
        if not all(isinstance(each, str) for each in strings):
            raise UserError(f"{where}.until is {until!r}; make it a list of strings")
        return StopStrings((*strings, self._text.decode([self._text.codec.end_id])), self._text)

    def _length(self, where: str, given: list[Any]) -> int:
        length, context = str(given[0] if given else _USUAL_LENGTH), self._text.context_length
        if len(set(map(str, given))) > 1:
            raise UserError(f"{where} has several limits on the length; keep only max_gen_toks")
        if not (length.isdecimal() and 0 < int(length) < context):
            fault = f"{where}.max_gen_toks is {length}, and the model reads {context} tokens with the prompt"
            raise UserError(f"{fault}; set it from 1 to {context - 1} in a copy of the task")
        return int(length)


def _validated(where: str, values: dict[str, Any]) -> _Settings:
    if unknown := next((key for key in values if key not in _Settings.model_fields), None):
        known = ", ".join(["until", "max_gen_toks", *_Settings.model_fields])
        raise UserError(f"{where}.{unknown} is not supported; in a copy of the task, use only {known}")
    try:
        return _Settings.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        raise UserError(f"{where}.{first['loc'][0]} is {first['input']!r}: {first['msg']}") from error


def _check_all_act(where: str, own: Mapping[str, Any], settings: _Settings) -> None:
    if settings.samples and not settings.temperature:
        raise UserError(f"{where} has do_sample: true, and no temperature above 0; give it one")
    if settings.samples and settings.num_beams > 1:
        raise UserError(f"{where}: beam search cannot sample; set num_beams: 1 or do_sample: false")
    for key, neutral in _OF_SAMPLING.items():
        if key in own and not settings.samples and getattr(settings, key) not in neutral:
            hint = "in a copy of the task, remove it, or set do_sample: true and a temperature"
            raise UserError(f"{where}.{key} has no effect without sampling; {hint}")
    if settings.num_beams == 1 and "length_penalty" in own and settings.length_penalty != 1:
        raise UserError(f"{where}.length_penalty has no effect without num_beams; remove it")
