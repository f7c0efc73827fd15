"""A recipe: its keys, with the checks across its sections."""

from collections.abc import Iterator

from trainkit.config.checks.recipe import recipe_conflicts, recipe_warnings
from trainkit.config.sections.root import RecipeKeys
from trainkit.options import Diagnostic


class Recipe(RecipeKeys):
    """A complete run: the data, the model, and how it is trained."""

    def conflicts(self) -> Iterator[Diagnostic]:
        yield from super().conflicts()
        yield from recipe_conflicts(self)

    def warnings(self) -> Iterator[Diagnostic]:
        return recipe_warnings(self)
