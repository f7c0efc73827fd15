"""Connects `predict` to its options file, its input and its output."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import trainkit
from trainkit.api.models import model_files
from trainkit.cli import rendering
from trainkit.cli.eole import (
    check_same_transforms,
    open_quietly,
    take_device_keys,
    take_idle_keys,
    take_transforms,
    unlist_model_path,
)
from trainkit.config.loading.compose import compose
from trainkit.config.loading.loader import validate
from trainkit.config.loading.paths import anchor_if_found, anchor_paths
from trainkit.config.sections.inference import PredictConfig
from trainkit.data.corpus.sources import local_file
from trainkit.errors import UserError
from trainkit.readers.lines import read_lines
from trainkit.resources import keep_freed_blocks
from trainkit.runs.manifest import MANIFEST_FILE
from trainkit.storage import check_not_existing, replacing, writing


def predict_files(
    options_file: Path | None, overrides: list[str], flags: dict[str, Any], *, force: bool
) -> None:
    """Flags and `overrides` come before the file, and the file before the model's own defaults."""
    options = _read_options(options_file, overrides, flags)
    model, src, output = (options.pop(key, None) for key in ("model_path", "src", "output"))
    if model is None:
        raise UserError("no model is named; write `trainkit predict MODEL`, where MODEL is a run folder")
    from_input = src in (None, "-")
    name = "standard input" if from_input else src
    src = src if from_input else local_file(src)
    if not from_input and not Path(src).exists():
        raise UserError(f"no such file: {src}")
    target = None if output in (None, "-") else Path(output)
    if target:
        _check_output(target, _files_read(None if from_input else src, options_file, model, options), force)
    interactive = from_input and sys.stdin.isatty()
    lines = sys.stdin if interactive else read_lines(sys.stdin.buffer, name) if from_input else Path(src)
    keep_freed_blocks()  # Each step of a search needs the last one's memory again.
    predictions = trainkit.predict(model, lines, name=name, interactive=interactive, **options)
    if target is None:
        rendering.show(predictions, flush=interactive)
    elif target.exists() and not target.is_file():
        _write(predictions, target)  # A pipe or a device cannot be replaced by rename.
    else:
        with replacing(target) as draft:
            _write(predictions, draft)


def _read_options(path: Path | None, overrides: list[str], flags: dict[str, Any]) -> dict[str, Any]:
    document = compose(path, overrides)
    if "training" in document.values:
        raise UserError(f"{path} is a training recipe; name its run folder instead: `trainkit predict MODEL`")
    take_device_keys(document.values, flags)
    take_idle_keys(document.values)
    unlist_model_path(document.values)
    transforms = take_transforms(document.values)
    anchor_paths(document, [("src",)])
    for key in ("model_path", "base"):
        anchor_if_found(document, (key,))
    options = validate(document, PredictConfig).defaults_under(flags) | flags
    if transforms is not None and "model_path" in options:
        check_same_transforms(options["model_path"], transforms, options.get("base"))
    return options


def _files_read(
    src: str | Path | None, options_file: Path | None, model: str, options: dict[str, Any]
) -> Iterator[tuple[str, os.stat_result]]:
    with suppress(OSError):  # Standard input may be no file.
        yield "the input", Path(src).stat() if src else os.fstat(sys.stdin.fileno())
    if options_file:
        yield "the file of options", options_file.stat()
    stored = open_quietly(model, options.get("base"))
    files = [each for folder in stored.folders for each in model_files(folder)]
    files += [stored.step_folder / MANIFEST_FILE] if stored.step_folder else []
    yield from (("part of the model", each.stat()) for each in files)


def _check_output(target: Path, inputs: Iterable[tuple[str, os.stat_result]], force: bool) -> None:
    if target.is_dir():
        raise UserError(f"{target} is a folder; --output takes a file")
    if not target.is_file():
        return
    if what := next((what for what, status in inputs if os.path.samestat(status, target.stat())), None):
        raise UserError(f"{target} is {what}; choose another --output")
    if not force:
        check_not_existing(target)


def _write(lines: Iterable[str], path: Path) -> None:
    with writing(path), path.open("w", encoding="utf-8", newline="\n") as file:
        file.writelines(f"{line}\n" for line in lines)
