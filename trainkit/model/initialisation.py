"""First weights. Each is drawn on the CPU from a seed of its own name, so no device or layout changes it."""

import math
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn

from trainkit.seeds import derive_seed


def init_weights(
    model: nn.Module, method: str, spread: float, seed: int, names: Iterable[str] | None = None
) -> Iterator[tuple[str, Tensor]]:
    """One whole tensor at a time, for `names` or for all.

    `spread` is the bound of `uniform` or the deviation of `normal`; 0 keeps each layer's own rule.
    """
    parameters = dict(model.named_parameters())
    for name in parameters if names is None else names:
        owner_name, _, kind = name.rpartition(".")
        generator = torch.Generator().manual_seed(derive_seed(seed, "weights", name))
        values = torch.empty(parameters[name].shape)
        _fill(values, model.get_submodule(owner_name), kind, method, spread, generator)
        yield name, values


def _fill(
    values: Tensor, owner: nn.Module, kind: str, method: str, spread: float, generator: torch.Generator
) -> None:
    if isinstance(owner, nn.LayerNorm | nn.RMSNorm):
        values.fill_(1.0 if kind == "weight" else 0.0)
    elif method == "xavier_uniform" and kind == "bias":
        values.zero_()
    elif method == "xavier_uniform":
        nn.init.xavier_uniform_(values, generator=generator)
    elif spread and method == "uniform":
        values.uniform_(-spread, spread, generator=generator)
    elif spread:
        values.normal_(0.0, spread, generator=generator)
    elif isinstance(owner, nn.Linear):
        bound = 1 / math.sqrt(owner.in_features)
        values.uniform_(-bound, bound, generator=generator)
    else:
        values.normal_(generator=generator)
