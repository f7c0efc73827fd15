"""Lays out the output: which tensor of which model goes into each of its tensors."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from trainkit.config.merge import Module, OutputSlice
from trainkit.config.merge_file import MergeRequest
from trainkit.config.section import KeyPath
from trainkit.merging.inputs import Inputs
from trainkit.merging.names import Layer, layer_of, precedes_layers
from trainkit.merging.parameters import Placed
from trainkit.merging.source import Source

# These modules take the tensors that no module names, such as the head. The first two are mergekit's.
_MAIN_MODULES = ("default", "text_decoder", "language_model", "decoder")


@dataclass(frozen=True)
class Member:
    """A model in a group. `level` is its own entry, which a base that is only named lacks."""

    source: Source
    level: Placed | None
    first_layer: int = 0


@dataclass(frozen=True)
class Group:
    """Models that are merged with each other: those of `models`, or of one slice."""

    path: KeyPath
    members: Sequence[Member]
    base: Source | None
    levels: Sequence[Placed]
    is_slice: bool = False


@dataclass(frozen=True)
class OutputTensor:
    """A tensor of the output. `names` has its name in each member of the group."""

    name: str
    group: Group
    names: Sequence[str]
    position: float


class TensorMap:
    def __init__(self, request: MergeRequest, inputs: Inputs) -> None:
        self._request = request
        self._inputs = inputs

    def spots(self) -> Iterator[OutputTensor]:
        recipe = self._request.recipe
        for path, tower in recipe.towers.items():
            levels: list[Placed] = [(path, tower), *[((), recipe)] * bool(path)]
            lay = self._of_slices if tower.slices else self._of_models
            spots = list(lay(path, tower, levels, self._claims(path)))
            if not spots:
                raise self._request.fault(
                    path, f"no tensor's name has `{path[-1]}` as a part; {self._stacks()}"
                )
            yield from spots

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

    def _of_models(
        self, path: KeyPath, tower: Module, levels: list[Placed], claims: Callable[[str], bool]
    ) -> Iterator[OutputTensor]:
        base = self._inputs.base
        members = [
            Member(self._inputs.named[each.model], ((*path, "models", place), each))
            for place, each in enumerate(tower.models)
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

    def _of_slices(
        self, path: KeyPath, tower: Module, levels: list[Placed], claims: Callable[[str], bool]
    ) -> Iterator[OutputTensor]:
        groups = [self._group((*path, "slices", at), each, levels) for at, each in enumerate(tower.slices)]
        names = list(filter(claims, _names_in([each for group in groups for each in group.members])))
        stacks = {layer.stack for layer in map(layer_of, names) if layer}
        if len(stacks) != 1:
            hint = "slice each under `modules`" if stacks else "use `models`"
            raise self._request.fault(
                (*path, "slices"), f"needs one stack of layers; {self._stacks()}, so {hint}"
            )
        stack, depth = stacks.pop(), 0
        for group, own in zip(groups, tower.slices, strict=True):
            length = self._length(group, own, stack)
            for offset in range(length):
                yield from _layer_spots(group, stack, offset, depth + offset, _position(offset, length))
            depth += length
        for name in (each for each in names if not layer_of(each)):
            group = groups[0 if precedes_layers(name) else -1]
            yield OutputTensor(name, group, [name] * len(group.members), 0.0)

    def _group(self, path: KeyPath, own: OutputSlice, levels: list[Placed]) -> Group:
        named = self._inputs.named
        members = [
            Member(named[each.model], ((*path, "sources", place), each), each.layer_range[0])
            for place, each in enumerate(own.sources)
        ]
        base = named[own.base_model] if own.base_model else self._inputs.base
        return Group(path, members, base, [(path, own), *levels], is_slice=True)

    def _length(self, group: Group, own: OutputSlice, stack: str) -> int:
        lengths = [end - first for first, end in (each.layer_range for each in own.sources)]
        for place, (member, entry) in enumerate(zip(group.members, own.sources, strict=True)):
            (first, end), depth = entry.layer_range, member.source.depths.get(stack, 0)
            path = (*group.path, "sources", place, "layer_range")
            if not first < end <= depth:
                has = f"{member.source.label} has {depth}, which are [0, {depth}]"
                raise self._request.fault(path, f"[{first}, {end}] is no range of layers: {has}")
            if end - first != lengths[0]:
                fault = f"has {end - first} layers, but the slice's first source has {lengths[0]}"
                raise self._request.fault(path, f"{fault}; make them equally long")
        return lengths[0]


def _names_in(members: Sequence[Member]) -> list[str]:
    return list(dict.fromkeys(name for each in members for name in each.source.meta_tensors))


def _position(layer: int, depth: int) -> float:
    return layer / (depth - 1) if depth > 1 else 1.0


def _layer_spots(
    group: Group, stack: str, offset: int, number: int, position: float
) -> Iterator[OutputTensor]:
    layers: dict[Layer, None] = {}
    for member in group.members:
        for layer in filter(None, map(layer_of, member.source.meta_tensors)):
            if (layer.stack, layer.number) == (stack, member.first_layer + offset):
                layers[replace(layer, number=number)] = None
    for layer in layers:
        names = [layer.renumbered(each.first_layer + offset) for each in group.members]
        yield OutputTensor(layer.renumbered(number), group, names, position)
