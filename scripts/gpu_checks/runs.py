"""Writes recipes, and reads what their runs leave."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from hashlib import sha256
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

import trainkit
from gpu_checks.cases import Bench, Skipped
from trainkit.kernels.compile import why_not_compiled
from trainkit.kernels.device import pick_device

Keys = dict[str, Any]


def write_recipe(folder: Path, recipe: Keys, device: str, **training: Any) -> Path:
    """The run will be `folder/run`. `training` is laid over the recipe's own section."""
    training = recipe["training"] | training | {"device": device, "model_path": str(folder / "run")}
    # trainkit would only warn, and the case would then pass without having compiled.
    if training.get("torch_compile") and (reason := why_not_compiled(pick_device(device))):
        raise Skipped(f"cannot compile: {reason}")
    folder.mkdir(exist_ok=True)
    path = folder / "recipe.yaml"
    path.write_text(json.dumps({"seed": 7, "report_every": 1, **recipe, "training": training}, default=str))
    return path


def shared_run(bench: Bench, recipe: Keys, device: str, training: Keys) -> Path:
    """A finished run that several cases are compared with."""
    name = sha256(repr((recipe, device, training)).encode()).hexdigest()[:12]
    return bench.once(name, lambda folder: trainkit.train(write_recipe(folder, recipe, device, **training)))


class _Leaving(Exception):
    """A `Trainer` that is left by an exception does not save."""


@contextmanager
def unsaved(recipe: Path) -> Iterator[trainkit.Trainer]:
    """For models whose checkpoint would take longer than their steps."""
    with suppress(_Leaving), trainkit.Trainer(recipe) as trainer:
        yield trainer
        raise _Leaving


def metrics(folder: Path, event: str = "train") -> list[Keys]:
    """A line that a kill has cut short is left out."""
    *lines, _ = (folder / "run" / "metrics.jsonl").read_text("utf-8").split("\n")
    return [row for row in map(json.loads, lines) if row["event"] == event]


def tensors_in(folder: Path) -> dict[str, torch.Tensor]:
    found = {name: each for path in folder.glob("*.safetensors") for name, each in load_file(path).items()}
    if not found:
        raise FileNotFoundError(f"{folder} holds no tensors")
    return found


def saved_tensors(folder: Path, step: int, part: str = "model") -> dict[str, torch.Tensor]:
    return tensors_in(folder / "run" / f"step_{step}" / part)
