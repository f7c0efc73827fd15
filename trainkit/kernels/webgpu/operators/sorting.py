"""Sorting, top-k and binary search."""

import torch
from torch import Tensor

from trainkit.kernels.webgpu.registry import aten_kernel
from trainkit.kernels.webgpu.shaders import launch


def _first_in_order(rows: Tensor, count: int, descending: bool) -> Tensor:
    """[rows, length] -> [rows, count]: the indices of the first values in order. Equal ones keep theirs."""
    rows, (height, length) = rows.contiguous(), rows.shape
    runs = (
        torch.arange(length, dtype=torch.int32, device=rows.device).expand(height, -1)[..., None].contiguous()
    )
    span, options = 1, {"integers": not rows.is_floating_point(), "descending": descending}
    while span < length:
        _, number, kept = runs.shape
        merged = runs.new_empty(height, (number + 1) // 2, min(2 * kept, count))
        sizes = {"length": length, "span": span, "runs": number, "kept": kept, "merged_kept": merged.shape[2]}
        launch("merge", runs.numel(), {"values": rows, "source": runs}, {"merged": merged}, sizes, **options)
        runs, span = merged, 2 * span
    return runs[:, 0]


@aten_kernel("topk.values")
def _top(
    source: Tensor,
    count: int,
    dimension: int = -1,
    largest: bool = True,
    _sorted: bool = True,
    **outs: Tensor,
) -> tuple[Tensor, Tensor]:
    values, indices = outs["values"], outs["indices"]
    if not (source.ndim and values.numel()):
        return values.copy_(source) if values.numel() else values, indices.zero_()
    rows, places = source.movedim(dimension, -1), indices.movedim(dimension, -1)
    places.copy_(_first_in_order(rows.reshape(-1, rows.shape[-1]), count, largest).view(places.shape))
    return torch.gather(source, dimension, indices, out=values), indices


@aten_kernel("sort.values_stable")
def _sort(
    source: Tensor, *, stable: bool | None, dim: int = -1, descending: bool = False, **outs: Tensor
) -> tuple[Tensor, Tensor]:
    return _top(source, source.shape[dim] if source.ndim else 1, dim, descending, True, **outs)


@aten_kernel("median.dim_values")
def _median_along(
    source: Tensor, dimension: int, keeps: bool = False, **outs: Tensor
) -> tuple[Tensor, Tensor]:
    """The lower of the two in the middle, or NaN if there is one."""
    ordered, order = source.sort(dim=dimension, stable=True)
    has_nan = ordered.narrow(dimension, -1, 1).isnan()
    place = torch.where(has_nan, source.shape[dimension] - 1, (source.shape[dimension] - 1) // 2)
    found = (each.gather(dimension, place) for each in (ordered, order))
    values, indices = (each if keeps else each.squeeze(dimension) for each in found)
    return outs["values"].resize_(values.shape).copy_(values), outs["indices"].resize_(values.shape).copy_(
        indices
    )


@aten_kernel("median")
def _median(source: Tensor) -> Tensor:
    return source.flatten().median(0).values


@aten_kernel("searchsorted.Tensor")
def _search(
    ordered: Tensor,
    values: Tensor,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    ordered = ordered if sorter is None else ordered.gather(-1, sorter)
    out = values.new_empty(values.shape, dtype=torch.int32 if out_int32 else torch.int64)
    launch(
        "search",
        out.numel(),
        {"sorted": ordered.contiguous(), "values": values.contiguous()},
        {"out": out},
        {"count": values.shape[-1] if ordered.ndim > 1 else out.numel(), "length": ordered.shape[-1]},
        integers=not (ordered.is_floating_point() or values.is_floating_point()),
        right=right or side == "right",
    )
    return out


@aten_kernel("nonzero")
def _nonzero(values: Tensor) -> Tensor:
    """It waits for the device, as the result's shape depends on the values."""
    is_set = (values.flatten() != 0).view(torch.uint8)
    flat = is_set.topk(int(is_set.sum())).indices
    return (
        torch.stack(torch.unravel_index(flat, values.shape), 1)
        if values.ndim
        else flat.new_empty(len(flat), 0)
    )
