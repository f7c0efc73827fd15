"""Takes a Hugging Face module's tensor apart into those of its native modules, and puts it together.

`kind` is the native parameter's name. Any but a `weight`, such as a bias or LoRA's B, is [outputs, ...].
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from trainkit.families.base import WeightMap


def part_of(weight_map: WeightMap, stored: Tensor, module: str, kind: str = "weight") -> Tensor:
    """The native `module`'s rows. They are a view of `stored`, unless they lie in several groups."""
    if kind == "weight" and weight_map.transposed:
        stored = stored.T
    if kind == "weight" and weight_map.stacked:
        stored = stored.flatten(0, 1)
    pieces = [stored[each.start : each.stop] for each in weight_map.rows(module, len(stored))]
    return torch.cat(pieces) if len(pieces) > 1 else pieces[0]


def fused(weight_map: WeightMap, parts: Sequence[Tensor], kind: str = "weight") -> Tensor:
    """The stored tensor, from that of each of `weight_map.native`. It need not be contiguous."""
    joined = parts[0]
    if len(parts) > 1:
        joined = torch.cat([each.unflatten(0, (weight_map.groups, -1)) for each in parts], 1).flatten(0, 1)
    if kind == "weight" and weight_map.stacked:
        return joined.unflatten(0, (weight_map.stacked, -1))
    return joined.T if kind == "weight" and weight_map.transposed else joined


def fused_shape(weight_map: WeightMap, parts: Sequence[Tensor], kind: str = "weight") -> tuple[int, ...]:
    outputs, inputs = sum(len(each) for each in parts), tuple(parts[0].shape[1:])
    if kind == "weight" and weight_map.stacked:
        return weight_map.stacked, outputs // weight_map.stacked, *inputs
    return (*inputs, outputs) if kind == "weight" and weight_map.transposed else (outputs, *inputs)
