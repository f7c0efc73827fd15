"""Products of fp32 rows with group-quantized weights on the CPU, by two kernels that torch compiles.

One unpacks the codes in registers, so a row reads only the packed bytes. The other unpacks a part of the
matrix for the product of many rows. Both give the dequantized matrix's product, to rounding.
"""

import logging
import math
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from trainkit.kernels.linear import matmul_nt
from trainkit.kernels.quantized import GroupQuantized

logger = logging.getLogger(__name__)

# The 32-bit words in a vector register, and the most inputs that the kernels take as one group.
_LANES, _LARGEST_GROUP = 8, 64
# Up to the first, a row at a time is quickest. From the second, unpacking counts for little.
_FEW_ROWS, _MANY_ROWS = 6, 1024
# An unpacked part stays in the processor's cache.
_WEIGHTS_AT_ONCE = 2**20
# The outputs and groups that the kernels are tuned for.
_USUAL_SHAPE = 2048, 17

Kernel = Callable[[list[Tensor]], tuple[Tensor]]

_failures: list[Exception] = []


class PackedGroups:
    """`weight` must be one that `fits`. Each kernel is compiled when it is first needed."""

    def __init__(self, weight: GroupQuantized) -> None:
        outputs, inputs = weight.shape
        stored = inputs // weight.scales.shape[1]
        group = math.gcd(stored, _LARGEST_GROUP)
        scales, zeros = (each.repeat_interleave(stored // group, 1) for each in (weight.scales, weight.zeros))
        self.weight = GroupQuantized(weight.values.contiguous(), weight.shape, scales, zeros, weight.bits)
        # The generated code loads integers through a buffer, at a third of the speed of floats.
        self._parts = self.weight.values.view(torch.float32).view(outputs, inputs // group, -1), scales, zeros
        self._variant = weight.bits, group, scales.dtype

    @staticmethod
    def fits(weight: GroupQuantized) -> bool:
        group = weight.shape[1] // weight.scales.shape[1]
        return weight.values.is_cpu and group % 16 == 0

    def __call__(self, input: Tensor, bias: Tensor | None = None) -> Tensor:
        """[..., inputs] -> [..., outputs]"""
        if input.ndim != 2:
            return self(input.flatten(0, -2), bias).unflatten(0, input.shape[:-1])
        rows, inputs = input.shape
        if 0 < rows <= _FEW_ROWS and (product := _compiled(_row_product, *self._variant)):
            output = (
                product([input.contiguous(), *self._parts])[0]
                if rows == 1
                else torch.cat([product([each, *self._parts])[0] for each in input.contiguous().split(1)])
            )
        elif _FEW_ROWS < rows < _MANY_ROWS and (unpack := _compiled(_unpacked, *self._variant)):
            bits, group, _ = self._variant
            by_place = input.reshape(rows, inputs // group, -1, 32 // bits).mT.flatten(1)
            parts = zip(*(each.split(-(-_WEIGHTS_AT_ONCE // inputs)) for each in self._parts), strict=True)
            output = torch.cat([matmul_nt(by_place, unpack(list(each))[0]) for each in parts], dim=1)
        else:
            return matmul_nt(input, self.weight.to(input.dtype), bias)
        return output if bias is None else output.add_(bias)


def _row_product(row: Tensor, words: Tensor, scales: Tensor, zeros: Tensor, *, bits: int) -> tuple[Tensor]:
    """row: [1, inputs]. words: [outputs, groups, words of a group]. Returns [1, outputs]."""
    from torch._inductor.inductor_prims import force_stride_order

    top, shifts = 2**bits - 1, range(0, 32, bits)
    inputs = row.view(*words.shape[1:], len(shifts))
    # A code but the last is masked where it lies, which saves a shift, and its input is divided to match.
    scaled = (inputs / (1 << torch.arange(0, 32, bits) % shifts[-1])).mT
    # Without a layout of its own, each would be computed again for each output.
    scaled, totals = (
        force_stride_order(each, each.contiguous().stride()) for each in (scaled, inputs.sum(2))
    )
    sums = []
    for lanes in _vectors(words):
        packed = words[..., lanes].view(torch.int32)
        codes = [*(packed & top << shift for shift in shifts[:-1]), packed >> shifts[-1] & top]
        terms = [each.float() * scaled[:, place, lanes] for place, each in enumerate(codes)]
        # Two chains of sums keep the processor busier than one.
        sums += [sum(terms[0::2]) - zeros[..., None].float() * totals[:, lanes], sum(terms[1::2])]
    return ((sum(sums) * scales[..., None].float()).sum((1, 2))[None],)


def _unpacked(words: Tensor, scales: Tensor, zeros: Tensor, *, bits: int) -> tuple[Tensor]:
    """[outputs, inputs]. Within a group, the inputs go by their place in a word, and then by word."""
    codes = [
        words[..., lanes].view(torch.int32) >> shift & 2**bits - 1
        for shift in range(0, 32, bits)
        for lanes in _vectors(words)
    ]
    weights = [(each.float() - zeros[..., None].float()) * scales[..., None].float() for each in codes]
    return (torch.cat(weights, dim=2).flatten(1),)


def _vectors(words: Tensor) -> list[slice]:
    """A register's words at a time, as the compiler would put wider slices through memory."""
    return [slice(start, start + _LANES) for start in range(0, words.shape[2], _LANES)]


@cache
def _compiled(function: Callable[..., Any], bits: int, group: int, scale_type: torch.dtype) -> Kernel | None:
    """One kernel for any number of outputs and groups, or None if this machine cannot compile."""
    if _failures:
        return None
    try:
        return _compile(function, bits, group, scale_type)
    except Exception as error:
        _failures.append(error)
        logger.debug("The compilation failed", exc_info=True)
        cause = str(error).strip().partition("\n")[0]
        if "InvalidCxxCompiler" in repr(error):
            fix = "install g++ or clang++, or name one with CXX"
        else:
            fix = "try a new folder, with no space in its path, as TORCHINDUCTOR_CACHE_DIR"
        logger.warning("Quantized layers will be slow, as compiling failed with %s; %s", cause, fix)
        return None


def _compile(function: Callable[..., Any], bits: int, group: int, scale_type: torch.dtype) -> Kernel:
    """Calls Inductor itself: `torch.compile`'s guards and wrappers take as long as a small product."""
    from torch._inductor import config
    from torch._inductor.compile_fx import compile_fx_inner
    from torch._inductor.decomposition import select_decomp_table
    from torch._inductor.virtualized import V
    from torch._subclasses import FakeTensorMode
    from torch.fx.experimental.proxy_tensor import make_fx
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    options: dict[str, Any] = {"cpp.enable_floating_point_contract_flag": "fast", "size_asserts": False}
    if torch.backends.cpu.get_cpu_capability() == "AVX512":
        options["cpp.simdlen"] = 32 * _LANES
    mode = FakeTensorMode(shape_env=ShapeEnv())
    outputs, groups = mode.from_tensor(torch.empty(_USUAL_SHAPE), static_shapes=False).shape
    with mode:
        row = [torch.empty(1, groups * group)] if function is _row_product else []
        grid = (torch.empty(outputs, groups, dtype=each) for each in (scale_type, torch.uint8))
        arguments = [*row, torch.empty(outputs, groups, group * bits // 32), *grid]
        graph = make_fx(lambda *each: function(*each, bits=bits), select_decomp_table())(*arguments)
    with (
        config.patch(options),
        V.set_fake_mode(mode),
        torch._guards.tracing(torch._guards.TracingContext(mode)),
    ):
        compiled: Any = compile_fx_inner(graph, arguments, is_inference=True)
    return compiled.current_callable
