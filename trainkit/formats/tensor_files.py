"""Reads tensors from a folder's weight files, and streams them into a safetensors file.

The writers are written by hand because the library's needs every tensor in memory at once.
"""

import json
import logging
import pickle
import re
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from trainkit.errors import UserError
from trainkit.hub.weight_files import WEIGHT_FILES, check_header, is_index, shards_in
from trainkit.storage import start_saving

logger = logging.getLogger(__name__)

TYPE_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
_HEADER_BYTES_PER_TENSOR = 192
_MAX_LISTED = 8

_TRAINABLE_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
# Pages that were read count as resident until their mapping goes, but each new mapping costs an unpickling.
_MOST_MAPPED_BYTES = 64 * 2**20


class TensorFiles:
    """Lazy access to a folder's safetensors or pickled weights, sharded or not.

    `layouts` has each tensor's shape and dtype. A dtype that trainkit cannot train is None.
    If `shards` are given, those are read in place of the first of `file_names` that exists.
    """

    def __init__(
        self, folder: Path, file_names: Sequence[str] = WEIGHT_FILES, shards: Sequence[Path] = ()
    ) -> None:
        self.path = folder if shards else _entry_file(folder, file_names)
        self.layouts: dict[str, tuple[tuple[int, ...], torch.dtype | None]] = {}
        self._files: dict[str, _SafeFile | _PickledFile] = {}
        for path in shards or _weight_paths(self.path):
            with _reading(path):
                check_header(path)
                file = _SafeFile(path) if path.suffix == ".safetensors" else _PickledFile(path)
                layouts = file.layouts()
            if duplicate := next((name for name in layouts if name in self._files), None):
                other = self._files[duplicate].path.name
                raise UserError(f"{path}: {duplicate} is also in {other}; the shards are not of one model")
            self.layouts |= layouts
            self._files |= dict.fromkeys(layouts, file)

    def mapped(self, name: str) -> Tensor:
        """A tensor that may be a view of its file, and then keeps it mapped. Copy what has to last."""
        file = self._files[name]
        with _reading(file.path):
            return file.mapped(name)

    def present(self, names: Iterable[str]) -> list[str]:
        return [each for each in names if each in self.layouts]

    def mismatches(
        self, wanted: Iterable[tuple[Sequence[str], tuple[int, ...]]], ignored: re.Pattern[str]
    ) -> Iterator[str]:
        """The missing, misshapen and surplus tensors. `wanted` has each one's possible names and shape."""
        used = set()
        for names, wanted_shape in wanted:
            if not self.present(names):
                yield f"{names[0]} is missing"
            for name in self.present(names):
                used.add(name)
                shape, dtype = self.layouts[name]
                if shape != wanted_shape:
                    yield f"{name} is {list(shape)}, not {list(wanted_shape)}"
                elif dtype is None:
                    yield f"{name} is not stored as float32, float16 or bfloat16"
        yield from (
            f"{name} is surplus" for name in self.layouts if not (name in used or ignored.search(name))
        )

    def unequal_copies(self, tied: Iterable[Sequence[str]]) -> Iterator[str]:
        """The tensors that differ from the first of their group in `tied`."""
        for first, *others in map(self.present, tied):
            for name in others:
                if not torch.equal(self.mapped(first), self.mapped(name)):
                    yield f"{name} differs from {first}, to which it is tied"


def listed(problems: list[str]) -> str:
    """The first few problems, each on an indented line."""
    more = [f"and {len(problems) - _MAX_LISTED} more"] if len(problems) > _MAX_LISTED else []
    return "".join(f"\n  {line}" for line in problems[:_MAX_LISTED] + more)


