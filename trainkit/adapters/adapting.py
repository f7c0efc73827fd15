"""Lays an adaptation over a model from outside, while that is still on the meta device."""

import math
from collections.abc import Callable, Iterable, Mapping

import torch
from torch import Tensor, nn

from trainkit.adapters.groups import GroupQuantized
from trainkit.adapters.layers import LoraDropout, LoraEmbedding, LoraLayer, LoraLinear
from trainkit.adapters.packing import BnbQuantized, QuantizedWeight
from trainkit.config.adapters import AdapterSpec
from trainkit.config.layers import tied_with
from trainkit.model.transformer import NativeModel
from trainkit.seeds import derive_seed

Frozen = Mapping[str, Tensor | QuantizedWeight]
"""Weights of the base that the layouts, the optimizer and the checkpoints never see, by name."""


def apply_adapters(
    model: NativeModel, adaptation: AdapterSpec, dtype: torch.dtype = torch.float32
) -> LoraDropout:
    """Every weight keeps its name. Only those that the adaptation stores require a gradient."""
    model.requires_grad_(False)
    dropout = LoraDropout(adaptation.dropout)
    for path, plain in list(model.named_modules()):
        if isinstance(plain, nn.Linear):
            model.set_submodule(path, LoraLinear(plain, path, dropout))
        elif isinstance(plain, nn.Embedding):
            model.set_submodule(path, LoraEmbedding(plain, dtype))
    for path in adaptation.trained:
        model.get_submodule(path).requires_grad_(True)
    for path, size in adaptation.low_ranks.items():
        _adapted(model, path).add_low_rank(size.rank, adaptation.scale(path))
    rows: dict[str, nn.Parameter] = {}
    for path, ids in adaptation.rows.items():
        module = _adapted(model, path)
        fresh = nn.Parameter(module.weight.new_empty(len(ids), module.weight.shape[1]))
        module.rows, module.row_ids = rows.setdefault(tied_with(model.architecture, path)[0], fresh), ids
    return dropout


def _adapted(model: nn.Module, path: str) -> LoraLayer:
    module = model.get_submodule(path)
    assert isinstance(module, LoraLayer)
    return module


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
    return BnbQuantized.of(stored.to(device), adaptation.quant_type, double=adaptation.double_quantize)


def attach_frozen(model: nn.Module, frozen: Frozen, dtype: torch.dtype = torch.float32) -> None:
    """Puts plain attributes in the place of those parameters, in all their uses. Vectors take `dtype`."""
    parameters = dict(model.named_parameters())
    values = {
        parameters[name]: each.to(dtype) if len(each.shape) == 1 else each for name, each in frozen.items()
    }
    for owner in model.modules():
        for attribute, parameter in list(owner.named_parameters(recurse=False)):
            if parameter in values:
                delattr(owner, attribute)
                setattr(owner, attribute, values[parameter])


def init_adapter_weights(
    model: NativeModel, names: Iterable[str], base: Callable[[str], Tensor], seed: int
) -> Iterable[tuple[str, Tensor]]:
    """For parameters of an adapted model, such that it computes what its base does. Drawn as PEFT does."""
    for name in names:
        path, _, kind = name.rpartition(".")
        module = model.get_submodule(path)
        if not isinstance(module, LoraLayer) or kind in ("weight", "bias"):
            yield name, base(name)
        elif kind == "rows":
            yield name, base(f"{tied_with(model.architecture, path)[0]}.weight")[module.row_ids]
        else:
            generator = torch.Generator().manual_seed(derive_seed(seed, "weights", name))
            yield name, _first_matrix(module, kind, generator)


def _first_matrix(module: LoraLayer, kind: str, generator: torch.Generator) -> Tensor:
    values, is_table = torch.zeros(getattr(module, kind).shape), isinstance(module, LoraEmbedding)
    if is_table and kind == "lora_B":
        values.normal_(generator=generator)
    elif not is_table and kind == "lora_A":
        bound = 1 / math.sqrt(module.in_features)
        values.uniform_(-bound, bound, generator=generator)
    return values
