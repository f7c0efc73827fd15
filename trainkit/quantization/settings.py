"""The quantization methods, and the options that each takes."""

from dataclasses import dataclass

from trainkit.errors import UserError
from trainkit.options import guess_or_choices
from trainkit.specs.quantization import PackingFormat

# Each method's algorithm, its layout, and the bits that it can have, the default first.
METHODS: dict[str, tuple[str, PackingFormat, tuple[int, ...]]] = {
    "nf4": ("nf4", "bitsandbytes", (4,)),
    "fp4": ("fp4", "bitsandbytes", (4,)),
    "int8": ("int8", "bitsandbytes", (8,)),
    "rtn": ("rtn", "compressed-tensors", (4, 2, 3, 8)),
    "gptq": ("gptq", "compressed-tensors", (4, 2, 3, 8)),
    "awq": ("awq", "compressed-tensors", (4, 2, 3, 8)),
    "tuned": ("tuned", "compressed-tensors", (4, 2, 3, 8)),
    "fp8": ("rtn", "compressed-tensors", (8,)),
    "w8a8": ("gptq", "compressed-tensors", (8,)),
    "awq_gemm": ("awq", "awq_gemm", (4,)),
    "awq_gemv": ("awq", "awq_gemv", (4,)),
}
_WITH_ACTIVATIONS = "fp8", "w8a8"
_DEFAULT_GROUP_SIZE, _BNB_BLOCK_SIZE = 128, 64
_DEFAULT_EFFORT = 4


@dataclass(frozen=True)
class QuantizeSettings:
    """The checked options of `quantize`. A `group_size` of 0 means per-channel."""

    method: str
    algorithm: str
    layout: PackingFormat
    bits: int
    group_size: int
    symmetric: bool
    double: bool
    target_bits: float | None
    lm_head: bool = False
    rotate: bool = False
    effort: int = _DEFAULT_EFFORT

    @classmethod
    def of(
        cls,
        method: str,
        bits: int | None = None,
        group_size: int | None = None,
        symmetric: bool = False,
        double: bool = False,
        target_bits: float | None = None,
        lm_head: bool = False,
        has_calibration: bool = False,
        rotate: bool = False,
        effort: int | None = None,
    ) -> "QuantizeSettings":
        if method not in METHODS:
            raise UserError(
                f"`{method}` is not a method of quantization; {guess_or_choices(method, METHODS)}"
            )
        algorithm, layout, widths = METHODS[method]
        if bits not in (None, *widths):
            raise UserError(f"{method} takes --bits {' or '.join(map(str, sorted(widths)))}, not {bits}")
        rounds_inputs = method in _WITH_ACTIVATIONS
        is_configurable = layout == "compressed-tensors" and not rounds_inputs
        unsupported = {
            "--symmetric": symmetric and not is_configurable,
            "--target-bits": target_bits is not None and not is_configurable,
            "--lm-head": lm_head and not is_configurable,
            "--effort": effort is not None and method != "tuned",
            "--double-quantize": double and method not in ("nf4", "fp4"),
            "--group-size": (layout == "bitsandbytes" or rounds_inputs)
            and group_size not in (None, 0 if widths == (8,) else _BNB_BLOCK_SIZE),
        }
        if flag := next((name for name, is_unsupported in unsupported.items() if is_unsupported), None):
            is_of_groups = flag in ("--symmetric", "--target-bits", "--lm-head")
            others = ", or choose rtn, gptq, awq or tuned" if is_of_groups else ""
            others = ", or choose tuned" if flag == "--effort" else others
            raise UserError(f"{method} does not take {flag}; leave it out{others}")
        if target_bits is not None and bits is not None:
            raise UserError("--target-bits picks each layer's bits; leave out --bits")
        if group_size is not None and group_size < -1:
            raise UserError("--group-size must be a number of inputs, or 0 for one group per row")
        if effort is not None and effort < 0:
            raise UserError("--effort is a number of passes over the calibration data, so 0 or more")
        size = _DEFAULT_GROUP_SIZE if group_size is None else max(group_size, 0)
        if rounds_inputs:
            algorithm, size, symmetric = "gptq" if has_calibration else algorithm, 0, True
        bits, effort = bits or widths[0], _DEFAULT_EFFORT if effort is None else effort
        return cls(
            method, algorithm, layout, bits, size, symmetric, double, target_bits, lm_head, rotate, effort
        )

    @property
    def rounds_inputs(self) -> bool:
        return self.method in _WITH_ACTIVATIONS

    @property
    def calibrates(self) -> bool:
        return self.algorithm in ("gptq", "awq", "tuned")

    @property
    def needs_blocks(self) -> str | None:
        """The option, if any, that needs to know how a block computes."""
        options = {
            "--calibration" if self.method == "fp8" else f"--method {self.method}": self.calibrates,
            "--target-bits": self.target_bits is not None,
            "--lm-head": self.lm_head,
            "--rotate": self.rotate,
        }
        return next((name for name, is_set in options.items() if is_set), None)
