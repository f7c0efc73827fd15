"""Compiles the templates in `wgsl/`, once for each form of their operands, and launches them.

A shader has a function `run`. For each tensor `x` it is given `load_x(i)` and, if it writes it,
`store_x(i, value)`, where i counts from the tensor's first element in memory. These take f32, and with
`_long` a 64-bit integer, whatever the tensor's dtype. Its arguments are the fields of `args`.
"""

import struct
from collections.abc import Mapping, Sequence
from ctypes import c_float
from dataclasses import dataclass
from functools import cache
from typing import Any

import jinja2
import wgpu
from torch import Tensor

from trainkit.errors import UserError
from trainkit.kernels.hashed_mask import BLOCK_WORDS, MIX_FACTORS
from trainkit.kernels.webgpu.gpu import gpu, unsupported
from trainkit.kernels.webgpu.queue import ARGUMENT_BYTES

Arguments = Mapping[str, int | float | Sequence[int]]

WORKGROUP = 64
# llvmpipe silently ends an invocation's loops after 65,535 turns in all.
MOST_TURNS = 2**16 - 2**10
_MOST_WORKGROUPS = 2**16 - 1

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("trainkit.kernels.webgpu", "wgsl"),
    line_statement_prefix="#",
    undefined=jinja2.StrictUndefined,
    keep_trailing_newline=True,
    auto_reload=False,
)
_TEMPLATES.globals |= {"WORKGROUP": WORKGROUP, "BLOCK_WORDS": BLOCK_WORDS, "MIX_FACTORS": MIX_FACTORS}


@dataclass(frozen=True)
class _Pipeline:
    handle: Any
    layout: Any
    arguments: struct.Struct


def launch(
    shader: str,
    threads: int,
    reads: Mapping[str, Tensor],
    writes: Mapping[str, Tensor],
    arguments: Arguments,
    *,
    flops: float = 0.0,
    checks_indices: bool = False,
    **constants: Any,
) -> None:
    """Records `run` for that many threads. An int argument is a u32, and a sequence `n` is `n0`, `n1`...

    Each set of `constants`, which the template reads, is compiled separately.
    """
    if not threads:
        return
    # Tensors that share a storage share its binding: WebGPU refuses two if one of them is written.
    blocks: dict[Any, int] = {}
    operands = []
    fields: list[tuple[str, str, int | None]] = []
    values: list[int | float] = []
    for group in (reads, writes):
        for name, tensor in group.items():
            slot = blocks.setdefault(block_of(tensor), len(blocks))
            operands.append((name, tensor.dtype, slot, group is writes))
            values.append(tensor.storage_offset())  # type: ignore[arg-type]
    groups = -(-threads // WORKGROUP)
    rows = -(-groups // _MOST_WORKGROUPS)
    columns = -(-groups // rows)
    for name, value in {**arguments, "threads": threads, "grid_columns": columns}.items():
        if isinstance(value, float):
            fields.append((name, "f", None))
            values.append(c_float(value).value)  # It rounds to infinity what `struct` would refuse.
        elif isinstance(value, int):
            fields.append((name, "I", None))
            values.append(value)
        else:
            fields.append((name, "I", len(value)))
            values += value
    pages, queue = tuple(len(each.pages) for each in blocks), gpu().queue
    pipeline = _pipeline(shader, tuple(operands), pages, tuple(fields), checks_indices, *constants.items())
    try:
        packed = pipeline.arguments.pack(*values)
    except struct.error as error:
        raise unsupported("operator over 2^32 elements or more") from error
    buffers = [page for each in blocks for page in each.pages] + [queue.fault] * checks_indices
    queue.dispatch(pipeline.handle, pipeline.layout, buffers, packed, (columns, rows), flops)


def block_of(tensor: Tensor) -> Any:
    try:
        return tensor.untyped_storage().block  # type: ignore[attr-defined]
    except AttributeError:
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but found webgpu:0 and {tensor.device}"
        ) from None


@cache
def _pipeline(
    shader: str,
    operands: tuple[tuple[str, Any, int, bool], ...],
    pages: tuple[int, ...],
    fields: tuple[tuple[str, str, int | None], ...],
    checks_indices: bool,
    *constants: tuple[str, Any],
) -> _Pipeline:
    device = gpu().device
    tensors = [
        {"name": name, "type": str(dtype).removeprefix("torch."), "size": dtype.itemsize}
        | {"is_float": dtype.is_floating_point, "slot": slot, "is_written": is_written}
        for name, dtype, slot, is_written in operands
    ]
    slots = []
    for slot, count in enumerate(pages):
        sizes = [each["size"] for each in tensors if each["slot"] == slot and each["is_written"]]
        # Threads that write parts of one word must not undo each other's.
        is_atomic = min(sizes, default=4) < 4
        first = 1 + sum(pages[:slot])
        slots.append({"pages": count, "first": first, "is_written": bool(sizes), "is_atomic": is_atomic})
    written = [each["is_written"] for each in slots for _ in range(each["pages"])] + [True] * checks_indices
    if len(written) > (most := device.limits["max-storage-buffers-per-shader-stage"]):
        raise UserError(
            f"an operator's tensors take {len(written)} bindings, and this WebGPU adapter has {most};"
            " choose a smaller model or batch size, or another device"
        )
    members = [(f"{name}_start", "I") for name, *_ in operands]
    for name, code, length in fields:
        members += [(name, code)] if length is None else [(f"{name}{each}", code) for each in range(length)]
    if 4 * len(members) > ARGUMENT_BYTES:
        raise unsupported("operator over so many dimensions")
    source = _TEMPLATES.get_template("main.wgsl").render(
        dict(constants),
        shader=f"{shader}.wgsl",
        tensors=tensors,
        slots=slots,
        members=members,
        fault_binding=len(written) if checks_indices else None,
        page_words=gpu().pool.page_bytes // 4,
    )
    gpu().queue.check_alive()
    group_layout, layout = _layouts(tuple(written))
    stage = {"module": device.create_shader_module(code=source), "entry_point": "main"}
    handle = device.create_compute_pipeline(layout=layout, compute=stage)
    return _Pipeline(handle, group_layout, struct.Struct("".join(code for _, code in members)))


@cache
def _layouts(written: tuple[bool, ...]) -> tuple[Any, Any]:
    """The layouts of the bind group and of the pipeline: the arguments, and then each storage buffer."""
    buffers: list[dict[str, Any]] = [{"type": "uniform", "has_dynamic_offset": True}]
    buffers += [{"type": "storage" if each else "read-only-storage"} for each in written]
    entries = [
        {"binding": number, "visibility": wgpu.ShaderStage.COMPUTE, "buffer": each}
        for number, each in enumerate(buffers)
    ]
    group = gpu().device.create_bind_group_layout(entries=entries)
    return group, gpu().device.create_pipeline_layout(bind_group_layouts=[group])
