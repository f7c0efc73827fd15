"""How a stored model's linear layers are quantized."""

import math
from typing import Literal, TypeAlias

from trainkit.options import Count, Section, option

PackingFormat: TypeAlias = Literal["bitsandbytes", "compressed-tensors", "awq_gemm", "awq_gemv"]

GROUP_BITS = (2, 3, 4, 8)
_MIN_GROUP = 16


class Scheme(Section):
    """One matrix's form. `groups` are evenly spaced integers, and nf4, fp4 and int8 are bitsandbytes'.

    fp8 and w8a8 have 8-bit floats and integers, with a scale for each row and for each token of the input.
    """

    kind: Literal["groups", "nf4", "fp4", "int8", "fp8", "w8a8"] = option(..., "What its codes stand for.")
    bits: Literal[2, 3, 4, 8] = option(4, "Bits a code.")
    group_size: Count = option(0, "Inputs that share a scale, for `groups`. 0 is the whole row.")
    symmetric: bool = option(False, "Whether zero is the middle code in every group.")

    @property
    def rounds_inputs(self) -> bool:
        return self.kind in ("fp8", "w8a8")

    @property
    def held_bits(self) -> int:
        """Those of a code in memory, where none crosses a byte."""
        return max(self.bits, 4)


class Quantization(Section):
    layout: PackingFormat = option(..., "Whose names and packing the stored tensors have.")
    schemes: dict[str, Scheme] = option(..., "By module.")

    @property
    def rounds_inputs(self) -> bool:
        return any(each.rounds_inputs for each in self.schemes.values())


def fitting_group(wanted: int, width: int) -> int:
    """A group size that divides `width`: powers of two first, as fast kernels need those."""
    if wanted == 0 or width % wanted == 0:
        return wanted
    if width < wanted:
        return width
    if (common := math.gcd(wanted, width)) >= _MIN_GROUP:
        return common
    return next((size for size in range(wanted, _MIN_GROUP - 1, -1) if width % size == 0), width)
