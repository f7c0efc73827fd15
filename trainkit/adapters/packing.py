"""Gives frozen layers their packed weights, and fuses the projections that read one input."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeGuard

import torch
from torch import Tensor, nn

from trainkit.adapters.frozen import Frozen
from trainkit.adapters.layers import LoraLinear
from trainkit.kernels.packed import PackedHalf, packs
from trainkit.models.block import Block
from trainkit.models.mlp import MLP

_PROJECTIONS = "linear_query", "linear_keys", "linear_values"
_GATE_AND_UP = "gate_up_proj", "up_proj"


class PackedLinear:
    """One or more frozen layers, with their outputs side by side. A module would be slower to call."""

    def __init__(self, layers: Sequence[LoraLinear]) -> None:
        self._product = PackedHalf.of(torch.cat([each.weight for each in layers]))
        biases = [each.bias for each in layers if each.bias is not None]
        self._bias = torch.cat(biases) if biases else None

    def __call__(self, input: Tensor) -> Tensor:
        """[tokens, inputs] -> [tokens, outputs]"""
        output = self._product(input)
        return output if self._bias is None else output.add_(self._bias)


def pack_model(model: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    """For inference in `dtype`. In the blocks, a layer without an adapter keeps only its packed weight."""

    def suits(layer: object) -> TypeGuard[LoraLinear]:
        weight = layer.weight if isinstance(layer, LoraLinear) else None
        return isinstance(weight, Tensor) and packs(weight.dtype, dtype, device)

    def replace(owner: nn.Module, names: Sequence[str], name: str) -> None:
        layers = [getattr(owner, each, None) for each in names]
        if all(suits(each) and each.lora_A is None for each in layers):
            packed = PackedLinear(layers)  # type: ignore[arg-type]
            for each in names:
                delattr(owner, each)
            setattr(owner, name, packed)

    def pack_block(block: Block) -> None:
        replace(block.self_attn, _PROJECTIONS, "fused")
        for owner in list(block.modules()):
            if isinstance(owner, MLP):
                replace(owner, _GATE_AND_UP, "fused")
            for name, _ in list(owner.named_children()):
                replace(owner, [name], name)

    def pack_layer(layer: LoraLinear) -> None:
        layer.packed = PackedHalf.of(layer.weight)

    # FBGEMM packs on one thread, at about 10 ns a weight.
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        list(pool.map(pack_block, [each for each in model.modules() if isinstance(each, Block)]))
        list(pool.map(pack_layer, filter(suits, model.modules())))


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
