"""Merge recipes, in mergekit's YAML format: the schema, reading, writing, and errors with their lines."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from pydantic import BeforeValidator, PlainValidator, ValidationError
from pydantic_core import ErrorDetails

from trainkit.config.loading.diagnostics import diagnose, section_at
from trainkit.config.loading.document import Document, Origin, escape_variables, read_file
from trainkit.config.loading.loader import MAX_PROBLEMS, RecipeError
from trainkit.errors import UserError
from trainkit.options import Count, Integer, KeyPath, Positive, Section, Text, guess_or_choices, option

logger = logging.getLogger(__name__)

MERGE_FILE = "merge.yaml"
TYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
"""Short names of the dtypes in which weights are written."""

_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def _scalar(value: Any) -> float | bool:
    if isinstance(value, bool) or str(value).lower() in _BOOLEANS:
        return _BOOLEANS[str(value).lower()]
    try:
        number = float(value)
    except (TypeError, ValueError):
        number = math.nan
    if not math.isfinite(number):
        raise ValueError(f"`{str(value)[:60]}` is not a finite number, true or false")
    return number


def _scalar_or_gradient(value: Any) -> Any:
    if not isinstance(value, list | tuple):
        return _scalar(value)
    knots = [_scalar(each) for each in value]
    if not knots or any(isinstance(each, bool) for each in knots):
        raise ValueError("a gradient is a list of numbers, such as [0, 0.5, 1]")
    return knots


def _setting(value: Any) -> Any:
    rules = [value] if isinstance(value, dict) else value
    if not (isinstance(rules, list | tuple) and any(isinstance(each, dict) for each in rules)):
        return _scalar_or_gradient(value)
    rules = [each if isinstance(each, dict) else {"value": each} for each in rules]
    for rule in rules:
        if rule.keys() - {"filter"} != {"value"} or not isinstance(rule.get("filter", ""), str):
            raise ValueError("each rule has a `value` and may have a `filter`, as in {filter: mlp, value: 1}")
    return [rule | {"value": _scalar_or_gradient(rule["value"])} for rule in rules]


def _model_name(value: Any) -> Any:
    """mergekit also spells a model out: {model: {path: ..., revision: ...}, lora: ...}."""
    if not isinstance(value, dict):
        return value
    for first, mark, second in (("model", "+", "lora"), ("path", "@", "revision")):
        if value.keys() - {second} == {first}:
            return mark.join(str(_model_name(value[key])) for key in (first, second) if key in value)
    raise ValueError("must be a folder or a hub name, as in name@revision+adapter")


def _type_name(value: Any) -> Any:
    name = str(value).removeprefix("torch.")
    return (TYPES | {"float": "float32", "half": "float16"}).get(name, name)


Setting = Annotated[Any, PlainValidator(_setting)]
"""A number, a boolean, a gradient (a list of numbers), or a list of {filter, value}."""
ModelName = Annotated[Text, BeforeValidator(_model_name)]
TypeName = Annotated[Literal["float32", "bfloat16", "float16"], BeforeValidator(_type_name)]


class Level(Section):
    """A level of the recipe at which parameters may be set."""

    parameters: dict[str, Setting] = option({}, "The method's parameters, for all that lies within.")


class InputModel(Level):
    model: ModelName = option(..., "Any model, or `base+adapter`.")


class InputSlice(InputModel):
    layer_range: tuple[Count, Count] = option(..., "Its first layer, and the one after its last.")


class OutputSlice(Level):
    sources: list[InputSlice] = option(..., "Layer ranges of equal length to merge.", min_length=1)
    base_model: ModelName | None = option(None, "The base for this slice.")


class Module(Level):
    models: list[InputModel] = option([], "Complete models to merge.")
    slices: list[OutputSlice] = option([], "Layer ranges, stacked in the output.")


class TokenSource(Section):
    kind: Literal["model_token", "zero"] = option("model_token", "A model's row, or zeros.")
    model: ModelName | None = option(None, "The model that has the row.")
    token: Text | None = option(None, "The token whose row it is. Unset: the same token.")
    token_id: Count | None = option(None, "The row's number, in place of `token`.")


class TokenRule(Section):
    source: Annotated[
        TokenSource, BeforeValidator(lambda value: {"model": value} if isinstance(value, str) else value)
    ] = option(..., "Where a model that lacks this token gets its row.")
    force: bool = option(False, "Use that row for the models that have the token too.")


class TokenizerConfig(Section):
    source: ModelName = option("union", "Whose tokens the output has: `union`, `base` or a model.")
    tokens: dict[str, TokenRule] = option({}, "Where single tokens' rows come from.")
    pad_to_multiple_of: Positive | None = option(None, "Round the number of rows up to a multiple of this.")


class MergeRecipe(Module):
    """A merge recipe. It has exactly one of `models`, `slices` and `modules`."""

    merge_method: Text = option(..., "The method.")
    modules: dict[str, Module] = option({}, "`models` or `slices` for each tower, such as `encoder`.")
    base_model: ModelName | None = option(None, "The base of the task vectors.")
    dtype: TypeName | None = option(None, "The output's dtype. Arithmetic is always in fp32.")
    out_dtype: TypeName | None = option(None, "The same, and it wins over `dtype`.")
    tokenizer_source: ModelName | None = option(None, "Short for `tokenizer: {source: ...}`.")
    tokenizer: TokenizerConfig | None = option(None, "Align the rows of embeddings and heads by token.")
    chat_template: Text | None = option(None, "`auto`, a template's name, or Jinja text.")
    seed: Integer = option(0, "The seed of the random methods.")
    allow_mismatch: bool = option(False, "Merge models whose settings differ, under the base's.")
    name: str | None = option(None, "A label, which is kept in the saved recipe.")

    @property
    def tokens(self) -> TokenizerConfig | None:
        return TokenizerConfig(source=self.tokenizer_source) if self.tokenizer_source else self.tokenizer

    @property
    def towers(self) -> dict[KeyPath, Module]:
        """The modules by their paths. A recipe without `modules` is its only one."""
        return {("modules", name): each for name, each in self.modules.items()} or {(): self}

    def levels(self) -> Iterator[tuple[KeyPath, Level]]:
        if self.modules:
            yield (), self
        for path, tower in self.towers.items():
            yield path, tower
            yield from (((*path, "models", place), each) for place, each in enumerate(tower.models))
            for number, output_slice in enumerate(tower.slices):
                at = (*path, "slices", number)
                yield at, output_slice
                yield from (
                    ((*at, "sources", place), each) for place, each in enumerate(output_slice.sources)
                )

    def named_models(self) -> Iterator[tuple[KeyPath, str]]:
        """Each key that names a model: first the merged ones, then bases, then sources of tokens."""
        levels = list(self.levels())
        yield from (((*path, "model"), each.model) for path, each in levels if isinstance(each, InputModel))
        for path, each in levels:
            if isinstance(each, MergeRecipe | OutputSlice) and each.base_model:
                yield (*path, "base_model"), each.base_model
        if self.tokens and self.tokens.source not in ("union", "base"):
            yield ("tokenizer", "source") if self.tokenizer else ("tokenizer_source",), self.tokens.source
        for token, rule in self.tokenizer.tokens.items() if self.tokenizer else ():
            if rule.source.model:
                yield ("tokenizer", "tokens", token, "source", "model"), rule.source.model


@dataclass(frozen=True)
class MergeRequest:
    """A recipe and the document that it was read from. One made from flags has no file."""

    recipe: MergeRecipe
    document: Document

    @classmethod
    def read(cls, path: Path, overrides: Mapping[str, Any]) -> "MergeRequest":
        document = read_file(path, MergeRecipe.model_fields)
        document.values |= overrides
        if "tokenizer_source" in overrides and isinstance(section := document.values.get("tokenizer"), dict):
            # The flag names only the source, so the file's tokens and padding still hold.
            section["source"] = document.values.pop("tokenizer_source")
        request = cls(_validate(document), document)
        return request.renamed(lambda name: _resolve_name(path.resolve().parent, name))

    @classmethod
    def of(cls, values: dict[str, Any]) -> "MergeRequest":
        document = Document(Origin(), values)
        return cls(_validate(document), document)

    @property
    def file(self) -> Path | None:
        return self.document.root.file

    def fault(self, path: KeyPath, message: str) -> UserError:
        return UserError(str(self.document.problem(path, message)) if self.file else message)

    def notice(self, path: KeyPath, message: str) -> None:
        """Report an unused key: a warning in a file, as shared files often have them, else an error."""
        if not self.file:
            raise self.fault(path, f"{message}; leave it out")
        logger.warning("%s", self.fault(path, message))

    def values(self) -> dict[str, Any]:
        """What the recipe sets, its method first."""
        values = self.recipe.model_dump(mode="json", exclude_unset=True)
        return {"merge_method": self.recipe.merge_method} | values

    def changed(self, changes: Mapping[KeyPath, Any]) -> "MergeRequest":
        values = self.values()
        for path, value in changes.items():
            parent: Any = values
            for key in path[:-1]:
                parent = parent[key] if isinstance(key, int) else parent.setdefault(key, {})
            parent[path[-1]] = value
        return replace(self, recipe=MergeRecipe.model_validate(values))

    def renamed(self, rename: Callable[[str], str]) -> "MergeRequest":
        return self.changed({path: rename(name) for path, name in self.recipe.named_models()})

    def text(self) -> str:
        written = yaml.safe_dump(self.values(), sort_keys=False, allow_unicode=True, default_flow_style=None)
        return escape_variables(written)


def split_adapter(name: str, folder: Path = Path()) -> list[str]:
    """Split `base+adapter` into its two names, unless a folder has that very name."""
    first, plus, second = name.rpartition("+")
    is_one_name = not (first and plus and second) or (folder / Path(name).expanduser()).exists()
    return [name] if is_one_name else [first, second]


def _resolve_name(folder: Path, name: str) -> str:
    """Resolve a model's name. A folder next to the recipe wins over the working directory and the hub."""
    parts = split_adapter(name, folder)
    return "+".join(str(folder / each) if (folder / each).exists() else each for each in parts)


