"""Which tensor of which model goes into each tensor of the output, and with what parameters."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from trainkit.config.merge import InputModel, Level, MergeRequest, Module, OutputSlice
from trainkit.merging.inputs import Inputs
from trainkit.merging.methods import Method, Parameter
from trainkit.merging.sources import Layer, Source, layer_of, precedes_layers
from trainkit.options import KeyPath, did_you_mean

LevelAt = tuple[KeyPath, Level]

# These modules take the tensors that no module names, such as the head. The first two are mergekit's.
_MAIN_MODULES = ("default", "text_decoder", "language_model", "decoder")


class Resolver:
    """Finds each parameter's value for a tensor, and warns of the settings that have no effect."""

    def __init__(self, request: MergeRequest, method: Method) -> None:
        self._request = request
        self._method = method
        self._asked: set[KeyPath] = set()

    def check_settings(self) -> None:
        """Checks the parameters, before any model is opened."""
        request, known = self._request, self._method.parameters
        method = request.recipe.merge_method
        for path, name, level in self._settings():
            if name in self._method.granted:
                continue
            if name not in known:
                takes = did_you_mean(name, known) or f"it takes {', '.join(known) or 'none'}"
                request.notice(path, f"{name} has no effect in {method} ({takes})")
            elif isinstance(level, InputModel) and not known[name].per_model:
                request.notice(path, f"{name} has no effect under a model, as it applies to all models")
            elif problem := next(_value_problems(level.parameters[name], known[name]), None):
                raise request.fault(path, f"{name} {problem}")

    def check_filters(self, tensors: Sequence[str]) -> None:
        """Checks the filters against the inputs' and output's names, once every tensor has its values."""
        for path, name, level in self._settings():
            parameter = self._method.parameters.get(name)
            if parameter is None or (isinstance(level, InputModel) and not parameter.per_model):
                continue
            rules = _rules(level.parameters[name])
            for index, rule in enumerate(rules):
                if not (matched := [each for each in tensors if _matches(rule, each)]):
                    parts = sorted(
                        {part for each in tensors for part in each.split(".") if not part.isdigit()}
                    )
                    hint = did_you_mean(rule["filter"], parts) or f"names are made of {', '.join(parts[:40])}"
                    if rule["filter"].startswith(("lm_head", "generator")):
                        hint = "a tied head is merged with the embeddings, so leave this rule out"
                    problem = f"the filter `{rule['filter']}` is part of no tensor's name; {hint}"
                    raise self._request.fault((*path, index), problem)
                if "filter" in rule and _are_taken(matched, rules[:index]):
                    problem = (
                        f"the filter `{rule['filter']}` has no effect, as earlier rules take all its tensors"
                    )
                    self._request.notice((*path, index), problem)
            if path not in self._asked and isinstance(level, InputModel):
                self._request.notice(path, f"{name} has no effect on the base")

    def value(self, name: str, levels: Sequence[LevelAt], tensor: str, position: float) -> float | bool:
        """A parameter's value for a tensor.

        `levels` are tried in turn. `position` runs from 0 at a slice's first layer to 1 at its last.
        """
        default = self._method.parameters[name].default
        for path, level in levels:
            if name not in level.parameters:
                continue
            self._asked.add((*path, "parameters", name))
            for rule in _rules(level.parameters[name]):
                if _matches(rule, tensor):
                    value = _interpolate(rule["value"], position)
                    return bool(value) if isinstance(default, bool) else value
        if default is not None:
            return default
        problem = f"{self._request.recipe.merge_method} needs the parameter {name}"
        path, level = next((each for each in levels if name in each[1].parameters), levels[0])
        if name in level.parameters:
            problem += f", and no filter matches {tensor}; end the list with a rule that has no filter"
        raise self._request.fault(path, problem)

    def _settings(self) -> Iterator[tuple[KeyPath, str, Level]]:
        for path, level in self._request.recipe.levels():
            yield from (((*path, "parameters", name), name, level) for name in level.parameters)


