"""Plain torch tensors on the device: their allocation, their views, and copies to and from the host.

A tensor's storage has a size, an address that nothing may read, and the `block` that holds its values.
Since torch itself makes the views, they alias and are freed just as on any other device.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from trainkit.kernels.webgpu.generator import elementwise
from trainkit.kernels.webgpu.gpu import gpu, unsupported
from trainkit.kernels.webgpu.registry import aten_kernel, aten_operator
from trainkit.kernels.webgpu.shaders import block_of

_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool)
# Shaders count words and elements in 32 bits.
_MOST_ELEMENTS = 2**31
_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_SET_STORAGE = torch.ops.aten.set_.source_Storage_storage_offset
# No process has memory up there, so code that took an address for real would crash instead of reading on.
_ADDRESSES = itertools.cycle(range(2**62, 2**63, 2**48))

# The CPU's kernels of these only change a tensor's shape and strides.
for _name in ("as_strided", "view", "_reshape_alias", "unfold", "set_.source_Storage_storage_offset"):
    aten_kernel(_name)(partial(aten_operator(_name).redispatch, _CPU))


def _allocate(tensor: Tensor, shape: Sequence[int], strides: Sequence[int]) -> Tensor:
    span = 0 if 0 in shape else 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
    block = gpu().pool.take(nbytes := span * tensor.itemsize)
    if span >= _MOST_ELEMENTS:
        raise unsupported("tensors of 2^31 elements or more")
    storage: Any = torch._C._construct_storage_from_data_pointer(next(_ADDRESSES), tensor.device, nbytes)
    storage.block = block
    return _SET_STORAGE.redispatch(_CPU, tensor, storage, 0, shape, strides)


def _contiguous_strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(max(1, size) for size in shape[place + 1 :]) for place in range(len(shape))]


@aten_kernel("empty_strided")
def _empty_strided(
    shape: Sequence[int], strides: Sequence[int], *, dtype: torch.dtype | None = None, **_: Any
) -> Tensor:
    dtype = dtype or torch.get_default_dtype()
    if dtype not in _FLOATS and dtype not in _INTEGERS:
        raise unsupported(f"tensors of {dtype}")
    return _allocate(torch._C._acc.create_empty_tensor((0,), dtype), shape, strides)


@aten_kernel("empty.memory_format")
def _empty(shape: Sequence[int], *, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    return _empty_strided(shape, _contiguous_strides(shape), dtype=dtype)


@aten_kernel("resize_")
def _resize(tensor: Tensor, shape: Sequence[int], **_: Any) -> Tensor:
    if math.prod(shape) <= tensor.numel():
        return _SET_STORAGE.redispatch(
            _CPU, tensor, tensor.untyped_storage(), tensor.storage_offset(), shape, _contiguous_strides(shape)
        )
    if tensor.numel():
        raise unsupported("resize_ of a tensor that has values")
    return _allocate(tensor, shape, _contiguous_strides(shape))


def resized(out: Tensor, shape: Sequence[int]) -> Tensor:
    """An `out=` argument, which may come without a shape."""
    return out if out.shape == tuple(shape) or out.numel() else _resize(out, shape)


@aten_kernel("_copy_from")
def _copy(source: Tensor, target: Tensor, _non_blocking: bool = False) -> Tensor:
    if not target.numel():
        return target
    if target.is_cpu:
        return target.copy_(_download(source))
    if source.is_cpu and source.ndim:
        values = source.to(target.dtype)
        if values.shape == target.shape and _is_whole_words(target):
            return _upload(values, target)
        source = _upload(values, target.new_empty(values.shape))
    is_float = source.is_floating_point() or target.is_floating_point()
    return elementwise(target, "a", integers=not is_float, a=source)


@aten_kernel("_local_scalar_dense")
def _item(tensor: Tensor) -> Any:
    return _download(tensor).item()


def _is_whole_words(tensor: Tensor) -> bool:
    """Whether it is a run of words that hold nothing else."""
    start = tensor.storage_offset() * tensor.itemsize
    ends_well = tensor.nbytes % 4 == 0 or start + tensor.nbytes == tensor.untyped_storage().nbytes()
    return tensor.is_contiguous() and start % 4 == 0 and ends_well


def _upload(values: Tensor, target: Tensor) -> Tensor:
    data = values.contiguous().view(-1).as_strided([values.numel()], [1]).view(torch.uint8)
    if padding := -len(data) % 4:
        data = torch.nn.functional.pad(data, (0, padding))
    _transfer(gpu().queue.upload, target, data)
    return target


def _download(source: Tensor) -> Tensor:
    if not _is_whole_words(source):
        source = source.clone(memory_format=torch.contiguous_format)
    data = torch.empty(source.nbytes + -source.nbytes % 4, dtype=torch.uint8, device="cpu")
    _transfer(gpu().queue.download, source, data)
    return data[: source.nbytes].view(source.dtype).view(source.shape)


def _transfer(move: Callable[[Any, int, memoryview], None], tensor: Tensor, data: Tensor) -> None:
    start = tensor.storage_offset() * tensor.itemsize
    for part in block_of(tensor).parts(start, data.detach().numpy().data):
        move(*part)
