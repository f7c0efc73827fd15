"""Products with a frozen weight, which is unpacked or widened inside the product, in both passes."""

import torch
from torch import Tensor

from trainkit.kernels.lora import frozen_matmul
from trainkit.kernels.quantized import BnbQuantized, GroupQuantized, QuantizedWeight, dequantize
from trainkit.kernels.webgpu.operators.matmul import Packed, product
from trainkit.kernels.webgpu.shaders import launch


def _packed(weight: QuantizedWeight) -> Packed:
    codes, inputs = weight.values.contiguous(), weight.shape[1]
    if isinstance(weight, GroupQuantized):
        tensors = {"codes": codes, "scales": weight.scales.contiguous(), "zeros": weight.zeros.contiguous()}
        sizes = {"inputs": inputs, "group": inputs // weight.scales.shape[1], "row_bytes": codes.shape[1]}
        return Packed(f"groups{8 if weight.bits == 8 else 4}", tensors, sizes)
    assert isinstance(weight, BnbQuantized)
    if isinstance(state := weight.state, Tensor):
        return Packed("int8", {"codes": codes, "scales": state / 127}, {"inputs": inputs, "group": inputs})
    tensors = {"codes": codes, "scales": weight.block_scales(), "levels": state.code}
    return Packed("levels", tensors, {"inputs": inputs, "group": state.blocksize})


@frozen_matmul.register("webgpu", when=lambda *_, **__: True)
def _frozen_matmul(input: Tensor, weight: Tensor | QuantizedWeight, *, transposed: bool) -> Tensor:
    out = input.new_empty(*input.shape[:-1], weight.shape[0 if transposed else 1])
    right = (weight.T if transposed else weight)[None] if isinstance(weight, Tensor) else _packed(weight)
    left = input.flatten(0, -2)[None]
    product(out.flatten(0, -2)[None], left, right, transposed=transposed)
    return out


@dequantize.register("webgpu", when=lambda *_: True)
def _dequantize(codes: Tensor, weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
    out, packed = codes.new_empty(weight.shape, dtype=dtype), _packed(weight)
    launch("dequantize", out.numel(), packed.tensors, {"out": out}, packed.arguments, packing=packed.packing)
    return out
