"""Gives frozen layers their packed weights, and fuses the projections that read one input."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from trainkit.adapters.frozen import Frozen
from trainkit.adapters.layers import LoraLinear
from trainkit.kernels.linear import Linear, Product, linear
from trainkit.kernels.packed import PackedFloat, PackedHalf, PackedInt8, packs
from trainkit.kernels.quantized import BnbQuantized, GroupQuantized, QuantizedWeight
from trainkit.kernels.weight_only import PackedGroups
from trainkit.models.block import Block
from trainkit.models.mlp import MLP
from trainkit.models.moe import MoE, Router

_PROJECTIONS = "linear_query", "linear_keys", "linear_values"
_GATE_AND_UP = "gate_up_proj", "up_proj"
# With fewer quantized weights, unpacking all of them for each token takes less time than compiling.
LEAST_COMPILED_WEIGHTS = 2**24


@dataclass(frozen=True)
class SharedWeights:
    """What the models of one base share: its matrices, and their packed forms by the matrices' ids."""

    matrices: dict[object, Tensor | QuantizedWeight] = field(default_factory=dict)
    products: dict[tuple[int, ...], Product | None] = field(default_factory=dict)


@dataclass(frozen=True)
class _Packer:
    """Picks a product by the weights' device, type and shape."""

    device: torch.device
    dtype: torch.dtype
    is_dynamic_int8: bool
    compiles: bool
    shared: SharedWeights | None

    def product(self, weights: Sequence[Any], *, is_expert: bool = False) -> Product | None:
        """For those matrices, with their outputs side by side."""
        # A parameter is a model's own, and may be freed, after which another could have its id.
        if self.shared is None or any(isinstance(each, nn.Parameter) for each in weights):
            return self._new_product(weights, is_expert)
        if (key := tuple(map(id, weights))) not in self.shared.products:
            self.shared.products[key] = self._new_product(weights, is_expert)
        return self.shared.products[key]

    def _new_product(self, weights: Sequence[Any], is_expert: bool) -> Product | None:
        if self.dtype != torch.float32:
            return None
        if not all(isinstance(each, Tensor) for each in weights):
            return self._of_codes(weights) if self.compiles else None
        if self.is_dynamic_int8:
            return PackedInt8(torch.cat(list(weights)))
        if all(packs(each.dtype, self.dtype, self.device) for each in weights):
            # The two 16-bit types have no common one that FBGEMM takes.
            is_alike = len({each.dtype for each in weights}) == 1
            return PackedHalf.of(torch.cat(list(weights))) if is_alike else None
        # oneDNN makes a kernel for each number of rows, and an expert's changes at every step.
        if not is_expert and PackedFloat.fits(max(weights, key=torch.numel)):
            return PackedFloat(torch.cat(list(weights)))
        return None

    def _of_codes(self, weights: Sequence[Any]) -> Product | None:
        parts: list[Any] = [each.as_groups() if isinstance(each, BnbQuantized) else each for each in weights]
        if not all(isinstance(each, GroupQuantized) and PackedGroups.fits(each) for each in parts):
            return None
        grids = {(each.bits, each.scales.shape[1], each.scales.dtype) for each in parts}
        if len(grids) > 1:
            return None
        return PackedGroups(GroupQuantized.joined(parts) if len(parts) > 1 else parts[0])


def pack_model(
    model: nn.Module,
    device: torch.device,
    dtype: torch.dtype,
    *,
    is_dynamic_int8: bool = False,
    shared: SharedWeights | None = None,
) -> None:
    """For inference in `dtype`. In the blocks, a layer without an adapter keeps only its packed weight."""
    weights = (each.weight for each in model.modules() if isinstance(each, LoraLinear))
    codes = sum(each.shape.numel() for each in weights if isinstance(each, QuantizedWeight))
    compiles = device.type == "cpu" and codes >= LEAST_COMPILED_WEIGHTS
    packer = _Packer(device, dtype, is_dynamic_int8, compiles, shared)
    mixtures = (each for each in model.modules() if isinstance(each, MoE))
    experts = {id(module) for each in mixtures for module in each.modules()}

    def replace(owner: nn.Module, names: Sequence[str], name: str) -> None:
        layers: list[Any] = [getattr(owner, each, None) for each in names]
        if not all(_is_linear(each) and getattr(each, "lora_A", None) is None for each in layers):
            return
        if product := packer.product([each.weight for each in layers], is_expert=id(owner) in experts):
            biases = [each.bias for each in layers if each.bias is not None]
            for each in names:
                delattr(owner, each)
            # A module would be slower to call.
            setattr(owner, name, partial(product, bias=torch.cat(biases)) if biases else product)
        elif len(layers) > 1 and all(type(each) is Linear for each in layers):
            weight = _joined([each.weight for each in layers])
            bias = None if layers[0].bias is None else _joined([each.bias for each in layers])
            setattr(owner, name, lambda input: linear(input, weight, bias))

    def pack_block(block: Block) -> None:
        replace(block.self_attn, _PROJECTIONS, "fused")
        for owner in list(block.modules()):
            if isinstance(owner, MLP):
                replace(owner, _GATE_AND_UP, "fused")
            for name, _ in list(owner.named_children()):
                replace(owner, [name], name)

    def pack_layer(layer: Any) -> None:
        layer.packed = packer.product([layer.weight], is_expert=id(layer) in experts)

    # FBGEMM packs on one thread, at about 10 ns a weight.
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        apply: Any = pool.map if device.type == "cpu" else map
        list(apply(pack_block, [each for each in model.modules() if isinstance(each, Block)]))
        list(apply(pack_layer, filter(_is_linear, model.modules())))


def _joined(parameters: Sequence[Tensor]) -> Tensor:
    """They become views of the result, so that no weight is held twice."""
    joined = torch.cat(list(parameters))
    for parameter, part in zip(parameters, joined.split([len(each) for each in parameters]), strict=True):
        parameter.data = part
    return joined


def _is_linear(module: object) -> bool:
    return isinstance(module, Linear | LoraLinear) and not isinstance(module, Router)


def packable_layers(model: nn.Module) -> dict[LoraLinear, str]:
    """Of a model on the meta device: the layers that could take a packed weight, and that weight's name."""
    names = {parameter: name for name, parameter in model.named_parameters() if not parameter.requires_grad}
    layers = (each for each in model.modules() if isinstance(each, LoraLinear))
    return {each: names[each.weight] for each in layers if each.weight in names}


def pack_frozen(layers: Mapping[LoraLinear, str], frozen: Frozen, dtype: torch.dtype) -> set[str]:
    """Packs those of their weights that suit products in `dtype` on this device, and returns their names."""
    for layer, name in layers.items():
        if isinstance(weight := frozen.get(name), Tensor) and packs(weight.dtype, dtype, weight.device):
            layer.packed = PackedHalf.of(weight)
    return {name for layer, name in layers.items() if layer.packed}
