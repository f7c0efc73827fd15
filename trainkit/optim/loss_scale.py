"""Dynamic loss scaling, which keeps fp16 gradients from rounding to zero.

torch's GradScaler refuses gradients that are themselves 16-bit, and hides its state in device tensors.
"""

from dataclasses import dataclass

FIRST_SCALE = 2.0**16
GROWTH_INTERVAL = 2000


@dataclass(frozen=True)
class LossScale:
    """What the loss is multiplied by, and the updates since that last changed."""

    value: float = FIRST_SCALE
    steady_steps: int = 0

    def after(self, *, overflowed: bool) -> "LossScale":
        if overflowed:
            return LossScale(max(self.value / 2, 1.0))
        if self.steady_steps + 1 >= GROWTH_INTERVAL:
            return LossScale(self.value * 2)
        return LossScale(self.value, self.steady_steps + 1)
