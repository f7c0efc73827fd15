"""An adapter's frozen base: which weights it has, and the form in which a model holds them."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from trainkit.config.sections.adapters import AdapterSpec
from trainkit.kernels.device import parameter_owners
from trainkit.kernels.quantized import BnbQuantized, GroupQuantized, QuantizedWeight

Frozen = Mapping[str, Tensor | QuantizedWeight]
"""The base's weights, by name. They are hidden from parallelism, the optimizer and checkpoints."""

FrozenLoaders = Mapping[str, Callable[[], Tensor | QuantizedWeight]]
"""A function that loads each, so that a rank reads only those of its part of the model."""


def trainable_meta_tensors(model: nn.Module) -> dict[str, Tensor]:
    return {name: each for name, each in model.named_parameters() if each.requires_grad}


def frozen_names(model: nn.Module) -> list[str]:
    return [name for name, each in model.named_parameters() if not each.requires_grad]


def is_quantized(name: str, adaptation: AdapterSpec) -> bool:
    module, _, kind = name.rpartition(".")
    return kind == "weight" and module in adaptation.quantized


def frozen_weight(
    name: str, stored: Tensor, adaptation: AdapterSpec, device: torch.device
) -> Tensor | QuantizedWeight:
    if not is_quantized(name, adaptation):
        return stored.to(device)
    if adaptation.quant_type.startswith("awq"):
        return GroupQuantized.nearest(stored.to(device), adaptation.scheme(stored.shape[1]), torch.float16)
    return BnbQuantized.of(stored, adaptation.quant_type, double=adaptation.double_quantize, device=device)


def attach_frozen(model: nn.Module, frozen: Frozen, dtype: torch.dtype = torch.float32) -> None:
    """Replaces those parameters with plain attributes, wherever they are tied. Vectors take `dtype`."""
    parameters, owners = dict(model.named_parameters()), parameter_owners(model)
    for name, stored in frozen.items():
        weight = stored.to(dtype) if len(stored.shape) == 1 else stored
        for owner, attribute in owners[parameters[name]]:
            delattr(owner, attribute)
            setattr(owner, attribute, weight)
