"""Finds each parameter's value for a tensor, and what a recipe sets in vain."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from trainkit.config.merge import InputModel, Level
from trainkit.config.merge_file import MergeRequest
from trainkit.config.section import KeyPath
from trainkit.config.spelling import did_you_mean
from trainkit.merging.methods.method import Method, Parameter

Placed = tuple[KeyPath, Level]


@dataclass(frozen=True)
class Lookup:
    """`levels` are asked in turn. `position` runs from 0 at a slice's first layer to 1 at its last."""

    levels: Sequence[Placed]
    tensor: str
    position: float


class Resolver:
    def __init__(self, request: MergeRequest, method: Method) -> None:
        self._request = request
        self._method = method
        self._asked: set[KeyPath] = set()

    def check_settings(self) -> None:
        """Before any model is opened."""
        request, known = self._request, self._method.parameters
        method = request.recipe.merge_method
        for path, name, level in self._settings():
            if name in self._method.granted:
                continue
            if name not in known:
                takes = did_you_mean(name, known) or f"it takes {', '.join(known) or 'none'}"
                request.notice(path, f"{name} has no effect in {method} ({takes})")
            elif isinstance(level, InputModel) and not known[name].per_model:
                request.notice(path, f"{name} has no effect under a model, as it holds for all of them")
            elif fault := next(_faults(level.parameters[name], known[name]), None):
                raise request.fault(path, f"{name} {fault}")

    def check_filters(self, tensors: Sequence[str]) -> None:
        """After every tensor has its values. `tensors` are the names of the inputs and of the output."""
        for path, name, level in self._settings():
            parameter = self._method.parameters.get(name)
            if parameter is None or (isinstance(level, InputModel) and not parameter.per_model):
                continue
            rules = _rules(level.parameters[name])
            for place, rule in enumerate(rules):
                if not (matched := [each for each in tensors if _matches(rule, each)]):
                    parts = sorted(
                        {part for each in tensors for part in each.split(".") if not part.isdigit()}
                    )
                    hint = did_you_mean(rule["filter"], parts) or f"names are made of {', '.join(parts[:40])}"
                    if rule["filter"].startswith(("lm_head", "generator")):
                        hint = "a tied head is merged with the embeddings, so leave this rule out"
                    fault = f"the filter `{rule['filter']}` is part of no tensor's name; {hint}"
                    raise self._request.fault((*path, place), fault)
                if "filter" in rule and _are_taken(matched, rules[:place]):
                    fault = (
                        f"the filter `{rule['filter']}` has no effect, as earlier rules take all its tensors"
                    )
                    self._request.notice((*path, place), fault)
            if path not in self._asked and isinstance(level, InputModel):
                self._request.notice(path, f"{name} has no effect on the base")

    def value(self, name: str, lookup: Lookup) -> float | bool | None:
        default = self._method.parameters[name].default
        for path, level in lookup.levels:
            if name not in level.parameters:
                continue
            self._asked.add((*path, "parameters", name))
            for rule in _rules(level.parameters[name]):
                if _matches(rule, lookup.tensor):
                    value = _along(rule["value"], lookup.position)
                    return bool(value) if isinstance(default, bool) else value
        return default

    def _settings(self) -> Iterator[tuple[KeyPath, str, Level]]:
        for path, level in self._request.recipe.levels():
            yield from (((*path, "parameters", name), name, level) for name in level.parameters)


def _rules(setting: Any) -> list[dict[str, Any]]:
    return setting if isinstance(setting, list) and isinstance(setting[0], dict) else [{"value": setting}]


def _matches(rule: dict[str, Any], tensor: str) -> bool:
    return rule.get("filter", "*") == "*" or rule["filter"] in tensor


def _are_taken(tensors: Sequence[str], rules: Sequence[dict[str, Any]]) -> bool:
    return all(any(_matches(rule, each) for rule in rules) for each in tensors)


def _along(value: Any, position: float) -> Any:
    if not isinstance(value, list):
        return value
    return float(np.interp(position * (len(value) - 1), range(len(value)), value))


def _faults(setting: Any, parameter: Parameter) -> Iterator[str]:
    for rule in _rules(setting):
        for value in rule["value"] if isinstance(rule["value"], list) else [rule["value"]]:
            if isinstance(parameter.default, bool):
                if value not in (0, 1):
                    yield f"must be true or false, not {value:g}"
            elif isinstance(value, bool):
                yield f"must be a number, not {str(value).lower()}"
            elif isinstance(parameter.default, int) and value % 1:
                yield f"must be a whole number, not {value:g}"
            elif not parameter.low <= value <= parameter.high:
                bound = (
                    f"at least {parameter.low:g}" if value < parameter.low else f"at most {parameter.high:g}"
                )
                yield f"must be {bound}, not {value:g}"
