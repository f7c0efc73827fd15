"""The `train` command, and the arguments of every command that reads a recipe."""

from pathlib import Path
from typing import Annotated

import typer

import trainkit
from trainkit.cli.eole_options import as_overrides

RecipeFile = Annotated[Path, typer.Option("--config", "-c", metavar="RECIPE", help="The recipe's YAML file.")]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="KEY=VALUE", help="Overrides, as in training.train_steps=50."),
]


def train(
    config: RecipeFile,
    overrides: Overrides = None,
    profile: Annotated[
        bool, typer.Option("--profile", help="At the end, show where a step's time went.")
    ] = False,
    profile_layers: Annotated[
        bool, typer.Option("--profile-layers", help="As --profile, and for each layer.")
    ] = False,
    profile_trace: Annotated[
        int, typer.Option(metavar="N", min=0, help="As --profile, and save a Chrome trace of N steps.")
    ] = 0,
) -> None:
    """Train a recipe. The same command again resumes it."""
    asked = {
        "profile": profile or bool(profile_trace),
        "profile_layers": profile_layers,
        "profile_trace_steps": profile_trace,
    }
    profiling = [f"training.{key}={value}" for key, value in asked.items() if value]
    trainkit.train(config, [*as_overrides(overrides), *profiling])
