"""`check`, `preview` and `schema`: what a recipe means. They write nothing to the run."""

from collections.abc import Sequence
from typing import Any, cast

from trainkit.api.recipes import RecipeSource, as_recipe
from trainkit.api.results import Plan, Preview
from trainkit.errors import UserError


def check(recipe: RecipeSource, overrides: Sequence[str] = ()) -> Plan:
    """Makes every check that `train` would, and returns the plan of the run as plain data."""
    recipe = as_recipe(recipe, overrides)
    from trainkit.training.plan import plan_run

    return cast(Plan, plan_run(recipe))


def preview(recipe: RecipeSource, overrides: Sequence[str] = (), *, count: int = 5) -> Preview:
    """`count` examples of the run's first bucket as the model sees them, and what that bucket drops."""
    recipe = as_recipe(recipe, overrides)
    if count < 0:
        raise UserError(f"cannot show {count} examples")
    from trainkit.training.preview import preview_run

    return cast(Preview, preview_run(recipe, count))


def schema() -> dict[str, Any]:
    """The JSON Schema of a recipe, for editors."""
    from trainkit.config.json_schema import recipe_schema

    return recipe_schema()
