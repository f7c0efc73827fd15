"""Where a command may put a model folder, and in which type."""

import logging
import re
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from trainkit.config.merge import TYPES
from trainkit.config.merge_file import MERGE_FILE
from trainkit.data.codec import TextCodec
from trainkit.errors import UserError
from trainkit.formats.description import CONFIG_FILE
from trainkit.runs.folder import ADAPTER_CONFIG_FILE, RunFolder
from trainkit.runs.hub import SIDE_FILES
from trainkit.runs.manifest import MANIFEST_FILE
from trainkit.runs.weight_files import ADAPTER_FILES, WEIGHT_FILES
from trainkit.storage import drafts_of

logger = logging.getLogger(__name__)

_SIDE_FILE_BYTES = 32 * 2**20
# All that an output may hold. Any other file is the user's own.
_MODEL_FILES = (
    *(CONFIG_FILE, ADAPTER_CONFIG_FILE, MERGE_FILE, *SIDE_FILES, *WEIGHT_FILES, *ADAPTER_FILES),
    *("*.safetensors", "pytorch_model-*.bin", "*.model", "*.codes", "*.tiktoken"),
    *("model.bin", "*vocabulary.json"),
)


def dtype_name(name: str | None) -> str | None:
    """torch's name for a `--dtype`."""
    if name is not None and TYPES.get(name, name) not in TYPES.values():
        raise UserError(f"`{name}` is not a type to write in; choose from {', '.join(TYPES)}")
    return name and TYPES.get(name, name)


def check_output(folder: Path, inputs: Iterable[Path], force: bool) -> None:
    """The whole folder is replaced, lest old and new weights mix. So it must be an earlier output."""
    place = folder.resolve()
    if any(each.is_relative_to(place) or place.is_relative_to(each) for each in _with_link_targets(inputs)):
        raise UserError(f"{folder} holds an input or its base, or lies within them; choose another --output")
    if re.fullmatch(r"step_\d+|best", place.name) and RunFolder(place.parent).steps():
        raise UserError(f"{folder} would be taken for a checkpoint of its run; choose another --output")
    if folder.is_file():
        raise UserError(f"{folder} is a file; --output takes a folder")
    for draft in drafts_of(place):
        logger.warning("%s is from a command that was killed, unless it still runs; delete it", draft)
    if not folder.exists() or not any(folder.iterdir()):
        return
    if not force:
        raise UserError(f"{folder} already exists; pass --force to replace it")
    is_model = any((folder / name).is_file() for name in (CONFIG_FILE, ADAPTER_CONFIG_FILE))
    known = model_files(folder)
    others = sorted(each for each in folder.rglob("*") if each.is_file() and each not in known)
    if others or not is_model or (place.parent / MANIFEST_FILE).exists():
        what = f"holds {others[0].name}, which is no part of a model" if others else "is no earlier output"
        raise UserError(f"{folder} {what}, so even --force leaves it alone; choose another --output")


def model_files(folder: Path) -> set[Path]:
    return {each for pattern in _MODEL_FILES for each in folder.glob(pattern)}


def _with_link_targets(inputs: Iterable[Path]) -> Iterator[Path]:
    """A model's files may be links, and replacing what they point at would change the model."""
    for place in inputs:
        yield place
        yield from (each.resolve() for each in place.glob("*") if each.is_symlink() and each.is_file())


def check_disk_space(output: Path, weight_bytes: int) -> None:
    place = next(each for each in output.resolve().parents if each.exists())
    needed = weight_bytes + _SIDE_FILE_BYTES
    if (free := shutil.disk_usage(place).free) < needed:
        sizes = f"the output needs {needed / 1e6:,.0f} MB, and {free / 1e6:,.0f} MB are free in {place}"
        raise UserError(f"too little disk: {sizes}; make room, or choose another --output")


def warn_of_lost_transforms(codec: TextCodec) -> None:
    """Other tools run a tokenizer and nothing else."""
    if lost := [name for name in codec.transforms if name != codec.tokenizer_name]:
        logger.warning("The output does without these transforms of the model: %s", ", ".join(lost))
