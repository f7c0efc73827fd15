"""Gathers, scatters and their sums: embeddings, `index_select`, `x[indices]` and their gradients."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trainkit.kernels.webgpu.generator import broadcast_shape, broadcast_strides, walk
from trainkit.kernels.webgpu.registry import aten_kernel
from trainkit.kernels.webgpu.shaders import MOST_TURNS, launch
from trainkit.kernels.webgpu.storage import resized


@dataclass(frozen=True)
class _Selection:
    """Some elements of a `table`, arranged in a `shape`.

    indices: for each indexed dimension of the table, a tensor that broadcasts to the shape.
    strides: how far each dimension of the shape moves in the table by itself.
    wraps: whether a negative index counts from the end.
    """

    table: Tensor
    shape: Sequence[int]
    indices: dict[int, Tensor]
    strides: Sequence[int]
    wraps: bool = False

    @classmethod
    def of_elements(cls, table: Tensor, dimension: int, index: Tensor) -> "_Selection":
        """As `gather` selects."""
        table, index = torch.atleast_1d(table), torch.atleast_1d(index)
        strides = list(table.stride())
        strides[dimension] = 0
        return cls(table, index.shape, {dimension: index}, strides)

    @classmethod
    def of_slices(cls, table: Tensor, dimension: int, index: Tensor, *, wraps: bool = False) -> "_Selection":
        """As `index_select` selects."""
        table = torch.atleast_1d(table)
        shape, strides, along = list(table.shape), list(table.stride()), [1] * table.ndim
        shape[dimension], strides[dimension], along[dimension] = index.numel(), 0, index.numel()
        return cls(table, shape, {dimension: index.view(along)}, strides, wraps)

    @classmethod
    def of_indices(cls, table: Tensor, given: Sequence[Tensor | None]) -> "_Selection":
        """As `table[given]` selects. Indexed dimensions that are not neighbours go to the front."""
        listed: list[Tensor | None] = []
        for each in given:
            is_mask = each is not None and each.dtype in (torch.bool, torch.uint8)
            listed += each.nonzero().unbind(1) if each is not None and is_mask else [each]
        indices = {place: each.to(table.device) for place, each in enumerate(listed) if each is not None}
        common = broadcast_shape(list(indices.values()))
        others = [each for each in range(table.ndim) if each not in indices]
        before = min(indices) if max(indices) - min(indices) < len(indices) else 0
        shape, strides = [table.shape[each] for each in others], [table.stride(each) for each in others]
        shape[before:before], strides[before:before] = common, [0] * len(common)
        trailing = (..., *[None] * (len(others) - before))
        return cls(table, shape, {place: each[trailing] for place, each in indices.items()}, strides, True)

    def read(self, out: Tensor | None = None) -> Tensor:
        out = self.table.new_empty(self.shape) if out is None else out
        self._launch("gather", torch.atleast_1d(out) if self.shape else out, self.shape)
        return out

    def write(self, values: Tensor | float) -> None:
        if not isinstance(values, Tensor) or (values.is_cpu and not values.ndim):
            values = self.table.new_empty(()).fill_(values)
        self._launch("scatter", self._fitted(values), self.shape)

    def add(self, values: Tensor) -> None:
        """Each element of the table adds its values in their order, as on the CPU."""
        if not math.prod(self.shape):
            return
        values = self._fitted(values if values.ndim else values.to(self.table.device))
        moves = [broadcast_strides(each, self.shape) for each in self.indices.values()]
        columns = [
            place
            for place, stride in enumerate(self.strides)
            if stride and not any(each[place] for each in moves)
        ]
        rows = [place for place in range(len(self.shape)) if place not in columns]
        row_shape = [1 if place in columns else size for place, size in enumerate(self.shape)]
        self._launch("locate", offsets := values.new_empty(row_shape, dtype=torch.int32), row_shape)
        widths = [self.shape[each] for each in columns]
        values, width = values.permute(*rows, *columns).reshape(-1, *widths), math.prod(widths)
        strides = {"table": [self.strides[each] for each in columns], "values": values.stride()[1:]}
        steps = walk("columns", range(len(columns)), widths, strides)
        for part, added in zip(offsets.view(-1).split(MOST_TURNS), values.split(MOST_TURNS), strict=True):
            ordered, order = part.sort(stable=True)
            launch(
                "segment_sum",
                len(part) * width,
                {"offsets": ordered, "order": order, "values": added},
                {"table": self.table},
                {"rows": len(part), "width": width, "row_stride": values.stride(0), **steps},
                rank=len(steps["columns"]),
                integers=not self.table.is_floating_point(),
            )

    def _fitted(self, values: Tensor) -> Tensor:
        while values.ndim > len(self.shape) and len(values) == 1:
            values = values[0]
        return values.expand(self.shape)

    def _launch(self, action: str, values: Tensor, shape: Sequence[int]) -> None:
        indices = {f"index{number}": each for number, each in enumerate(self.indices.values())}
        strides = {name: broadcast_strides(each, self.shape) for name, each in indices.items()}
        strides = {"values": values.stride(), "table": self.strides, **strides}
        steps = walk("shape", range(len(shape)), shape, strides)
        tensors, written = (
            {"table": self.table, "values": values},
            "table" if action == "scatter" else "values",
        )
        writes = {written: tensors.pop(written)}
        launch(
            "indexing",
            math.prod(shape),
            tensors | indices,
            writes,
            {
                "sizes": [self.table.shape[each] for each in self.indices],
                "strides": [self.table.stride(each) for each in self.indices],
                **steps,
            },
            checks_indices=True,
            action=action,
            rank=len(steps["shape"]),
            indices=tuple(indices),
            wraps=self.wraps,
            integers=not self.table.is_floating_point(),
        )


def _copied(values: Tensor, out: Tensor) -> Tensor:
    """An operator that works in place comes with its input as `out`."""
    return out if out is values else out.copy_(values)


@aten_kernel("gather.out")
def _gather(table: Tensor, dimension: int, index: Tensor, *, out: Tensor, **_: Any) -> Tensor:
    return _Selection.of_elements(table, dimension, index).read(resized(out, index.shape))


@aten_kernel("scatter.src_out", "scatter.value_out")
def _scatter(table: Tensor, dimension: int, index: Tensor, values: Tensor | float, *, out: Tensor) -> Tensor:
    values = values[tuple(map(slice, index.shape))] if isinstance(values, Tensor) else values
    _Selection.of_elements(_copied(table, out), dimension, index).write(values)
    return out


@aten_kernel("scatter_add.out")
def _scatter_add(table: Tensor, dimension: int, index: Tensor, values: Tensor, *, out: Tensor) -> Tensor:
    _Selection.of_elements(_copied(table, out), dimension, index).add(values[tuple(map(slice, index.shape))])
    return out


@aten_kernel("index_select")
def _index_select(table: Tensor, dimension: int, index: Tensor) -> Tensor:
    return _Selection.of_slices(table, dimension, index).read()


@aten_kernel("index_copy.out")
def _index_copy(table: Tensor, dimension: int, index: Tensor, values: Tensor, *, out: Tensor) -> Tensor:
    _Selection.of_slices(_copied(table, out), dimension, index).write(values)
    return out


@aten_kernel("index_fill_.int_Scalar", "index_fill_.int_Tensor")
def _index_fill(table: Tensor, dimension: int, index: Tensor, value: Tensor | float) -> Tensor:
    _Selection.of_slices(table, dimension, index, wraps=True).write(value)
    return table


@aten_kernel("index_add.out")
def _index_add(
    table: Tensor, dimension: int, index: Tensor, values: Tensor, *, alpha: float = 1, out: Tensor
) -> Tensor:
    _Selection.of_slices(_copied(table, out), dimension, index).add(values if alpha == 1 else values * alpha)
    return out


@aten_kernel("index.Tensor_out")
def _index(table: Tensor, indices: Sequence[Tensor | None], *, out: Tensor) -> Tensor:
    return _Selection.of_indices(table, indices).read(out)


@aten_kernel("_index_put_impl_")
def _index_put(
    table: Tensor, indices: Sequence[Tensor | None], values: Tensor, adds: bool = False, _unsafe: bool = False
) -> Tensor:
    selection = _Selection.of_indices(table, indices)
    (selection.add if adds else selection.write)(values)
    return table


@aten_kernel("embedding_dense_backward")
def _embedding_backward(gradient: Tensor, ids: Tensor, rows: int, padding_id: int, scales: bool) -> Tensor:
    ids, values = ids.flatten(), gradient.reshape(ids.numel(), gradient.shape[-1]).float()
    table = values.new_zeros(rows, values.shape[1]).index_add_(0, ids, values)
    if scales:
        table /= values.new_zeros(rows).index_add_(0, ids, values.new_ones(len(ids))).clamp_(min=1)[:, None]
    if padding_id >= 0:
        table[padding_id] = 0
    return table.to(gradient.dtype)


@aten_kernel("flip")
def _flip(values: Tensor, dimensions: Sequence[int]) -> Tensor:
    for dimension in dimensions if values.ndim else ():
        backwards = torch.arange(values.shape[dimension] - 1, -1, -1, device=values.device)
        values = values.index_select(dimension, backwards)
    return values if dimensions and values.ndim else values.clone()
