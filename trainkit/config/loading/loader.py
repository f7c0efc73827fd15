"""Reads a recipe, and reports everything that is wrong with it at once."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from trainkit.config.loading.compose import Overrides, compose, is_fragment
from trainkit.config.loading.diagnostics import diagnose, is_switched_off, section_at
from trainkit.config.loading.document import Document, Problem
from trainkit.config.loading.opennmt import OpenNMTRecipeError, is_opennmt
from trainkit.config.loading.paths import (
    anchor_code,
    anchor_if_found,
    anchor_paths,
    files_named,
    is_on_hub,
    overwritten_inputs,
    recipe_path_keys,
)
from trainkit.config.recipe import Recipe
from trainkit.errors import UserError
from trainkit.options import COLLECTING, Diagnostic, KeyPath, Section, closest, sections_of, under

logger = logging.getLogger(__name__)

Root = TypeVar("Root", bound=Section)

TRAIN_FROM = ("training", "train_from")
MAX_PROBLEMS = 1000


class RecipeError(UserError):
    """All the problems of a recipe, in the order of its lines."""

    def __init__(self, problems: Sequence[Problem]) -> None:
        self.problems = sorted(
            set(problems), key=lambda each: (str(each.origin.file), each.origin.line, str(each))
        )
        heading = [f"{len(self.problems)} problems:"] if len(self.problems) > 1 else []
        super().__init__("\n  ".join([*heading, *map(str, self.problems)]))

    def __reduce__(self) -> tuple[type, tuple[list[Problem]]]:
        return RecipeError, (self.problems,)


def read_recipe(source: str | PathLike[str] | Mapping[str, Any], overrides: Overrides) -> Document:
    """Read a recipe with its `extends` and overrides, and make its paths absolute. Nothing is validated."""
    document = compose(source if isinstance(source, Mapping) else Path(source), overrides)
    if is_opennmt(document):
        raise OpenNMTRecipeError(document)
    anchor_paths(document, recipe_path_keys(document))
    for key in (TRAIN_FROM, ("training", "lm_prior_model"), ("chat_template",), ("comet_model",)):
        anchor_if_found(document, key)
    if "/" in str(document.get(("comet_program",))):  # A bare name is looked up on PATH, as a shell would.
        anchor_if_found(document, ("comet_program",))
    anchor_code(document)
    return document


def typed_recipe(document: Document) -> Recipe:
    files = {origin.file for origin in (document.root, *document.origins.values()) if origin.file}
    return validate(document, Recipe, _corpus_files, partial(overwritten_inputs, recipe_files=files))


def check_recipe(recipe: Recipe) -> None:
    """Run on a recipe that was built in Python the checks that pydantic does not make."""
    if found := [*_corpus_files(recipe), *overwritten_inputs(recipe)]:
        raise UserError("\n".join(map(str, found)))
    for warning in _warnings(recipe):
        logger.warning("%s", warning)


def validate(document: Document, root: type[Root], *checks: Callable[[Root], Iterator[Diagnostic]]) -> Root:
    """Validate the document. Bad keys are skipped, so that the checks across the others still run."""
    problems, warnings = list(document.problems), list[Problem]()
    if len(problems) > MAX_PROBLEMS:
        raise _too_many(document, problems[0])
    section, skipped = _without_bad_keys(document, root, problems, warnings)
    for check in (_conflicts, *checks):
        for diagnostic in check(section):
            if not any(_overlap(path, other) for path in diagnostic.paths for other in skipped):
                problems.append(document.problem(diagnostic.paths[0], diagnostic.message))
    if problems:
        raise RecipeError(problems)
    warnings += [document.problem(each.paths[0], each.message) for each in _warnings(section)]
    for warning in warnings:
        # A fragment serves many recipes, so its unused keys are not the user's mistake.
        if not (is_fragment(warning.origin.file) and warning.message.startswith("has no effect")):
            logger.warning("%s", warning)
    return section


def _without_bad_keys(
    document: Document, root: type[Root], problems: list[Problem], warnings: list[Problem]
) -> tuple[Root, list[KeyPath]]:
    """The validated section, and the keys that were skipped. Each adds to `problems` or `warnings`."""
    skipped = [_up_to_list(problem.path) for problem in problems if problem.path]
    while True:
        try:
            return root.model_validate(document.values, context=COLLECTING), skipped
        except ValidationError as invalid:
            errors = invalid.errors()
        if len(problems) + len(errors) > MAX_PROBLEMS:
            raise _too_many(document, document.problem(errors[0]["loc"], diagnose(root, errors[0])))
        for error in errors:
            path = error["loc"] = _error_path(error)
            document.remove(_up_to_list(path))
            if error["type"] == "extra_forbidden":
                parent = section_at(root, path)
                if is_switched_off(parent.__name__, str(path[-1]), error["input"]):
                    warnings.append(document.problem(path, "has no effect"))
                    continue
                skipped += [(*path[:-1], closest(str(path[-1]), parent.model_fields) or "")]
            if not (error["input"] is None and _up_to_list(path) in skipped):
                problems.append(document.problem(path, diagnose(root, error)))
            skipped.append(_up_to_list(path))


def _error_path(error: ErrorDetails) -> KeyPath:
    """The error's path, without the marker that pydantic adds when a mapping's key is invalid."""
    path = error["loc"]
    return path[:-1] if path[-1:] == ("[key]",) and error["type"] == "literal_error" else path


def _too_many(document: Document, first: Problem) -> UserError:
    """Such a file is most likely no recipe, and a spelling hint for each key would take minutes."""
    name = document.root.file or document.root
    return UserError(f"{name}: has over {MAX_PROBLEMS:,} problems; is it a recipe? The first is\n  {first}")


def _conflicts(root: Section) -> Iterator[Diagnostic]:
    return (each for path, section in sections_of(root) for each in under(path, section.conflicts()))


def _warnings(root: Section) -> Iterator[Diagnostic]:
    return (each for path, section in sections_of(root) for each in under(path, section.warnings()))


def _corpus_files(recipe: Recipe) -> Iterator[Diagnostic]:
    for name, corpus in recipe.data.items():
        counts: dict[str, int] = {}
        for key, patterns in corpus.paths.items():
            try:
                # Files on the hub are looked up only once the recipe is valid.
                files = files_named(each for each in patterns if not is_on_hub(each))
                counts |= {} if any(map(is_on_hub, patterns)) else {key: len(files)}
            except UserError as error:
                yield Diagnostic(("data", name, key), str(error))
        if len(set(counts.values())) > 1 and counts.keys() == {"path_src", "path_tgt"}:
            message = f"names {counts['path_tgt']} file(s), but path_src names {counts['path_src']}"
            yield Diagnostic(("data", name, "path_tgt"), f"{message}; files are paired in sorted order")


def _up_to_list(path: KeyPath) -> KeyPath:
    """The path of the enclosing list, if any: a bad item invalidates all of it."""
    end = next((index for index, key in enumerate(path) if isinstance(key, int)), len(path))
    return path[:end]


def _overlap(path: KeyPath, other: KeyPath) -> bool:
    shared = min(len(path), len(other))
    return path[:shared] == other[:shared]
