"""Writes a safetensors file from a stream of tensors. The library's own writer needs them all at once."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
from torch import Tensor

from trainkit.storage import start_saving

TYPE_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
_HEADER_BYTES_A_TENSOR = 192


def write_streamed(
    path: Path,
    meta_tensors: Mapping[str, Tensor],
    tensors: Iterable[Tensor],
    metadata: Mapping[str, str] | None = None,
) -> None:
    """`meta_tensors` give the names, shapes and types of `tensors`, in their order."""
    with path.open("wb") as file:
        file.write(_header(meta_tensors, metadata))
        for outline, tensor in zip(meta_tensors.values(), tensors, strict=True):
            assert (tensor.shape, tensor.dtype) == (outline.shape, outline.dtype)
            start_saving(file, file.write(_bytes_of(tensor)))


def write_with_late_header(path: Path, tensors: Iterable[tuple[str, Tensor]], most_tensors: int) -> None:
    """For tensors whose shapes are not known ahead. The header is filled in last, in room that is left."""
    room, meta_tensors, ragged = _HEADER_BYTES_A_TENSOR * (most_tensors + 1), {}, {}
    with path.open("wb") as file:
        file.seek(8 + room)
        for name, tensor in tensors:
            if tensor.nbytes % 8:
                ragged[name] = tensor
                continue
            meta_tensors[name] = tensor.to("meta")
            file.write(_bytes_of(tensor))
        # These would put all after them out of alignment, so they come last, and the widest first.
        for name in sorted(ragged, key=lambda name: -ragged[name].element_size()):
            meta_tensors[name] = ragged[name]
            file.write(_bytes_of(ragged[name]))
        header = _header(meta_tensors, {"format": "pt"}, room)
        assert len(header) == 8 + room
        file.seek(0)
        file.write(header)


def _header(meta_tensors: Mapping[str, Tensor], metadata: Mapping[str, str] | None, room: int = 0) -> bytes:
    header: dict[str, object] = {"__metadata__": dict(metadata)} if metadata else {}
    offset = 0
    for name, outline in meta_tensors.items():
        span = [offset, offset := offset + outline.nbytes]
        header[name] = {"dtype": TYPE_NAMES[outline.dtype], "shape": outline.shape, "data_offsets": span}
    text = json.dumps(header, separators=(",", ":")).encode().ljust(room)
    text += b" " * (-len(text) % 8)  # The data that follows must be aligned.
    return len(text).to_bytes(8, "little") + text


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.flatten().view(torch.uint8).numpy().data
