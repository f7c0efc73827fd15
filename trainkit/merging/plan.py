"""Decides what each tensor of the output is made from, and checks all that can be known before reading."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import date
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from trainkit.config.merge import MergeRequest
from trainkit.errors import UserError
from trainkit.merging.inputs import Inputs
from trainkit.merging.methods import Method, Values
from trainkit.merging.sources import LAYER_LISTS, HFFiles, Source, config_settings, in_model_order, layer_of
from trainkit.merging.tensor_map import Group, Member, OutputTensor, Resolver, TensorMap
from trainkit.merging.vocabulary import MergedVocabulary, merged_vocabulary
from trainkit.tokenization.chat.templates import NAMED_TEMPLATES, ChatTemplate

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class InputTensor:
    """A tensor of one input model."""

    source: Source
    name: str

    @property
    def meta(self) -> Tensor:
        return self.source.meta_tensors[self.name]


@dataclass(frozen=True)
class Entry:
    """A tensor of the output. With no `values` it is a copy. `side` is set if its rows are tokens."""

    name: str
    meta: Tensor
    models: Sequence[InputTensor]
    base: InputTensor | None
    values: Values | None
    side: str | None

    @property
    def input_tensors(self) -> list[InputTensor]:
        return [*self.models, *filter(None, [self.base])]


@dataclass(frozen=True)
class Plan:
    """A complete merge.

    The output takes its config from `first`. `sliced` are the stacks that slices pick from.
    """

    request: MergeRequest
    method: Method
    inputs: Inputs
    first: Source
    merged: Sequence[Source]
    vocabulary: MergedVocabulary
    chat_template: str | None
    entries: Sequence[Entry]
    sliced: set[str]

    @property
    def meta_tensors(self) -> dict[str, Tensor]:
        return {each.name: each.meta for each in self.entries}


def make_plan(request: MergeRequest, method: Method, inputs: Inputs) -> Plan:
    output_tensors = list(TensorMap(request, inputs).output_tensors())
    groups = {id(each.group): each.group for each in output_tensors}.values()
    merged = list(dict.fromkeys(each.source for group in groups for each in group.members))
    first = inputs.base or merged[0]
    sliced = {layer.stack for each in output_tensors if each.is_restacked and (layer := layer_of(each.name))}
    for each in merged:
        hint = f"Where the shapes agree, --allow-mismatch merges them under the settings of {first.label}"
        compare_settings(first, each, hint, allowed=request.recipe.allow_mismatch, by_layer=not sliced)
    if sliced and (problem := next(_unlike_layers(output_tensors), None)):
        if not request.recipe.allow_mismatch:
            raise UserError(f"{problem}\nMerge layers of one kind, or pass --allow-mismatch")
        logger.warning("%s. The output's layer is like the base's, or else the first model's", problem)
    for output in output_tensors:
        _check_tensors(output)
    vocabulary, resolver = merged_vocabulary(request, inputs, merged, first), Resolver(request, method)
    planner = _Planner(request, method, resolver, vocabulary)
    for group in groups:
        planner.check_members(group)
    entries = [planner.entry(each) for each in output_tensors]
    resolver.check_filters(list({name for each in output_tensors for name in (each.name, *each.names)}))
    weights = [each.values["weight"] for each in entries if each.values and "weight" in each.values]
    if weights and not any(map(any, weights)):
        raise request.fault(("parameters",), "all weights are zero, so nothing would be merged")
    # The widest dtypes go first, so that every tensor is aligned in its file.
    entries.sort(key=lambda each: (-each.meta.element_size(), in_model_order(each.name)))
    template = _chat_template(request, vocabulary.donor, merged)
    return Plan(request, method, inputs, first, merged, vocabulary, template, entries, sliced)


def _chat_template(request: MergeRequest, donor: Source, merged: Sequence[Source]) -> str | None:
    """The output's chat template. By default it is the tokenizer donor's, or else the commonest."""
    choice, path = request.recipe.chat_template, ("chat_template",)
    counts = Counter(filter(None, (each.tokenizer.chat_template for each in merged)))
    commonest = max(counts, key=counts.__getitem__, default=None)
    if choice is None:
        return donor.tokenizer.chat_template or (commonest if donor.tokenizer.can_chat else None)
    if not donor.tokenizer.can_chat:
        raise request.fault(path, "a chat template needs a language model with a Hugging Face tokenizer")
    if choice == "auto":
        return commonest
    if choice not in NAMED_TEMPLATES and "{" not in choice:
        choices = ", ".join(["auto", *NAMED_TEMPLATES])
        raise request.fault(path, f"`{choice[:60]}` is neither Jinja text nor one of {choices}")
    try:
        ChatTemplate(text := NAMED_TEMPLATES.get(choice, choice), {}, date.today())
    except UserError as error:
        raise request.fault(path, str(error)) from error
    return text


def compare_settings(
    first: Source, other: Source, hint: str, *, allowed: bool = False, by_layer: bool = True
) -> None:
    """Checks that two models compute alike. Equal shapes are not enough: RoPE's base is in no tensor.

    Without `by_layer`, the settings that list layers may differ.
    """
    expected, found = first.settings, other.settings
    if first.is_native != other.is_native and isinstance(first.metadata, HFFiles):
        assert isinstance(other.metadata, HFFiles)
        expected, found = config_settings(first.metadata.config), config_settings(other.metadata.config)
    differing = [
        f"{key} is {expected[key]} and {found[key]}"
        for key in expected
        if found.get(key, expected[key]) != expected[key] and (by_layer or not key.endswith(LAYER_LISTS))
    ]
    if not differing:
        return
    problem = f"{first.label} and {other.label} compute differently: {'; '.join(differing[:8])}"
    if not allowed or first.tokenizer.tokens.keys() != other.tokenizer.tokens.keys():
        raise UserError(f"{problem}\n{hint}")
    logger.warning("%s. The output has the first one's settings", problem)


def _unlike_layers(output_tensors: Sequence[OutputTensor]) -> Iterator[str]:
    """Slices may pair a layer with one of another number, which may differ in its window, RoPE or experts."""
    for output in output_tensors:
        one, *others = _input_tensors(output)
        for other in others:
            for key in sorted(one.source.layer_lists(one.name) ^ other.source.layer_lists(other.name)):
                names = " and ".join(f"{each.name} of {each.source.label}" for each in (one, other))
                yield f"{names} compute differently: only one of their layers is among the {key}"


def _input_tensors(output: OutputTensor) -> list[InputTensor]:
    members = zip(output.group.members, output.names, strict=True)
    return [InputTensor(each.source, each.source.stored_name(name)) for each, name in members]


def _check_tensors(output: OutputTensor) -> None:
    input_tensors = _input_tensors(output)
    for each in input_tensors:
        if each.name not in each.source.meta_tensors:
            problem = f"{each.source.label} has no tensor {each.name}, which another model has"
            raise UserError(f"{problem}; only models of one architecture can be merged")
    one = input_tensors[0]
    for other in input_tensors[1:]:
        skipped = int(one.name in one.source.vocab_tensors and other.name in other.source.vocab_tensors)
        if one.meta.shape[skipped:] != other.meta.shape[skipped:]:
            shapes = (f"{list(each.meta.shape)} in {each.source.label}" for each in (one, other))
            raise UserError(
                f"{output.name} is {' but '.join(shapes)}; only tensors of one shape can be merged"
            )
        are_numbers = one.meta.is_floating_point() and other.meta.is_floating_point()
        if not are_numbers and not one.source.read(one.name).equal(other.source.read(other.name)):
            labels = f"{one.source.label} and {other.source.label}"
            problem = f"{output.name} holds integers, and differs between {labels}"
            raise UserError(f"{problem}; if they are quantized, merge the unquantized models")


@dataclass(frozen=True)
class _Planner:
    request: MergeRequest
    method: Method
    resolver: Resolver
    vocabulary: MergedVocabulary

    def _is_base(self, member: Member, group: Group) -> bool:
        return member.source is group.base and self.method.base != "unused"

    def _takes_part(self, member: Member, group: Group) -> bool:
        """Whether it is merged as a model. Under `linear`, a base with no weight only provides the config."""
        if self._is_base(member, group):
            return False
        if member.level or "weight" not in self.method.parameters:
            return True
        return any("weight" in level.parameters for _, level in group.levels)

    def check_members(self, group: Group) -> None:
        if problem := next(self._member_problems(group), None):
            raise self.request.fault(group.path, problem)

    def _member_problems(self, group: Group) -> Iterator[str]:
        name, (minimum, maximum) = self.request.recipe.merge_method, self.method.models
        runs = [(each.source, each.first_layer) for each in group.members]
        for source, first_layer in runs:
            if runs.count((source, first_layer)) > 1:
                yield f"{source.label} is named twice; name it once, with a larger weight"
        bases = sum(self._is_base(each, group) for each in group.members)
        count = sum(self._takes_part(each, group) for each in group.members)
        if group.is_slice and bases and not count:
            return
        if bases > 1:
            yield "the base is among the sources twice, so it is not clear which layers are the base's"
        if not bases and group.base and self.method.base != "unused":
            yield f"the base {group.base.label} must be among the sources, with its layer_range"
        if not bases and self.method.base == "needed":
            yield f"{name} needs a base; name it with {'base_model' if self.request.file else '--base'}"
        if not minimum <= count <= maximum:
            wanted = f"{'exactly' if minimum == maximum else 'at least'} {minimum} model(s)"
            yield f"{name} takes {wanted}{' besides the base' * bases}, not {count}"

    def entry(self, output: OutputTensor) -> Entry:
        group, input_tensors = output.group, _input_tensors(output)
        indices = [at for at, each in enumerate(group.members) if self._takes_part(each, group)]
        bases = [input_tensors[at] for at, each in enumerate(group.members) if self._is_base(each, group)]
        models, one = [input_tensors[at] for at in indices], input_tensors[0]
        side = self._side(output, one)
        shape = (len(self.vocabulary.tokens[side]), *one.meta.shape[1:]) if side else one.meta.shape
        meta = torch.empty(shape, dtype=self._dtype([*models, *bases]), device="meta")
        if not (models and meta.is_floating_point() and meta.numel()):
            return Entry(output.name, meta, (bases or models)[:1], None, None, side)
        values = {name: self._value(name, output, indices) for name in self.method.parameters}
        if problem := next(self.method.problems(values, meta.numel()), None):
            raise self.request.fault(group.path, f"for {output.name}, {problem}")
        return Entry(output.name, meta, models, next(iter(bases), None), values, side)

    def _side(self, output: OutputTensor, one: InputTensor) -> str | None:
        side = one.source.vocab_tensors.get(one.name)
        if side is None and self.vocabulary.by_token and one.meta.shape == (1, one.source.rows("src")):
            raise UserError(
                f"{output.name} has its tokens in columns, which cannot be aligned; leave out `tokenizer`"
            )
        # An embedding that both sides share may stand in for the target side's.
        is_output = "tgt" in self.vocabulary.tokens and not output.name.startswith("encoder.")
        return "tgt" if side and is_output else side

    def _dtype(self, input_tensors: Sequence[InputTensor]) -> torch.dtype:
        widest = reduce(torch.promote_types, (each.meta.dtype for each in input_tensors))
        chosen = self.request.recipe.out_dtype or self.request.recipe.dtype
        return getattr(torch, chosen) if chosen and widest.is_floating_point else widest

    def _value(self, name: str, output: OutputTensor, indices: Sequence[int]) -> Any:
        group = output.group
        if not self.method.parameters[name].per_model:
            return self.resolver.value(name, group.levels, output.name, output.position)
        levels = {at: [*filter(None, [group.members[at].level]), *group.levels] for at in indices}
        return [self.resolver.value(name, levels[at], output.names[at], output.position) for at in indices]
