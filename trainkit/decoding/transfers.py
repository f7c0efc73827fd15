"""Brings a step's results to the host, which keeps a search's books."""

import torch
from torch import Tensor


def to_host(*tensors: Tensor) -> list[Tensor]:
    """In one copy, and so with one wait for the device. List the widest types first, to keep them aligned."""
    if tensors[0].is_cpu:
        return list(tensors)
    joined = torch.cat([each.contiguous().view(-1).view(torch.uint8) for each in tensors]).cpu()
    parts = joined.split([each.nbytes for each in tensors])
    return [part.view(each.dtype).view(each.shape) for part, each in zip(parts, tensors, strict=True)]
