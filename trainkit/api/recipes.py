"""How the public functions take a recipe."""

from collections.abc import Sequence
from os import PathLike
from typing import TypeAlias

from trainkit.config.loader import load_recipe, vet_recipe
from trainkit.config.recipe import Recipe
from trainkit.errors import UserError

RecipeSource: TypeAlias = Recipe | str | PathLike[str]


def as_recipe(source: RecipeSource, overrides: Sequence[str]) -> Recipe:
    if not isinstance(source, Recipe):
        return load_recipe(source, overrides)
    if overrides:
        raise UserError("overrides apply to a recipe's file; with a Recipe, set the values on it")
    vet_recipe(source)
    return source