def _validate(document: Document) -> MergeRecipe:
    problems = list(document.problems)
    comma = "a comma ends a value here; write decimals with a point, as in 0.5"
    problems += [document.problem(path, comma) for path in _stray_decimals(document.values, ())]
    try:
        recipe = MergeRecipe.model_validate(_without_nulls(document.values))
    except ValidationError as invalid:
        errors = invalid.errors()[:MAX_PROBLEMS]
        problems = problems or [document.problem(each["loc"], _error_message(each)) for each in errors]
        raise RecipeError(problems) from None
    if problems := problems + [document.problem(path, message) for path, message in _conflicts(recipe)]:
        raise RecipeError(problems)
    return recipe


def _stray_decimals(value: Any, path: KeyPath) -> Iterator[KeyPath]:
    """YAML reads `{weight: 1,5}` as a weight of 1, and a key `5` with no value."""
    if isinstance(value, dict | list):
        for key, each in value.items() if isinstance(value, dict) else enumerate(value):
            if each is None and isinstance(value, dict) and str(key).isdigit():
                yield (*path, key)
            yield from _stray_decimals(each, (*path, key))


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return [_without_nulls(each) for each in value] if isinstance(value, list) else value


def _error_message(error: ErrorDetails) -> str:
    if error["type"] == "extra_forbidden":
        known = section_at(MergeRecipe, error["loc"]).model_fields
        return f"unknown key; {guess_or_choices(str(error['loc'][-1]), known)}"
    if "layer_range" in error["loc"]:
        return "must be [first, end], two whole numbers from 0 up"
    if error["type"] == "missing":
        return "is required"
    return diagnose(MergeRecipe, error)


def _conflicts(recipe: MergeRecipe) -> Iterator[tuple[KeyPath, str]]:
    if sum(map(bool, (recipe.models, recipe.slices, recipe.modules))) != 1:
        yield (), "a merge recipe needs exactly one of models, slices and modules"
    for name, module in recipe.modules.items():
        if bool(module.models) == bool(module.slices):
            yield ("modules", name), "needs exactly one of models and slices"
    if recipe.tokenizer and recipe.tokenizer_source:
        yield ("tokenizer_source",), "says the same as `tokenizer`; keep one of the two"
    for token, rule in recipe.tokenizer.tokens.items() if recipe.tokenizer else ():
        source, path = rule.source, ("tokenizer", "tokens", token, "source")
        if source.kind == "zero" and source.model_fields_set != {"kind"}:
            yield path, "`zero` takes no other keys"
        elif source.kind != "zero" and (not source.model or (source.token and source.token_id is not None)):
            yield path, "needs a model, and at most one of token and token_id"
