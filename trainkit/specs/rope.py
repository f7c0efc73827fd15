"""The settings of rotary position encoding (RoPE)."""

import math
from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import Field

from trainkit.options import Count, Diagnostic, Positive, Section, option

_Divisors = list[Annotated[float, Field(gt=0)]]


class RopeConfig(Section):
    """Rotary position encoding."""

    rotary_theta: float = option(10000.0, "The base of the rotation's wavelengths.", gt=0)
    rotary_theta_local: float | None = option(
        None, "Layers with a sliding window take this base, and no scaling. Unset: as the others.", gt=0
    )
    rotary_interleave: bool = option(True, "Pair neighbouring channels, not the two halves of a head.")
    rotary_dim: Count = option(0, "The channels of each head that rotate. 0 is all of them.")
    scaling_type: Literal["linear", "llama3", "yarn", "longrope"] | None = option(
        None, "Stretch all wavelengths (`linear`), the long ones (`llama3`, `yarn`), or each by a table."
    )
    scaling_factor: float = option(8.0, "How far wavelengths are stretched.", gt=0)
    low_freq_factor: float = option(1.0, "`llama3` fully stretches waves with fewer turns than this.", gt=0)
    high_freq_factor: float = option(4.0, "`llama3` leaves waves with more turns than this alone.", gt=0)
    original_max_position_embeddings: Positive = option(
        8192, "The length that was trained before the wavelengths were stretched."
    )
    beta_fast: float | None = option(None, "`yarn` leaves waves with more turns alone. Unset: 32.", gt=0)
    beta_slow: float | None = option(None, "`yarn` fully stretches waves with fewer turns. Unset: 1.", gt=0)
    attention_factor: float | None = option(
        None, "`yarn` and `longrope` multiply queries and keys by this. Unset: from `scaling_factor`.", gt=0
    )
    short_factor: _Divisors = option([], "How far `longrope` stretches each wavelength, in short sequences.")
    long_factor: _Divisors = option([], "The same, in those over `original_max_position_embeddings`.")
    query_scaling_beta: float = option(
        0.0, "Multiply a query by 1 + this x ln(1 + position // `original_max_position_embeddings`).", ge=0
    )

    @property
    def yarn_turns(self) -> tuple[float, float]:
        """The turns at which stretching begins, and at which it is complete."""
        return self.beta_fast or 32.0, self.beta_slow or 1.0

    @property
    def amplitude(self) -> float:
        """What the rotated channels of queries and keys are multiplied by."""
        growth, length = math.log(max(self.scaling_factor, 1)), self.original_max_position_embeddings
        if self.scaling_type == "longrope":
            return self.attention_factor or math.sqrt(1 + growth / math.log(max(length, 2)))
        return (self.attention_factor or 1 + growth / 10) if self.scaling_type == "yarn" else 1.0

    @property
    def local(self) -> "RopeConfig":
        """The settings of a layer with a sliding window."""
        if self.rotary_theta_local is None:
            return self
        return self.model_copy(update={"rotary_theta": self.rotary_theta_local, "scaling_type": None})

    def conflicts(self) -> Iterator[Diagnostic]:
        if self.high_freq_factor <= self.low_freq_factor:
            yield Diagnostic("high_freq_factor", "must be more than low_freq_factor", ("low_freq_factor",))
        fast, slow = self.yarn_turns
        if fast < slow:
            yield Diagnostic("beta_fast", "must not be less than beta_slow", ("beta_slow",))
        if self.scaling_type == "yarn" and self.rotary_theta <= 1:
            yield Diagnostic("rotary_theta", "must be more than 1 for `yarn`", ("scaling_type",))

    def warnings(self) -> Iterator[Diagnostic]:
        if self.scaling_type is None:
            yield from self.unused("without scaling_type", "scaling_factor")
        if self.scaling_type != "llama3":
            yield from self.unused("without scaling_type: llama3", "low_freq_factor", "high_freq_factor")
        if self.scaling_type != "yarn":
            yield from self.unused("without scaling_type: yarn", "beta_fast", "beta_slow")
        if self.scaling_type != "longrope":
            yield from self.unused("without scaling_type: longrope", "short_factor", "long_factor")
        if self.scaling_type not in ("yarn", "longrope"):
            yield from self.unused("without scaling_type: yarn or longrope", "attention_factor")
        if self.scaling_type in (None, "linear") and not self.query_scaling_beta:
            reason = "without scaling_type: llama3, yarn or longrope"
            yield from self.unused(reason, "original_max_position_embeddings")
