"""Reads and writes a merge recipe, and says where in it a fault lies."""

import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from trainkit.config.diagnosis import diagnose, section_at
from trainkit.config.document import Document, Origin, escape_variables, read_file
from trainkit.config.loader import MAX_PROBLEMS, RecipeError
from trainkit.config.merge import MergeRecipe
from trainkit.config.section import KeyPath
from trainkit.config.spelling import guess_or_choices
from trainkit.errors import UserError

logger = logging.getLogger(__name__)

MERGE_FILE = "merge.yaml"


@dataclass(frozen=True)
class MergeRequest:
    """A recipe, and the document that it was read from. That of flags has no file."""

    recipe: MergeRecipe
    document: Document

    @classmethod
    def read(cls, path: Path, overrides: Mapping[str, Any]) -> "MergeRequest":
        document = read_file(path, MergeRecipe.model_fields)
        document.values |= overrides
        if "tokenizer_source" in overrides and isinstance(section := document.values.get("tokenizer"), dict):
            # The flag names only the source, so the file's tokens and padding still hold.
            section["source"] = document.values.pop("tokenizer_source")
        request = cls(_typed(document), document)
        return request.renamed(lambda name: _beside(path.resolve().parent, name))

    @classmethod
    def of(cls, values: dict[str, Any]) -> "MergeRequest":
        document = Document(Origin(), values)
        return cls(_typed(document), document)

    @property
    def file(self) -> Path | None:
        return self.document.root.file

    def fault(self, path: KeyPath, message: str) -> UserError:
        return UserError(str(self.document.problem(path, message)) if self.file else message)

    def notice(self, path: KeyPath, message: str) -> None:
        """Shared files often set what their method does not use. On the command line that is a slip."""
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
            holder: Any = values
            for key in path[:-1]:
                holder = holder[key] if isinstance(key, int) else holder.setdefault(key, {})
            holder[path[-1]] = value
        return replace(self, recipe=MergeRecipe.model_validate(values))

    def renamed(self, rename: Callable[[str], str]) -> "MergeRequest":
        return self.changed({path: rename(name) for path, name in self.recipe.named_models()})

    def text(self) -> str:
        written = yaml.safe_dump(self.values(), sort_keys=False, allow_unicode=True, default_flow_style=None)
        return escape_variables(written)


def split_adapter(name: str, folder: Path = Path()) -> list[str]:
    """`base+adapter` as its two names. A folder may have a plus in its own name."""
    first, plus, second = name.rpartition("+")
    is_whole = not (first and plus and second) or (folder / Path(name).expanduser()).exists()
    return [name] if is_whole else [first, second]


def _beside(folder: Path, name: str) -> str:
    """A folder beside the recipe comes before one in the working directory, and before the hub."""
    parts = split_adapter(name, folder)
    return "+".join(str(folder / each) if (folder / each).exists() else each for each in parts)


def _typed(document: Document) -> MergeRecipe:
    problems = list(document.problems)
    comma = "a comma ends a value here; write decimals with a point, as in 0.5"
    problems += [document.problem(path, comma) for path in _stray_decimals(document.values, ())]
    try:
        recipe = MergeRecipe.model_validate(_without_nulls(document.values))
    except ValidationError as invalid:
        errors = invalid.errors()[:MAX_PROBLEMS]
        problems = problems or [document.problem(each["loc"], _diagnosis(each)) for each in errors]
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


def _diagnosis(error: ErrorDetails) -> str:
    if error["type"] == "extra_forbidden":
        known = section_at(MergeRecipe, error["loc"]).model_fields
        return f"unknown key; {guess_or_choices(str(error['loc'][-1]), known)}"
    if "layer_range" in error["loc"]:
        return "must be [first, end], two whole numbers from 0 up"
    if error["type"] == "missing":
        return "is required"
    return str(error["ctx"]["error"]) if error["type"] == "value_error" else diagnose(MergeRecipe, error)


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
