"""What `check` prints: a run's plan, or the equivalent of an OpenNMT-py recipe."""

import json
from dataclasses import asdict
from pathlib import Path

import trainkit
from trainkit.cli import rendering
from trainkit.config.loading.opennmt import OpenNMTRecipeError
from trainkit.errors import UserError


def show_check(config: Path, overrides: list[str], *, as_json: bool) -> None:
    try:
        plan = trainkit.check(config, overrides)
    except OpenNMTRecipeError as error:
        conversion = error.conversion
        text = json.dumps(asdict(conversion)) if as_json else conversion.text.removesuffix("\n")
        rendering.show(text.split("\n"))
        # It stays an error, since `train` would refuse this file.
        lines = [f"{config} is an OpenNMT-py recipe. Save the one on standard output, and check that file"]
        lines += [f"no equivalent: {note}" for note in conversion.notes["no_equivalent"]]
        raise UserError("\n  ".join(lines)) from error
    rendering.show([json.dumps(plan)] if as_json else rendering.plan_lines(plan))
