"""The `predict` command: its options file, which may be eole's, its input file and its output file."""

import logging
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import trainkit
from trainkit.api.models import model_files
from trainkit.cli import rendering
from trainkit.config.loading.compose import compose
from trainkit.config.loading.loader import validate
from trainkit.config.loading.paths import anchor_if_found, anchor_paths
from trainkit.config.sections.inference import PredictConfig
from trainkit.config.sections.transforms import acts_outside_training
from trainkit.data.corpus.sources import local_file
from trainkit.errors import UserError
from trainkit.formats.opening import StoredModel, open_model
from trainkit.readers.lines import read_lines
from trainkit.resources import keep_freed_blocks
from trainkit.runs.folder import RunFolder
from trainkit.storage import check_not_existing, replacing, writing

logger = logging.getLogger(__name__)

# These keys of eole's inference files affect how eole computes or reports an output, not the output itself.
_IDLE_IN_PREDICTION = {
    "self_attn_backend": "prediction picks its own kernel",
    "report_time": "prediction prints its outputs alone",
    "verbose": "prediction prints its outputs alone",
    "log_file": "prediction prints its outputs alone",
    "share_vocab": "the vocabulary comes with the model",
}
_OTHER_INPUTS = {"tgt": "the file of targets", "glossary": "the glossary"}
_ONE_DEVICE = "prediction uses one device; CUDA_VISIBLE_DEVICES picks which GPU that is"


def predict_files(
    options_file: Path | None, overrides: list[str], flags: dict[str, Any], *, force: bool
) -> None:
    """`flags` and `overrides` take precedence over the options file, and that over the model's defaults."""
    options = _read_options(options_file, overrides, flags)
    model, src, output = (options.pop(key, None) for key in ("model_path", "src", "output"))
    if model is None:
        raise UserError("no model is named; write `trainkit predict MODEL`, where MODEL is a run folder")
    from_input = src in (None, "-")
    name = "standard input" if from_input else src
    src = src if from_input else local_file(src)
    if not from_input and not Path(src).exists():
        raise UserError(f"no such file: {src}")
    options |= {key: local_file(options[key]) for key in _OTHER_INPUTS if key in options}
    target = None if output in (None, "-") else Path(output)
    if target:
        _check_output(
            target, _protected_files(None if from_input else src, options_file, model, options), force
        )
    interactive = from_input and sys.stdin.isatty()
    lines = sys.stdin if interactive else read_lines(sys.stdin.buffer, name) if from_input else Path(src)
    as_jsonl = target is not None and target.suffix.lower() == ".jsonl"
    keep_freed_blocks()  # Each decoding step reuses the last one's memory.
    predictions = trainkit.predict(
        model, lines, name=name, interactive=interactive, as_jsonl=as_jsonl, **options
    )
    if target is None:
        rendering.show(predictions, flush=interactive)
    elif target.exists() and not target.is_file():
        _write(predictions, target)  # A pipe or a device cannot be replaced by rename.
    else:
        keeps_layout = options.get("document") and not (from_input or as_jsonl)
        with replacing(target) as draft:
            _write(predictions, draft, _line_end(Path(src)) if keeps_layout else "\n")


def _read_options(path: Path | None, overrides: list[str], flags: dict[str, Any]) -> dict[str, Any]:
    document = compose(path, overrides)
    if "training" in document.values:
        raise UserError(f"{path} is a training recipe; name its run folder instead: `trainkit predict MODEL`")
    _take_device_keys(document.values, flags)
    _take_idle_keys(document.values)
    _unlist_model_path(document.values)
    transforms = _take_transforms(document.values)
    anchor_paths(document, [("src",), ("tgt",), ("glossary",)])
    for key in ("model_path", "base", "ensemble"):
        anchor_if_found(document, (key,))
    options = validate(document, PredictConfig).defaults_under(flags, are_flags=True) | flags
    if transforms is not None and "model_path" in options:
        _check_same_transforms(options["model_path"], transforms, options)
    return options


def _open_quietly(model: str, options: dict[str, Any]) -> StoredModel:
    """Open a model to check options against it. It logs nothing, since the command opens it again."""
    logging.disable(logging.WARNING)
    try:
        return open_model(model, options.get("base"), options.get("backend", "auto"))
    finally:
        logging.disable(logging.NOTSET)