def _rules(setting: Any) -> list[dict[str, Any]]:
    return setting if isinstance(setting, list) and isinstance(setting[0], dict) else [{"value": setting}]


def _matches(rule: dict[str, Any], tensor: str) -> bool:
    return rule.get("filter", "*") == "*" or rule["filter"] in tensor


def _are_taken(tensors: Sequence[str], rules: Sequence[dict[str, Any]]) -> bool:
    return all(any(_matches(rule, each) for rule in rules) for each in tensors)


def _interpolate(value: Any, position: float) -> Any:
    if not isinstance(value, list):
        return value
    return float(np.interp(position * (len(value) - 1), range(len(value)), value))


def _value_problems(setting: Any, parameter: Parameter) -> Iterator[str]:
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


@dataclass(frozen=True)
class Member:
    """A model in a group. `level` is its entry in the recipe, which a base that is only named lacks."""

    source: Source
    level: LevelAt | None
    first_layer: int = 0


@dataclass(frozen=True)
class Group:
    """Models that are merged with each other: those of `models`, or of one slice."""

    path: KeyPath
    members: Sequence[Member]
    base: Source | None
    levels: Sequence[LevelAt]
    is_slice: bool = False


@dataclass(frozen=True)
class OutputTensor:
    """A tensor of the output. `names` has its name in each member of the group.

    `is_restacked` marks one in a layer that a slice has placed.
    """

    name: str
    group: Group
    names: Sequence[str]
    position: float
    is_restacked: bool = False