def write_streamed(
    path: Path,
    meta_tensors: Mapping[str, Tensor],
    tensors: Iterable[Tensor],
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Writes `tensors` one at a time. `meta_tensors` give their names, shapes and dtypes, in order."""
    with path.open("wb") as file:
        file.write(_header(meta_tensors, metadata))
        for meta, tensor in zip(meta_tensors.values(), tensors, strict=True):
            assert (tensor.shape, tensor.dtype) == (meta.shape, meta.dtype)
            start_saving(file, file.write(_bytes_of(tensor)))


def write_with_late_header(path: Path, tensors: Iterable[tuple[str, Tensor]], max_tensors: int) -> None:
    """Streams tensors whose shapes are not known ahead, and then fills in a reserved header."""
    reserved, meta_tensors, unaligned = _HEADER_BYTES_PER_TENSOR * (max_tensors + 1), {}, {}
    with path.open("wb") as file:
        file.seek(8 + reserved)
        for name, tensor in tensors:
            if tensor.nbytes % 8:
                unaligned[name] = tensor
                continue
            meta_tensors[name] = tensor.to("meta")
            file.write(_bytes_of(tensor))
        # These would put all after them out of alignment, so they come last, and the widest first.
        for name in sorted(unaligned, key=lambda name: -unaligned[name].element_size()):
            meta_tensors[name] = unaligned[name]
            file.write(_bytes_of(unaligned[name]))
        header = _header(meta_tensors, {"format": "pt"}, reserved)
        assert len(header) == 8 + reserved
        file.seek(0)
        file.write(header)


def _header(
    meta_tensors: Mapping[str, Tensor], metadata: Mapping[str, str] | None, reserved: int = 0
) -> bytes:
    header: dict[str, object] = {"__metadata__": dict(metadata)} if metadata else {}
    offset = 0
    for name, meta in meta_tensors.items():
        span = [offset, offset := offset + meta.nbytes]
        header[name] = {"dtype": TYPE_NAMES[meta.dtype], "shape": meta.shape, "data_offsets": span}
    text = json.dumps(header, separators=(",", ":")).encode().ljust(reserved)
    text += b" " * (-len(text) % 8)  # The data that follows must be aligned.
    return len(text).to_bytes(8, "little") + text


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.flatten().view(torch.uint8).numpy().data


class _SafeFile:
    def __init__(self, path: Path) -> None:
        self.path = path

    def layouts(self) -> dict[str, tuple[tuple[int, ...], torch.dtype | None]]:
        with safe_open(self.path, framework="pt") as file:
            parts = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118 (it is no mapping)
            return {
                name: (tuple(each.get_shape()), _TRAINABLE_DTYPES.get(each.get_dtype()))
                for name, each in parts.items()
            }

    def mapped(self, name: str) -> Tensor:
        with safe_open(self.path, framework="pt") as file:
            return file.get_tensor(name)


class _PickledFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        # torch's format from before version 1.6 is no archive, and cannot be memory-mapped.
        self._can_map = zipfile.is_zipfile(path)
        self._tensors = self._load()
        self._bytes_read = 0

    def layouts(self) -> dict[str, tuple[tuple[int, ...], torch.dtype | None]]:
        return {
            name: (tuple(each.shape), each.dtype if each.dtype in _TRAINABLE_DTYPES.values() else None)
            for name, each in self._tensors.items()
        }

    def mapped(self, name: str) -> Tensor:
        tensor = self._tensors[name]
        self._bytes_read += tensor.nbytes
        if self._can_map and self._bytes_read > _MOST_MAPPED_BYTES:
            self._tensors, self._bytes_read = self._load(), 0
        return tensor

    def _load(self) -> dict[str, Tensor]:
        try:
            content = torch.load(self.path, map_location="cpu", weights_only=True, mmap=self._can_map)
        except pickle.UnpicklingError as error:
            message = "is damaged, or holds more than tensors, which is not safe to load"
            raise UserError(f"{self.path}: {message}; use a copy in safetensors") from error
        except Exception as error:  # Unpickling a damaged file can fail in any way.
            raise _unreadable(self.path, error) from error
        if not isinstance(content, dict) or not all(isinstance(each, Tensor) for each in content.values()):
            raise UserError(f"{self.path}: must hold tensors by name, as `save_pretrained` writes them")
        return {str(name): each.detach() for name, each in content.items()}


def _entry_file(folder: Path, file_names: Sequence[str]) -> Path:
    # A dangling link still counts, so that older weights beside it are not taken in its place.
    found = [path for name in file_names if (path := folder / name).exists() or path.is_symlink()]
    if not found:
        raise UserError(f"{folder}: holds no weights; it needs one of {', '.join(file_names)}")
    first = found[0]
    if not is_index(first.name) and any(folder.glob(f"{first.stem}-*-of-*{first.suffix}")):
        message = "%s: reading this file and not the shards beside it, as transformers does; remove the older"
        logger.warning(message, first)
    return first


def _weight_paths(entry: Path) -> list[Path]:
    if not is_index(entry.name):
        return [entry]
    paths = [entry.parent / name for name in shards_in(entry)]
    if missing := [path.name for path in paths if not path.is_file()]:
        raise UserError(f"{entry}: these shards are missing: {', '.join(missing)}; copy or download them")
    return paths


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise _unreadable(path, error) from error


def _unreadable(path: Path, error: Exception) -> UserError:
    reason = str(error).partition("\n")[0] or "it ends early"
    return UserError(f"{path}: cannot read these weights ({reason}); copy or download the file again")
