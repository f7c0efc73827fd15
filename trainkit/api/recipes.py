"""How the public functions take a recipe."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any, TypeAlias

from trainkit.config.document import Document, Origin
from trainkit.config.loader import TRAIN_FROM, check_recipe, read_recipe, typed_recipe
from trainkit.config.recipe import Recipe
from trainkit.config.rivals import drop_displaced_keys
from trainkit.config.training import TrainingConfig
from trainkit.config.transform_options import FIRST_CLEAN_DEFAULTS
from trainkit.data.sources import with_hub_files
from trainkit.errors import UserError
from trainkit.runs.folder import RunFolder

RecipeSource: TypeAlias = Recipe | str | PathLike[str]


def load_recipe(path: str | PathLike[str], overrides: Sequence[str] = ()) -> Recipe:
    """Reads a recipe with what it extends and with overrides such as `training.train_steps=50`.

    What it leaves unset comes from its `train_from` model, if it has one. Raises a `UserError` that lists
    every problem. Keys that have no effect are logged as warnings.
    """
    if isinstance(overrides, str):
        raise UserError(f"`overrides` is one string; pass a list, as in [{overrides!r}]")
    document = read_recipe(path, overrides)
    _inherit(document)
    return typed_recipe(document)


def as_recipe(source: RecipeSource, overrides: Sequence[str]) -> Recipe:
    """Checked, and with its `hf://` corpora downloaded."""
    return with_hub_files(_checked(source, overrides))


def _checked(source: RecipeSource, overrides: Sequence[str]) -> Recipe:
    if not isinstance(source, Recipe):
        if not isinstance(source, str | PathLike):
            hint = "a dict becomes one with trainkit.Recipe.model_validate"
            raise UserError(f"a recipe is a file's path or a Recipe, not {type(source).__name__}; {hint}")
        return load_recipe(source, overrides)
    if overrides:
        raise UserError(
            "overrides apply to a recipe's file; give them to load_recipe, which makes the Recipe"
        )
    document = Document(Origin(), source.model_dump(exclude_unset=True, exclude_none=True))
    if _inherit(document):
        return typed_recipe(document)
    check_recipe(source)
    return source


def _holders_of_transforms(recipe: dict[str, Any]) -> list[dict[str, Any]]:
    return [recipe, *recipe["data"].values()]


def _inherit(document: Document) -> bool:
    """Returns whether the recipe, or the run that it resumes, starts from another model."""
    path: Any = document.get(("training", "model_path")) or TrainingConfig.model_fields["model_path"].default
    saved = RunFolder(Path(path)).newest_manifest() if isinstance(path, str) else None
    if not (saved and saved.manifest.defaults == 1):
        drop_displaced_keys(document)
    elif any("clean" in each.get("transforms", ()) for each in _holders_of_transforms(saved.manifest.recipe)):
        document.underlay({"transforms_configs": {"clean": FIRST_CLEAN_DEFAULTS}})
    if not (document.get(TRAIN_FROM) or (saved and saved.manifest.fingerprints.get("legacy"))):
        return False
    from trainkit.training.inheritance import inherit

    inherit(document, saved)
    return True