class TensorMap:
    """Lists the output's tensors, from a recipe's `models`, `slices` or `modules`."""

    def __init__(self, request: MergeRequest, inputs: Inputs) -> None:
        self._request = request
        self._inputs = inputs

    def output_tensors(self) -> Iterator[OutputTensor]:
        recipe = self._request.recipe
        for path, module_config in recipe.towers.items():
            levels: list[LevelAt] = [(path, module_config), *[((), recipe)] * bool(path)]
            expand = self._from_slices if module_config.slices else self._from_models
            output_tensors = list(expand(path, module_config, levels, self._claims(path)))
            if not output_tensors:
                raise self._request.fault(
                    path, f"no tensor's name has `{path[-1]}` as a part; {self._stacks()}"
                )
            yield from output_tensors

    def _stacks(self) -> str:
        return f"the layers are under {', '.join(next(iter(self._inputs.named.values())).depths)}"

    def _claims(self, path: KeyPath) -> Callable[[str], bool]:
        modules = self._request.recipe.modules
        main = next((each for each in _MAIN_MODULES if each in modules), None)

        def claims(name: str) -> bool:
            owner = next((part for part in name.split(".") if part in modules), None)
            # `decoder` must not take a whole encoder that the recipe forgot.
            if owner is None and (main is None or (main in _MAIN_MODULES[2:] and layer_of(name))):
                raise self._request.fault(("modules",), f"no module has {name}; {self._stacks()}")
            return (owner or main) == path[-1]

        return claims if path else lambda name: True

    def _from_models(
        self, path: KeyPath, module_config: Module, levels: list[LevelAt], claims: Callable[[str], bool]
    ) -> Iterator[OutputTensor]:
        base = self._inputs.base
        members = [
            Member(self._inputs.named[each.model], ((*path, "models", index), each))
            for index, each in enumerate(module_config.models)
        ]
        if base and all(each.source is not base for each in members):
            members.append(Member(base, None))
        group = Group((*path, "models"), members, base, levels)
        for name in filter(claims, _names_in(members)):
            position = 0.0
            if layer := layer_of(name):
                position = _position(layer.number, self._common_depth(group, layer.stack))
            yield OutputTensor(name, group, [name] * len(members), position)

    def _common_depth(self, group: Group, stack: str) -> int:
        depths = {
            each.source.depths[stack]: each.source for each in group.members if stack in each.source.depths
        }
        if len(depths) > 1:
            counts = " and ".join(f"{source.label} has {depth}" for depth, source in depths.items())
            raise self._request.fault(group.path, f"{counts} layers; choose the ones to merge with `slices`")
        return next(iter(depths))

    def _from_slices(
        self, path: KeyPath, module_config: Module, levels: list[LevelAt], claims: Callable[[str], bool]
    ) -> Iterator[OutputTensor]:
        groups = [
            self._group((*path, "slices", at), each, levels) for at, each in enumerate(module_config.slices)
        ]
        names = list(filter(claims, _names_in([each for group in groups for each in group.members])))
        # Slices count the layers of a wrapper's text model, unless the module has only others.
        is_carried = groups[0].members[0].source.is_carried
        layered = [each for each in names if layer_of(each)]
        layered = [each for each in layered if not is_carried(each)] or layered
        stacks = {layer.stack for layer in map(layer_of, layered) if layer}
        if len(stacks) != 1:
            hint = "slice each under `modules`" if stacks else "use `models`"
            raise self._request.fault(
                (*path, "slices"), f"needs one stack of layers; {self._stacks()}, so {hint}"
            )
        stack, depth = stacks.pop(), 0
        for group, output_slice in zip(groups, module_config.slices, strict=True):
            length = self._length(group, output_slice, stack)
            for offset in range(length):
                yield from _layer_tensors(group, stack, offset, depth + offset, _position(offset, length))
            depth += length
        sliced = set(layered)
        for name in (each for each in names if each not in sliced):
            group = groups[0 if precedes_layers(name) or is_carried(name) else -1]
            yield OutputTensor(name, group, [name] * len(group.members), 0.0)

    def _group(self, path: KeyPath, output_slice: OutputSlice, levels: list[LevelAt]) -> Group:
        named = self._inputs.named
        members = [
            Member(named[each.model], ((*path, "sources", index), each), each.layer_range[0])
            for index, each in enumerate(output_slice.sources)
        ]
        base = named[output_slice.base_model] if output_slice.base_model else self._inputs.base
        return Group(path, members, base, [(path, output_slice), *levels], is_slice=True)

    def _length(self, group: Group, output_slice: OutputSlice, stack: str) -> int:
        lengths = [end - first for first, end in (each.layer_range for each in output_slice.sources)]
        for index, (member, entry) in enumerate(zip(group.members, output_slice.sources, strict=True)):
            (first, end), depth = entry.layer_range, member.source.depths.get(stack, 0)
            path = (*group.path, "sources", index, "layer_range")
            if not first < end <= depth:
                has = f"{member.source.label} has {depth}, which are [0, {depth}]"
                raise self._request.fault(path, f"[{first}, {end}] is not a valid range of layers: {has}")
            if end - first != lengths[0]:
                problem = f"has {end - first} layers, but the slice's first source has {lengths[0]}"
                raise self._request.fault(path, f"{problem}; make them equally long")
        return lengths[0]


def _names_in(members: Sequence[Member]) -> list[str]:
    return list(dict.fromkeys(name for each in members for name in each.source.meta_tensors))


def _position(layer: int, depth: int) -> float:
    return layer / (depth - 1) if depth > 1 else 1.0


def _layer_tensors(
    group: Group, stack: str, offset: int, number: int, position: float
) -> Iterator[OutputTensor]:
    layers: dict[Layer, None] = {}
    for member in group.members:
        for layer in filter(None, map(layer_of, member.source.meta_tensors)):
            if (layer.stack, layer.number) == (stack, member.first_layer + offset):
                layers[replace(layer, number=number)] = None
    for layer in layers:
        names = [layer.renumbered(each.first_layer + offset) for each in group.members]
        yield OutputTensor(layer.renumbered(number), group, names, position, is_restacked=True)
