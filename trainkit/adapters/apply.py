"""Applies adapters to a model on the meta device, and draws their initial weights."""

import math
from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from trainkit.adapters.frozen import frozen_weight
from trainkit.adapters.layers import LoraDropout, LoraEmbedding, LoraLayer, LoraLinear
from trainkit.config.sections.adapters import AdapterSpec
from trainkit.models.base import Model
from trainkit.models.moe import Router
from trainkit.seeds import derive_seed
from trainkit.specs.modules import fixed_weights, tied_with, tokens_read


def apply_adapters(model: Model, adaptation: AdapterSpec, dtype: torch.dtype = torch.float32) -> LoraDropout:
    """Swaps in LoRA layers. Every weight keeps its name, and only those that are saved require a gradient."""
    model.requires_grad_(False)
    dropout = LoraDropout(adaptation.dropout, tokens_read(model.architecture))
    for path, plain in list(model.named_modules()):
        if path in model.opaque:
            continue
        if isinstance(plain, nn.Linear) and not isinstance(plain, Router):  # A router computes in fp32.
            model.set_submodule(path, LoraLinear(plain, path, dropout))
        elif isinstance(plain, nn.Embedding):
            model.set_submodule(path, LoraEmbedding(plain, dtype))
    for path in adaptation.trained:
        model.get_submodule(path).requires_grad_(True)
    if model.score:
        model.score.requires_grad_(True)
    for name in fixed_weights(model.architecture):
        model.get_parameter(name).requires_grad_(False)
    for path, size in adaptation.low_ranks.items():
        _adapted(model, path).add_low_rank(size.rank, adaptation.scale(path), use_dora=adaptation.use_dora)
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


def init_adapter_weights(
    model: Model,
    adaptation: AdapterSpec,
    names: Iterable[str],
    base: Callable[[str], Tensor],
    seed: int,
) -> Iterable[tuple[str, Tensor]]:
    """Initial weights, drawn as PEFT draws them, with which an adapted model computes what its base does."""
    for name in names:
        path, _, kind = name.rpartition(".")
        module = model.get_submodule(path)
        if not isinstance(module, LoraLayer) or kind in ("weight", "bias"):
            yield name, base(name)
        elif kind == "rows":
            yield name, base(f"{tied_with(model.architecture, path)[0]}.weight")[module.row_ids]
        elif kind == "magnitude":
            yield (
                name,
                _init_magnitude(module, f"{tied_with(model.architecture, path)[0]}.weight", base, adaptation),
            )
        else:
            generator = torch.Generator().manual_seed(derive_seed(seed, "weights", name))
            yield name, _init_matrix(module, kind, generator)


def _init_magnitude(
    module: LoraLayer, name: str, base: Callable[[str], Tensor], adaptation: AdapterSpec
) -> Tensor:
    """The norms of the weight `name` as the layer holds it: quantized, but for its trained rows."""
    stored = base(name)
    weight = frozen_weight(name, stored, adaptation, stored.device).to(torch.float32)
    weight[module.row_ids] = stored[module.row_ids].float()
    return weight.norm(dim=0 if isinstance(module, LoraEmbedding) else 1)


def _init_matrix(module: LoraLayer, kind: str, generator: torch.Generator) -> Tensor:
    values, is_embedding = torch.zeros(getattr(module, kind).shape), isinstance(module, LoraEmbedding)
    if is_embedding and kind == "lora_B":
        values.normal_(generator=generator)
    elif not is_embedding and kind == "lora_A":
        bound = 1 / math.sqrt(module.in_features)
        values.uniform_(-bound, bound, generator=generator)
    return values
