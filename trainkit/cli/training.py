"""The `train` command, and the arguments of every command that reads a recipe."""

from pathlib import Path
from typing import Annotated

import typer

import trainkit
from trainkit.cli.eole_options import as_overrides

RecipeFile = Annotated[Path, typer.Option("--config", "-c", metavar="RECIPE", help="The recipe's YAML file.")]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Overrides, as in training.train_steps=50."),
]


def train(config: RecipeFile, overrides: Overrides = None) -> None:
    """Train a recipe. The same command again resumes it."""
    trainkit.train(config, as_overrides(overrides))
