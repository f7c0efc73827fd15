"""Recognises the folders that eole writes. A run's own files are links into its last `step_N`."""

import re
from pathlib import Path
from typing import Any

from trainkit.errors import UserError
from trainkit.storage import read_json

CONFIG_FILE, VOCABULARY_FILE, OPTIMIZER_FILE = "config.json", "vocab.json", "optimizer.pt"
WEIGHT_FILES = "model.*.safetensors"

_EOLE_STEP_NAME = re.compile(r"step_(\d+)")


def is_eole_config(config: Any) -> bool:
    """transformers' has a `model_type`, and trainkit's a `format`."""
    return (
        isinstance(config, dict)
        and isinstance(config.get("model"), dict)
        and not {"model_type", "format"} & config.keys()
    )


def eole_step(folder: Path) -> int:
    """0 if the folder's name does not tell."""
    return int(match[1]) if (match := _EOLE_STEP_NAME.fullmatch(folder.name)) else 0


def find_eole_folder(path: Path) -> Path | None:
    """The folder that holds the files of the model at `path`, if eole wrote it.

    eole writes a step's config.json last, and then links it. So that link names the last whole step.
    """
    if _holds_config(path):
        linked = (path / CONFIG_FILE).resolve().parent
        return linked if linked.parent == path.resolve() and eole_step(linked) else path
    if (path / CONFIG_FILE).exists():
        return None
    steps = sorted(filter(eole_step, path.glob("step_*")), key=eole_step, reverse=True)
    return next(filter(_holds_config, steps), None)


def _holds_config(folder: Path) -> bool:
    try:
        return is_eole_config(read_json(folder / CONFIG_FILE))
    except UserError:
        # One that was cut short is still eole's, and whoever reads it says what is wrong.
        return (folder / CONFIG_FILE).exists() and (folder / "model.00.safetensors").exists()