def _take_device_keys(options: dict[str, Any], flags: dict[str, Any]) -> None:
    """Replace `gpu`, `gpu_ranks` and `world_size` with the `device` that they ask for."""
    size, gpu, ranks = (options.pop(key, None) for key in ("world_size", "gpu", "gpu_ranks"))
    if str(size or 1) != "1":
        raise UserError(f"world_size is {size}, but {_ONE_DEVICE}")
    ranks = ranks if isinstance(ranks, list) else [] if ranks is None else [ranks]
    named = set(map(str, ranks if gpu is None else [gpu]))
    if named not in (set(), {"0"}, {"-1"}) or (gpu is not None and "device" in flags):
        raise UserError(f"gpu and gpu_ranks take 0, or -1 for the CPU, without --device: {_ONE_DEVICE}")
    if named:
        options["device"] = "cuda" if named == {"0"} else "cpu"


def _take_idle_keys(options: dict[str, Any]) -> None:
    for key, reason in _IDLE_IN_PREDICTION.items():
        if str(options.pop(key, None)).lower() not in ("none", "false"):
            logger.warning("%s has no effect: %s", key, reason)


def _unlist_model_path(options: dict[str, Any]) -> None:
    """eole lists an ensemble's models there."""
    if isinstance(paths := options.get("model_path"), list):
        if not paths or (paths[1:] and "ensemble" in options):
            raise UserError("model_path must name one model, or list an ensemble in place of `ensemble`")
        options |= {"model_path": paths[0], **({"ensemble": paths[1:]} if paths[1:] else {})}


def _take_transforms(options: dict[str, Any]) -> list[str] | None:
    """Turn prefixes and suffixes into decoding keys. Return the file's list of transforms, if any."""
    configs, names = options.pop("transforms_configs", {}), options.pop("transforms", None)
    if not isinstance(configs, dict) or not all(isinstance(each, dict) for each in configs.values()):
        raise UserError("transforms_configs must hold a mapping of options for each transform")
    for name, values in configs.items():
        if name in ("prefix", "suffix"):
            options |= values
        else:
            logger.warning(
                "transforms_configs.%s has no effect: the options saved with the model apply", name
            )
    options.pop("tgt_file_prefix", None)  # A target's prefix is always forced.
    return None if names is None else [str(each) for each in (names if isinstance(names, list) else [names])]


def _check_same_transforms(model: str, listed: list[str], options: dict[str, Any]) -> None:
    """eole would apply the list instead of the model's. trainkit never does, so the two must match."""
    saved = _open_quietly(model, options).description.codec.transforms
    # `docify` leaves a prediction's input as it is, so it may be listed or not.
    if (set(filter(acts_outside_training, listed)) ^ set(saved)) - {"docify"}:
        problem = (
            f"transforms lists [{', '.join(listed)}], but {model} reads its input with [{', '.join(saved)}]"
        )
        raise UserError(f"{problem}; leave it out, and give the model what those take")


def _protected_files(
    src: str | Path | None, options_file: Path | None, model: str, options: dict[str, Any]
) -> Iterator[tuple[str, os.stat_result]]:
    """The files that even `--force` must not overwrite, each with what to call it."""
    with suppress(OSError):  # Standard input may not be a file.
        yield "the input", Path(src).stat() if src else os.fstat(sys.stdin.fileno())
    for key, what in _OTHER_INPUTS.items():
        if key in options and options[key].exists():
            yield what, options[key].stat()
    if options_file:
        yield "the file of options", options_file.stat()
    names, others = [model, *options.get("ensemble", ())], options | {"base": None}
    members = [_open_quietly(name, others if place else options) for place, name in enumerate(names)]
    models = [*members, *(each.base() for each in members if each.description.adapter)]
    for each in models:
        files = each.step_folder.rglob("*") if each.step_folder else model_files(each.folder)
        yield from (("part of the model", file.stat()) for file in files if file.is_file())
    # A model is at most two levels into its run. The path as typed counts too, as a step may be a link.
    folders = [*(Path(each).expanduser().absolute() for each in names), *(each.folder for each in models)]
    for run in {RunFolder(path) for folder in folders for path in (folder, *folder.parents[:2])}:
        if run.steps():
            yield from (("part of the model's run", file.stat()) for file in run.files())


def _check_output(target: Path, protected: Iterable[tuple[str, os.stat_result]], force: bool) -> None:
    if target.is_dir():
        raise UserError(f"{target} is a folder; --output takes a file")
    if not target.is_file():
        return
    if what := next((what for what, status in protected if os.path.samestat(status, target.stat())), None):
        raise UserError(f"{target} is {what}; choose another --output")
    if not force:
        check_not_existing(target)


def _line_end(document: Path) -> str:
    if not document.is_file():  # A pipe can be read only once.
        return "\n"
    with document.open("rb") as file:
        return "\r\n" if file.readline(2**20).endswith(b"\r\n") else "\n"


def _write(lines: Iterable[str], path: Path, line_end: str = "\n") -> None:
    with writing(path), path.open("w", encoding="utf-8", newline=line_end) as file:
        file.writelines(f"{line}\n" for line in lines)
