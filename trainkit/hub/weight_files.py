"""The files in which a Hugging Face model keeps its weights, and the limit on a safetensors header."""

import json
from pathlib import Path, PurePosixPath

from trainkit.errors import UserError
from trainkit.storage import read_bounded

SINGLE_FILE, INDEX_FILE = "model.safetensors", "model.safetensors.index.json"
WEIGHT_FILES = (SINGLE_FILE, INDEX_FILE, "pytorch_model.bin", "pytorch_model.bin.index.json")
"""In transformers' order of preference: the first that exists is the one that is read."""

ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")

MAX_HEADER_BYTES = 32 * 2**20
"""A safetensors header is parsed in full before any tensor is read."""

_LFS_POINTER = b"version https://git-lfs"


def check_header(path: Path) -> None:
    """Refuses a Git LFS pointer, and a safetensors header that is over the limit. May raise an OSError."""
    with path.open("rb") as file:
        start = file.read(len(_LFS_POINTER))
    if start == _LFS_POINTER:
        raise UserError(f"{path}: is a Git LFS pointer, not the weights; run `git lfs pull` in its folder")
    if path.suffix == ".safetensors" and int.from_bytes(start[:8], "little") > MAX_HEADER_BYTES:
        fault = f"its header is over {MAX_HEADER_BYTES >> 20} MiB, so it is damaged or not in safetensors"
        raise UserError(f"{path}: cannot read these weights: {fault}; copy or download the file again")


def is_index(name: str) -> bool:
    return name.endswith(".index.json")


def shards_in(index: Path) -> list[str]:
    """The files that an index lists, relative to its folder."""
    try:
        paths = {name: PurePosixPath(name) for name in json.loads(read_bounded(index))["weight_map"].values()}
    except OSError as error:
        raise UserError(f"{index}: cannot read this file: {error.strerror}") from error
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        message = "needs a weight_map from tensor names to file names; copy or download it again"
        raise UserError(f"{index}: {message}") from error
    for name, path in paths.items():
        if path.is_absolute() or ".." in path.parts or "\\" in name:
            raise UserError(f"{index}: weight_map points outside its folder, to {name}; name files within it")
    return sorted(paths)
