"""The type that a stored model computes in, unless the user names one."""

from functools import reduce

import torch

from trainkit.config.merge import TYPES
from trainkit.formats.opening import StoredModel
from trainkit.model.placement import has_bf16_units


def auto_compute_type(stored: StoredModel, device: torch.device) -> torch.dtype:
    """fp32 on the CPU. On an accelerator, the type that its run computed in, or else that of its matrices."""
    if device.type == "cpu":
        return torch.float32
    trained_in = (stored.recipe or {}).get("training", {}).get("compute_dtype")
    dtype = getattr(torch, TYPES[trained_in]) if trained_in in TYPES else _stored_type(stored)
    # Not fp16 in bf16's place: a model that was trained in bf16 may overflow it.
    is_fast = dtype == torch.float16 or (dtype == torch.bfloat16 and has_bf16_units(device))
    return dtype if is_fast else torch.float32


def _stored_type(stored: StoredModel) -> torch.dtype:
    """What holds each unquantized matrix exactly. An adapter goes by its base."""
    whole = stored.base() if stored.description.adapter else stored
    meta_tensors = whole.native_weights().meta_tensors
    types = {
        each.dtype
        for name, each in meta_tensors.items()
        if each.ndim > 1 and not whole.description.scheme_of(name)
    }
    return reduce(torch.promote_types, types)
